"""Round a batch of matrices W so that the error e = W − Ŵ of each row has a small e H eᵀ.

Error feedback follows GPTQ (Frantar et al., arXiv 2210.17323). Rows are independent of each other throughout.
"""

import torch
from torch import Tensor

from bitwright.rounding.grid import Grid, Moments, Rounded, reciprocal
from bitwright.rounding.hessian import Metric

BLOCKS = (128, 16)  # errors reach later columns in nested blocks, so that most of the work is matmul
SEARCH_ELEMENTS = 1 << 18  # small enough for the search's many passes to stay in cache


def solve(W: Tensor, metric: Metric, grid: Grid) -> tuple[Rounded, Tensor]:
    """Search, sweep and refit W [matrices, rows, columns]. Also returns each row's e H eᵀ."""
    scales, biases = search(W, metric.pivots, grid)
    if metric.H is None:
        rounded = round_to_nearest(W, scales, biases, grid)
        return rounded, ((W - rounded.decode()).square_() * metric.pivots[:, None]).sum(-1)
    return refit(W, metric.H, sweep(W, metric, scales, biases, grid), grid)


def search(W: Tensor, weights: Tensor, grid: Grid) -> tuple[Tensor, Tensor]:
    """Scales and biases [matrices, rows, groups], under column weights [matrices, columns]."""
    matrices, rows, columns = W.shape
    groups = W.reshape(matrices, rows, -1, grid.group)
    weights = weights.reshape(matrices, 1, -1, grid.group)
    scales, biases = W.new_empty(groups.shape[:3]), W.new_empty(groups.shape[:3])
    row_step = max(1, SEARCH_ELEMENTS // columns)
    matrix_step = max(1, row_step // rows)
    for matrix in range(0, matrices, matrix_step):
        for row in range(0, rows, row_step):
            part = slice(matrix, matrix + matrix_step), slice(row, row + row_step)
            scales[part], biases[part] = grid.search(groups[part], weights[part[0]])
    return scales, biases


def round_to_nearest(W: Tensor, scales: Tensor, biases: Tensor, grid: Grid) -> Rounded:
    codes = grid.nearest(W.unflatten(-1, (-1, grid.group)), reciprocal(scales)[..., None], biases[..., None])
    return Rounded(codes.flatten(-2).to(torch.uint8), scales, biases)


def sweep(W: Tensor, metric: Metric, scales: Tensor, biases: Tensor, grid: Grid) -> Rounded:
    """Round column by column in activation order, each column taking up the errors of those before it."""
    feedback = metric.feedback
    assert feedback is not None
    batch = torch.arange(len(W), device=W.device)
    # Transposed, so that a column is contiguous: [matrices, columns, rows].
    errors = W.mT.contiguous()[batch[:, None], metric.order]  # holds a column's weights until it is rounded
    targets = errors.clone()
    grids = torch.stack([scales.mT, reciprocal(scales).mT, biases.mT], dim=2)
    groups = metric.order // grid.group
    codes = torch.empty_like(errors, dtype=torch.uint8)

    def round_columns(first: int, last: int, blocks: tuple[int, ...]) -> None:
        if blocks:
            for start in range(first, last, blocks[0]):
                end = min(start + blocks[0], last)
                if start > first:
                    targets[:, start:end] += feedback[:, start:end, first:start] @ errors[:, first:start]
                round_columns(start, end, blocks[1:])
            return
        scale, inverse, bias = grids[batch[:, None], groups[:, first:last]].unbind(2)
        for k, j in enumerate(range(first, last)):
            code = grid.nearest(targets[:, j], inverse[:, k], bias[:, k])
            codes[:, j] = code
            error = errors[:, j].sub_(torch.addcmul(bias[:, k], code, scale[:, k]))
            targets[:, j + 1 : last].addcmul_(feedback[:, j + 1 : last, j, None], error[:, None])

    round_columns(0, W.shape[2], BLOCKS)
    return Rounded(codes[batch[:, None], metric.order.argsort(-1)].mT.contiguous(), scales, biases)


def refit(W: Tensor, H: Tensor, rounded: Rounded, grid: Grid, passes: int = 1) -> tuple[Rounded, Tensor]:
    """With the codes frozen, move each group's scale and bias to the least-squares optimum under H.

    Groups take turns (Gauss-Seidel), so each sees the stored values of the others, and a move is kept only where it
    lowers the loss. Also returns each row's e H eᵀ.
    """
    scales, biases = rounded.scales.clone(), rounded.biases.clone()
    E = W - rounded.decode()
    loss = W.new_zeros(W.shape[:2])
    for _ in range(passes):
        loss.zero_()
        for g in range(scales.shape[-1]):
            start, end = g * grid.group, (g + 1) * grid.group
            q, e, block = rounded.codes[..., start:end].float(), E[..., start:end], H[:, start:end, start:end]
            before = E[..., :start] @ H[:, :start, start:end]
            pull = torch.baddbmm(before, E[..., start:], H[:, start:, start:end])
            qH = q @ block
            moments = Moments((qH * q).sum(-1), qH.sum(-1), block.sum((1, 2))[:, None], (pull * q).sum(-1), pull.sum(-1))
            scale, bias = scales[..., g], biases[..., g]
            new_scale, new_bias = grid.improve(scale, bias, moments)
            better = moments.gain(new_scale - scale, new_bias - bias) > 0
            new_scale, new_bias = torch.where(better, new_scale, scale), torch.where(better, new_bias, bias)
            e.sub_(torch.addcmul((new_bias - bias)[..., None], q, (new_scale - scale)[..., None]))
            scales[..., g], biases[..., g] = new_scale, new_bias
            loss += (torch.baddbmm(before, e, block, beta=2) * e).sum(-1)
    return Rounded(rounded.codes, scales, biases), loss
