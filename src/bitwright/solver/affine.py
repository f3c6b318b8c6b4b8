"""The grid with a free scale and bias per group."""

import torch
from torch import Tensor

from bitwright.solver.grid import Grid, Rounded

#: How far each end of a group's range is pulled in, in steps of the grid that spans it all.
INSETS = (-0.25, 0.1, 0.45, 0.8, 1.2)
#: How far a trial moves each end, in steps.
REACH = 0.6

_PLASTIC = 1.324717957244746  # multiples of its inverse powers cover a square evenly, however many are taken


class AffineGrid(Grid):
    def starts(self) -> Tensor:
        insets = torch.tensor(INSETS) * min(1.0, self.top / 5)
        below, above = torch.cartesian_prod(insets, insets).unbind(1)
        slope = self.top / (self.top - below - above)
        return torch.stack([slope, (above - below) / 2 * slope], 1)

    def trials(self, count: int) -> Tensor:
        points = (0.5 + torch.arange(count)[:, None] / torch.tensor([_PLASTIC, _PLASTIC**2])) % 1
        low, high = ((2 * points - 1) * REACH * min(1.0, self.top / 5)).unbind(1)
        return torch.stack([1 + (high - low) / self.top, (high + low) / 2], 1)

    def holds(self, rounded: Rounded) -> bool:
        return self.has_codes(rounded) and all(self.store(x).equal(x) for x in (rounded.scales, rounded.biases))
