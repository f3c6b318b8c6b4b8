"""Round a batch of matrices W so that the error e = W − Ŵ of each row has a small e H eᵀ.

Error feedback follows GPTQ (Frantar et al., arXiv 2210.17323). Rows are independent of each other throughout.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitwright.rounding.columns import Columns
from bitwright.rounding.grid import Grid, Moments, Rounded, reciprocal
from bitwright.rounding.hessian import Metric

BLOCK = 32  # errors reach later columns a block at a time, so that most of the work is matmul
_REFIT_BLOCK = 128


def solve(W: Tensor, metric: Metric, grid: Grid, descents: int = 0) -> tuple[Rounded, Tensor]:
    """Search, sweep and refit W [matrices, rows, columns]. Also returns each row's e H eᵀ.

    Each of `descents` revisits the codes and refits again, and never raises that loss.
    """
    grid = grid.bind(W, metric.pivots)
    scales, biases = grid.search(W, metric.pivots)
    if metric.H is None:
        rounded = round_to_nearest(W, scales, biases, grid)
        return grid.finished(rounded), ((W - rounded.decode()).square_() * metric.pivots[:, None]).sum(-1)
    rounded, loss = refit(W, metric.H, sweep(W, metric, scales, biases, grid), grid)
    for _ in range(descents):
        rounded, loss = refit(W, metric.H, descend(W, metric.H, rounded, grid), grid)
    return grid.finished(rounded), loss


def round_to_nearest(W: Tensor, scales: Tensor, biases: Tensor, grid: Grid) -> Rounded:
    codes = grid.nearest(W.unflatten(-1, (-1, grid.group)), reciprocal(scales)[..., None], biases[..., None])
    return Rounded(codes.flatten(-2).to(torch.uint8), scales, biases, grid.levels)


def sweep(W: Tensor, metric: Metric, scales: Tensor, biases: Tensor, grid: Grid) -> Rounded:
    """Round column by column in activation order, each column taking up the errors of those before it."""
    feedback = metric.feedback
    assert feedback is not None
    E = torch.stack([w.T.contiguous().index_select(0, order) for w, order in zip(W, metric.order, strict=True)])
    columns = Columns(E, feedback, metric.order, scales, biases, grid)
    for start in range(0, W.shape[2], BLOCK):
        block = slice(start, start + BLOCK)
        columns.round_block(start, torch.baddbmm(E[:, block], feedback[:, block, :start], E[:, :start]))
    codes = columns.codes[torch.arange(len(W), device=W.device)[:, None], metric.order.argsort(-1)]
    return Rounded(codes.mT.contiguous(), scales, biases, grid.levels)


def descend(W: Tensor, H: Tensor, rounded: Rounded, grid: Grid) -> Rounded:
    """Coordinate descent: give each column in turn its best code, with all the other codes held."""
    feedback = H / H.diagonal(dim1=-2, dim2=-1)[..., None]
    E = (W - rounded.decode()).mT.contiguous()
    order = torch.arange(W.shape[2], device=W.device).repeat(len(W), 1)
    columns = Columns(E, feedback, order, rounded.scales, rounded.biases, grid)
    for start in range(0, W.shape[2], BLOCK):
        block = slice(start, start + BLOCK)
        settled = feedback[:, block].clone()
        settled[..., block] = settled[..., block].triu(1)  # the block's earlier columns are added as they are rounded
        targets = torch.baddbmm(W[..., block].mT.contiguous(), settled, E)
        E[:, block] = W[..., block].mT
        columns.round_block(start, targets)
    return replace(rounded, codes=columns.codes.mT.contiguous())


def refit(W: Tensor, H: Tensor, rounded: Rounded, grid: Grid) -> tuple[Rounded, Tensor]:
    """With the codes frozen, move each group's scale and bias to the least-squares optimum under H.

    Groups take turns (Gauss-Seidel), so each sees the stored values of the others, and a move is kept only where it
    lowers the loss. Also returns each row's e H eᵀ.
    """
    scales, biases = rounded.scales.clone(), rounded.biases.clone()
    E, loss = W - rounded.decode(), W.new_zeros(W.shape[:2])
    step = grid.group * max(1, _REFIT_BLOCK // grid.group)
    for start in range(0, W.shape[2], step):
        block = slice(start, start + step)
        before = E[..., :start] @ H[:, :start, block]
        pull = torch.baddbmm(before, E[..., start:], H[:, start:, block])
        within, levels = H[:, block, block], rounded.values(block)
        for first in range(0, levels.shape[2], grid.group):
            own, g = slice(first, first + grid.group), (start + first) // grid.group
            change = _refit_group(levels[..., own], pull[..., own], within[:, own, own], scales, biases, grid, g)
            E[..., block][..., own] -= change
            pull[..., own.stop :] -= change @ within[:, own, own.stop :]
        loss += (torch.baddbmm(before, E[..., block], within, beta=2) * E[..., block]).sum(-1)
    return replace(rounded, scales=scales, biases=biases), loss


def _refit_group(q: Tensor, pull: Tensor, H: Tensor, scales: Tensor, biases: Tensor, grid: Grid, g: int) -> Tensor:
    """Move group g's scale and bias in place, given its levels and its part of E H. Returns how its values change."""
    q, scale, bias = q.contiguous(), scales[..., g].clone(), biases[..., g].clone()
    qH = q @ H
    moments = Moments((qH * q).sum(-1), qH.sum(-1), H.sum((1, 2))[:, None], (pull * q).sum(-1), pull.sum(-1))
    new_scale, new_bias = grid.improve(scale, bias, moments, g)
    better = moments.gain(new_scale - scale, new_bias - bias) > 0
    scales[..., g], biases[..., g] = torch.where(better, new_scale, scale), torch.where(better, new_bias, bias)
    return torch.addcmul((biases[..., g] - bias)[..., None], q, (scales[..., g] - scale)[..., None])
