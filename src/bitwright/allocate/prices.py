"""Each weight's predicted loss at each scheme, in KL per token, from the measured Hessians.

The allocator calls these losses prices. With H = Lᵀ D L, GPTQ leaves a row the loss Σⱼ Dⱼ eⱼ², where eⱼ is the error of
rounding column j. So a scheme can be priced without running GPTQ, by rounding a sample of rows under the diagonal D.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bitwright.backend.precision import EXACT, Precision
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Format
from bitwright.measure.hessians import Hessians
from bitwright.measure.smoothing import gains_from_smoothing
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe
from bitwright.solver.basis import Basis
from bitwright.solver.hessian import BlockLDL

#: A weight's sample has about this many elements, and at least this many rows.
SAMPLE_ELEMENTS = 1 << 16
MIN_SAMPLE_ROWS = 32

_PIECE_ELEMENTS = 1 << 23

#: By weight, the schemes that it may have.
Candidates = Mapping[str, Sequence[Scheme]]


class PredictedLosses(NamedTuple):
    """What is predicted for a range of a weight's matrices. It is saved as JSON."""

    #: The loss at each scheme: from rounding the weights, and from the runtime's rounding of their inputs.
    of_weights: list[float]
    of_inputs: list[float]
    #: Numbers in proportion to each matrix's part in the loss.
    by_matrix: list[float]


@dataclass(frozen=True)
class Price:
    """One weight's predicted losses."""

    losses: dict[Scheme, float]
    #: Numbers in proportion to each matrix's part in the loss.
    matrices: Sequence[float]

    def loss(self, scheme: Scheme, expert: int | None = None) -> float:
        """Return the predicted loss of the whole weight at a scheme, or of one of its experts."""
        whole = self.losses.get(scheme, 0.0)
        if expert is None:
            return whole
        total = sum(self.matrices)
        even = current_recipe().even_expert_share if total > 0 else 1.0
        return whole * (even / len(self.matrices) + (1 - even) * self.matrices[expert] / (total or 1))


Prices = dict[str, Price]


def predict_losses(
    target: Format,
    weight: Weight,
    schemes: Sequence[Scheme],
    W: Tensor,
    hessians: Hessians,
    smoothing: Tensor | None,
    precision: Precision = EXACT,
) -> tuple[list[float], list[float]]:
    """Predict each scheme's loss Σ importance · Σⱼ Dⱼ eⱼ² over the rows of W [matrices, rows, columns].

    The sum is estimated from a sample, in which a row is drawn in proportion to its likely loss. `smoothing` [columns]
    is what the columns are multiplied by under the schemes that gain from it.

    Returns:
        The fields `of_weights` and `by_matrix` of `PredictedLosses`.
    """
    _, rows, columns = W.shape
    basis = target.basis(weight, next(scheme for scheme in schemes if scheme != FLOAT), W, hessians.H)
    pivots = hessians.pivots(basis, precision).cpu()
    importance = hessians.importance[weight.name].double()
    likely_loss = importance * _row_norms(W, basis).double().square() * pivots.mean(-1, keepdim=True)

    rows_per_weight = max(MIN_SAMPLE_ROWS, SAMPLE_ELEMENTS // columns)
    count = -(-rows_per_weight * len(W) // weight.matrices)
    drawn, repeats, chance = _draw_rows(likely_loss, count)
    places = drawn // rows, drawn % rows
    matrices, rows_per_matrix = places[0].unique(return_counts=True)

    def by_matrix(per_row: Tensor) -> Tensor:
        """Arrange values for the drawn rows as [matrices, rows, ...], padded with zeros."""
        return pad_sequence(list(per_row.split(rows_per_matrix.tolist())), batch_first=True)

    row_weights = by_matrix(importance.flatten()[drawn] * repeats / (count * chance))
    sample = by_matrix(W[places].cpu().float())
    if basis:
        sample = basis[matrices].forward(sample)
    D = pivots[matrices]

    def loss(scheme: Scheme) -> float:
        if scheme == FLOAT:
            return 0.0
        codec = target.codec(weight, scheme)
        if smoothing is not None and gains_from_smoothing(target.inputs(weight, scheme)):
            smoothed = sample * smoothing
            _, row_losses = codec.search(smoothed, codec.outer_scales(smoothed), BlockLDL.diagonal(D / smoothing**2))
        else:
            outer_scales = by_matrix(codec.outer_scales(W)[places].cpu())
            _, row_losses = codec.search(sample, outer_scales, BlockLDL.diagonal(D))
        return float((row_losses * row_weights).sum())

    return [loss(scheme) for scheme in schemes], likely_loss.sum(-1).tolist()


def measured_price(schemes: Sequence[Scheme], ranges: Sequence[PredictedLosses], factor: float) -> Price:
    """Return a weight's price, from what `predict_losses` gave for each range of its matrices.

    `factor` is how much more the weight's rounding loses on held-out text than its Hessians predict.
    """
    totals = {
        scheme: sum(factor * losses.of_weights[index] + losses.of_inputs[index] for losses in ranges)
        for index, scheme in enumerate(schemes)
    }
    return Price(totals, [part for losses in ranges for part in losses.by_matrix])


def _row_norms(W: Tensor, basis: Basis | None) -> Tensor:
    """Return the norm of each row [matrices, rows] in a basis, whose rotation keeps norms. W is widened in pieces."""
    norms = []
    for piece in W.split(max(1, _PIECE_ELEMENTS // W[:, 0].numel()), dim=1):
        scaled = piece.float() * basis.s.to(piece.device) if basis else piece.float()
        norms.append(torch.linalg.vector_norm(scaled, dim=-1))
    return torch.cat(norms, 1).cpu()


def _draw_rows(likely_loss: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Draw `count` rows in proportion to their likely loss [matrices, rows].

    Returns the flat indices of the distinct rows, how often each was drawn, and its chance in one draw.
    """
    total = likely_loss.sum()
    chance = (likely_loss / total if total > 0 else torch.ones_like(likely_loss) / likely_loss.numel()).flatten()
    # Evenly spaced draws vary less than random ones, and need no seed.
    draws = torch.searchsorted(chance.cumsum(0), (torch.arange(count) + 0.5) / count)
    drawn, repeats = draws.unique(return_counts=True)
    return drawn, repeats, chance[drawn]
