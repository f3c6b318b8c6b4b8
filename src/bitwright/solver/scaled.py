"""Grids with one scale per group and no free bias: symmetric integers, ternary, codebooks and MXFP4."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitwright.solver.grid import Grid, Rounded, Storage

#: How far a trial moves the grid's ends, in mean steps.
REACH = 0.8

_STARTS = 10
_GOLDEN = 0.6180339887498949  # its multiples cover an interval evenly, however many are taken


@dataclass(frozen=True)
class ScaledGrid(Grid):
    """w = scale · (level − zero)."""

    zero: int = 0
    #: Whether a scale may be negative, which mirrors a lopsided grid.
    signed: bool = True

    @property
    def anchor(self) -> int:
        return self.zero

    @property
    def mirrors(self) -> bool:
        return self.signed and sum(self._ends()) != 0

    def storage(self) -> Storage:
        return super().storage() if self.signed else super().storage()._replace(lowest=0)

    def starts(self) -> Tensor:
        """The group's extreme goes to several places near the grid's end."""
        places = torch.linspace(1 - 1.2 / (self.top + 1), 1 + 4.5 / (self.top + 1), _STARTS)
        slopes = torch.cat([end * places for end in self._ends()[: 1 + self.mirrors]])
        return torch.stack([slopes, torch.zeros_like(slopes)], 1)

    def trials(self, count: int) -> Tensor:
        changes = (2 * ((0.5 + torch.arange(count) * _GOLDEN) % 1) - 1) * min(0.3, 2 * REACH / self.top)
        return torch.stack([1 + changes, torch.zeros(count)], 1)

    def holds(self, rounded: Rounded) -> bool:
        scale = self.store(rounded.scales if self.signed else rounded.scales.clamp_min(0))
        return self.has_codes(rounded) and scale.equal(rounded.scales) and (-self.zero * scale).equal(rounded.biases)

    def _ends(self) -> tuple[float, float]:
        levels = self.levels or range(self.top + 1)
        return levels[-1] - self.zero, levels[0] - self.zero


@dataclass(frozen=True)
class TernaryGrid(ScaledGrid):
    zero: int = 1
    signed: bool = False

    @property
    def top(self) -> int:
        return 2


@dataclass(frozen=True)
class PowerGrid(ScaledGrid):
    """Scales that are powers of two."""

    signed: bool = False

    def storage(self) -> Storage:
        return Storage(1, 2.0**-126, 2.0**-126, 2.0**126)

    def trials(self, count: int) -> Tensor:
        return torch.tensor([[1, 0], [0.5, 0], [2, 0]])

    def store(self, values: Tensor) -> Tensor:
        return values.clamp(2.0**-126, 2.0**126).log2().round().exp2()


def as_ternary(W: Tensor, group: int) -> Rounded | None:
    """W as codes 0, 1, 2 with bias −scale, if each of its groups holds only −s, 0 and s."""
    if W.shape[-1] % group:
        return None
    groups = W.float().unflatten(-1, (-1, group))
    scales = groups.abs().amax(-1)
    if not (groups.sign() * scales[..., None]).equal(groups):
        return None
    return Rounded((W.sign() + 1).to(torch.uint8), scales, -scales)
