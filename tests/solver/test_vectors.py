"""The codebook solver, beside a search of every codeword."""

import pytest
import torch

from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scheme import CODEBOOKS
from bitwright.solver.hessian import BlockLDL, regularize
from bitwright.solver.vectors import solve_vectors


def searched(book, w, weights, unit):
    """The least loss of one group, over all scales, offsets and codewords."""
    losses, runs, weights = [], w.view(-1, 8), weights.view(-1, 8)
    if book.signed:
        odd = ((runs < 0).sum(1, keepdim=True) % 2 == 1) & book.even
        cheapest = torch.arange(8) == (runs.abs() * weights).argmin(1, keepdim=True)
        runs = runs.abs() * torch.where(odd & cheapest, -1, 1)
    runs, weights = (own.reshape(-1, 1, book.words.shape[1]) for own in (runs, weights))
    for s in range(book.top + 1):
        words = (unit * (2 * s + 1) * (book.words + offset) for offset in (book.offset, -book.offset))
        each = torch.stack([((runs - own).square() * weights).sum(-1).amin(1) for own in words])
        losses.append(each.sum(1).min() if book.offset_columns == book.group else each.amin(0).sum())
    return min(losses)


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_each_group_gets_its_best_scale_and_codewords(kind):
    torch.manual_seed(0)
    book, W, weights = ggml_codec(kind).book, torch.randn(1, 3, 256) * torch.rand(256), torch.rand(1, 256) + 0.1
    rounded, loss = solve_vectors(W, BlockLDL.diagonal(weights), book)
    for row, unit, found in zip(W[0], rounded.outer[0], loss[0], strict=True):
        groups = zip(row.split(book.group), weights[0].split(book.group), strict=True)
        assert found == pytest.approx(float(sum(searched(book, *group, unit) for group in groups)), rel=1e-3)


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_feedback_and_descents_lower_the_loss_that_is_reported(kind):
    torch.manual_seed(0)
    codec, W = ggml_codec(kind), torch.randn(2, 40, 512)
    x = torch.randn(2, 1500, 512) @ (torch.randn(512, 512) * torch.arange(1, 513)[:, None] ** -0.6)
    H = regularize(x.mT @ x, torch.tensor([10**6, 10**6]))
    metric, losses = BlockLDL.of(H, codec.group, vector_dim=codec.vector_dim), []
    for own, descents in ((BlockLDL.diagonal(H.diagonal(dim1=1, dim2=2)), 0), (metric, 0), (metric, 4)):
        rounded, reported = solve_vectors(W, own, codec.book, descents)
        E = W - rounded.decode()
        losses.append((E @ H * E).sum(-1))
        assert own is not metric or torch.allclose(reported, losses[-1], rtol=2e-3)
    plain, fed_back, descended = losses
    assert fed_back.sum() < 0.6 * plain.sum()
    assert (descended <= 1.0001 * fed_back).all() and descended.sum() < 0.98 * fed_back.sum()


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_a_row_does_not_depend_on_its_neighbours(kind):
    torch.manual_seed(0)
    book, W, metric = ggml_codec(kind).book, torch.randn(1, 70, 256), BlockLDL.diagonal(torch.rand(1, 256))
    whole, part = (solve_vectors(own, metric, book)[0].decode() for own in (W, W[:, 37:41]))
    assert whole[:, 37:41].equal(part)
