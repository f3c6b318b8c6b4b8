"""Grids whose scales and biases are themselves small integers, times a float per block of groups: GGUF's K-quants."""

from dataclasses import dataclass, field, replace
from itertools import product

import torch
from torch import Tensor

from bitwright.rounding.affine import AffineGrid
from bitwright.rounding.grid import Grid, Moments, Rounded, reciprocal
from bitwright.rounding.scaled import ScaledGrid

BLOCK = 256


@dataclass(frozen=True)
class NestedGrid(Grid):
    """scale = d · i, with i from `lowest` to `highest`.

    With a `zero`, bias = −zero · scale. Without, bias = −d′ · j, with j in the same range.
    """

    independent = False

    lowest: int = 0
    highest: int = 63
    zero: int | None = None
    #: Once bound: d and d′ [matrices, rows, blocks, 2], and the scales and biases that were found.
    outer: Tensor | None = field(default=None, compare=False)
    found: tuple[Tensor, Tensor] | None = field(default=None, compare=False)

    def bind(self, W: Tensor, weights: Tensor) -> "NestedGrid":
        """Search free scales, fix each block's floats, and try the integers on either side of each scale and bias."""
        shape = self.bits, self.group, torch.float32, self.levels
        free = AffineGrid(*shape) if self.zero is None else ScaledGrid(*shape, zero=self.zero)
        scale, bias = free.search(W, weights)
        outer = torch.stack([self._unit(scale), self._unit(-bias) if self.zero is None else 0 * self._unit(scale)], -1)
        d, offset = outer.repeat_interleave(BLOCK // self.group, 2).unbind(-1)
        groups, weights = W.unflatten(-1, (-1, self.group)), weights.unflatten(-1, (-1, self.group))[:, None]
        best: list[Tensor] = []
        for near, other in product(
            (torch.floor, torch.ceil), (torch.floor, torch.ceil) if self.zero is None else (None,)
        ):
            s = self._multiple(near(scale * reciprocal(d)), d)
            # A changed scale turns the grid about its middle, not its end.
            wanted = (bias + (scale - s) * self.top / 2) * reciprocal(-offset)
            b = -self._multiple(other(wanted), offset) if other else -(self.zero or 0) * s
            codes = self.nearest(groups, reciprocal(s)[..., None], b[..., None]).flatten(-2)
            decoded = Rounded(codes, s, b, self.levels).decode().view_as(groups)
            tried = [decoded.sub_(groups).square_().mul_(weights).sum(-1), s, b]
            best = (
                [torch.where(tried[0] < best[0], new, old) for new, old in zip(tried, best, strict=True)]
                if best
                else tried
            )
        return replace(self, outer=outer, found=(best[1], best[2]))

    def search(self, W: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        found = self.found or self.bind(W, weights).found
        assert found
        return found

    def improve(self, scale: Tensor, bias: Tensor, moments: Moments, group: int) -> tuple[Tensor, Tensor]:
        assert self.outer is not None
        d, offset = self.outer[:, :, group * self.group // BLOCK].unbind(-1)
        new_scale = self._multiple(((scale + moments.slope(self.zero)) * reciprocal(d)).round(), d)
        if self.zero is not None:
            return new_scale, -self.zero * new_scale
        wanted = bias + moments.shift(new_scale - scale)
        return new_scale, -self._multiple((wanted * reciprocal(-offset)).round(), offset)

    def holds(self, rounded: Rounded) -> bool:
        return False

    def finished(self, rounded: Rounded) -> Rounded:
        return replace(rounded, outer=self.outer)

    def _unit(self, values: Tensor) -> Tensor:
        """The float that takes each block's extreme to the far end of the integers."""
        blocks: Tensor = values.unflatten(-1, (-1, BLOCK // self.group))
        extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))[..., 0]
        unit = self.store(extreme / (self.lowest or self.highest)).half()
        # One bit of the float goes unused, so that d · i · level is exact in float32 however a decoder orders it.
        return (unit.view(torch.int16) & ~1).view(torch.float16).float()

    def _multiple(self, count: Tensor, unit: Tensor) -> Tensor:
        return count.clamp(self.lowest, self.highest) * unit
