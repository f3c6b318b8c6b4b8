"""The grid with a free scale and bias per group."""

import torch
from torch import Tensor

from bitwright.rounding.grid import Grid, Moments, reciprocal

#: How far each end of a group's range is pulled in, in steps of the widest grid.
INSETS = (0.0, 0.5, 1.0)


class AffineGrid(Grid):
    def search(self, groups: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Try several ranges, fit each one's codes by weighted least squares, and polish the best."""
        low, high = groups.amin(-1), groups.amax(-1)
        step = (high - low) / self.top
        # Work in steps from the middle of the range: sums stay well conditioned at any magnitude.
        middle = (low + high) / 2
        values = (groups - middle[..., None]).mul_(reciprocal(step)[..., None])
        fit = _Fit(values, weights, self.top)
        reach = min(1.0, self.top / 6)
        for below in INSETS:
            for above in INSETS:
                scale = 1 - reach * (below + above) / self.top
                fit.consider(values / scale + (self.top / 2 - reach * below) / scale)
        for _ in range(2):
            fit.consider((values - fit.bias[..., None]).mul_(reciprocal(fit.scale)[..., None]))
        scale = self.store(fit.scale * step)
        # The bias makes up for the scale's own rounding, at the weighted mean code.
        return scale, self.store(middle + fit.bias * step + (fit.scale * step - scale) * fit.mean_code)

    def improve(self, scale: Tensor, bias: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
        mean_code = moments.q1 / moments.ones
        spread = moments.qq - moments.q1 * mean_code
        slope = torch.where(spread > 1e-5 * moments.qq, (moments.qt - moments.t1 * mean_code) / spread, 0.0)
        new_scale = self.store(scale + slope)
        return new_scale, self.store(bias + moments.t1 / moments.ones - (new_scale - scale) * mean_code)


class _Fit:
    """The best line through (code, value) found so far for each group."""

    def __init__(self, values: Tensor, weights: Tensor, top: int) -> None:
        self.values, self.top = values, top
        self.weights = weights / weights.sum(-1, keepdim=True)
        self.mean = (values * self.weights).sum(-1)
        self.error = torch.full_like(self.mean, torch.inf)
        self.scale = torch.ones_like(self.mean)
        self.bias = torch.full_like(self.mean, -top / 2)
        self.mean_code = torch.zeros_like(self.mean)

    def consider(self, positions: Tensor) -> None:
        """Round `positions` to codes, fit a line to them, and keep it where it is the best yet."""
        codes = positions.round_().clamp_(0, self.top).sub_(self.top / 2)
        # Regressing the small residual, not the value, keeps 8-bit errors above float32's noise.
        residual = self.values - codes
        weighted = codes * self.weights
        mean_code = weighted.sum(-1)
        mean_residual = self.mean - mean_code
        variance = (weighted * codes).sum(-1) - mean_code * mean_code
        covariance = weighted.mul_(residual).sum(-1) - mean_code * mean_residual
        slope = torch.where(variance > 1e-3, covariance / variance, 0.0)
        error = residual.square_().mul_(self.weights).sum(-1) - mean_residual * mean_residual - slope * covariance
        better = error < self.error
        mean_code += self.top / 2
        self.error = torch.where(better, error, self.error)
        self.scale = torch.where(better, 1 + slope, self.scale)
        self.bias = torch.where(better, self.mean - (1 + slope) * mean_code, self.bias)
        self.mean_code = torch.where(better, mean_code, self.mean_code)
