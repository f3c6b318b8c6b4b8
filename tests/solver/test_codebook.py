"""The codebook solver, beside a search of every codeword."""

import pytest
import torch

from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scheme import CODEBOOKS
from bitwright.measure.hessians import regularize
from bitwright.solver.codebook import gptq_codebook
from bitwright.solver.hessian import BlockLDL


def least_loss(book, w, weights, super_scale):
    """Return the least loss of one group, over all scales, deltas and codewords."""
    vectors = w.view(-1, 8)
    weights = weights.view(-1, 8)
    if book.signed:
        has_wrong_parity = ((vectors < 0).sum(1, keepdim=True) % 2 == 1) & book.even_signs
        cheapest = torch.arange(8) == (vectors.abs() * weights).argmin(1, keepdim=True)
        vectors = vectors.abs() * torch.where(has_wrong_parity & cheapest, -1, 1)
    vectors = vectors.reshape(-1, 1, book.codewords.shape[1])
    weights = weights.reshape_as(vectors)

    losses = []
    for s in range(book.max_scale_code + 1):
        choices = [super_scale * (2 * s + 1) * (book.codewords + delta) for delta in (book.delta, -book.delta)]
        by_delta = torch.stack([((vectors - words).square() * weights).sum(-1).amin(1) for words in choices])
        if book.delta_columns == book.group:
            losses.append(by_delta.sum(1).min())
        else:
            losses.append(by_delta.amin(0).sum())
    return min(losses)


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_each_group_gets_its_best_scale_and_codewords(kind):
    torch.manual_seed(0)
    book = ggml_codec(kind).book
    W = torch.randn(1, 3, 256) * torch.rand(256)
    weights = torch.rand(1, 256) + 0.1
    quantized, loss = gptq_codebook(W, BlockLDL.diagonal(weights), book)
    for row, super_scale, found in zip(W[0], quantized.outer[0], loss[0], strict=True):
        groups = zip(row.split(book.group), weights[0].split(book.group), strict=True)
        assert found == pytest.approx(float(sum(least_loss(book, *group, super_scale) for group in groups)), rel=1e-3)


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_feedback_and_descents_lower_the_loss_that_is_reported(kind):
    torch.manual_seed(0)
    codec = ggml_codec(kind)
    W = torch.randn(2, 40, 512)
    x = torch.randn(2, 1500, 512) @ (torch.randn(512, 512) * torch.arange(1, 513)[:, None] ** -0.6)
    H = regularize(x.mT @ x, torch.tensor([10**6, 10**6]))

    def true_loss(ldl, descents):
        quantized, reported = gptq_codebook(W, ldl, codec.book, descents)
        E = W - quantized.decode()
        loss = (E @ H * E).sum(-1)
        if ldl.forward:
            assert torch.allclose(reported, loss, rtol=2e-3)
        return loss

    ldl = BlockLDL.of(H, codec.group, vector_dim=codec.vector_dim)
    nearest = true_loss(BlockLDL.diagonal(H.diagonal(dim1=1, dim2=2)), descents=0)
    fed_back = true_loss(ldl, descents=0)
    descended = true_loss(ldl, descents=4)
    assert fed_back.sum() < 0.6 * nearest.sum()
    assert (descended <= 1.0001 * fed_back).all()
    assert descended.sum() < 0.98 * fed_back.sum()


@pytest.mark.parametrize("kind", CODEBOOKS)
def test_a_row_does_not_depend_on_its_neighbours(kind):
    torch.manual_seed(0)
    book = ggml_codec(kind).book
    W = torch.randn(1, 70, 256)
    ldl = BlockLDL.diagonal(torch.rand(1, 256))
    whole, _ = gptq_codebook(W, ldl, book)
    part, _ = gptq_codebook(W[:, 37:41], ldl, book)
    assert whole.decode()[:, 37:41].equal(part.decode())


@pytest.mark.device
@pytest.mark.parametrize("kind", CODEBOOKS)
def test_cuda_loses_what_the_cpu_does(kind):
    torch.manual_seed(0)
    codec = ggml_codec(kind)
    W, x = torch.randn(2, 1, 300, 256)
    H = regularize(x.mT @ x, torch.tensor([10**6]))
    ldls = (BlockLDL.of(H, codec.group, torch.device(device), codec.vector_dim) for device in ("cpu", "cuda"))
    expected, found = (float(gptq_codebook(W, ldl, codec.book, descents=1)[1].sum()) for ldl in ldls)
    assert found == pytest.approx(expected, rel=0.01)
