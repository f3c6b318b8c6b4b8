"""Price a job's choices, which gives the best plan within any budget."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bitwright.allocate.allocation import allocate, priced_options, size_curve
from bitwright.allocate.knapsack import choose
from bitwright.allocate.placement import Planner
from bitwright.allocate.plan import Evidence, Plan, PlannedTensor
from bitwright.allocate.request import SizeRequest
from bitwright.allocate.speed import choose_with_speed
from bitwright.allocate.units import Unit
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.format import Gguf
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.choices import (
    Choices,
    budget_for,
    check_runs,
    plan_totals,
    planned_schemes,
    smallest_bytes,
    two_memories,
    with_memory,
    with_same_memory,
)
from bitwright.pipeline.gains import predicted_gains
from bitwright.pipeline.job import Job
from bitwright.pipeline.keys import software
from bitwright.pipeline.ranges import TypeLimits, activation_ranges
from bitwright.pipeline.stages import price_schemes
from bitwright.round.lossless import find_grids
from bitwright.sizes import as_bytes

#: Sizes in bytes, each with its predicted loss.
Curve = tuple[tuple[int, float], ...]


class Frontier(NamedTuple):
    """The plans that a job can choose from: the best one at each size."""

    #: This returns the best plan within a budget in bytes. None stands for schemes that the user has fixed.
    plan_for: Callable[[int | None], Plan]
    curve: Curve = ()
    #: The budget or the KL that the user asked for.
    budget: int | None = None
    max_kl: float | None = None
    #: The weights that keep their values. This is None for a stored plan.
    lossless: frozenset[str] | None = None
    #: Whether the speed of a GGUF may be what keeps a plan below its budget.
    weighs_speed: bool = False


def price_model(job: Job, calibration: Calibration | None, choices: Choices) -> Frontier:
    """Predict the loss of each weight at each scheme that it may get, and return the plans that follow from that."""
    limits = None
    if isinstance(job.target, Gguf):
        limits = TypeLimits(job.target, activation_ranges(job, calibration) if choices.reads_weights else {})
    request = choices.size
    if not isinstance(request, SizeRequest):
        stored = request if isinstance(request, Plan) else _new_plan(job, calibration, request, "imported")
        fixed = _replace_overflowing_types(job, stored, limits) if limits else stored
        return Frontier(lambda _: fixed)

    units = choices.units
    if limits:
        units = _drop_overflowing_types(job, units, request, limits)
    if any(unit.legal for unit in units):
        units = find_grids(job.source.weights, job.target, units)
    lossless = frozenset(weight.name for unit in units if unit.lossless for weight in unit.weights)
    candidates = {w.name: unit.schemes for unit in units for w in unit.weights if w.name not in lossless}
    prices = price_schemes(job, calibration, candidates)
    options = priced_options(job.target, units, prices)
    curve = size_curve(options)
    memories = two_memories(job.target, request)

    def plan_for(budget: int | None) -> Plan:
        if budget is None:
            chosen = [0] * len(units)
        elif memories:
            chosen = Planner(job.target, units, memories).choose(options, weighs_speed=not request.ignore_speed)
        elif isinstance(job.target, Gguf) and not request.ignore_speed:
            chosen = choose_with_speed(job.target, units, options, budget, request.preset)
        else:
            chosen = choose(options, budget)
        tensors = allocate(job.target, units, prices, options, chosen, "measured" if calibration else "prior")
        evidence: Evidence = "measured" if calibration else "priors"
        plan = _new_plan(job, calibration, tensors, evidence, budget_bytes=budget, curve=curve)
        plan = plan.model_copy(update={"gains": predicted_gains(job.target, units, prices, plan.bytes)})
        check_runs(job.target, planned_schemes(job.target, tensors))
        fit = as_bytes(request.fit)
        if fit is None:
            return plan
        return with_memory(plan, job.target, fit, request.tokens(job.target), as_bytes(request.host_memory))

    budget = budget_for(units, job.target, request)
    largest = curve[-1][0]
    weighs_speed = isinstance(job.target, Gguf) and not request.ignore_speed and (budget or 0) < largest
    return Frontier(plan_for, curve, budget, request.max_kl, lossless, weighs_speed)


def _drop_overflowing_types(job: Job, units: list[Unit], request: SizeRequest, limits: TypeLimits) -> list[Unit]:
    """Leave each unit only the types that hold its inputs, and refuse a budget that those cannot meet."""
    restricted = [limits.restrict(unit) for unit in units]
    changed = [new for new, old in zip(restricted, units, strict=True) if new.schemes != old.schemes]
    if not changed:
        return restricted
    cause = f"The inputs of {changed[0].weights[0].name} are so large that some types would overflow in llama.cpp"
    smallest = smallest_bytes(restricted, job.target)
    budget = budget_for(restricted, job.target, request)
    if budget and smallest > budget:
        raise BitwrightError(
            f"{cause}. Without those, the smallest file has {smallest:,} bytes. Ask for that --size or more, with "
            f"--work-dir {job.work} to keep the measurements."
        )
    job.reporter.notice(f"{cause}. {sum(len(unit.weights) for unit in changed)} such tensors get types that do not.")
    return restricted


def _replace_overflowing_types(job: Job, plan: Plan, limits: TypeLimits) -> Plan:
    """Repair a stored plan, which may have been made without the model's activations, or edited since."""
    tensors = limits.repair(plan.tensors)
    changed = [(old, new) for old, new in zip(plan.tensors, tensors, strict=True) if old != new]
    if not changed:
        return plan
    old, new = changed[0]
    job.reporter.notice(
        f"{len(changed)} tensors of the plan get another type, since their inputs would overflow in llama.cpp. "
        f"{old.name} becomes {new.scheme} in place of {old.scheme}."
    )
    return with_same_memory(plan.model_copy(update=plan_totals(job.target, tensors)), job.target)


def _new_plan(
    job: Job, calibration: Calibration | None, tensors: list[PlannedTensor], evidence: Evidence, **more: Any
) -> Plan:
    """Return this job's plan with these tensors. `more` holds further fields of `Plan`."""
    fields = {"budget_bytes": None, **more, **plan_totals(job.target, tensors)}
    return Plan(
        format=job.target.name,
        options=job.target.options,
        effort=job.settings.effort,
        evidence=evidence,
        source=job.source.record,
        calibration=calibration.record if calibration else None,
        seed=job.settings.seed,
        software=software(),
        left_out=job.source.inventory.left_out,
        **fields,
    )
