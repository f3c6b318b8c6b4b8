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
