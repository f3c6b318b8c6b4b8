"""Least squares that keeps only what holds on other text.

Most of a rounding error cannot be predicted, and a plain fit to it does more harm than good. So the windows are split
in two. Along each principal direction of the inputs, the fit is shrunk to the share of it on which both halves agree.
"""

import torch
from torch import Tensor, nn

from bitwright.measure.statistics import Accumulator

#: Added to the inputs' correlation matrix, since the model will meet other kinds of text.
RIDGE = 0.1

_FLATTENING = 0.1  # an input that was hardly active is scaled as if it had this share of the mean activity
_POOLED = 33  # neighbouring directions whose agreement is judged together


class Products:
    """Σ x yᵀ over tokens with inputs x and errors y, for each half of the windows."""

    def __init__(self, columns: int, outputs: int, device: torch.device) -> None:
        self.halves = torch.zeros(2, columns, outputs, device=device)

    def add(self, half: int, x: Tensor, y: Tensor) -> None:
        self.halves[half].addmm_(x.T, y)

    def through(self, matrix: Tensor) -> "Products":
        """From now on, of the errors times a matrix [new outputs, outputs]."""
        self.halves = self.halves @ matrix.T
        return self


class Regression:
    """On inputs whose Σ x xᵀ has been summed."""

    def __init__(self, inputs: Accumulator) -> None:
        activity = inputs.lower.diagonal()
        scale = torch.lerp(activity, activity.mean(), _FLATTENING).clamp_min(1e-30).rsqrt()[:, None]
        correlations = (inputs.lower * scale * scale.T).nan_to_num(0.0, 0.0, 0.0)
        variances, directions = torch.linalg.eigh(correlations if inputs.backend.has_eigh else correlations.cpu())
        self._variances = variances.to(scale.device).clamp_min(0) + RIDGE
        self._directions = directions.to(scale.device) * scale

    def fit(self, products: Products) -> Tensor:
        """The matrix [outputs, columns] that predicts the errors from the inputs."""
        first, second = (self._directions.T @ half for half in products.halves)
        both = first + second
        sums = torch.stack([4 * (first * second).sum(1), both.square().sum(1)]) / self._variances
        agreed, found = nn.functional.avg_pool1d(sums, _POOLED, 1, _POOLED // 2)
        trust = (agreed / found).nan_to_num(0.0).clamp(0, 1)
        fitted: Tensor = both.mul_((trust / self._variances)[:, None]).T @ self._directions.T
        return fitted.nan_to_num_(0.0, 0.0, 0.0)
