"""Channel scales that even out what a matrix reads, before a runtime rounds that on a coarse grid.

Channels under one scale get about the same noise. Its cost is least, for the activations and for the weights alike,
with s⁴ = (a channel's mean square) / (its column's). That is SmoothQuant (arXiv 2211.10438) on mean squares.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.smoothing import SmoothingMapping
from bitwright.model.weights.weight import Weight
from bitwright.store.tensors import TORCH_DTYPES

_QUIET = 0.1  # of the median mean square, for channels that only other text wakes
_UNREAD = 1e-8  # likewise for a column of zeros
_REACH = 2.0**14

Smoothing = Mapping[SmoothingMapping, Tensor]


def gains_from_smoothing(rounding: Activations | None) -> bool:
    """An eight-bit float has the same relative error at any size."""
    return rounding is not None and rounding.values != "e4m3"


def channel_scales(weights: Weights, fold: SmoothingMapping, squares: Tensor) -> Tensor:
    """A norm's weight is stored as it was, so each scale is one that its rounded quotient stands for exactly."""
    columns, known = torch.zeros_like(squares), weights.inventory.weights
    for name in fold.readers:
        own = torch.linalg.vector_norm(weights.load(known[name]), dim=0, dtype=torch.float32).square()
        columns += own / own.median().clamp_min(1e-30)
    scales = ((squares + _QUIET * squares.median()) / (columns + _UNREAD)) ** 0.25
    scales = (scales / scales.median()).nan_to_num(1.0, 1.0, 1.0).clamp(1 / _REACH, _REACH)
    if len((norm := known[fold.divided[0]]).shape) > 1:
        return scales
    old = weights.load(norm)
    exact = (old.float() + fold.offset) / (fold.divide(norm.name, old, scales).to(old.dtype).float() + fold.offset)
    return exact.where((exact > 0) & exact.isfinite(), 1.0)


class Smoothed(Weights):
    """The source's weights with the scales folded in. They compute what the source's do."""

    def __init__(self, source: Weights, smoothing: Smoothing) -> None:
        super().__init__(source.source, source.inventory, source.backend)
        #: By weight: what its columns are multiplied by, and what its first axis is divided by.
        self.columns = {name: scales for fold, scales in smoothing.items() for name in fold.readers}
        self.rows = {name: scales for fold, scales in smoothing.items() for name in fold.divided}
        self._folds = {name: fold for fold in smoothing for name in fold.divided}

    def changes(self, weight: Weight) -> bool:
        return weight.name in self.rows or weight.name in self.columns

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        values = super().load(weight, part)
        if weight.name in self.rows:
            values = self._folds[weight.name].divide(weight.name, values, self.rows[weight.name][part])
            values = values if weight.quantizable else values.to(TORCH_DTYPES[weight.dtype])
        return values * self.columns[weight.name] if weight.name in self.columns else values
