"""Schemes that are fixed before the budget is spent: by `--set` and `--towers`, or by rule."""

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

#: From so many bits per weight on, all of a multi-token-prediction block gets 8 bits.
_MTP_ALL_8_BITS_FROM = 6
_MTP_REASON = "multi-token-prediction block: it only drafts, and calibration never runs it; --drop-mtp leaves it out"


class Pin(NamedTuple):
    """A scheme that is fixed for a weight, with the reason that the plan gives."""

    scheme: Scheme
    reason: str


def resolve_pins(target: Format, request: SizeRequest, settled: Collection[str]) -> dict[str, Pin]:
    """Map the name of each pinned weight to the last pin that matches it. No pin reaches the `settled` weights."""
    free = [weight for weight in target.inventory.weights.values() if weight.name not in settled]
    pins = _mtp_pins(target, request, free)
    if request.towers is not None:
        towers = [weight for weight in free if weight.role in TOWERS]
        if not towers:
            raise BitwrightError("This model has no vision or audio tower. Drop --towers.")
        option = f"--towers {request.towers}"
        pins |= _pin_matched(target, towers, parse_scheme(str(request.towers)), option, reason=option)
    for text in request.pins:
        option = f"--set {text}"
        pattern, equals, scheme = text.rpartition("=")
        if not equals or not pattern.strip():
            raise BitwrightError(f"{option} is not GLOB=BITS[/GROUP]. Write it like --set '*.down_proj=6/32'.")
        matched = [weight for weight in free if _matches(target, weight, pattern.strip())]
        if not matched:
            example = next((weight.name for weight in reversed(free) if weight.roundable), target.graph.embedding)
            still = " that is still in float" if settled else ""
            raise BitwrightError(f"{option} matches no tensor{still}. Names look like {example}; * matches any part.")
        pins |= _pin_matched(target, matched, parse_scheme(scheme), option, reason=f"pinned by {option}")
    return pins


def check_scheme(target: Format, scheme: Scheme, option: str) -> None:
    """Refuse a scheme that the format has for no weight at all. `option` is how the user asked for it."""
    if scheme == FLOAT:
        return
    if scheme.name:
        is_legal = any(scheme in target.schemes(weight) for weight in target.inventory.weights.values())
    else:
        is_legal = scheme.bits in target.bit_widths and scheme.group in (ANY_GROUP, *target.group_sizes)
    if is_legal:
        return
    reason = target.why_not(scheme)
    why = f": {reason}" if reason else ""
    widths = ", ".join(map(str, target.bit_widths))
    groups = ", ".join(map(str, target.group_sizes))
    raise BitwrightError(
        f"{option} is not possible in {target.name}{why}. Choose from {widths} bits and groups of {groups}."
    )


def _mtp_pins(target: Format, request: SizeRequest, free: list[Weight]) -> dict[str, Pin]:
    """Pin the matrices of multi-token-prediction blocks by rule, in a format that quantizes them.

    Calibration never runs such a block. Its errors change how many drafts are accepted, and never the text.
    """
    weights = [weight for weight in free if weight.role is Role.MTP and target.rounds(weight)]
    if not weights or request.uniform == FLOAT:
        return {}
    bpw = request.uniform.bits if request.uniform else 8 * (request.budget(target, 0) or 0) / target.parameters
    if bpw >= 16:
        return {}
    pins = {}
    for weight in weights:
        is_small = role_of(weight.name) in (Role.ATTENTION, Role.OTHER)
        ggml_type = "Q8_0" if is_small or bpw >= _MTP_ALL_8_BITS_FROM else "Q4_K"
        pins[weight.name] = Pin(parse_scheme(ggml_type), _MTP_REASON)
    return pins


def _pin_matched(target: Format, matched: list[Weight], scheme: Scheme, option: str, reason: str) -> dict[str, Pin]:
    """Pin the weights that one option matched, and refuse the option if it could quantize none of them."""
    check_scheme(target, scheme, option)
    if scheme != FLOAT:
        matched = _least_protected(target, matched, scheme)
        if not any(target.substitutes(target.schemes(weight), scheme) for weight in matched):
            reasons = [target.why_not_quantizable(weight) for weight in matched]
            commonest = mode(reasons)
            example = matched[reasons.index(commonest)].name
            raise BitwrightError(
                f"{option} matches only tensors that stay in float, such as {example}: {commonest}. Remove it."
            )
    return {weight.name: Pin(scheme, reason) for weight in matched if target.rounds(weight)}


def _least_protected(target: Format, matched: list[Weight], scheme: Scheme) -> list[Weight]:
    """Return the least protected kind of weights among those matched, so that a wide pattern spares the others.

    The kinds are, in order: ordinary matrices, those that the format keeps by default, towers, and the rest, such as
    routers.
    """
    quantizable = [weight for weight in matched if weight.quantizable]
    ordinary = [weight for weight in quantizable if not target.kept_by_default(weight, scheme)]
    towers = [weight for weight in matched if weight.roundable and weight.role in TOWERS]
    return ordinary or quantizable or towers or matched


def _matches(target: Format, weight: Weight, pattern: str) -> bool:
    """Say whether a glob matches a weight's name in Transformers, in MLX or in the source, with or without .weight."""
    names = (weight.name, mlx_prefixed(target.graph, weight), *weight.sources)
    return any(fnmatchcase(name, pattern) or fnmatchcase(name.removesuffix(".weight"), pattern) for name in names)
