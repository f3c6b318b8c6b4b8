"""Round a batch of matrices W so that the error e = W − Ŵ of each row has a small e H eᵀ.

Error feedback follows GPTQ (Frantar et al., arXiv 2210.17323). Rows are independent of each other throughout.
"""

from typing import Any

import numpy as np
import torch
from numpy import float32
from torch import Tensor

from bitwright.rounding.grid import Grid, Moments, Rounded, reciprocal
from bitwright.rounding.hessian import Metric
from bitwright.rounding.kernels import kernel, over_rows

BLOCK = 32  # errors reach later columns a block at a time, so that most of the work is matmul
_TILE = 256  # rows of a block that stay in cache together


def solve(W: Tensor, metric: Metric, grid: Grid, descents: int = 0) -> tuple[Rounded, Tensor]:
    """Search, sweep and refit W [matrices, rows, columns]. Also returns each row's e H eᵀ.

    Each of `descents` revisits the codes and refits again, and never raises that loss.
    """
    scales, biases = grid.search(W, metric.pivots)
    if metric.H is None:
        rounded = round_to_nearest(W, scales, biases, grid)
        return rounded, ((W - rounded.decode()).square_() * metric.pivots[:, None]).sum(-1)
    rounded, loss = refit(W, metric.H, sweep(W, metric, scales, biases, grid), grid)
    for _ in range(descents):
        rounded, loss = refit(W, metric.H, descend(W, metric.H, rounded, grid), grid)
    return rounded, loss


def round_to_nearest(W: Tensor, scales: Tensor, biases: Tensor, grid: Grid) -> Rounded:
    codes = grid.nearest(W.unflatten(-1, (-1, grid.group)), reciprocal(scales)[..., None], biases[..., None])
    return Rounded(codes.flatten(-2).to(torch.uint8), scales, biases)


def sweep(W: Tensor, metric: Metric, scales: Tensor, biases: Tensor, grid: Grid) -> Rounded:
    """Round column by column in activation order, each column taking up the errors of those before it."""
    feedback = metric.feedback
    assert feedback is not None
    matrices, rows, columns = W.shape
    batch = torch.arange(matrices)[:, None]
    # Transposed, so that a column is contiguous. A column of E holds its weights until it is rounded.
    E = torch.stack([w.T.contiguous().index_select(0, order) for w, order in zip(W, metric.order, strict=True)])
    grids, groups = _by_group(scales, biases), metric.order // grid.group
    codes = torch.empty_like(E, dtype=torch.uint8)
    for start in range(0, columns, BLOCK):
        targets = torch.baddbmm(E[:, start : start + BLOCK], feedback[:, start : start + BLOCK, :start], E[:, :start])
        arguments = start, targets, feedback, groups, grids, float32(grid.top), E, codes
        over_rows(_sweep_block, matrices * rows, BLOCK, *arguments)
    return Rounded(codes[batch, metric.order.argsort(-1)].mT.contiguous(), scales, biases)


def descend(W: Tensor, H: Tensor, rounded: Rounded, grid: Grid) -> Rounded:
    """Coordinate descent: give each column in turn its best code, with all the other codes held."""
    matrices, rows, columns = W.shape
    feedback = H / H.diagonal(dim1=-2, dim2=-1)[..., None]
    E = (W - rounded.decode()).mT.contiguous()
    grids, groups = _by_group(rounded.scales, rounded.biases), torch.arange(columns).repeat(matrices, 1) // grid.group
    codes = torch.empty_like(E, dtype=torch.uint8)
    for start in range(0, columns, BLOCK):
        block = slice(start, start + BLOCK)
        settled = feedback[:, block].clone()
        settled[..., block] = settled[..., block].triu(1)  # the kernel adds the block's earlier columns as it goes
        targets = torch.baddbmm(W[..., block].mT.contiguous(), settled, E)
        E[:, block] = W[..., block].mT
        arguments = start, targets, feedback, groups, grids, float32(grid.top), E, codes
        over_rows(_sweep_block, matrices * rows, BLOCK, *arguments)
    return Rounded(codes.mT.contiguous(), rounded.scales, rounded.biases)


def _by_group(scales: Tensor, biases: Tensor) -> Tensor:
    """[matrices, groups, 3, rows]: scale, its reciprocal, and bias."""
    return torch.stack([scales.mT, reciprocal(scales).mT, biases.mT], dim=2)


@kernel
def _sweep_block(
    first: int,
    last: int,
    start: int,
    targets: Any,
    feedback: Any,
    groups: Any,
    grids: Any,
    top: Any,
    E: Any,
    codes: Any,
) -> None:
    """Round one block of columns, given `targets` that hold the feedback from all earlier blocks."""
    rows = targets.shape[2]
    while first < last:
        m, low = divmod(first, rows)
        high = min(rows, low + _TILE, low + last - first)
        for j in range(start, start + targets.shape[1]):
            target = targets[m, j - start, low:high]
            for i in range(start, j):
                share, earlier = feedback[m, j, i], E[m, i, low:high]
                for r in range(high - low):
                    target[r] += share * earlier[r]
            grid, error, code = grids[m, groups[m, j]], E[m, j, low:high], codes[m, j, low:high]
            scale, inverse, bias = grid[0, low:high], grid[1, low:high], grid[2, low:high]
            for r in range(high - low):
                q = np.rint(min(max((target[r] - bias[r]) * inverse[r], float32(0)), top))
                code[r] = np.uint8(q)
                error[r] -= q * scale[r] + bias[r]
        first += high - low


def refit(W: Tensor, H: Tensor, rounded: Rounded, grid: Grid) -> tuple[Rounded, Tensor]:
    """With the codes frozen, move each group's scale and bias to the least-squares optimum under H.

    Groups take turns (Gauss-Seidel), so each sees the stored values of the others, and a move is kept only where it
    lowers the loss. Also returns each row's e H eᵀ.
    """
    scales, biases = rounded.scales.clone(), rounded.biases.clone()
    E = W - rounded.decode()
    loss = W.new_zeros(W.shape[:2])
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
