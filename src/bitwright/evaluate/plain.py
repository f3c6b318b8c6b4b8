"""The source under plain rounding, or round-to-nearest: each weight goes to the nearest step of an even grid."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from bitwright.codecs.scheme import FLOAT, FP8, FP8_BLOCK, MXFP4, MXFP8, NVFP4, TERNARY, Scheme
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight

_SCHEMES = [Scheme(bits, group) for bits in range(2, 9) for group in (128, 64, 32)]
_SLACK = 0.998  # a budget may end just above the size of a scheme
#: The bits of an even grid that is no finer than these types, which spend some of theirs on an exponent or leave
#: codes unused.
_EVEN_BITS = {FP8: 5, FP8_BLOCK: 5, MXFP8: 5, MXFP4: 3, NVFP4: 3, TERNARY: 1}


class PlainlyRounded(Weights):
    """The source's weights, with those named in `schemes` rounded to nearest as they are read."""

    def __init__(self, source: Weights, schemes: Mapping[str, Scheme]) -> None:
        super().__init__(source.source, source.inventory, source.backend)
        self._source = source
        self._schemes = schemes

    def changes(self, weight: Weight) -> bool:
        return weight.name in self._schemes

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        return self._rounded(weight, self._source.load(weight, part))

    def upload(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        return self._rounded(weight, self._source.upload(weight, part))

    def _rounded(self, weight: Weight, values: Tensor) -> Tensor:
        scheme = self._schemes.get(weight.name)
        return round_to_nearest(values, scheme.bits, _group(weight, scheme)) if scheme else values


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
    columns = weight.shape[-1]
    return next((group for group in (128, 64, 32) if group <= scheme.group and columns % group == 0), columns)


def _bytes(weight: Weight, scheme: Scheme) -> int:
    return weight.parameters * scheme.bits // 8 + 4 * weight.parameters // _group(weight, scheme)
