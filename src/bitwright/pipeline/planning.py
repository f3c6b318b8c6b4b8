"""From a request to a plan, and from a stored plan to one that fits the model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from bitwright.allocate.allocation import allocate, check_entries, priced_options, schemes_of, size_curve
from bitwright.allocate.axquant import from_axquant
from bitwright.allocate.cache import plan_memory
from bitwright.allocate.knapsack import choose
from bitwright.allocate.pins import Pin
from bitwright.allocate.plan import Estimate, Evidence, Plan, PlannedTensor
from bitwright.allocate.prices import Candidates
from bitwright.allocate.request import SizeRequest
from bitwright.allocate.speed import choose_with_speed
from bitwright.allocate.units import Unit, lay_out
from bitwright.auditing.biases import read_biases
from bitwright.auditing.checks.routing import TOLERATED_SHARE
from bitwright.auditing.precision import audit_precision
from bitwright.codecs.scheme import NATIVE
from bitwright.errors import BitwrightError
from bitwright.formats.axquant.schema import AxPlan
from bitwright.formats.base import Format
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.options import Options
from bitwright.model.graph.roles import Role
from bitwright.model.graph.selection import selection_rule
from bitwright.model.weights.inventory import LeftOut
from bitwright.pipeline import estimate
from bitwright.pipeline.calibration import Calibration, token_count
from bitwright.pipeline.job import Job, precision_for, standard_memory
from bitwright.pipeline.keys import software
from bitwright.pipeline.ranges import TypeLimits, activation_ranges, choose_dtype
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.stages import price_schemes
from bitwright.progress import Reporter
from bitwright.round.exact import already_ternary, find_grids, stored_scheme
from bitwright.sizes import as_bytes, format_size
from bitwright.solver.placement import cuda_failure

TOWERS_BESIDE_TERNARY = "6/128"


@dataclass(frozen=True)
class Choices:
    """What is left to decide: the schemes of some units, or nothing, where a plan exists."""

    size: SizeRequest | Plan | list[PlannedTensor]
    #: The most that the output can take.
    nbytes: int
    units: list[Unit] = field(default_factory=list)
    #: False for a preview, which is made from the headers alone.
    reads_weights: bool = True

    @property
    def candidates(self) -> Candidates:
        return {weight.name: unit.schemes for unit in self.units if not unit.lossless for weight in unit.weights}

    def possible_schemes(self, target: Format) -> Candidates:
        """Return every scheme that each weight may end up with."""
        if isinstance(self.size, SizeRequest):
            return {weight.name: unit.schemes for unit in self.units for weight in unit.weights}
        tensors = self.size.tensors if isinstance(self.size, Plan) else self.size
        return {tensor.name: schemes_of(target, tensor) for tensor in tensors}

    @property
    def lossless(self) -> bool:
        """Whether there is nothing that calibration could improve."""
        return bool(self.units) and all(unit.lossless for unit in self.units if unit.weights[0].quantizable)


class Frontier(NamedTuple):
    """The best plan within any budget, and their sizes in bytes, each with its predicted loss."""

    plan_for: Callable[[int | None], Plan]
    curve: tuple[tuple[int, float], ...] = ()
    budget: int | None = None
    max_kl: float | None = None
    lossless: frozenset[str] | None = None
    weighs_speed: bool = False


def list_choices(
    source: Source,
    target: Format,
    size: SizeRequest | Plan | AxPlan,
    reporter: Reporter,
    *,
    reads_weights: bool = True,
    for_axquant: bool = False,
) -> Choices:
    if isinstance(size, SizeRequest):
        units = _units(source, target, size, reads_weights=reads_weights, for_axquant=for_axquant)
        return replace(choices_among(units, target, size), reads_weights=reads_weights)
    if isinstance(size, Plan):
        adopted = _adopt(size, target, reporter)
        return Choices(adopted, adopted.bytes)
    imported = from_axquant(size, target)
    return Choices(imported, sum(tensor.bytes for tensor in imported))


def choices_among(units: list[Unit], target: Format, size: SizeRequest) -> Choices:
    largest = sum(max(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units)
    return Choices(size, min(largest, _budget(units, target, size) or largest), units)


def _budget(units: list[Unit], target: Format, size: SizeRequest) -> int | None:
    return size.budget(target, sum(min(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units))


def _units(
    source: Source, target: Format, request: SizeRequest, *, reads_weights: bool = True, for_axquant: bool = False
) -> list[Unit]:
    """What there is to choose. For a format that packs ternary, a job that reads the weights first looks for it."""
    settled: dict[str, Pin] = {}
    if target.packs_ternary and reads_weights:
        if not source.inventory.has_towers:  # then ternary is no smaller than 2 bits, and the headers can refuse
            lay_out(target, request, {})
        settled = already_ternary(source.remote_weights, lambda: source.weights, target)
    if settled and source.inventory.has_towers and request.towers is None:
        request = replace(request, towers=TOWERS_BESIDE_TERNARY)
    units = [
        unit.on_grids([s for s in NATIVE if all(stored_scheme(source.headers, w) == s for w in unit.weights)])
        for unit in lay_out(target, request, settled, for_axquant=for_axquant)
    ]
    return units if reads_weights else [replace(unit, legal=()) for unit in units]


def price_model(job: Job, calibration: Calibration | None, choices: Choices) -> Frontier:
    source, request, units = job.source, choices.size, choices.units
    ranges = activation_ranges(job, calibration) if choices.reads_weights else {}
    choose_dtype(job, ranges)
    limits = TypeLimits(job.target, ranges) if isinstance(job.target, Gguf) else None
    if not isinstance(request, SizeRequest):
        stored = request if isinstance(request, Plan) else _new_plan(job, calibration, request, "imported")
        fixed = _repaired(job, stored, limits) if limits else stored
        return Frontier(lambda _: fixed)
    if limits:
        units = _restricted(job, units, request, limits)
    if any(unit.legal for unit in units):
        units = find_grids(source.weights, job.target, units)
    lossless = frozenset(w.name for unit in units for w in unit.weights if unit.lossless)
    prices = price_schemes(
        job, calibration, {w.name: unit.schemes for unit in units for w in unit.weights if w.name not in lossless}
    )
    options = priced_options(job.target, units, prices)
    curve = size_curve(options)

    def plan_for(budget: int | None) -> Plan:
        if budget is None:
            chosen = [0] * len(units)
        elif isinstance(job.target, Gguf) and not request.ignore_speed:
            chosen = choose_with_speed(job.target, units, options, budget, request.preset)
        else:
            chosen = choose(options, budget)
        tensors = allocate(job.target, units, prices, options, chosen, "measured" if calibration else "prior")
        evidence: Evidence = "measured" if calibration else "priors"
        plan = _new_plan(job, calibration, tensors, evidence, budget_bytes=budget, curve=curve)
        fit = as_bytes(request.fit)
        return plan if fit is None else _fitted(plan, job.target, fit, request.tokens(job.target))

    budget, timed = _budget(units, job.target, request), isinstance(job.target, Gguf) and not request.ignore_speed
    return Frontier(plan_for, curve, budget, request.max_kl, lossless, timed and (budget or 0) < curve[-1][0])


def _restricted(job: Job, units: list[Unit], request: SizeRequest, limits: TypeLimits) -> list[Unit]:
    """Leave each unit only the types that hold its inputs, and refuse a budget that those cannot meet."""
    restricted = [limits.restrict(unit) for unit in units]
    changed = [new for new, old in zip(restricted, units, strict=True) if new.schemes != old.schemes]
    if not changed:
        return restricted
    cause = f"The inputs of {changed[0].weights[0].name} are so large that some types would overflow in llama.cpp"
    smallest = sum(min(unit.nbytes(job.target, scheme) for scheme in unit.schemes) for unit in restricted)
    if smallest > (_budget(restricted, job.target, request) or smallest):
        raise BitwrightError(
            f"{cause}. Without those, the smallest file has {smallest:,} bytes. Ask for that --size or more, with "
            f"--work-dir {job.work} to keep the measurements."
        )
    job.reporter.notice(f"{cause}. {sum(len(unit.weights) for unit in changed)} such tensors get types that do not.")
    return restricted


def _repaired(job: Job, plan: Plan, limits: TypeLimits) -> Plan:
    """A plan may have been made without the model's activations, or edited since."""
    tensors = limits.repair(plan.tensors)
    changed = [(old, new) for old, new in zip(plan.tensors, tensors, strict=True) if old != new]
    if not changed:
        return plan
    old, new = changed[0]
    job.reporter.notice(
        f"{len(changed)} tensors of the plan get another type, since their inputs would overflow in llama.cpp. "
        f"{old.name} becomes {new.scheme} in place of {old.scheme}."
    )
    repaired = plan.model_copy(update=_totals(job.target, tensors))
    return _fitted(repaired, job.target, plan.memory.fit_bytes, plan.memory.context) if plan.memory else repaired


def _fitted(plan: Plan, target: Format, fit: int, context: int) -> Plan:
    memory, kv_cache = plan_memory(target, fit, context, plan.bytes)
    return plan.model_copy(update={"memory": memory, "kv_cache": kv_cache})


def _new_plan(
    job: Job, calibration: Calibration | None, tensors: list[PlannedTensor], evidence: Evidence, **more: Any
) -> Plan:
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
        **{"budget_bytes": None, **more, **_totals(job.target, tensors)},
    )


def _adopt(plan: Plan, target: Format, reporter: Reporter) -> Plan:
    """A stored plan, checked against the model's headers, with its totals brought up to date after any edits."""
    if plan.format != target.name:
        raise BitwrightError(f"The plan is for {plan.format}, not {target.name}. Use --to {plan.format}.")
    adopted = plan.model_copy(
        update=_totals(target, check_entries(target, plan.tensors)) | {"estimate": None, "options": target.options}
    )
    if plan.budget_bytes is not None and adopted.bytes > plan.budget_bytes:
        reporter.notice(
            f"As edited, the plan takes {format_size(adopted.bytes)}, "
            f"which is over the {format_size(plan.budget_bytes)} that it was made for."
        )
    if not plan.memory:
        return adopted
    adopted = _fitted(adopted, target, plan.memory.fit_bytes, plan.memory.context)
    if (memory := adopted.memory) and adopted.bytes + memory.cache_bytes + memory.buffer_bytes > memory.fit_bytes:
        reporter.notice(
            f"With {memory.runtime}'s cache and buffers, the plan does not fit in the {format_size(memory.fit_bytes)} "
            "that it was made for. Make a new one with --fit."
        )
    return adopted


def check_job(job: Job, choices: Choices, output: Path | None) -> None:
    """All that can be said or refused before the long work."""
    give_notices(job.source, job.target, job.reporter)
    tries_sizes = isinstance(choices.size, SizeRequest) and choices.size.max_kl is not None
    job.check(output, choices.nbytes, choices.possible_schemes(job.target), tries_sizes=tries_sizes)
    if isinstance(choices.size, Plan):
        job.source.check_same(choices.size.source)


def check_split(target: Format, choices: Choices, split: int | None) -> None:
    """Refuse parts that are smaller than a tensor must be."""
    if split is None:
        return
    size, units = choices.size, choices.units
    planned = size.tensors if isinstance(size, Plan) else size if isinstance(size, list) else []
    least = {w.name: min(target.nbytes(w, scheme) for scheme in unit.schemes) for unit in units for w in unit.weights}
    name, nbytes = max((least | {t.name: t.bytes for t in planned}).items(), key=lambda item: item[1])
    if nbytes > split:
        raise BitwrightError(
            f"A part of {format_size(split)} cannot hold {name}, which takes {format_size(nbytes)} or more. "
            "Give a larger --split."
        )


def give_notices(source: Source, target: Format, reporter: Reporter) -> None:
    """What the user should hear before the long work."""
    if surplus := source.checkpoint.surplus_shards():
        reporter.notice(f"{source.name} has more weights than Transformers would load. {surplus[0]} is not read.")
    if unexpected := [name for name, reason in source.inventory.left_out.items() if reason is LeftOut.UNEXPECTED]:
        reporter.notice(
            f"The model has no place for {len(unexpected)} stored tensors, such as {unexpected[0]}. Transformers "
            "ignores them, and so they are left out."
        )
    if source.resources.device.type == "cuda" and (failure := cuda_failure(source.resources.device)):
        reporter.notice(
            f"The rounding kernel does not run on this GPU ({failure}), so it runs on the CPU, which is slower. "
            "It needs Triton, a C compiler and Python's headers."
        )
    for notice in target.notices:
        reporter.notice(notice)


def with_safe_biases(source: Source, options: Options, reporter: Reporter) -> Options:
    """Turn on the centring of selection biases where a runtime that casts them to bfloat16 would reroute tokens."""
    rule = selection_rule(source.inventory.config)
    has_biases = any(weight.role is Role.SELECTION_BIAS for weight in source.inventory.weights.values())
    if options.centre_biases or not has_biases:
        return options
    found = audit_precision(source.checkpoint, read_biases(source.checkpoint), rule).aggregate.synthetic
    if not found or found.bf16_changed_share <= TOLERATED_SHARE:
        return options
    harm = (
        "A runtime that casts this model's selection biases to bfloat16 would reroute "
        f"{found.bf16_changed_share:.0%} of synthetic tokens."
    )
    if not rule.known:
        reporter.notice(f"{harm} They are not centred, since this family's way of choosing experts is not known.")
        return options
    reporter.notice(
        f"{harm} So they are centred, which changes no token's experts and brings that to "
        f"{found.centred_bf16_changed_share:.1%}."
    )
    return options.model_copy(update={"centre_biases": True})


def preview(source: Source, settings: Settings, nbytes: int) -> Estimate:
    """What a run at standard effort would need."""
    inventory, tokens = source.inventory, token_count(source.inventory, settings)
    operations = sum(estimate.operations(inventory, tokens))
    backend = source.resources.backend.at(precision_for(source, source.resources.capacity()))
    with backend.computing():
        seconds = estimate.seconds(inventory, tokens, backend, source.checkpoint.nbytes)
    return Estimate(
        tokens=tokens,
        source_bytes=source.checkpoint.nbytes,
        disk_bytes=estimate.disk_bytes(inventory, tokens, backend.precision.dtype).peak + 2 * nbytes,
        memory_bytes=standard_memory(source, settings),
        operations=operations,
        device=str(source.resources.device),
        seconds=round(seconds),
    )


def _totals(target: Format, tensors: list[PlannedTensor]) -> dict[str, Any]:
    nbytes = sum(tensor.bytes for tensor in tensors)
    losses = [tensor.predicted_loss for tensor in tensors if tensor.predicted_loss is not None]
    return {
        "tensors": tuple(tensors),
        "bytes": nbytes,
        "bpw": 8 * nbytes / target.parameters,
        "predicted_loss": float(f"{sum(losses):.4g}") if len(losses) == len(tensors) else None,
    }
