import pytest
import torch

from bitwright.rounding.affine import AffineGrid
from bitwright.rounding.basis import Basis, hadamard, random_signs
from bitwright.rounding.columns import Columns
from bitwright.rounding.grid import Rounded
from bitwright.rounding.groups import GroupMetric, sweep_groups
from bitwright.rounding.hessian import DAMPING, FLATTENING, diagonal_metric, factor, regularize
from bitwright.rounding.refit import refit
from bitwright.rounding.rows import row_metric, solve_rows
from bitwright.rounding.scaled import E2M1, PowerGrid, ScaledGrid, TernaryGrid
from bitwright.rounding.solver import descend, round_to_nearest, solve, sweep


def problem(matrices=3, rows=20, columns=96, tokens=400, seed=0):
    torch.manual_seed(seed)
    mixing = torch.randn(matrices, columns, columns) * torch.rand(matrices, 1, columns).add(0.2)
    x = torch.randn(matrices, tokens, columns) @ mixing
    return torch.randn(matrices, rows, columns), regularize(x.mT @ x, torch.full((matrices,), tokens))


def loss(W, H, rounded):
    E = (W - rounded.decode()).double()
    return ((E @ H.double()) * E).sum(-1)


def slow_gptq(W, H, scales, biases, grid, order=None):
    """Optimal brain quantization as first written: a fresh inverse for every column."""
    W, H, codes = W.double().clone(), H.double(), torch.zeros(W.shape, dtype=torch.uint8)
    left = order or H.diagonal().argsort(descending=True).tolist()
    while left:
        column, inverse = left[0], torch.linalg.inv(H[left][:, left])
        scale, bias = scales[:, column // grid.group], biases[:, column // grid.group]
        code = ((W[:, column] - bias) / scale).round().clamp(0, grid.top)
        codes[:, column] = code.to(torch.uint8)
        W[:, left] -= torch.outer(W[:, column] - (code * scale + bias), inverse[0] / inverse[0, 0])
        left.pop(0)
    return codes


@pytest.mark.parametrize("bits", [2, 3, 4, 6])
def test_sweep_equals_slow_gptq(bits):
    W, H = problem()
    grid, metric = AffineGrid(bits, 32, torch.bfloat16), factor(H)
    scales, biases = grid.search(W, metric.pivots)
    expected = torch.stack([slow_gptq(*matrix, grid) for matrix in zip(W, H, scales, biases, strict=True)])
    assert sweep(W, metric, scales, biases, grid).codes.equal(expected)


def test_pivots_price_a_column_after_feedback():
    _, H = problem(matrices=1)
    metric = factor(H)
    order = metric.order[0].tolist()
    expected = [1 / torch.linalg.inv(H[0].double()[order[i:]][:, order[i:]])[0, 0] for i in range(len(order))]
    torch.testing.assert_close(metric.pivots[0, order], torch.stack(expected).float(), rtol=1e-3, atol=0)


def test_descent_equals_trying_every_code_of_every_column():
    W, H = problem(matrices=2, rows=4, columns=64)
    grid = AffineGrid(2, 32, torch.float32)
    start = round_to_nearest(W, *grid.search(W, torch.ones(2, 64)), grid)
    codes = start.codes.clone()
    for column in range(64):
        tried = []
        for code in range(4):
            codes[..., column] = code
            tried.append(loss(W, H, Rounded(codes, start.scales, start.biases)))
        codes[..., column] = torch.stack(tried).argmin(0).to(torch.uint8)
    assert descend(W, H, start, grid).codes.equal(codes)


def test_refit_converges_to_least_squares():
    W, H = problem(matrices=1, rows=3)
    grid = AffineGrid(3, 32, torch.float32)
    rounded = round_to_nearest(W, *grid.search(W, torch.ones(1, 96)), grid)
    for _ in range(30):
        rounded, _ = refit(W, H, rounded, grid)
    member = torch.eye(3).repeat_interleave(32, 0).double()
    for row in range(3):
        A = torch.cat([member * rounded.codes[0, row, :, None], member], 1)
        best = torch.linalg.solve(A.T @ H[0].double() @ A, A.T @ H[0].double() @ W[0, row].double()).float()
        torch.testing.assert_close(torch.cat([rounded.scales[0, row], rounded.biases[0, row]]), best, atol=1e-3, rtol=0)


def test_each_step_lowers_the_loss_that_is_reported():
    W, H = problem(tokens=1600)
    grid, metric = AffineGrid(3, 32, torch.bfloat16), factor(H)
    grids = grid.search(W, metric.pivots)
    nearest, swept = loss(W, H, round_to_nearest(W, *grids, grid)), loss(W, H, sweep(W, metric, *grids, grid))
    solved, reported = solve(W, metric, grid)
    _, longer = solve(W, metric, grid, descents=2)
    torch.testing.assert_close(reported.double(), loss(W, H, solved), rtol=1e-3, atol=0)
    assert swept.sum() < 0.8 * nearest.sum()
    assert (reported <= swept * 1.0001).all() and reported.sum() < swept.sum()
    assert (longer <= reported * 1.0001).all() and longer.sum() < reported.sum()
    assert solved.scales.bfloat16().float().equal(solved.scales)


def test_threads_and_batches_do_not_change_the_sweep():
    W, H = problem(matrices=3, rows=3000, columns=64)
    grid, metric = AffineGrid(4, 32, torch.float16), factor(H)
    scales, biases = grid.search(W, metric.pivots)
    alone = sweep(W[1:2, :100], factor(H[1:2]), scales[1:2, :100], biases[1:2, :100], grid)
    assert (sweep(W, metric, scales, biases, grid).codes[1:2, :100] != alone.codes).float().mean() < 1e-3


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_search_beats_the_plain_range(bits):
    W, _ = problem()
    grid, weights = AffineGrid(bits, 32, torch.float32), torch.rand(3, 96) ** 4
    low, high = W.unflatten(-1, (-1, 32)).aminmax(dim=-1)
    plain = loss(W, weights.diag_embed(), round_to_nearest(W, (high - low) / grid.top, low, grid)).sum()
    assert solve(W, diagonal_metric(weights), grid)[1].sum() < 0.8 * plain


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
    metric = factor(regularize((x.T @ x)[None], torch.tensor([len(x)])))
    rounded, _ = solve(W, metric, AffineGrid(4, 32, torch.bfloat16))
    assert not metric.failed.any()
    assert (rounded.decode() - W).norm() < 0.15 * W.norm()


def test_an_indefinite_hessian_falls_back_alone():
    W, H = problem(matrices=2)
    H[1, 0, 1] = H[1, 1, 0] = 100.0
    metric = factor(H)
    assert metric.failed.tolist() == [False, True]
    assert not metric.feedback[1].any() and metric.feedback[0].any()
    assert (solve(W, metric, AffineGrid(4, 32, torch.float32))[0].decode() - W).norm() < 0.15 * W.norm()


def test_regularizing_shrinks_by_the_tokens_seen():
    H = torch.tensor([[[3.0, 1.0], [1.0, 1.0]]])
    pull = 0.5 * 0.25 * FLATTENING
    expected = torch.tensor([[[1.5 - pull + DAMPING, 0.5 * 0.75], [0.5 * 0.75, 0.5 + pull + DAMPING]]])
    torch.testing.assert_close(regularize(H, torch.tensor([12])), expected)
    torch.testing.assert_close(regularize(0 * H, torch.tensor([0]))[0], (FLATTENING + DAMPING) * torch.eye(2))
    assert regularize(0 * H, torch.tensor([0]), pooled=H[0])[0, 0, 1] == pytest.approx(0.5 * 0.7)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("feedback", [False, True])
def test_degenerate_groups(dtype, bits, feedback):
    _, H = problem(matrices=1, columns=32)
    W = torch.stack([torch.zeros(32), torch.full((32,), -0.375), 1e-9 * torch.randn(32), torch.rand(32) + 5])[None]
    metric = factor(H) if feedback else diagonal_metric(torch.ones(1, 32))
    rounded, losses = solve(W, metric, AffineGrid(bits, 32, dtype))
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


GRIDS = {
    "symmetric": ScaledGrid(4, 32, torch.float16, zero=8),
    "ternary": TernaryGrid(2, 32, torch.float16),
    "codebook": ScaledGrid(2, 32, torch.float16, (-127.0, -38.0, 38.0, 127.0)),
    "mxfp4": PowerGrid(4, 32, torch.float32, E2M1),
    "affine": AffineGrid(3, 32, torch.bfloat16),
}


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_every_grid_gives_values_that_it_can_store(grid):
    W, H = problem()
    W[0, 0], W[0, 1], W[0, 2] = 0, 0.375, 1e-9 * W[0, 2]
    nearest = round_to_nearest(W, *grid.search(W, torch.ones(3, 96)), grid)
    solved, reported = solve(W, factor(H), grid, descents=1)
    torch.testing.assert_close(reported.double(), loss(W, H, solved), rtol=1e-3, atol=1e-12)
    assert grid.holds(solved) and reported.sum() < 0.85 * loss(W, H, nearest).sum()
    assert not solved.decode()[0, 0].any() and (solved.decode()[0, 1] - 0.375).abs().max() < 1e-3


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_the_loop_for_other_devices_equals_the_compiled_one(grid, monkeypatch):
    W, H = problem()
    compiled, _ = solve(W, factor(H), grid, descents=1)
    monkeypatch.setattr(Columns, "round_block", Columns.round_block_in_torch)
    assert solve(W, factor(H), grid, descents=1)[0].codes.equal(compiled.codes)


def test_an_error_costs_the_same_in_a_rotated_basis():
    E, H = problem()
    basis = Basis(torch.rand(3, 1, 96) + 0.5, random_signs(32)[:, None] * hadamard(32))
    rotated = basis.forward(E)
    torch.testing.assert_close((rotated @ basis.hessian(H) * rotated).sum(-1), (E @ H * E).sum(-1))
    torch.testing.assert_close(basis.backward(rotated), E)


def slow_groups(W, H, order, grid):
    """Before each group, move all the columns that are left to their least-squares optimum, and start afresh."""
    found, H64, done = torch.zeros_like(W), H.double(), 0
    for own in order.split(grid.group):
        past, left = order[:done], order[done:]
        inverse = torch.linalg.inv(H64[left][:, left])
        target = (W[:, left] + (W - found)[:, past].double() @ H64[past][:, left] @ inverse)[:, : grid.group].float()
        within = torch.linalg.inv(inverse[: grid.group, : grid.group]).float()
        pivots = torch.stack([1 / torch.linalg.inv(within.double()[i:, i:])[0, 0] for i in range(grid.group)]).float()
        scale, bias = grid.search(target[None], pivots[None])
        codes = slow_gptq(target, within, scale[0], bias[0], grid, list(range(grid.group)))
        found[:, own] = refit(target[None], within[None], Rounded(codes[None], scale, bias), grid)[0].decode()[0]
        done += grid.group
    return found


def test_the_sweep_by_groups_equals_a_slow_one():
    W, H = problem()
    grid, metric = AffineGrid(3, 32, torch.float32), GroupMetric.of(factor(H, 32), 32)
    expected = torch.stack([slow_groups(*matrix, grid) for matrix in zip(W, H, metric.order, strict=True)])
    torch.testing.assert_close(sweep_groups(W, metric, grid, 0).decode(), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("grid", GRIDS.values(), ids=GRIDS)
def test_trying_more_grids_lowers_the_loss_and_stays_storable(grid):
    W, H = problem(rows=200)
    W[0, 0], W[0, 1], W[0, 2] = 0, 0.375, 1e-9 * W[0, 2]
    metric = GroupMetric.of(factor(H, 32), 32)
    (plain, before), (tried, after) = (solve(W, metric, grid, trials=trials) for trials in (0, 25))
    assert grid.holds(plain) and grid.holds(tried) and not tried.decode()[0, 0].any()
    torch.testing.assert_close(after.double(), loss(W, H, tried), rtol=1e-3, atol=1e-12)
    assert after.sum() < (1.001 if isinstance(grid, PowerGrid) else 0.98) * before.sum()


def test_feedback_along_rows_lowers_the_two_sided_loss_by_its_discount():
    W, H = problem(matrices=2, rows=400)
    g = torch.randn(4000, 40) @ torch.randn(40, 400) + torch.randn(4000, 400)
    G, grid, metric = (g.T @ g)[None], AffineGrid(4, 32, torch.float16), factor(H)
    rows, judge = row_metric(G, torch.tensor([4000])), regularize(G, torch.tensor([4000]), least=0.1)

    def two_sided(rounded):
        E = W - rounded.decode()
        return float((judge @ E @ H * E).sum())

    rounded, reported = solve_rows(W, rows, lambda target: solve(target, metric, grid))
    assert two_sided(rounded) < 0.4 * two_sided(solve(W, metric, grid)[0])
    assert two_sided(rounded) == pytest.approx(float((reported * rows.discount * judge[0].diagonal()).sum()), rel=0.1)
