"""What there is to choose: the weights that take a scheme together, and the schemes open to them."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from bitwright.allocate.axquant.rules import is_expressible, role_floor
from bitwright.allocate.pins import Pin, check_scheme, resolve_pins
from bitwright.allocate.request import SizeRequest
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.model.graph.roles import Role
from bitwright.model.graph.selection import selection_rule
from bitwright.model.weights.weight import Weight
from bitwright.sizes import as_bytes, format_size

_KEPT = {
    Role.ROUTER: "router: kept, so that tokens reach the same experts",
    Role.SELECTION_BIAS: "selection bias: kept, so that tokens reach the same experts",
    Role.INDEXER: "indexer: kept, so that tokens attend to the same positions",
    Role.NORM: "norm: kept",
    Role.VISION: "vision tower: kept; --towers quantizes its linears",
    Role.AUDIO: "audio tower: kept; --towers quantizes its linears",
    Role.MTP: "multi-token-prediction block: kept, since calibration never runs it; --drop-mtp leaves it out",
}


@dataclass(frozen=True)
class Unit:
    weights: tuple[Weight, ...]
    schemes: tuple[Scheme, ...]
    #: Why there is no choice, where there is none.
    reason: str | None = None
    #: Set where the unit is one expert of a stack.
    expert: int | None = None
    #: The schemes that it may take if its weights turn out to be on their grid, and those known to lose nothing.
    legal: tuple[Scheme, ...] = ()
    exact: tuple[Scheme, ...] = ()
    #: Whether its one scheme is a type that was asked for by name.
    named: bool = False

    @property
    def lossless(self) -> bool:
        return set(self.schemes) <= {FLOAT, *self.exact}

    def on_grids(self, schemes: Collection[Scheme]) -> "Unit":
        """Those of `schemes` that are legal join the choice, at no loss."""
        exact = (*self.exact, *(scheme for scheme in self.legal if scheme in schemes))
        return replace(self, schemes=tuple(dict.fromkeys((*self.schemes, *exact))), exact=exact)

    def nbytes(self, target: Format, scheme: Scheme) -> int:
        return sum(target.nbytes(w, scheme) // (1 if self.expert is None else w.matrices) for w in self.weights)


def lay_out(
    target: Format, request: SizeRequest, settled: Mapping[str, Pin], *, for_axquant: bool = False
) -> list[Unit]:
    """Every weight in a unit. Refuses a request that cannot be met. `settled` schemes lose nothing, and always hold."""
    units = _units(target, request, settled, for_axquant)
    smallest = _smallest(target, units)
    budget = request.budget(target, smallest)
    if budget is not None and budget < smallest:
        savings = _savings(target, request, settled, for_axquant, units)
        raise BitwrightError(" ".join([_too_small(target, request, budget, smallest), *savings]))
    return units


def _units(target: Format, request: SizeRequest, settled: Mapping[str, Pin], for_axquant: bool) -> list[Unit]:
    pins = resolve_pins(target, request, settled) | dict(settled)
    if request.uniform:
        group = f" (group {request.group_size})" if request.group_size else ""
        check_scheme(target, request.uniform, f"--bits {request.bits}{group}")
    target.validate_request({pin.scheme for pin in pins.values()} | ({request.uniform} if request.uniform else set()))
    fused: dict[str, list[Weight]] = {}
    for weight in target.inventory.weights.values():
        # AXQuant gives each stored tensor one scheme, and one may hold both gate and up.
        key = weight.sources[0] if for_axquant else target.unit(weight)
        fused.setdefault(key if target.rounds(weight) else weight.name, []).append(weight)
    _join_companions(target, fused, pins)
    units = []
    for weights in map(tuple, fused.values()):
        if 0 < sum(weight.name in settled for weight in weights) < len(weights):
            raise target.refuse(
                f"it fuses {weights[0].name} with tensors of which only some are quantized", "Use --to mlx"
            )
        unit = _unit(target, weights, request, pins, for_axquant)
        unit = unit.on_grids([settled[weight.name].scheme for weight in weights if weight.name in settled])
        split = target.mixes_experts and weights[0].stacked and len(unit.schemes) > 1
        units += [replace(unit, expert=expert) for expert in range(weights[0].matrices)] if split else [unit]
    return units


def _join_companions(target: Format, fused: dict[str, list[Weight]], pins: Mapping[str, Pin]) -> None:
    def pinned(weights: list[Weight]) -> set[Scheme]:
        return {pins[weight.name].scheme for weight in weights if weight.name in pins}

    for key, weights in list(fused.items()):
        others = fused.get(target.prefer_same_scheme(weights[0]) or "")
        if (
            others
            and pinned(others) == pinned(weights)
            and set(target.schemes(others[0])) <= set(_legal(target, weights))
        ):
            others += fused.pop(key)


def _legal(target: Format, weights: Sequence[Weight]) -> list[Scheme]:
    first, *others = map(target.schemes, weights)
    return [scheme for scheme in first if all(scheme in own for own in others)]


def centres(target: Format, weight: Weight) -> bool:
    """Whether a selection bias has a constant subtracted, which leaves the choice of experts as it was."""
    wanted = weight.role is Role.SELECTION_BIAS and (target.options.centre_biases or target.narrows(weight))
    return wanted and weight.dtype == "F32" and selection_rule(target.inventory.config).known


def _unit(
    target: Format, weights: tuple[Weight, ...], request: SizeRequest, pins: Mapping[str, Pin], for_axquant: bool
) -> Unit:
    first = weights[0]
    asked = {pins[weight.name].scheme: pins[weight.name] for weight in weights if weight.name in pins}
    if len(asked) > 1:
        names = " and ".join(weight.name for weight in weights if weight.name in pins)
        raise BitwrightError(
            f"{names} would have different schemes, but {target.name} fuses them. Give them one with --set."
        )
    pin = next(iter(asked.values()), None)
    if not first.quantizable and not pin:
        return _kept(target, weights, _KEPT.get(first.role, "not a weight matrix: kept"))
    legal = target.substitutes(_legal(target, weights), pin.scheme if pin else request.uniform)
    if not legal:
        obstacle = next(filter(None, map(target.why_not_quantizable, weights)), "it can have nothing like that scheme")
        return _kept(target, weights, f"kept in float: {obstacle}")
    if not pin and (reason := target.kept_by_default(first, request.uniform)):
        return _kept(target, weights, f"kept in float: {reason}")
    floor = role_floor(first.role) if request.policy and (for_axquant or not pin) else 0
    legal = [scheme for scheme in legal if scheme.bits >= floor and (not for_axquant or is_expressible(scheme))]
    if not legal:
        return _kept(target, weights, f"kept in float by the {request.policy} policy")
    pin = pin or (Pin(request.uniform, f"--bits {request.bits}") if request.uniform else None)
    if pin:
        return _kept(target, weights, pin.reason) if pin.scheme == FLOAT else _nearest(target, weights, pin, legal)
    offered = target.candidates(first)
    floats = (FLOAT,) if all(map(target.may_float, weights)) else ()
    return Unit(weights, (*(scheme for scheme in legal if scheme in offered), *floats), legal=tuple(legal))


def _kept(target: Format, weights: tuple[Weight, ...], reason: str) -> Unit:
    first = weights[0]
    if not target.may_float(first):
        raise BitwrightError(
            f"{first.name} would stay in float, and {target.name} loaders need it packed. Give it bits with --set."
        )
    changes = "centred, which changes no token's experts" if centres(target, first) else None, target.why_changed(first)
    return Unit(weights, (FLOAT,), "; ".join(filter(None, (reason, *changes))))


def _nearest(target: Format, weights: tuple[Weight, ...], pin: Pin, legal: list[Scheme]) -> Unit:
    """The scheme asked for, or else the closest that these weights can have."""
    scheme, reason = pin
    if scheme not in legal:
        bits, group = scheme.bits, scheme.group or target.default_group
        scheme = min(
            legal,
            key=lambda s: (bool(s.name), s.bits < bits, abs(s.bits - bits), s.group > group, abs(s.group - group)),
        )
        if (scheme.bits, scheme.group) != (bits, group) or pin.scheme.name:
            reason += f"; {scheme} is the nearest that it can have"
    return Unit(weights, (scheme,), reason, legal=(scheme,), named=bool(scheme.name) and scheme == pin.scheme)


def _smallest(target: Format, units: list[Unit]) -> int:
    return sum(min(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units)


def _savings(
    target: Format, request: SizeRequest, settled: Mapping[str, Pin], for_axquant: bool, units: list[Unit]
) -> Iterator[str]:
    """A sentence for each change of options that allows a smaller file."""
    smallest, parameters = _smallest(target, units), target.parameters
    lower = type(target)(target.inventory, target.options.model_copy(update={"low_bits": True}))
    changes = {
        "With --towers 4": (target, replace(request, towers=4)),
        "With --low-bits": (lower, request),
        "Without --set": (target, replace(request, pins=())),
        "Without --policy": (target, replace(request, policy=request.policy if for_axquant else None)),
    }
    sizes = {}
    for change, (other, asked) in changes.items():
        with suppress(BitwrightError):  # it does not apply to this model or format
            sizes[change] = _smallest(other, _units(other, asked, settled, for_axquant)), parameters
    mtp = [unit for unit in units if unit.weights[0].role is Role.MTP and not for_axquant]
    dropped = sum(weight.parameters for weight in {weight for unit in mtp for weight in unit.weights})
    sizes["With --drop-mtp"] = smallest - _smallest(target, mtp), parameters - dropped
    for change, (nbytes, count) in sizes.items():
        if nbytes < smallest:
            yield f"{change} it has {format_size(nbytes)} ({math.ceil(8000 * nbytes / count) / 1000} bpw)."


def _too_small(target: Format, request: SizeRequest, budget: int, smallest: int) -> str:
    parameters = target.parameters
    constrained = request.pins or request.policy or request.towers is not None
    asked = f"A budget of {format_size(budget)} ({8 * budget / parameters:.3f} bpw)"
    remedy = f"ask for --bpw {math.ceil(8000 * smallest / parameters) / 1000} or more"
    if (fit := as_bytes(request.fit)) is not None:
        asked = f"--fit {request.fit}, of which the cache and buffers take {format_size(fit - budget)},"
        enough = format_size(1.01 * (smallest + fit - budget), up=True).replace(" ", "")
        remedy = f"ask for a shorter --context, or --fit {enough}"
    return (
        f"{asked} cannot be met. The smallest {target.name} file of this model"
        f"{' under these constraints' if constrained else ''} has {smallest:,} bytes ({format_size(smallest)}): "
        f"{remedy}."
    )
