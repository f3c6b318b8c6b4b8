"""A sample of a weight's rows, from which the loss of rounding them all is estimated."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bitwright.codecs.codec import Codec
from bitwright.solver.basis import Basis
from bitwright.solver.hessian import BlockLDL

#: A weight's sample has about this many elements, and at least this many rows.
SAMPLE_ELEMENTS = 1 << 16
MIN_SAMPLE_ROWS = 32

_PIECE_ELEMENTS = 1 << 23


class RowSample(NamedTuple):
    """Rows that were drawn in proportion to their likely loss, arranged by matrix and padded with zeros."""

    #: [matrices, rows, columns], in the basis in which they will be rounded.
    rows: Tensor
    #: [matrices, rows]: what each row's e H eᵀ counts in the weight's loss.
    weights: Tensor
    #: [matrices, columns]: the pivots D of each matrix's H.
    pivots: Tensor
    #: The matrix and the row that each drawn row came from.
    places: tuple[Tensor, Tensor]
    #: Numbers in proportion to the likely loss of each of the weight's matrices, drawn from or not.
    by_matrix: list[float]

    def loss(self, codec: Codec, W: Tensor | None = None) -> float:
        """Return the loss Σ importance · Σⱼ Dⱼ eⱼ² of the whole weight. The outer scales are those of W, if given."""
        outer_scales = codec.outer_scales(self.rows) if W is None else self._of_drawn(codec.outer_scales(W))
        _, row_losses = codec.search(self.rows, outer_scales, BlockLDL.diagonal(self.pivots))
        return float((row_losses * self.weights).sum())

    def scaled(self, scales: Tensor) -> "RowSample":
        """Return the sample of the weight whose columns are multiplied by scales [columns]."""
        return self._replace(rows=self.rows * scales, pivots=self.pivots / scales**2)

    def _of_drawn(self, per_row: Tensor) -> Tensor:
        return _by_matrix(per_row[self.places].cpu(), self.places[0])


def sample_rows(W: Tensor, importance: Tensor, pivots: Tensor, basis: Basis | None, all_matrices: int) -> RowSample:
    """Draw rows of W [matrices, rows, columns], which is a range of a weight with `all_matrices`."""
    _, rows, columns = W.shape
    importance = importance.double()
    likely_loss = importance * _row_norms(W, basis).double().square() * pivots.mean(-1, keepdim=True)

    rows_per_weight = max(MIN_SAMPLE_ROWS, SAMPLE_ELEMENTS // columns)
    count = -(-rows_per_weight * len(W) // all_matrices)
    drawn, repeats, chance = _draw_rows(likely_loss, count)
    places = drawn // rows, drawn % rows
    matrices = places[0].unique()

    weights = _by_matrix(importance.flatten()[drawn] * repeats / (count * chance), places[0])
    sample = _by_matrix(W[places].cpu().float(), places[0])
    if basis:
        sample = basis[matrices].forward(sample)
    return RowSample(sample, weights, pivots[matrices], places, likely_loss.sum(-1).tolist())


def _by_matrix(per_row: Tensor, matrices: Tensor) -> Tensor:
    """Arrange values for rows of these ascending `matrices` as [matrices, rows, ...], padded with zeros."""
    _, rows_per_matrix = matrices.unique(return_counts=True)
    return pad_sequence(list(per_row.split(rows_per_matrix.tolist())), batch_first=True)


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
