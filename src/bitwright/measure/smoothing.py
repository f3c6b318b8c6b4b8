"""Channel scales that even out what a matrix reads, before a runtime rounds those activations on a coarse grid.

Channels under one scale get about the same noise. Its cost is least, for the activations and for the weights alike,
with s⁴ = (a channel's mean square) / (its column's). That is SmoothQuant (arXiv 2211.10438) on mean squares.
model/weights/smoothing.py finds where the scales can go, and folds them into the weights.
"""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.smoothing import SmoothingMapping
from bitwright.recipe import current_recipe
from bitwright.store.scratch import Saved

#: Each place where scales might be folded in is tried on this many tokens.
TRIAL_TOKENS = 8

#: This keeps the scale of a column of zeros finite.
_LEAST_COLUMN = 1e-8
_LARGEST_SCALE = 2.0**14

#: The channel scales [channels] of each place that is smoothed.
Smoothing = Mapping[SmoothingMapping, Tensor]


def gains_from_smoothing(rounding: Activations | None) -> bool:
    """Return whether smoothing helps inputs that are rounded so. FP8 has the same relative error at any size."""
    return rounding is not None and rounding.values != "e4m3"


def channel_scales(weights: Weights, mapping: SmoothingMapping, squares: Tensor) -> Tensor:
    """Return the scales s [channels] for one place, from the mean `squares` of its activations."""
    by_name = weights.inventory.weights
    column_squares = torch.zeros_like(squares)
    for name in mapping.readers:
        of_reader = torch.linalg.vector_norm(weights.load(by_name[name]), dim=0, dtype=torch.float32).square()
        column_squares += of_reader / of_reader.median().clamp_min(1e-30)
    floor = current_recipe().smoothing_floor * squares.median()
    scales = ((squares + floor) / (column_squares + _LEAST_COLUMN)) ** 0.25
    scales = (scales / scales.median()).nan_to_num(1.0, 1.0, 1.0).clamp(1 / _LARGEST_SCALE, _LARGEST_SCALE)
    return storable_scales(weights, mapping, scales)


def load_smoothing(path: Path) -> Smoothing:
    """Return the places of a block and their scales, from a file whose notes list those places."""
    saved = Saved(path)
    return {
        SmoothingMapping(tuple(readers), tuple(divided), offset): saved.load(f"{divided[0]}.scales")
        for readers, divided, offset in saved.notes()
    }


def storable_scales(weights: Weights, mapping: SmoothingMapping, scales: Tensor) -> Tensor:
    """Return the scales that a norm's rounded quotient stands for exactly, since its weight keeps its dtype."""
    divided = weights.inventory.weights[mapping.divided[0]]
    if len(divided.shape) > 1:
        return scales
    old = weights.load(divided)
    new = mapping.divide(divided.name, old, scales).to(old.dtype)
    exact = (old.float() + mapping.offset) / (new.float() + mapping.offset)
    return exact.where((exact > 0) & exact.isfinite(), 1.0)
