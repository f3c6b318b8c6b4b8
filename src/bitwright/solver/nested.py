"""Grids whose scales and biases are themselves small integers, times a float per block of groups: GGUF's K-quants."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bitwright.solver.affine import AffineGrid
from bitwright.solver.grid import Grid, Rounded, Storage
from bitwright.solver.scaled import ScaledGrid

BLOCK = 256

_LEAST_TRIALS = 8  # the nearest integers are often not the best


@dataclass(frozen=True)
class NestedGrid(Grid):
    """scale = d · i, with i from `lowest` to `highest`.

    With a `zero`, bias = −zero · scale. Without, bias = −d′ · j, with j in the same range.
    """

    lowest: int = 0
    highest: int = 63
    zero: int | None = None

    @cached_property
    def unnested(self) -> Grid:
        """The same levels with a float for each scale and bias."""
        shape = self.bits, self.group, torch.float32, self.levels
        return AffineGrid(*shape) if self.zero is None else ScaledGrid(*shape, zero=self.zero)

    @property
    def anchor(self) -> int | None:
        return self.zero

    @property
    def mirrors(self) -> bool:
        return self.unnested.mirrors

    def storage(self) -> Storage:
        return super().storage()._replace(lowest=self.lowest, highest=self.highest)

    def starts(self) -> Tensor:
        return self.unnested.starts()

    def trials(self, count: int) -> Tensor:
        return self.unnested.trials(max(count, _LEAST_TRIALS))

    def holds(self, rounded: Rounded) -> bool:
        return False

    def outer(self, scales: Tensor, biases: Tensor) -> Tensor:
        """d and d′ [matrices, rows, blocks, 2], given the scales and biases of the unnested grid."""
        d = self._unit(scales)
        return torch.stack([d, self._unit(-biases) if self.zero is None else 0 * d], -1)

    def _unit(self, values: Tensor) -> Tensor:
        """The float that takes each block's extreme to the far end of the integers."""
        blocks: Tensor = values.unflatten(-1, (-1, BLOCK // self.group))
        extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))[..., 0]
        unit = self.store(extreme / (self.lowest or self.highest)).half()
        # One bit of the float goes unused, so that d · i · level is exact in float32 however a decoder orders it.
        return (unit.view(torch.int16) & ~1).view(torch.float16).float()
