"""Predict what a change of basis does to one matrix's loss: channel scales, or a Hadamard transform.

Both act through the grid. A group of columns shares a step, which its largest weights set, and a runtime's block of
inputs shares one likewise. The predictions are taken on a plain grid of four bits, so they serve every size.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.allocate.sampling import RowSample
from bitwright.codecs.scalar import Scalar
from bitwright.measure.input_losses import BLOCKS
from bitwright.model.weights.rotation import rotate
from bitwright.recipe import current_recipe

_GRID = Scalar(4, 32, torch.float32)
#: The largest of a block's ordinary inputs has a square of about so many times their mean.
_LARGEST_SQUARE = 8
#: A scale at most doubles an input, which the margins against overflow allow for, and shrinks it by at most this.
_SCALE_RANGE = 0.5, 64.0
#: So many elements of a matrix are widened at a time.
_PIECE_ELEMENTS = 1 << 22


class Reader(NamedTuple):
    """What is known of the columns of one matrix."""

    sample: RowSample
    #: [columns]: each column's squared weights, summed over the rows by their importance.
    squares: Tensor
    #: [columns]: the diagonal of H.
    energy: Tensor
    #: The loss from the runtime's rounding of its inputs in the widest blocks, or zero if it has none.
    input_loss: float

    @classmethod
    def of(cls, W: Tensor, importance: Tensor, sample: RowSample, H: Tensor, input_loss: float) -> "Reader":
        """Describe W [rows, columns], whose rows have this importance [rows], under H [columns, columns]."""
        step = max(1, _PIECE_ELEMENTS // W.shape[1])
        pieces = zip(W.split(step), importance.float().split(step), strict=True)
        squares = torch.stack([rows.to(piece.device) @ piece.float().square() for piece, rows in pieces]).sum(0)
        return cls(sample, squares.cpu(), H.diagonal().cpu().clone(), input_loss)

    def weight_loss(self, scales: Tensor) -> float:
        """Return the loss of rounding the weights, once their columns are multiplied by scales [columns]."""
        return self.sample.scaled(scales).loss(_GRID)

    def input_share(self, scales: Tensor) -> float:
        """Return the loss of rounding the inputs under these scales, as a share of that without them."""
        before = self._input_noise(torch.ones_like(scales))
        return self._input_noise(scales) / before if before > 0 else 1.0

    def _input_noise(self, scales: Tensor) -> float:
        """Return a number in proportion to that loss: each block's squared step times its columns' squared weights."""
        block = BLOCKS[-1] if len(scales) % BLOCKS[-1] == 0 else BLOCKS[0]
        energy = (self.energy / scales**2).view(-1, block)
        steps = energy.amax(1) + _LARGEST_SQUARE * energy.mean(1)
        return float(steps.double() @ (self.squares * scales**2).view(-1, block).sum(1).double())


def has_grid(columns: int) -> bool:
    """Return whether these predictions can be made for a matrix of this width."""
    return columns % _GRID.group == 0


def best_scales(readers: Sequence[Reader]) -> Tensor | None:
    """Return the scales [columns] under which matrices with one input lose least, or None if none gain enough.

    With pivots D and squared weights c, a step that follows a group's p-norm is best served by s^(p + 2) = D / c^(p/2).
    For p = 2 that is AWQ's rule with error feedback, and a larger p guards more against one large column.
    """
    recipe = current_recipe()
    squares = _relative(torch.stack([reader.squares * reader.sample.pivots.mean() for reader in readers]).sum(0))
    pivots = _relative(torch.stack([reader.sample.pivots[0] * reader.squares.mean() for reader in readers]).sum(0))

    def loss(scales: Tensor) -> float:
        return sum(reader.weight_loss(scales) + reader.input_loss * reader.input_share(scales) for reader in readers)

    candidates = [(pivots / squares ** (p / 2)) ** (1 / (p + 2)) for p in recipe.balancing_norms]
    candidates = [(scales / scales.median()).clamp(*_SCALE_RANGE) for scales in candidates]
    losses = [loss(scales) for scales in candidates]
    if not min(losses) < (1 - recipe.least_balancing_gain) * loss(torch.ones_like(squares)):
        return None
    return candidates[losses.index(min(losses))]


def _relative(values: Tensor) -> Tensor:
    """Return values over their median, kept away from zero."""
    return (values / values.median()).nan_to_num(1.0, 1.0, 1.0).clamp(1e-4, 1e6)


class Shares(NamedTuple):
    """A matrix's losses after a change of basis, each divided by the same loss before it. It is saved as JSON."""

    #: Of rounding its weights under a Hadamard transform.
    mixed: float = 1.0
    #: Of rounding its weights, and its inputs, under its best channel scales.
    scaled: float = 1.0
    scaled_inputs: float = 1.0


def shares_of(sample: RowSample, reader: Reader | None) -> Shares:
    """Return what other bases would make of a matrix's losses. A stack of experts has no `reader`, and no scales."""
    plain = sample.loss(_GRID)
    if not plain > 0:
        return Shares()
    # The transform keeps the determinant of H, and about evens out its pivots.
    even = sample.pivots.clamp_min(1e-30).log().mean(1, keepdim=True).exp().expand_as(sample.pivots)
    mixed = sample._replace(rows=rotate(sample.rows), pivots=even).loss(_GRID) / plain
    scales = best_scales([reader]) if reader else None
    if not reader or scales is None:
        return Shares(mixed)
    return Shares(mixed, reader.weight_loss(scales) / plain, reader.input_share(scales))
