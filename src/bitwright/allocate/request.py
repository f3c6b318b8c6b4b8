"""The size that the user asked for, checked against the model's headers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from fractions import Fraction

from bitwright.errors import BitwrightError
from bitwright.families.roles import Role
from bitwright.families.weight import Weight
from bitwright.formats.format import Format
from bitwright.formats.scheme import FLOAT, Scheme, parse_scheme
from bitwright.sizes import format_size, parse_size

_PROTECTED = {
    Role.ROUTER: "router: kept exact, so that tokens reach the same experts",
    Role.SELECTION_BIAS: "selection bias: kept exact, so that tokens reach the same experts",
    Role.NORM: "norm: kept exact",
}


@dataclass(frozen=True)
class SizeRequest:
    """Exactly one of `bpw`, `size` and `bits`, and any pins of the form GLOB=BITS[/GROUP]."""

    bpw: float | None = None
    size: int | str | None = None
    bits: int | None = None
    group_size: int | None = None
    pins: Sequence[str] = ()

    def __post_init__(self) -> None:
        if sum(value is not None for value in (self.bpw, self.size, self.bits)) != 1:
            raise BitwrightError("Give the size in exactly one way: --bpw 4.5, --size 700MB, --bits 4 or --plan FILE.")
        if self.group_size is not None and self.bits is None:
            raise BitwrightError(
                "--group-size goes with --bits. Under a budget, pin groups with --set GLOB=BITS/GROUP."
            )
        if self.bpw is not None and not 0 < self.bpw < math.inf:
            raise BitwrightError(f"--bpw {self.bpw} is not a size. Give bits per weight, such as 4.5.")
        self.budget(0)

    def budget(self, parameters: int) -> int | None:
        """The most tensor bytes that may be written."""
        if self.bpw is not None:
            return int(Fraction(str(self.bpw)) * parameters / 8)
        return parse_size(self.size) if isinstance(self.size, str) else self.size


@dataclass(frozen=True)
class Unit:
    """Weights that take one scheme together, and the schemes left to choose from."""

    weights: tuple[Weight, ...]
    schemes: tuple[Scheme, ...]
    #: Why there is no choice, where there is none.
    reason: str | None = None

    def nbytes(self, target: Format, scheme: Scheme) -> int:
        return sum(target.nbytes(weight, scheme) for weight in self.weights)


def lay_out(target: Format, request: SizeRequest) -> list[Unit]:
    """Every weight in a unit. Refuses a request that cannot be met."""
    pins = _pins(target, request.pins)
    if request.bits is not None:
        _check_scheme(target, request.bits, request.group_size, f"--bits {request.bits}")
    fused: dict[str, list[Weight]] = {}
    for weight in target.inventory.weights.values():
        fused.setdefault(target.unit(weight) if weight.quantizable else weight.name, []).append(weight)
    units = [_unit(target, tuple(weights), request, pins) for weights in fused.values()]
    parameters = target.inventory.parameters
    smallest = sum(min(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units)
    budget = request.budget(parameters)
    if budget is not None and budget < smallest:
        raise BitwrightError(
            f"A budget of {format_size(budget)} ({8 * budget / parameters:.3f} bpw) cannot be met. The smallest "
            f"{target.name} file of this model{' with these pins' if pins else ''} has {smallest:,} bytes "
            f"({format_size(smallest)}): ask for --bpw {math.ceil(8000 * smallest / parameters) / 1000} or more."
        )
    return units


def _unit(
    target: Format, weights: tuple[Weight, ...], request: SizeRequest, pins: dict[str, tuple[str, int, int | None]]
) -> Unit:
    first = weights[0]
    if not first.quantizable:
        return Unit(weights, (FLOAT,), _PROTECTED.get(first.role, "not a weight matrix: kept exact"))
    legal = [scheme for scheme in target.schemes(first) if all(scheme in target.schemes(w) for w in weights[1:])]
    asked = {pins[weight.name][1:]: pins[weight.name][0] for weight in weights if weight.name in pins}
    if len(asked) > 1:
        raise BitwrightError(
            f"--set gives different schemes to {' and '.join(w.name for w in weights)}, which {target.name} runtimes "
            "fuse. Give them one scheme."
        )
    if not legal:
        blocked = next((weight for weight in weights if not target.schemes(weight)), first)
        return Unit(weights, (FLOAT,), f"kept in float: {target.why_float(blocked)}")
    if asked:
        (bits, group), pin = asked.popitem()
        reason = f"pinned by --set {pin}"
    elif request.bits is not None:
        bits, group, reason = request.bits, request.group_size, f"--bits {request.bits}"
    else:
        return Unit(weights, (*legal, FLOAT))
    if bits == FLOAT.bits:
        return Unit(weights, (FLOAT,), reason)
    group = group or request.group_size or target.default_group
    scheme = min((s for s in legal if s.bits == bits), key=lambda s: (s.group > group, abs(s.group - group)))
    if scheme.group != group:
        reason += f", with group {scheme.group} because {group} does not divide its width of {first.shape[-1]}"
    return Unit(weights, (scheme,), reason)


def _pins(target: Format, pins: Sequence[str]) -> dict[str, tuple[str, int, int | None]]:
    """Per weight, the last pin that matches it, with that pin's bits and group."""
    result: dict[str, tuple[str, int, int | None]] = {}
    for pin in pins:
        pattern, equals, scheme = pin.rpartition("=")
        if not equals or not pattern.strip():
            raise BitwrightError(f"--set {pin} is not GLOB=BITS[/GROUP]. Write it like --set '*.down_proj=6/32'.")
        bits, group = parse_scheme(scheme)
        matched = [weight for weight in target.inventory.weights.values() if _matches(weight, pattern.strip())]
        if not matched:
            example = next(weight for weight in reversed(target.inventory.weights.values()) if weight.quantizable)
            raise BitwrightError(f"--set {pin} matches no tensor. Names look like {example.name}; * matches any part.")
        if bits != FLOAT.bits:
            _check_scheme(target, bits, group, f"--set {pin}")
            if not any(target.schemes(weight) for weight in matched):
                raise BitwrightError(
                    f"--set {pin} matches only tensors that stay in float, such as {matched[0].name}. Remove it."
                )
        result |= dict.fromkeys((weight.name for weight in matched), (pin, bits, group))
    return result


def _matches(weight: Weight, pattern: str) -> bool:
    names = (weight.name, *weight.sources)
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.removesuffix(".weight"), pattern) for name in names)


def _check_scheme(target: Format, bits: int, group: int | None, option: str) -> None:
    if bits not in target.bit_widths or group not in (None, *target.group_sizes):
        raise BitwrightError(
            f"{option}{f' (group {group})' if group is not None else ''} is not possible in {target.name}. "
            f"Choose from {', '.join(map(str, target.bit_widths))} bits "
            f"and groups of {', '.join(map(str, target.group_sizes))}."
        )
