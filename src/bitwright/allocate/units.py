"""What there is to choose: the units of weights that take a scheme together, and the schemes open to each unit."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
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

#: The plan's reason for keeping a weight of each protected role in float.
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
    """Weights that take one scheme together, or one expert of them. The knapsack picks one of its `schemes`."""

    weights: tuple[Weight, ...]
    schemes: tuple[Scheme, ...]
    #: Why there is no choice, where there is none.
    reason: str | None = None
    #: The expert's index, where the unit is one expert of a stack.
    expert: int | None = None
    #: The schemes that it may take if its weights turn out to be on their grid already.
    legal: tuple[Scheme, ...] = ()
    #: The schemes that are known to lose nothing.
    exact: tuple[Scheme, ...] = ()
    #: Whether its one scheme is a type that was asked for by name.
    named: bool = False

    @property
    def lossless(self) -> bool:
        """Whether every scheme that the allocator may choose for this unit stores its weights exactly."""
        return set(self.schemes) <= {FLOAT, *self.exact}

    def on_grids(self, schemes: Collection[Scheme]) -> "Unit":
        """Return the unit with those of `schemes` that are legal added to its choice, as schemes that lose nothing."""
        exact = (*self.exact, *(scheme for scheme in self.legal if scheme in schemes))
        return replace(self, schemes=tuple(dict.fromkeys((*self.schemes, *exact))), exact=exact)

    def nbytes(self, target: Format, scheme: Scheme) -> int:
        """Return the bytes that the unit takes in a scheme."""
        if self.expert is None:
            return sum(target.nbytes(weight, scheme) for weight in self.weights)
        return sum(target.nbytes(weight, scheme) // weight.matrices for weight in self.weights)


def lay_out(
    target: Format, request: SizeRequest, settled: Mapping[str, Pin], *, for_axquant: bool = False
) -> tuple[Format, list[Unit]]:
    """Put every weight in a unit, and refuse a budget that even the smallest schemes exceed.

    `settled` gives the weights that are on a scheme's grid already. Those schemes lose nothing, and override any pin.
    With `for_axquant`, the units allow only what an AXQuant plan can express.

    Returns:
        The format for the schemes that were asked for, and the units.
    """
    builder = _UnitBuilder(target, request, settled, for_axquant)
    target = builder.target
    units = builder.build()
    smallest = _smallest_bytes(target, units)
    budget = request.budget(target, smallest)
    if budget is not None and budget < smallest:
        savings = _savings(target, request, settled, for_axquant, units)
        raise BitwrightError(" ".join([_too_small(target, request, budget, smallest), *savings]))
    return target, units


def centres(target: Format, weight: Weight) -> bool:
    """Say whether a weight is a selection bias from which a constant is subtracted, so that it narrows with less error.

    The choice of experts stays as it was.
    """
    if weight.role is not Role.SELECTION_BIAS or weight.dtype != "F32":
        return False
    is_wanted = target.options.centre_biases or target.narrows(weight)
    return is_wanted and selection_rule(target.inventory.config).known


class _UnitBuilder:
    """Applies one request to the format's rules for each weight."""

    def __init__(self, target: Format, request: SizeRequest, settled: Mapping[str, Pin], for_axquant: bool) -> None:
        self.request = request
        self.settled = settled
        self.for_axquant = for_axquant
        self.pins = resolve_pins(target, request, settled) | dict(settled)

        asked = {pin.scheme for pin in self.pins.values()}
        if request.uniform:
            group = f" (group {request.group_size})" if request.group_size else ""
            check_scheme(target, request.uniform, f"--bits {request.bits}{group}")
            asked.add(request.uniform)
        self.target = target.for_schemes(asked)
        self.rules = {name: self.target.rules(weight) for name, weight in target.inventory.weights.items()}

    def build(self) -> list[Unit]:
        """Return a unit for each fused group, or for each expert of it where the format lets experts differ."""
        groups = self._fused_groups()
        self._join_preferred_groups(groups)
        units: list[Unit] = []
        for weights in groups.values():
            first = weights[0]
            exact = [self.settled[weight.name].scheme for weight in weights if weight.name in self.settled]
            if 0 < len(exact) < len(weights):
                raise self.target.refuse(
                    f"it fuses {first.name} with tensors of which only some are quantized", "Use --to mlx"
                )
            unit = self._unit(tuple(weights)).on_grids(exact)
            if self.target.mixes_experts and first.stacked and len(unit.schemes) > 1:
                units += [replace(unit, expert=expert) for expert in range(first.matrices)]
            else:
                units.append(unit)
        return units

    def _fused_groups(self) -> dict[str, list[Weight]]:
        """Group the weights that must share a scheme, in the inventory's order."""
        groups: dict[str, list[Weight]] = {}
        for weight in self.target.inventory.weights.values():
            rules = self.rules[weight.name]
            if not rules.is_roundable:
                key = weight.name
            elif self.for_axquant:
                key = weight.sources[0]  # AXQuant gives each stored tensor one scheme, and one may hold gate and up.
            else:
                key = rules.fused_group
            groups.setdefault(key, []).append(weight)
        return groups

    def _join_preferred_groups(self, groups: dict[str, list[Weight]]) -> None:
        """Merge each group into the one whose scheme it should share, if their pins agree and it limits no choice."""
        for key, weights in list(groups.items()):
            preferred = groups.get(self.rules[weights[0].name].preferred_group or "")
            if not preferred or self._pins_of(preferred).keys() != self._pins_of(weights).keys():
                continue
            if set(self.rules[preferred[0].name].schemes) <= set(self._legal(weights)):
                preferred += groups.pop(key)

    def _unit(self, weights: tuple[Weight, ...]) -> Unit:
        """Return the unit of one fused group: kept in float, fixed at one scheme, or with a choice for the budget."""
        target = self.target
        request = self.request
        first = weights[0]
        pin = self._only_pin(weights)
        if not first.quantizable and not pin:
            return self._kept(weights, _KEPT.get(first.role, "not a weight matrix: kept"))

        legal = target.substitutes(self._legal(weights), pin.scheme if pin else request.uniform)
        if not legal:
            reasons = (self.rules[weight.name].why_float for weight in weights)
            why_float = next(filter(None, reasons), "it can have nothing like that scheme")
            return self._kept(weights, f"kept in float: {why_float}")
        if not pin and (reason := target.kept_by_default(first, request.uniform)):
            return self._kept(weights, f"kept in float: {reason}")

        # A pin overrides the policy's floor, unless AXQuant is to read the plan.
        if request.policy and (self.for_axquant or not pin):
            legal = [scheme for scheme in legal if scheme.bits >= role_floor(first.role)]
        if self.for_axquant:
            legal = [scheme for scheme in legal if is_expressible(scheme)]
        if not legal:
            return self._kept(weights, f"kept in float by the {request.policy} policy")

        if not pin and request.uniform:
            pin = Pin(request.uniform, f"--bits {request.bits}")
        if pin and pin.scheme == FLOAT:
            return self._kept(weights, pin.reason)
        if pin:
            return self._pinned(weights, pin, legal)

        choice = [scheme for scheme in legal if scheme in self.rules[first.name].candidates]
        if all(self.rules[weight.name].may_float for weight in weights):
            choice.append(FLOAT)
        return Unit(weights, tuple(choice), legal=tuple(legal))

    def _legal(self, weights: Sequence[Weight]) -> list[Scheme]:
        """List the quantized schemes that all of these weights can have."""
        first, *others = (self.rules[weight.name].schemes for weight in weights)
        return [scheme for scheme in first if all(scheme in schemes for schemes in others)]

    def _pins_of(self, weights: Sequence[Weight]) -> dict[Scheme, Pin]:
        """Return the pins on these weights, one for each distinct scheme."""
        pins = (self.pins[weight.name] for weight in weights if weight.name in self.pins)
        return {pin.scheme: pin for pin in pins}

    def _only_pin(self, weights: Sequence[Weight]) -> Pin | None:
        """Return a fused group's pin if it has one, and refuse pins that disagree."""
        pins = self._pins_of(weights)
        if len(pins) > 1:
            names = " and ".join(weight.name for weight in weights if weight.name in self.pins)
            raise BitwrightError(
                f"{names} would have different schemes, but {self.target.name} fuses them. Give them one with --set."
            )
        return next(iter(pins.values()), None)

    def _kept(self, weights: tuple[Weight, ...], reason: str) -> Unit:
        """Return a unit that stays in float. Its reason also says how the values change on the way."""
        target = self.target
        first = weights[0]
        if not self.rules[first.name].may_float:
            raise BitwrightError(
                f"{first.name} would stay in float, and {target.name} loaders need it packed. Give it bits with --set."
            )
        if centres(target, first):
            reason += "; centred, which changes no token's experts"
        if change := target.why_changed(first):
            reason += f"; {change}"
        return Unit(weights, (FLOAT,), reason)

    def _pinned(self, weights: tuple[Weight, ...], pin: Pin, legal: list[Scheme]) -> Unit:
        """Return a unit that is fixed at the pin's scheme, or else at the nearest one that its weights can have."""
        scheme, reason = pin
        if scheme not in legal:
            bits = pin.scheme.bits
            group = pin.scheme.group or self.target.default_group
            scheme = _nearest(legal, bits, group)
            if (scheme.bits, scheme.group) != (bits, group) or pin.scheme.name:
                reason += f"; {scheme} is the nearest that it can have"
        return Unit(weights, (scheme,), reason, legal=(scheme,), named=bool(scheme.name) and scheme == pin.scheme)


def _nearest(legal: list[Scheme], bits: int, group: int) -> Scheme:
    """Return the legal scheme closest to a width and group size. Unnamed types, more bits and smaller groups win."""

    def distance(scheme: Scheme) -> tuple[int, ...]:
        by_width = (scheme.bits < bits, abs(scheme.bits - bits))
        by_group = (scheme.group > group, abs(scheme.group - group))
        return (bool(scheme.name), *by_width, *by_group)

    return min(legal, key=distance)


def _smallest_bytes(target: Format, units: list[Unit]) -> int:
    return sum(min(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units)


def _bpw_rounded_up(nbytes: int, parameters: int) -> float:
    """Return bits per weight to three decimals, rounded up so that asking for that figure gives enough room."""
    return math.ceil(8000 * nbytes / parameters) / 1000


def _too_small(target: Format, request: SizeRequest, budget: int, smallest: int) -> str:
    """Return the error for a budget below the smallest file, with the least request that would be met."""
    fit = as_bytes(request.fit)
    if fit is None:
        asked = f"A budget of {format_size(budget)} ({8 * budget / target.parameters:.3f} bpw)"
        remedy = f"ask for --bpw {_bpw_rounded_up(smallest, target.parameters)} or more"
    else:
        asked = f"--fit {request.fit}, of which the cache and buffers take {format_size(fit - budget)},"
        enough = format_size(1.01 * (smallest + fit - budget), up=True).replace(" ", "")
        remedy = f"ask for a shorter --context, or --fit {enough}"
    is_constrained = request.pins or request.policy or request.towers is not None
    condition = " under these constraints" if is_constrained else ""
    return (
        f"{asked} cannot be met. The smallest {target.name} file of this model{condition} has {smallest:,} bytes "
        f"({format_size(smallest)}): {remedy}."
    )


def _savings(
    target: Format, request: SizeRequest, settled: Mapping[str, Pin], for_axquant: bool, units: list[Unit]
) -> Iterator[str]:
    """Yield a sentence for each change of options that allows a smaller file than `units` do."""
    smallest = _smallest_bytes(target, units)

    def sentence(change: str, nbytes: int, parameters: int) -> str:
        return f"{change} it has {format_size(nbytes)} ({_bpw_rounded_up(nbytes, parameters)} bpw)."

    with_low_bits = target.with_options(target.options.model_copy(update={"low_bits": True}))
    changes = [
        ("With --towers 4", target, replace(request, towers=4)),
        ("With --low-bits", with_low_bits, request),
        ("Without --set", target, replace(request, pins=())),
        ("Without --policy", target, replace(request, policy=request.policy if for_axquant else None)),
    ]
    for change, other_target, other_request in changes:
        try:
            other_units = _UnitBuilder(other_target, other_request, settled, for_axquant).build()
            nbytes = _smallest_bytes(other_target, other_units)
        except BitwrightError:
            continue  # The change does not apply to this model or format.
        if nbytes < smallest:
            yield sentence(change, nbytes, target.parameters)

    mtp_units = [unit for unit in units if unit.weights[0].role is Role.MTP]
    mtp_bytes = _smallest_bytes(target, mtp_units)
    if mtp_bytes and not for_axquant:
        mtp_weights = {weight for unit in mtp_units for weight in unit.weights}
        mtp_parameters = sum(weight.parameters for weight in mtp_weights)
        yield sentence("With --drop-mtp", smallest - mtp_bytes, target.parameters - mtp_parameters)
