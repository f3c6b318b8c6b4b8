"""Grids with one scale per group and no free bias: symmetric integers, ternary, codebooks and MXFP4."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from bitwright.rounding.grid import Grid, Moments, Rounded
from bitwright.rounding.kernels import kernel, nearest_level, over_rows

E2M1 = (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)

_TRIALS = 10
_POLISHES = 2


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
        over_rows(_search, len(groups), W.shape[2], groups, weights, values, self.levels is None, trials, found)
        scale = found.view(*W.shape[:2], -1).to(W.device)
        return self._with_bias(scale if len(ends) > 1 else scale.abs())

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
def _fit(w: Any, d: Any, values: Any, even: bool, slope: Any, q: Any) -> tuple[Any, Any]:
    """Round w · slope to the grid, and regress w on the result: the error and the scale."""
    if even:
        low, high = values[0], values[-1]
        for i in range(len(w)):
            q[i] = np.rint(min(max(w[i] * slope, low), high))
    else:
        for i in range(len(w)):
            q[len(w) + i] = w[i] * slope
        nearest_level(q[len(w) :], values, q[: len(w)])
    qq = qw = error = float32(0)
    for i in range(len(w)):
        qq += d[i] * q[i] * q[i]
        qw += d[i] * q[i] * w[i]
    scale = qw / qq if qq > 0 else float32(0)
    for i in range(len(w)):
        error += d[i] * (w[i] - scale * q[i]) * (w[i] - scale * q[i])
    return error, scale


@kernel
def _search(first: int, last: int, groups: Any, weights: Any, values: Any, even: bool, trials: Any, found: Any) -> None:
    rows = len(groups) // len(weights)
    v, q = np.empty(groups.shape[2], float32), np.empty(2 * groups.shape[2], float32)
    for row in range(first, last):
        for g in range(groups.shape[1]):
            w, d = groups[row, g], weights[row // rows, g]
            extreme = float32(0)
            for i in range(len(w)):
                extreme = w[i] if abs(w[i]) > abs(extreme) else extreme
            per_extreme = float32(1) / extreme if abs(extreme) > float32(1e-36) else float32(0)
            for i in range(len(w)):
                v[i] = w[i] * per_extreme
            best = (float32(np.inf), float32(0))
            for slope in trials:
                tried = _fit(v, d, values, even, slope, q)
                best = tried if tried[0] < best[0] else best
            for _ in range(_POLISHES if best[1] else 0):
                tried = _fit(v, d, values, even, float32(1) / best[1], q)
                best = tried if tried[0] < best[0] else best
            found[row, g] = best[1] * extreme
