"""The baseline that an output is held against: round-to-nearest (RTN), which reports call plain rounding."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from bitwright.codecs.scheme import FLOAT, FP8, FP8_BLOCK, MXFP4, MXFP8, NVFP4, TERNARY, Scheme
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.weight import Weight

_SCHEMES = [Scheme(bits, group) for bits in range(2, 9) for group in (128, 64, 32)]
#: A scheme may be this much smaller than the plan, since a budget may end just above its size.
_SLACK = 0.998
#: The bits of an even grid that is no finer than these types, which spend some of theirs on an exponent or leave
#: codes unused.
_EVEN_BITS = {FP8: 5, FP8_BLOCK: 5, MXFP8: 5, MXFP4: 3, NVFP4: 3, TERNARY: 1}


class RoundToNearest(Transform):
    """The transform that rounds the weights named in `schemes` to the nearest step of an even grid."""

    name = "round to nearest"

    def __init__(self, schemes: Mapping[str, Scheme]) -> None:
        self._schemes = schemes

    def changes(self, weight: Weight) -> bool:
        """Return whether the weight has a scheme."""
        return weight.name in self._schemes

    def apply(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        """Return a slice of the rounded weight."""
        return self._rounded(weight, before.load(weight, part))

    def apply_on_device(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        """Upload a slice of the weight, and round it on the device."""
        return self._rounded(weight, before.upload(weight, part))

    def _rounded(self, weight: Weight, values: Tensor) -> Tensor:
        scheme = self._schemes[weight.name]
        return round_to_nearest(values, scheme.bits, _group(weight, scheme))


class Uniform(NamedTuple):
    """One scheme for all the matrices."""

    scheme: Scheme
    #: How much larger it makes them than the plan does.
    more_bytes: int


def uniform_scheme(planned_bytes: Mapping[Weight, int]) -> Uniform | None:
    """Return the smallest scheme that gives these matrices as many bytes as they have, if eight bits are enough."""
    total = sum(planned_bytes.values())
    sizes = {scheme: sum(_bytes(weight, scheme) for weight in planned_bytes) for scheme in _SCHEMES}
    enough = [scheme for scheme, size in sizes.items() if size >= _SLACK * total]
    scheme = min(enough, key=sizes.__getitem__, default=None)
    return Uniform(scheme, sizes[scheme] - total) if scheme else None


def even_grid(schemes: Sequence[Scheme]) -> Scheme | None:
    """Return a grid that is no finer than any of a matrix's schemes, or None if it stays in float."""
    rounded = [scheme for scheme in schemes if scheme != FLOAT]
    grids = [Scheme(_EVEN_BITS.get(scheme, scheme.bits), scheme.group) for scheme in rounded]
    return min(grids, default=None)


def round_to_nearest(values: Tensor, bits: int, group: int) -> Tensor:
    """Round each group of the last axis to 2^bits even steps between its least and its greatest value."""
    groups = values.float().unflatten(-1, (-1, group))
    low = groups.amin(-1, keepdim=True)
    steps = ((groups.amax(-1, keepdim=True) - low) / (2**bits - 1)).clamp_min(1e-30)
    rounded: Tensor = (groups - low).div_(steps).round_().mul_(steps).add_(low).flatten(-2)
    return rounded


def _group(weight: Weight, scheme: Scheme) -> int:
    """Return the largest usual group size that fits the scheme and divides a row, or else the whole row."""
    columns = weight.shape[-1]
    return next((group for group in (128, 64, 32) if group <= scheme.group and columns % group == 0), columns)


def _bytes(weight: Weight, scheme: Scheme) -> int:
    """Return the bytes of a weight's codes, with a 16-bit scale and bias for each group."""
    return weight.parameters * scheme.bits // 8 + 4 * weight.parameters // _group(weight, scheme)
