"""GPTQ on scalar grids, beside the slow reference in tests/slow.py."""

import pytest
import slow
import torch

from bitwright.backend.device import Backend
from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scalar import Mxfp4, Scalar, Ternary
from bitwright.measure.hessians import regularize
from bitwright.solver import hessian
from bitwright.solver.basis import Basis, hadamard, random_signs
from bitwright.solver.gptq import gptq, quantize_row_blocks
from bitwright.solver.hessian import BlockLDL, OutputLDL, factor
from bitwright.solver.placement import cuda_failure, solver_device

GRIDS = {
    "symmetric": Scalar(4, 32, torch.float16, zero_point=8),
    "ternary": Ternary(2, 32, torch.float16),
    "codebook": Scalar(2, 32, torch.float16, (-127.0, -38.0, 38.0, 127.0), zero_point=0),
    "mxfp4": Mxfp4(),
    "affine": Scalar(3, 32, torch.bfloat16),
}


def problem(matrices=3, rows=20, columns=96, tokens=400, seed=0):
    """Return random weights, and the regularized Hessians of correlated inputs."""
    torch.manual_seed(seed)
    mixing = torch.randn(matrices, columns, columns) * torch.rand(matrices, 1, columns).add(0.2)
    x = torch.randn(matrices, tokens, columns) @ mixing
    return torch.randn(matrices, rows, columns), regularize(x.mT @ x, torch.full((matrices,), tokens))


def loss(W, H, quantized):
    """Return each row's e H eᵀ, in float64."""
    E = (W - quantized.decode()).double()
    return ((E @ H.double()) * E).sum(-1)


def round_to_nearest(W, grid):
    return gptq(W, BlockLDL.diagonal(torch.ones(len(W), W.shape[2])), grid)[0]


@pytest.mark.parametrize("descents", [0, 2])
@pytest.mark.parametrize(
    "grid",
    [*(Scalar(bits, 32, torch.bfloat16) for bits in (2, 3, 4, 6)), GRIDS["symmetric"], GRIDS["codebook"]],
    ids=lambda grid: f"{type(grid).__name__}{grid.bits}",
)
def test_the_solver_equals_a_slow_one(grid, descents):
    """Rows may part at a tie, after which they differ throughout. There are two blocks, the second one short."""
    W, H = problem(matrices=2, rows=40, columns=160)
    ldl = BlockLDL.of(H, 32)
    expected = torch.stack([slow.solve(*matrix, grid, descents) for matrix in zip(W, H, ldl.order, strict=True)])
    same = (gptq(W, ldl, grid, descents)[0].decode() - expected).abs().amax(-1) < 1e-5
    assert same.float().mean() > 0.95


def test_pivots_are_the_losses_of_unit_errors_after_feedback():
    _, H = problem(matrices=1)
    ldl = factor(H)
    order = ldl.order[0].tolist()
    expected = [1 / torch.linalg.inv(H[0].double()[order[i:]][:, order[i:]])[0, 0] for i in range(len(order))]
    torch.testing.assert_close(ldl.pivots[0, order], torch.stack(expected).float(), rtol=1e-3, atol=0)


def test_the_factors_multiply_to_the_hessian_and_give_gptqs_cholesky_factor():
    """These are the identities in the table at the top of solver/gptq.py."""
    _, H = problem(matrices=1)
    ldl = factor(H, group=32)
    order = ldl.order[0]
    ordered = H[0, order][:, order].double()
    L = (ldl.feedback[0] + torch.eye(len(order))).double()
    d = ldl.pivots[0, order].double()
    torch.testing.assert_close(L.T @ d.diag() @ L, ordered, rtol=0, atol=1e-4)
    C = torch.linalg.cholesky(ordered.inverse(), upper=True)
    torch.testing.assert_close(d.rsqrt().diag() @ L.inverse().T, C, rtol=0, atol=1e-4)


def test_each_step_lowers_the_loss_that_is_reported():
    W, H = problem(tokens=1600)
    grid = Scalar(3, 32, torch.bfloat16)
    ldl = BlockLDL.of(H, 32)
    _, swept = gptq(W, ldl, grid)
    solved, reported = gptq(W, ldl, grid, descents=2)
    torch.testing.assert_close(reported.double(), loss(W, H, solved), rtol=1e-3, atol=0)
    assert swept.sum() < 0.8 * loss(W, H, round_to_nearest(W, grid)).sum()
    assert (reported <= swept * 1.0001).all() and reported.sum() < swept.sum()


def test_feedback_in_bfloat16_loses_no_more():
    W, H = problem(matrices=2, rows=200, columns=384, tokens=4000)
    grid = Scalar(3, 32, torch.bfloat16)
    narrow = Backend().at(torch.bfloat16).precision
    exact, _ = gptq(W, BlockLDL.of(H, 32), grid, descents=1)
    found, reported = gptq(W, BlockLDL.of(H, 32, precision=narrow), grid, descents=1)
    assert not found.codes.equal(exact.codes)
    assert float(loss(W, H, found).sum()) == pytest.approx(float(loss(W, H, exact).sum()), rel=0.005)
    assert float(reported.sum()) == pytest.approx(float(loss(W, H, found).sum()), rel=0.005)


def test_only_a_well_conditioned_hessian_is_factored_in_bfloat16(monkeypatch):
    monkeypatch.setattr(hessian, "_LEAST_NARROWED_COLUMNS", 0)
    monkeypatch.setattr(hessian, "_CHOLESKY_PANEL", 256)
    narrow = Backend().at(torch.bfloat16).precision
    _, H = problem(matrices=1, columns=600, tokens=4000)
    exact, found = factor(H).pivots, factor(H, 1, narrow).pivots
    assert not found.equal(exact) and found.allclose(exact, rtol=0.02)
    with_massive_channel = H + 1000  # This is how a rotation spreads one.
    assert factor(with_massive_channel, 1, narrow).pivots.equal(factor(with_massive_channel).pivots)


def test_a_row_does_not_depend_on_its_batch():
    W, H = problem(matrices=3, rows=3000, columns=64)
    grid = Scalar(4, 32, torch.float16)
    alone, _ = gptq(W[1:2, 7:100], BlockLDL.of(H[1:2], 32), grid, 1, 8)
    assert gptq(W, BlockLDL.of(H, 32), grid, 1, 8)[0].codes[1:2, 7:100].equal(alone.codes)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_search_beats_the_min_max_grid(bits):
    W, _ = problem()
    grid = Scalar(bits, 32, torch.float32)
    weights = torch.rand(3, 96) ** 4
    groups = W.unflatten(-1, (-1, 32))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / grid.maxq
    errors = (((groups - low) / step).round() * step + low - groups).flatten(-2)
    quantized, reported = gptq(W, BlockLDL.diagonal(weights), grid)
    torch.testing.assert_close(reported.double(), loss(W, weights.diag_embed(), quantized), rtol=1e-3, atol=0)
    assert reported.sum() < 0.8 * (errors.square() * weights[:, None]).sum()


def add_degenerate_rows(W):
    """Make the first three rows zero, constant and tiny."""
    W[0, 0] = 0
    W[0, 1] = 0.375
    W[0, 2] *= 1e-9


def few_tokens(x):
    return x[:5]


def equal_channels(x):
    return x[:, [0, 0, *range(2, 64)]]


def huge_channel(x):
    return x * torch.tensor([1e4] + [1.0] * 63)


def no_tokens(x):
    return x[:0]


def tiny_gradients(x):
    return x * 1e-15


@pytest.mark.parametrize("spoil", [few_tokens, equal_channels, huge_channel, no_tokens, tiny_gradients])
def test_singular_hessians_still_give_close_weights(spoil):
    torch.manual_seed(0)
    x = spoil(torch.randn(500, 64))
    W = torch.randn(1, 16, 64)
    ldl = BlockLDL.of(regularize((x.T @ x)[None], torch.tensor([len(x)])), 32)
    quantized, _ = gptq(W, ldl, Scalar(4, 32, torch.bfloat16))
    assert not ldl.failed.any()
    assert (quantized.decode() - W).norm() < 0.15 * W.norm()


def test_an_indefinite_hessian_falls_back_alone():
    W, H = problem(matrices=2)
    H[1, 0, 1] = H[1, 1, 0] = 100.0
    ldl = BlockLDL.of(H, 32)
    assert ldl.failed.tolist() == [False, True]
    assert not ldl.inner_feedback[1].any() and ldl.inner_feedback[0].any()
    assert (gptq(W, ldl, Scalar(4, 32, torch.float32))[0].decode() - W).norm() < 0.15 * W.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("feedback", [False, True])
def test_degenerate_groups(dtype, bits, feedback):
    _, H = problem(matrices=1, columns=32)
    W = torch.stack([torch.zeros(32), torch.full((32,), -0.375), 1e-9 * torch.randn(32), torch.rand(32) + 5])[None]
    ldl = BlockLDL.of(H, 32) if feedback else BlockLDL.diagonal(torch.ones(1, 32))
    quantized, losses = gptq(W, ldl, Scalar(bits, 32, dtype))
    found = quantized.decode()[0]
    assert quantized.scales.isfinite().all() and losses.isfinite().all()
    assert found[:2].equal(W[0, :2])
    if dtype == torch.float16:  # its smallest step is 6e-8
        assert not found[2].any()
    else:
        loss_matrix = H[0] if feedback else torch.eye(32)
        error = found[2] - W[0, 2]
        assert error @ loss_matrix @ error < 4 * 4.0**-bits * W[0, 2].square().sum()
    assert (found[3] - W[0, 3]).abs().mean() < 2.0**-bits


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_every_grid_gives_values_that_it_can_store(grid):
    W, H = problem()
    add_degenerate_rows(W)
    nearest = round_to_nearest(W, grid)
    solved, reported = gptq(W, BlockLDL.of(H, 32), grid, descents=1)
    torch.testing.assert_close(reported.double(), loss(W, H, solved), rtol=1e-3, atol=1e-12)
    assert grid.holds(solved) and reported.sum() < 0.85 * loss(W, H, nearest).sum()
    assert not solved.decode()[0, 0].any() and (solved.decode()[0, 1] - 0.375).abs().max() < 1e-3


@pytest.mark.device
@pytest.mark.parametrize("name", [*GRIDS, "Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "Q8_0"])
@pytest.mark.parametrize("feedback", [False, True])
def test_cuda_rounds_as_the_cpu_does(name, feedback):
    W, H = problem(rows=300, columns=256)
    add_degenerate_rows(W)
    grid = GRIDS.get(name) or ggml_codec(name)

    def on(device):
        there = H.to(device)
        ldl = BlockLDL.of(there, grid.group) if feedback else BlockLDL.diagonal(there.diagonal(0, 1, 2))
        quantized, reported = gptq(W.to(device), ldl, grid, 1, 8)
        return quantized.map(torch.Tensor.cpu), float(reported.sum())

    assert solver_device(torch.device("cuda")).type == "cuda"
    expected, least = on("cpu")
    found, reported = on("cuda")
    assert reported == pytest.approx(least, rel=0.01) and (found.outer is not None or grid.holds(found))
    assert (found.decode() == expected.decode()).all(-1).float().mean() > 0.8


def test_a_gpu_that_cannot_run_the_kernel_leaves_rounding_to_the_cpu():
    absent = torch.device("cuda", torch.cuda.device_count())
    assert solver_device(absent).type == "cpu" and "Error" in cuda_failure(absent)
    assert cuda_failure(torch.device("cpu")) is None


def test_an_error_costs_the_same_in_a_rotated_basis():
    E, H = problem()
    basis = Basis(torch.rand(3, 1, 96) + 0.5, random_signs(32)[:, None] * hadamard(32))
    rotated = basis.forward(E)
    torch.testing.assert_close((rotated @ basis.hessian(H) * rotated).sum(-1), (E @ H * E).sum(-1))
    torch.testing.assert_close(basis.backward(rotated), E)


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_trying_more_grids_lowers_the_loss_and_stays_storable(grid):
    W, H = problem(rows=200, tokens=4000)
    add_degenerate_rows(W)
    ldl = BlockLDL.of(H, 32)
    first, before = gptq(W, ldl, grid)
    tried, after = gptq(W, ldl, grid, trials=25)
    assert grid.holds(first) and grid.holds(tried) and not tried.decode()[0, 0].any()
    torch.testing.assert_close(after.double(), loss(W, H, tried), rtol=1e-3, atol=1e-12)
    assert after.sum() < (1.001 if isinstance(grid, Mxfp4) else 0.98) * before.sum()


def test_feedback_along_rows_lowers_the_two_sided_loss_by_its_discount():
    W, H = problem(matrices=2, rows=400)
    g = torch.randn(4000, 40) @ torch.randn(40, 400) + torch.randn(4000, 400)
    G = regularize((g.T @ g)[None], torch.tensor([4000]))
    grid = Scalar(4, 32, torch.float16)
    ldl = BlockLDL.of(H, 32)
    rows = OutputLDL.of(G)

    def two_sided(quantized):
        E = W - quantized.decode()
        return float((G @ E @ H * E).sum())

    quantized, reported = quantize_row_blocks(W, [[rows]], lambda target: gptq(target, ldl, grid))
    assert two_sided(quantized) < 0.4 * two_sided(gptq(W, ldl, grid)[0])
    assert two_sided(quantized) == pytest.approx(float((reported * rows.discount * G[0].diagonal()).sum()), rel=0.1)
