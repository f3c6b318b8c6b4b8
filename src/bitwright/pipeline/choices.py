"""Turn a size or a stored plan into what is left to decide, before anything is measured."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from bitwright.allocate.allocation import check_entries, schemes_of
from bitwright.allocate.axquant.schema import AxPlan
from bitwright.allocate.axquant.translate import from_axquant
from bitwright.allocate.cache import plan_memory
from bitwright.allocate.pins import Pin
from bitwright.allocate.placement import Memories, Planner, place
from bitwright.allocate.plan import Plan, PlannedTensor
from bitwright.allocate.prices import Candidates
from bitwright.allocate.request import SizeRequest
from bitwright.allocate.units import Unit, lay_out
from bitwright.codecs.scheme import NATIVE, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.model.weights.weight import Weight
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.round.lossless import already_ternary, stored_scheme
from bitwright.sizes import as_bytes, format_size

#: The scheme of a ternary model's towers, unless the user gives one.
TOWERS_BESIDE_TERNARY = "6/128"
#: A budget of `--fit` is generous if it is so many times the size at 8 bits.
_GENEROUS = 1.1


@dataclass(frozen=True)
class Choices:
    """What is left to decide: the schemes of some units, or nothing, where a plan exists."""

    #: A size to plan for, a stored plan, or the tensors of another tool's plan.
    size: SizeRequest | Plan | list[PlannedTensor]
    #: The most that the output can take.
    nbytes: int
    units: list[Unit] = field(default_factory=list)
    #: This is False for a preview, which is made from the headers alone.
    reads_weights: bool = True
    #: How the output will differ from what was asked for.
    notices: tuple[str, ...] = ()

    @property
    def candidates(self) -> Candidates:
        """The schemes that must be priced, by the name of the weight."""
        return {weight.name: unit.schemes for unit in self.units if not unit.lossless for weight in unit.weights}

    @property
    def planned_tensors(self) -> Sequence[PlannedTensor]:
        """The tensors of the plan that exists, if one does."""
        if isinstance(self.size, SizeRequest):
            return ()
        return self.size.tensors if isinstance(self.size, Plan) else self.size

    def possible_schemes(self, target: Format) -> Candidates:
        """Return every scheme that each weight may end up with."""
        if isinstance(self.size, SizeRequest):
            return {weight.name: unit.schemes for unit in self.units for weight in unit.weights}
        return {tensor.name: schemes_of(target, tensor) for tensor in self.planned_tensors}

    @property
    def lossless(self) -> bool:
        """Whether every matrix keeps its values, so that calibration could improve nothing."""
        return bool(self.units) and all(unit.lossless for unit in self.units if unit.weights[0].quantizable)


def list_choices(
    source: Source,
    target: Format,
    size: SizeRequest | Plan | AxPlan,
    reporter: Reporter,
    *,
    reads_weights: bool = True,
    for_axquant: bool = False,
) -> tuple[Format, Choices]:
    """Return the format for a size and the choices that it leaves open. A stored plan is checked against the model."""
    if isinstance(size, SizeRequest):
        target, units = _units(source, target, size, reads_weights=reads_weights, for_axquant=for_axquant)
        units = _held_to_runtime(target, units)
        if memories := two_memories(target, size):
            Planner(target, units, memories)  # It refuses memories that are too small.
        _note_generous_fit(target, units, size, reporter)
        return target, replace(choices_among(units, target, size), reads_weights=reads_weights)
    if isinstance(size, Plan):
        target, adopted = _adopt(size, target, reporter)
        return target, Choices(adopted, adopted.bytes, notices=tuple(target.request_notices()))
    entries, notices = from_axquant(size, target)
    target, imported = check_entries(target, entries)
    check_runs(target, planned_schemes(target, imported))
    nbytes = sum(tensor.bytes for tensor in imported)
    return target, Choices(imported, nbytes, notices=(*notices, *target.request_notices()))


def choices_among(units: list[Unit], target: Format, size: SizeRequest) -> Choices:
    """Return the choices among these units' schemes, with the most bytes that an output of this size can take."""
    largest = sum(max(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units)
    budget = budget_for(units, target, size)
    return Choices(size, min(largest, budget or largest), units, notices=tuple(target.request_notices()))


def smallest_bytes(units: list[Unit], target: Format) -> int:
    """Return the size of the output in which every unit has its smallest scheme."""
    return sum(min(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units)


def budget_for(units: list[Unit], target: Format, size: SizeRequest) -> int | None:
    """Return the bytes that a size allows, or None if it is given as a scheme or as a KL."""
    return size.budget(target, smallest_bytes(units, target))


def check_split(target: Format, choices: Choices, split: int | None) -> None:
    """Refuse a `--split` whose parts are too small for some tensor, even at its smallest scheme."""
    if split is None:
        return
    least_bytes = {}
    for unit in choices.units:
        for weight in unit.weights:
            least_bytes[weight.name] = min(target.nbytes(weight, scheme) for scheme in unit.schemes)
    least_bytes |= {tensor.name: tensor.bytes for tensor in choices.planned_tensors}
    name, nbytes = max(least_bytes.items(), key=lambda item: item[1])
    if nbytes > split:
        raise BitwrightError(
            f"A part of {format_size(split)} cannot hold {name}, which takes {format_size(nbytes)} or more. "
            "Give a larger --split."
        )


def planned_schemes(target: Format, tensors: Sequence[PlannedTensor]) -> dict[Weight, Scheme]:
    """Return each weight's scheme in a plan, or that of its first expert."""
    return {target.inventory.weights[tensor.name]: schemes_of(target, tensor)[0] for tensor in tensors}


def plan_totals(target: Format, tensors: list[PlannedTensor]) -> dict[str, Any]:
    """Return the fields of a `Plan` that follow from its tensors. It has a predicted loss only if they all do."""
    nbytes = sum(tensor.bytes for tensor in tensors)
    losses = [tensor.predicted_loss for tensor in tensors if tensor.predicted_loss is not None]
    return {
        "tensors": tuple(tensors),
        "bytes": nbytes,
        "bpw": 8 * nbytes / target.parameters,
        "predicted_loss": float(f"{sum(losses):.4g}") if len(losses) == len(tensors) else None,
    }


def with_memory(plan: Plan, target: Format, fit: int, context: int, host: int | None = None) -> Plan:
    """Add to a plan how its runtime divides `fit` bytes between the weights and a cache of `context` tokens.

    With the memory of a `host`, `fit` is a GPU's, and the plan also says which experts go where.
    """
    if host is None:
        memory, kv_cache = plan_memory(target, fit, context, plan.bytes)
    else:
        memory, kv_cache = place(target, plan.tensors, Memories(fit, host, context))
    return plan.model_copy(update={"memory": memory, "kv_cache": kv_cache})


def with_same_memory(plan: Plan, target: Format) -> Plan:
    """Divide a plan's memory anew, after its tensors have changed."""
    memory = plan.memory
    if not memory:
        return plan
    host = memory.host.memory_bytes if memory.host else None
    return with_memory(plan, target, memory.fit_bytes, memory.context, host)


def two_memories(target: Format, size: SizeRequest) -> Memories | None:
    """Return the memories of `--fit` and `--host-memory`, if both were given."""
    if size.host_memory is None:
        return None
    return Memories(as_bytes(size.fit) or 0, as_bytes(size.host_memory) or 0, size.tokens(target))


def usual_size(target: Format, size: SizeRequest) -> tuple[SizeRequest, str]:
    """Return a request that has no size with the format's usual one, and the option that would have asked for that.

    MLX and JANG get as many bytes as 4 bits in groups of 64 would take. That is 4.5 bits per weight, and more for a
    model with towers or other tensors that stay in float.
    """
    if target.name == "gguf":
        return replace(size, like="Q4_K_M"), "--like Q4_K_M"
    if target.name not in ("mlx", "jang"):
        return replace(size, bits=4), "--bits 4"
    uniform, units = lay_out(target, replace(size, bits="4/64"), {})
    bpw = round(8 * smallest_bytes(units, uniform) / target.parameters, 1)
    return replace(size, bpw=bpw), f"--bpw {bpw:g}"


def _held_to_runtime(target: Format, units: list[Unit]) -> list[Unit]:
    """Leave each unit only the schemes that the runtime of `--to` runs, and refuse a model that then has none."""
    runtime = target.options.runtime
    if not runtime:
        return units

    def runnable(unit: Unit, schemes: tuple[Scheme, ...]) -> tuple[Scheme, ...]:
        return tuple(s for s in schemes if not target.why_not_in(runtime, dict.fromkeys(unit.weights, s)))

    held = []
    for unit in units:
        if len(unit.schemes) > 1:
            unit = replace(unit, schemes=runnable(unit, unit.schemes) or unit.schemes)
        held.append(replace(unit, legal=runnable(unit, unit.legal)))
    check_runs(target, {weight: unit.schemes[0] for unit in held for weight in unit.weights})
    return held


def check_runs(target: Format, schemes: Mapping[Weight, Scheme]) -> None:
    """Refuse schemes that the runtime of `--to` would not run."""
    runtime = target.options.runtime
    reason = runtime and target.why_not_in(runtime, schemes)
    if reason:
        raise BitwrightError(f"{reason} Change that, or write it for other runtimes with --to {target.name}.")


def _note_generous_fit(target: Format, units: list[Unit], size: SizeRequest, reporter: Reporter) -> None:
    """Say so if `--fit` has room for more than 8 bits in every matrix."""
    if size.fit is None or size.host_memory is not None:
        return
    widest = [[scheme for scheme in unit.schemes if scheme.bits == 8] or unit.schemes for unit in units]
    nbytes = sum(min(unit.nbytes(target, s) for s in schemes) for unit, schemes in zip(units, widest, strict=True))
    has_eight = any(schemes[0].bits == 8 for schemes in widest)
    if has_eight and (budget_for(units, target, size) or 0) > _GENEROUS * nbytes:
        reporter.notice(
            f"--fit {size.fit} has room to spare, and 8 bits would do: --bits 8 takes about {format_size(nbytes)}, "
            "runs faster, and loses next to nothing."
        )


def _units(
    source: Source, target: Format, request: SizeRequest, *, reads_weights: bool, for_axquant: bool
) -> tuple[Format, list[Unit]]:
    """Return what `lay_out` does. For a format that packs ternary, first look for weights that are so."""
    settled: dict[str, Pin] = {}
    if target.packs_ternary and reads_weights:
        # Without towers, ternary is no smaller than 2 bits, so the headers can refuse a size before weights are read.
        if not source.inventory.has_towers:
            target, _ = lay_out(target, request, {})
        settled = already_ternary(source.remote_weights, lambda: source.weights, target)
    if settled and source.inventory.has_towers and request.towers is None:
        request = replace(request, towers=TOWERS_BESIDE_TERNARY)
    target, units = lay_out(target, request, settled, for_axquant=for_axquant)
    units = [unit.on_grids(_native_schemes(source, unit)) for unit in units]
    return target, units if reads_weights else [replace(unit, legal=()) for unit in units]


def _native_schemes(source: Source, unit: Unit) -> list[Scheme]:
    """Return the native schemes in which the source stores all of a unit's weights already."""
    return [
        scheme for scheme in NATIVE if all(stored_scheme(source.headers, weight) == scheme for weight in unit.weights)
    ]


def _adopt(plan: Plan, target: Format, reporter: Reporter) -> tuple[Format, Plan]:
    """Check a stored plan against the model's headers, and bring its totals up to date after any edits."""
    if plan.format != target.name:
        raise BitwrightError(f"The plan is for {plan.format}, not {target.name}. Use --to {plan.format}.")
    target, tensors = check_entries(target, plan.tensors)
    check_runs(target, planned_schemes(target, tensors))
    totals = plan_totals(target, tensors)
    adopted = plan.model_copy(update=totals | {"estimate": None, "options": target.options})
    if plan.budget_bytes is not None and adopted.bytes > plan.budget_bytes:
        reporter.notice(
            f"As edited, the plan takes {format_size(adopted.bytes)}, "
            f"which is over the {format_size(plan.budget_bytes)} that it was made for."
        )
    adopted = with_same_memory(adopted, target)
    memory = adopted.memory
    if memory and not memory.holds(adopted.bytes):
        reporter.notice(
            f"With {memory.runtime}'s cache and buffers, the plan does not fit in the {format_size(memory.fit_bytes)} "
            "that it was made for. Make a new one with --fit."
        )
    return target, adopted
