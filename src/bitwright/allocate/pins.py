"""Schemes that are fixed before the budget is spent: by the user, or by rule."""

from collections.abc import Collection
from fnmatch import fnmatchcase
from statistics import mode
from typing import NamedTuple

from bitwright.allocate.request import SizeRequest
from bitwright.codecs.scheme import ANY_GROUP, FLOAT, Scheme, parse_scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.mlx.names import mlx_prefixed
from bitwright.model.graph.roles import TOWERS, Role, role_of
from bitwright.model.weights.weight import Weight

_ROOMY = 6  # bits per weight
_DRAFTS = "multi-token-prediction block: it only drafts, and calibration never runs it; --drop-mtp leaves it out"


class Pin(NamedTuple):
    scheme: Scheme
    reason: str


def resolve_pins(target: Format, request: SizeRequest, settled: Collection[str]) -> dict[str, Pin]:
    """Per weight, the last pin that matches it. `settled` weights are beyond their reach."""
    free = [weight for weight in target.inventory.weights.values() if weight.name not in settled]
    result = _for_drafting(target, request, free)
    if request.towers is not None:
        option, towers = f"--towers {request.towers}", [weight for weight in free if weight.role in TOWERS]
        if not towers:
            raise BitwrightError("This model has no vision or audio tower. Drop --towers.")
        result |= _pinned(target, towers, parse_scheme(str(request.towers)), option, option)
    for pin in request.pins:
        pattern, equals, scheme = pin.rpartition("=")
        if not equals or not pattern.strip():
            raise BitwrightError(f"--set {pin} is not GLOB=BITS[/GROUP]. Write it like --set '*.down_proj=6/32'.")
        matched = [weight for weight in free if _matches(target, weight, pattern.strip())]
        if not matched:
            example = next((weight.name for weight in reversed(free) if weight.roundable), target.graph.embedding)
            still = " that is still in float" if settled else ""
            raise BitwrightError(
                f"--set {pin} matches no tensor{still}. Names look like {example}; * matches any part."
            )
        result |= _pinned(target, matched, parse_scheme(scheme), f"--set {pin}", f"pinned by --set {pin}")
    return result


def check_scheme(target: Format, scheme: Scheme, option: str) -> None:
    """Refuse a scheme that the format has for no weight at all."""
    if scheme.name:
        legal = scheme == FLOAT or any(scheme in target.schemes(w) for w in target.inventory.weights.values())
    else:
        legal = scheme.bits in target.bit_widths and scheme.group in (ANY_GROUP, *target.group_sizes)
    if not legal:
        why = f": {reason}" if (reason := target.why_not(scheme)) else ""
        raise BitwrightError(
            f"{option} is not possible in {target.name}{why}. Choose from {', '.join(map(str, target.bit_widths))} "
            f"bits and groups of {', '.join(map(str, target.group_sizes))}."
        )


def _for_drafting(target: Format, request: SizeRequest, free: list[Weight]) -> dict[str, Pin]:
    """Errors in a multi-token-prediction block change how many drafts are accepted, and never the text."""
    weights = [weight for weight in free if weight.role is Role.MTP and target.rounds(weight)]
    if not weights or request.uniform == FLOAT:
        return {}
    bits = request.uniform.bits if request.uniform else 8 * (request.budget(target, 0) or 0) / target.parameters
    small = (Role.ATTENTION, Role.OTHER)
    schemes = {w.name: parse_scheme("Q8_0" if bits >= _ROOMY or role_of(w.name) in small else "Q4_K") for w in weights}
    return {name: Pin(scheme, _DRAFTS) for name, scheme in schemes.items() if bits < 16}


def _pinned(target: Format, matched: list[Weight], scheme: Scheme, option: str, reason: str) -> dict[str, Pin]:
    """A wide pattern spares what is protected: it reaches the rest, towers and then routers only if it must."""
    check_scheme(target, scheme, option)
    if scheme != FLOAT:
        rest, towers = [w for w in matched if w.quantizable], [w for w in matched if w.roundable and w.role in TOWERS]
        matched = [w for w in rest if not target.kept_by_default(w, scheme)] or rest or towers or matched
        if not any(target.substitutes(target.schemes(weight), scheme) for weight in matched):
            why = mode(map(target.why_not_quantizable, matched))
            example = next(weight.name for weight in matched if target.why_not_quantizable(weight) == why)
            raise BitwrightError(
                f"{option} matches only tensors that stay in float, such as {example}: {why}. Remove it."
            )
    return {weight.name: Pin(scheme, reason) for weight in matched if target.rounds(weight)}


def _matches(target: Format, weight: Weight, pattern: str) -> bool:
    names = (weight.name, mlx_prefixed(target.graph, weight), *weight.sources)
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.removesuffix(".weight"), pattern) for name in names)
