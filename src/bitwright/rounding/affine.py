"""The grid with a free scale and bias per group."""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from bitwright.rounding.grid import Grid, Moments, Rounded
from bitwright.rounding.kernels import inlined, kernel, over_rows

#: How far each end of a group's range is pulled in, in steps of the grid that spans it all.
INSETS = (-0.25, 0.1, 0.45, 0.8, 1.2)
POLISHES = 2


class AffineGrid(Grid):
    def search(self, W: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Try several ranges, fit a line to each one's codes by weighted least squares, and polish the best."""
        matrices, rows, columns = W.shape
        groups, weights = self.grouped(W.cpu(), weights.cpu())
        found = torch.empty(3, *groups.shape[:2])
        insets = torch.tensor(INSETS) * min(1.0, self.top / 5)
        over_rows(_search, len(groups), columns, groups, weights, float32(self.top), insets, found)
        exact, centre, mean_code = found.view(3, matrices, rows, -1).to(W.device)
        scale = self.store(exact)
        # The line still passes through the weighted mean, so the bias makes up for the scale's own rounding.
        return scale, self.store(centre - scale * mean_code)

    def variations(self, W: Tensor, scale: Tensor, bias: Tensor, count: int) -> tuple[Tensor, Tensor]:
        if not count:
            return scale, bias
        insets = torch.linspace(INSETS[0], INSETS[-1], round(count**0.5)) * min(1.0, self.top / 5)
        below, above = torch.cartesian_prod(insets, insets).to(W.device).unbind(1)
        low, high = W.aminmax(dim=-1, keepdim=True)
        step = (high - low) / self.top
        others = self.store(step * (1 - (below + above) / self.top)), self.store(low + step * below)
        return torch.cat([scale, others[0]], -1), torch.cat([bias, others[1]], -1)

    def improve(self, scale: Tensor, bias: Tensor, moments: Moments, group: int) -> tuple[Tensor, Tensor]:
        new_scale = self.store(scale + moments.slope(None))
        return new_scale, self.store(bias + moments.shift(new_scale - scale))

    def holds(self, rounded: Rounded) -> bool:
        return self.has_codes(rounded) and all(self.store(x).equal(x) for x in (rounded.scales, rounded.biases))


@inlined
def _fit(v: Any, d: Any, mean: Any, top: Any, slope: Any, offset: Any) -> tuple[Any, Any, Any]:
    """Round v · slope + offset to codes and regress v on them: the error, the scale and the mean code.

    Codes are counted from the middle, and only their small distance to v is summed, so that 8-bit errors stay above
    float32's noise.
    """
    half = top / float32(2)
    q1 = qq = qr = rr = float32(0)
    for i in range(len(v)):
        q = np.rint(min(max(v[i] * slope + offset, float32(0)), top)) - half
        r = v[i] - q
        q1 += d[i] * q
        qq += d[i] * q * q
        qr += d[i] * q * r
        rr += d[i] * r * r
    r1 = mean - q1
    variance, covariance = qq - q1 * q1, qr - q1 * r1
    correction = covariance / variance if variance > float32(1e-4) * qq + float32(1e-9) else float32(0)
    return rr - r1 * r1 - correction * covariance, float32(1) + correction, q1 + half


@kernel
def _search(first: int, last: int, groups: Any, weights: Any, top: Any, insets: Any, found: Any) -> None:
    rows = len(groups) // len(weights)
    v = np.empty(groups.shape[2], float32)
    for row in range(first, last):
        for g in range(groups.shape[1]):
            w, d = groups[row, g], weights[row // rows, g]
            low = high = w[0]
            for i in range(len(w)):
                low, high = min(low, w[i]), max(high, w[i])
            # Work in steps from the middle of the range, which is well conditioned at any magnitude.
            middle, step = (low + high) / float32(2), (high - low) / top
            per_step = float32(1) / step if step > float32(1e-36) else float32(0)
            mean = float32(0)
            for i in range(len(w)):
                v[i] = (w[i] - middle) * per_step
                mean += d[i] * v[i]
            best = (float32(np.inf), float32(1), float32(0))
            for below in insets:
                for above in insets:
                    slope = top / (top - below - above)
                    tried = _fit(v, d, mean, top, slope, (top / float32(2) - below) * slope)
                    best = tried if tried[0] < best[0] else best
            for _ in range(POLISHES):
                tried = _fit(v, d, mean, top, float32(1) / best[1], best[2] - mean / best[1])
                best = tried if tried[0] < best[0] else best
            found[0, row, g], found[1, row, g], found[2, row, g] = best[1] * step, middle + mean * step, best[2]
