import pytest
import slow
import torch

from bitwright.codecs.ggml import ggml_codec
from bitwright.codecs.scalar import Mxfp4, Scalar, Ternary
from bitwright.solver.basis import Basis, hadamard, random_signs
from bitwright.solver.hessian import DAMPING, FLATTENING, BlockLDL, factor, regularize
from bitwright.solver.placement import cuda_failure, solver_device
from bitwright.solver.rows import row_metric, solve_rows
from bitwright.solver.solver import solve

GRIDS = {
    "symmetric": Scalar(4, 32, torch.float16, zero_point=8),
    "ternary": Ternary(2, 32, torch.float16),
    "codebook": Scalar(2, 32, torch.float16, (-127.0, -38.0, 38.0, 127.0), zero_point=0),
    "mxfp4": Mxfp4(),
    "affine": Scalar(3, 32, torch.bfloat16),
}


def problem(matrices=3, rows=20, columns=96, tokens=400, seed=0):
    torch.manual_seed(seed)
    mixing = torch.randn(matrices, columns, columns) * torch.rand(matrices, 1, columns).add(0.2)
    x = torch.randn(matrices, tokens, columns) @ mixing
    return torch.randn(matrices, rows, columns), regularize(x.mT @ x, torch.full((matrices,), tokens))


def loss(W, H, rounded):
    E = (W - rounded.decode()).double()
    return ((E @ H.double()) * E).sum(-1)


def plain(W, grid):
    return solve(W, BlockLDL.diagonal(torch.ones(len(W), W.shape[2])), grid)[0]


@pytest.mark.parametrize("descents", [0, 2])
@pytest.mark.parametrize(
    "grid",
    [*(Scalar(bits, 32, torch.bfloat16) for bits in (2, 3, 4, 6)), GRIDS["symmetric"], GRIDS["codebook"]],
    ids=lambda grid: f"{type(grid).__name__}{grid.bits}",
)
def test_the_solver_equals_a_slow_one(grid, descents):
    """Rows may part at a tie, after which they differ throughout. There are two panels, the second one short."""
    W, H = problem(matrices=2, rows=40, columns=160)
    metric = BlockLDL.of(H, 32)
    expected = torch.stack([slow.solve(*matrix, grid, descents) for matrix in zip(W, H, metric.order, strict=True)])
    same = (solve(W, metric, grid, descents)[0].decode() - expected).abs().amax(-1) < 1e-5
    assert same.float().mean() > 0.95


def test_pivots_price_a_column_after_feedback():
    _, H = problem(matrices=1)
    metric = factor(H)
    order = metric.order[0].tolist()
    expected = [1 / torch.linalg.inv(H[0].double()[order[i:]][:, order[i:]])[0, 0] for i in range(len(order))]
    torch.testing.assert_close(metric.pivots[0, order], torch.stack(expected).float(), rtol=1e-3, atol=0)


def test_each_step_lowers_the_loss_that_is_reported():
    W, H = problem(tokens=1600)
    grid, metric = Scalar(3, 32, torch.bfloat16), BlockLDL.of(H, 32)
    (_, swept), (solved, reported) = (solve(W, metric, grid, descents) for descents in (0, 2))
    torch.testing.assert_close(reported.double(), loss(W, H, solved), rtol=1e-3, atol=0)
    assert swept.sum() < 0.8 * loss(W, H, plain(W, grid)).sum()
    assert (reported <= swept * 1.0001).all() and reported.sum() < swept.sum()


def test_a_row_does_not_depend_on_its_batch():
    W, H = problem(matrices=3, rows=3000, columns=64)
    grid = Scalar(4, 32, torch.float16)
    alone, _ = solve(W[1:2, 7:100], BlockLDL.of(H[1:2], 32), grid, 1, 8)
    assert solve(W, BlockLDL.of(H, 32), grid, 1, 8)[0].codes[1:2, 7:100].equal(alone.codes)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_search_beats_the_plain_range(bits):
    W, _ = problem()
    grid, weights = Scalar(bits, 32, torch.float32), torch.rand(3, 96) ** 4
    groups = W.unflatten(-1, (-1, 32))
    low, high = groups.aminmax(dim=-1, keepdim=True)
    step = (high - low) / grid.top
    errors = (((groups - low) / step).round() * step + low - groups).flatten(-2)
    rounded, reported = solve(W, BlockLDL.diagonal(weights), grid)
    torch.testing.assert_close(reported.double(), loss(W, weights.diag_embed(), rounded), rtol=1e-3, atol=0)
    assert reported.sum() < 0.8 * (errors.square() * weights[:, None]).sum()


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
    x, W = spoil(torch.randn(500, 64)), torch.randn(1, 16, 64)
    metric = BlockLDL.of(regularize((x.T @ x)[None], torch.tensor([len(x)])), 32)
    rounded, _ = solve(W, metric, Scalar(4, 32, torch.bfloat16))
    assert not metric.failed.any()
    assert (rounded.decode() - W).norm() < 0.15 * W.norm()


def test_an_indefinite_hessian_falls_back_alone():
    W, H = problem(matrices=2)
    H[1, 0, 1] = H[1, 1, 0] = 100.0
    metric = BlockLDL.of(H, 32)
    assert metric.failed.tolist() == [False, True]
    assert not metric.inner_feedback[1].any() and metric.inner_feedback[0].any()
    assert (solve(W, metric, Scalar(4, 32, torch.float32))[0].decode() - W).norm() < 0.15 * W.norm()


def test_regularizing_shrinks_by_the_tokens_seen():
    H = torch.tensor([[[3.0, 1.0], [1.0, 1.0]]])
    pull = 0.5 * 0.25 * FLATTENING
    expected = torch.tensor([[[1.5 - pull + DAMPING, 0.5 * 0.75], [0.5 * 0.75, 0.5 + pull + DAMPING]]])
    torch.testing.assert_close(regularize(H, torch.tensor([12])), expected)
    torch.testing.assert_close(regularize(0 * H, torch.tensor([0]))[0], (FLATTENING + DAMPING) * torch.eye(2))
    assert regularize(0 * H, torch.tensor([0]), pooled=H[0])[0, 0, 1] == pytest.approx(0.5 * 0.7)


@pytest.mark.parametrize(("shrink_more", "kept"), [(True, 0.75), (False, 0.88)])
def test_many_tokens_still_shrink_and_more_so_on_request(shrink_more, kept):
    H = torch.tensor([[[3.0, 1.0], [1.0, 1.0]]])
    assert regularize(H, torch.tensor([10**6]), shrink_more=shrink_more)[0, 0, 1] == pytest.approx(0.5 * kept)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("feedback", [False, True])
def test_degenerate_groups(dtype, bits, feedback):
    _, H = problem(matrices=1, columns=32)
    W = torch.stack([torch.zeros(32), torch.full((32,), -0.375), 1e-9 * torch.randn(32), torch.rand(32) + 5])[None]
    metric = BlockLDL.of(H, 32) if feedback else BlockLDL.diagonal(torch.ones(1, 32))
    rounded, losses = solve(W, metric, Scalar(bits, 32, dtype))
    found = rounded.decode()[0]
    assert rounded.scales.isfinite().all() and losses.isfinite().all()
    assert found[:2].equal(W[0, :2])
    if dtype == torch.float16:  # its smallest step is 6e-8
        assert not found[2].any()
    else:
        judge = H[0] if feedback else torch.eye(32)
        error = found[2] - W[0, 2]
        assert error @ judge @ error < 4 * 4.0**-bits * W[0, 2].square().sum()
    assert (found[3] - W[0, 3]).abs().mean() < 2.0**-bits


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_every_grid_gives_values_that_it_can_store(grid):
    W, H = problem()
    W[0, 0], W[0, 1], W[0, 2] = 0, 0.375, 1e-9 * W[0, 2]
    nearest = plain(W, grid)
    solved, reported = solve(W, BlockLDL.of(H, 32), grid, descents=1)
    torch.testing.assert_close(reported.double(), loss(W, H, solved), rtol=1e-3, atol=1e-12)
    assert grid.holds(solved) and reported.sum() < 0.85 * loss(W, H, nearest).sum()
    assert not solved.decode()[0, 0].any() and (solved.decode()[0, 1] - 0.375).abs().max() < 1e-3


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
@pytest.mark.parametrize("name", [*GRIDS, "Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "Q8_0"])
@pytest.mark.parametrize("feedback", [False, True])
def test_cuda_rounds_as_the_cpu_does(name, feedback):
    W, H = problem(rows=300, columns=256)
    W[0, 0], W[0, 1], W[0, 2] = 0, 0.375, 1e-9 * W[0, 2]
    grid = GRIDS.get(name) or ggml_codec(name)

    def on(device):
        there = H.to(device)
        metric = BlockLDL.of(there, grid.group) if feedback else BlockLDL.diagonal(there.diagonal(0, 1, 2))
        rounded, reported = solve(W.to(device), metric, grid, 1, 8)
        return rounded.map(torch.Tensor.cpu), float(reported.sum())

    assert solver_device(torch.device("cuda")).type == "cuda"
    (expected, least), (found, reported) = on("cpu"), on("cuda")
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
    W[0, 0], W[0, 1], W[0, 2] = 0, 0.375, 1e-9 * W[0, 2]
    metric = BlockLDL.of(H, 32)
    (first, before), (tried, after) = (solve(W, metric, grid, trials=trials) for trials in (0, 25))
    assert grid.holds(first) and grid.holds(tried) and not tried.decode()[0, 0].any()
    torch.testing.assert_close(after.double(), loss(W, H, tried), rtol=1e-3, atol=1e-12)
    assert after.sum() < (1.001 if isinstance(grid, Mxfp4) else 0.98) * before.sum()


def test_feedback_along_rows_lowers_the_two_sided_loss_by_its_discount():
    W, H = problem(matrices=2, rows=400)
    g = torch.randn(4000, 40) @ torch.randn(40, 400) + torch.randn(4000, 400)
    G, grid, metric = (g.T @ g)[None], Scalar(4, 32, torch.float16), BlockLDL.of(H, 32)
    rows, judge = row_metric(G, torch.tensor([4000])), regularize(G, torch.tensor([4000]))

    def two_sided(rounded):
        E = W - rounded.decode()
        return float((judge @ E @ H * E).sum())

    rounded, reported = solve_rows(W, [[rows]], lambda target: solve(target, metric, grid))
    assert two_sided(rounded) < 0.4 * two_sided(solve(W, metric, grid)[0])
    assert two_sided(rounded) == pytest.approx(float((reported * rows.discount * judge[0].diagonal()).sum()), rel=0.1)
