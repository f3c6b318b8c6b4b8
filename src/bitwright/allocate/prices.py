"""Each weight's predicted loss at each scheme, in KL per token, from the measured Hessians.

The allocator calls these losses prices. With H = Lᵀ D L, GPTQ leaves a row the loss Σⱼ Dⱼ eⱼ², where eⱼ is the error of
rounding column j. So a scheme can be priced without running GPTQ, by rounding a sample of rows under the diagonal D.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bitwright.backend.precision import EXACT, Precision
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Format
from bitwright.measure.hessians import Hessians
from bitwright.measure.smoothing import gains_from_smoothing
from bitwright.model.graph.roles import Role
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
#: For a range of a weight's matrices: the loss at each scheme, and numbers in proportion to each matrix's part in it.
PredictedLosses = tuple[list[float], list[float]]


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
) -> PredictedLosses:
    """Predict each scheme's loss Σ importance · Σⱼ Dⱼ eⱼ² over the rows of W [matrices, rows, columns].

    The sum is estimated from a sample, in which a row is drawn in proportion to its likely loss. `smoothing` [columns]
    is what the columns are multiplied by under the schemes that gain from it.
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


def measured_price(weight: Weight, schemes: Sequence[Scheme], ranges: Sequence[PredictedLosses]) -> Price:
    """Return a weight's price, from what `predict_losses` gave for each range of its matrices."""
    factor = current_recipe().unseen_text_factor if weight.writer else 1.0
    totals = {scheme: factor * sum(losses[index] for losses, _ in ranges) for index, scheme in enumerate(schemes)}
    return Price(totals, [part for _, parts in ranges for part in parts])


def shrink_toward_layer_mean(weights: Mapping[str, Weight], prices: Prices) -> Prices:
    """Return the prices for narrow text, with low losses at coarse schemes raised toward those of other layers.

    A matrix that matters less on this text than its like in other layers may matter as much on other text.
    """
    # By kind of matrix and then by name: the geometric mean of its losses at the coarse schemes.
    sensitivities: dict[tuple[str, Role], dict[str, float]] = defaultdict(dict)
    for name, price in prices.items():
        coarse = [loss for scheme, loss in price.losses.items() if scheme.is_coarse and loss > 0]
        if coarse:
            sensitivities[weights[name].part, weights[name].role][name] = geometric_mean(coarse)

    shrunk = dict(prices)
    for of_kind in sensitivities.values():
        mean = geometric_mean(of_kind.values())
        for name, sensitivity in of_kind.items():
            factor = max(1.0, mean / sensitivity) ** current_recipe().layer_mean_shrinkage
            losses = {
                scheme: loss * factor if scheme.is_coarse else loss for scheme, loss in prices[name].losses.items()
            }
            shrunk[name] = replace(prices[name], losses=losses)
    return shrunk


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
