"""The sequential part of error feedback: one block of columns, each waiting for the one before."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from bitwright.rounding.grid import Grid, reciprocal
from bitwright.rounding.kernels import inlined, kernel, over_rows

BLOCK = 32  # errors reach later columns a block at a time, so that most of the work is matmul

_TILE = 256  # rows of a block that stay in cache together


class Columns:
    """E [matrices, columns, rows] is transposed, so that a column is contiguous.

    A column of E holds its weights until it is rounded, and its errors from then on.
    """

    def __init__(self, E: Tensor, feedback: Tensor, order: Tensor, scales: Tensor, biases: Tensor, grid: Grid) -> None:
        self.E, self.feedback, self.grid = E, feedback, grid
        self.groups = order // grid.group
        self.grids = torch.stack([scales.mT, reciprocal(scales).mT, biases.mT], dim=2)
        self.levels = E.new_tensor(grid.levels or ())
        self.codes = torch.empty_like(E, dtype=torch.uint8)

    def round_after(self, start: int) -> None:
        """Round the block from `start`, with the feedback of all the columns before it."""
        block = slice(start, start + BLOCK)
        self.round_block(start, torch.baddbmm(self.E[:, block], self.feedback[:, block, :start], self.E[:, :start]))

    def round_block(self, start: int, targets: Tensor) -> None:
        """Round the columns from `start`, given `targets` that hold the feedback from all others."""
        if self.E.device.type != "cpu":
            self.round_block_in_torch(start, targets)
            return
        state = self.feedback, self.groups, self.grids, float32(self.grid.top), self.levels, self.E, self.codes
        over_rows(_round_block, len(targets) * targets.shape[2], targets.shape[1], start, targets, *state)

    def round_block_in_torch(self, start: int, targets: Tensor) -> None:
        batch = torch.arange(len(targets), device=targets.device)
        for j in range(start, start + targets.shape[1]):
            target = targets[:, j - start] + (self.feedback[:, j, None, start:j] @ self.E[:, start:j])[:, 0]
            scale, inverse, bias = self.grids[batch, self.groups[:, j]].unbind(1)
            codes = self.grid.nearest(target, inverse, bias)
            self.codes[:, j] = codes
            self.E[:, j] -= (self.levels[codes.int()] if len(self.levels) else codes) * scale + bias


@inlined
def _nearest_level(x: Any, levels: Any, found: Any) -> None:
    """For each x, the nearest of the ascending levels. A pass per level vectorizes, as a search would not."""
    found[:] = levels[0]
    for k in range(1, len(levels)):
        level, boundary = levels[k], (levels[k - 1] + levels[k]) / float32(2)
        for i in range(len(x)):
            found[i] = level if x[i] > boundary else found[i]


@kernel
def _round_block(
    first: int,
    last: int,
    start: int,
    targets: Any,
    feedback: Any,
    groups: Any,
    grids: Any,
    top: Any,
    levels: Any,
    E: Any,
    codes: Any,
) -> None:
    rows, chosen = targets.shape[2], np.empty(_TILE, float32)
    while first < last:
        m, low = divmod(first, rows)
        high = min(rows, low + _TILE, low + last - first)
        for j in range(start, start + targets.shape[1]):
            target = targets[m, j - start, low:high]
            for i in range(start, j):
                share, earlier = feedback[m, j, i], E[m, i, low:high]
                for r in range(high - low):
                    target[r] += share * earlier[r]
            grid, error, code = grids[m, groups[m, j]], E[m, j, low:high], codes[m, j, low:high]
            scale, inverse, bias = grid[0, low:high], grid[1, low:high], grid[2, low:high]
            if len(levels) == 0:
                for r in range(high - low):
                    q = np.rint(min(max((target[r] - bias[r]) * inverse[r], float32(0)), top))
                    code[r] = np.uint8(q)
                    error[r] -= q * scale[r] + bias[r]
                continue
            for r in range(high - low):
                target[r] = (target[r] - bias[r]) * inverse[r]
            _nearest_level(target, levels, chosen)
            for k in range(len(levels)):
                for r in range(high - low):
                    code[r] = np.uint8(k) if chosen[r] == levels[k] else code[r]
            for r in range(high - low):
                error[r] -= chosen[r] * scale[r] + bias[r]
        first += high - low
