"""Grids with one scale per group and no free bias: symmetric integers, ternary, codebooks and MXFP4."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from bitwright.rounding.grid import Grid, Moments, Rounded
from bitwright.rounding.kernels import kernel, over_rows

E2M1 = (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

_TRIALS = 10
_POLISHES = 2
_CELLS = 1024


@dataclass(frozen=True)
class ScaledGrid(Grid):
    """w = scale · (level − zero)."""

    zero: int = 0
    #: Whether a scale may be negative, which mirrors a lopsided grid.
    signed: bool = True

    def search(self, W: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Put the group's extreme at several places near the grid's end, and fit a scale to each one's codes."""
        values = torch.tensor(self.levels or range(self.top + 1), dtype=torch.float32) - self.zero
        ends = [values[-1], *([values[0]] if self.signed and values[0] != -values[-1] else [])]
        places = torch.linspace(1 - 1.2 / len(values), 1 + 4.5 / len(values), _TRIALS)
        trials = torch.cat([end * places for end in ends])
        groups, weights = self.grouped(W.cpu(), weights.cpu())
        found = torch.empty(groups.shape[:2])
        cells = torch.linspace(float(values[0]), float(values[-1]), _CELLS if self.levels else 0)
        table, span = values[(cells[:, None] - values).abs().argmin(1)], (float32(values[0]), float32(values[-1]))
        over_rows(_search, len(groups), W.shape[2], groups, weights, span, table, trials, found)
        scale = found.view(*W.shape[:2], -1).to(W.device)
        return self._with_bias(scale if len(ends) > 1 else scale.abs())

    def variations(self, W: Tensor, scale: Tensor, bias: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """A scale alone has fewer ways to vary, so it gets fewer."""
        if not count:
            return scale, bias
        changes = torch.linspace(-1, 1, 2 * round(count**0.5), device=W.device) * min(0.3, 2 / self.top)
        return self._with_bias(torch.cat([scale, scale * (1 + changes)], -1))

    def improve(self, scale: Tensor, bias: Tensor, moments: Moments, group: int) -> tuple[Tensor, Tensor]:
        return self._with_bias(scale + moments.slope(self.zero))

    def holds(self, rounded: Rounded) -> bool:
        scale, bias = self._with_bias(rounded.scales)
        return self.has_codes(rounded) and scale.equal(rounded.scales) and bias.equal(rounded.biases)

    def _with_bias(self, scale: Tensor) -> tuple[Tensor, Tensor]:
        scale = self.store(scale if self.signed else scale.clamp_min(0))
        return scale, -self.zero * scale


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

    def search(self, W: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        assert self.levels
        groups, weights = W.unflatten(-1, (-1, self.group)), weights.unflatten(-1, (-1, self.group))[:, None]
        widest = self.store((groups.abs().amax(-1) / self.levels[-1]).log2().ceil().exp2())
        levels, scales, errors = W.new_tensor(self.levels), (widest, self.store(widest / 2)), []
        for scale in (scale[..., None] for scale in scales):
            codes = self.nearest(groups, 1 / scale, torch.zeros_like(scale))
            errors.append(((levels[codes.int()] * scale - groups).square() * weights).sum(-1))
        return torch.where(errors[0] <= errors[1], *scales), torch.zeros_like(widest)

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


@kernel
def _search(first: int, last: int, groups: Any, weights: Any, ends: Any, table: Any, trials: Any, found: Any) -> None:
    """All of a row's groups advance together, which vectorizes however short they are.

    Only the small distance r between a scaled weight and its level is summed, so that 8-bit errors stay above
    float32's noise. `table` gives the nearest level for evenly spaced cells; it is empty where the levels are integers.
    """
    rows, (count, size), (low, high) = len(groups) // len(weights), groups.shape[1:], ends
    per_cell = float32(len(table) - 1) / (high - low)
    v, d = np.empty((size, count), float32), np.empty((size, count), float32)
    extreme, slope, best, least = (
        np.empty(count, float32),
        np.empty(count, float32),
        np.empty(count, float32),
        np.empty(count, float32),
    )
    qq, qr, rr, q = (
        np.empty(count, float32),
        np.empty(count, float32),
        np.empty(count, float32),
        np.empty(count, float32),
    )
    for row in range(first, last):
        for g in range(count):
            w, largest = groups[row, g], float32(0)
            for i in range(size):
                largest = w[i] if abs(w[i]) > abs(largest) else largest
            extreme[g] = largest if abs(largest) > float32(1e-36) else float32(0)
            per_extreme = float32(1) / largest if extreme[g] else float32(0)
            for i in range(size):
                v[i, g], d[i, g] = w[i] * per_extreme, weights[row // rows, g, i]
        best[:], least[:] = trials[0], np.inf
        for trial in range(len(trials) + _POLISHES):
            for g in range(count):
                slope[g] = trials[trial] if trial < len(trials) else best[g]
                qq[g] = qr[g] = rr[g] = 0
            for i in range(size):
                if len(table):
                    for g in range(count):
                        q[g] = table[
                            np.uint32((min(max(v[i, g] * slope[g], low), high) - low) * per_cell + float32(0.5))
                        ]
                else:
                    for g in range(count):
                        q[g] = np.rint(min(max(v[i, g] * slope[g], low), high))
                for g in range(count):
                    r, weighted = v[i, g] * slope[g] - q[g], d[i, g] * q[g]
                    qq[g] += weighted * q[g]
                    qr[g] += weighted * r
                    rr[g] += d[i, g] * r * r
            for g in range(count):
                correction = qr[g] / qq[g] if qq[g] > 0 else float32(0)
                error = (rr[g] - correction * qr[g]) / (slope[g] * slope[g])
                if error < least[g] and correction > float32(-0.99):
                    least[g], best[g] = error, slope[g] / (float32(1) + correction)
        for g in range(count):
            found[row, g] = extreme[g] / best[g]
