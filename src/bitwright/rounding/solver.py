"""Round a batch of matrices W so that the error e = W − Ŵ of each row has a small e H eᵀ.

Error feedback follows GPTQ (Frantar et al., arXiv 2210.17323). Rows are independent of each other throughout.
"""

from dataclasses import replace

import torch
from torch import Tensor

from bitwright.rounding.columns import BLOCK, Columns
from bitwright.rounding.grid import Grid, Rounded, reciprocal
from bitwright.rounding.groups import GroupMetric, sweep_groups
from bitwright.rounding.hessian import Metric
from bitwright.rounding.refit import refit


def solve(W: Tensor, metric: Metric, grid: Grid, descents: int = 0, trials: int = 0) -> tuple[Rounded, Tensor]:
    """Search, sweep and refit W [matrices, rows, columns]. Also returns each row's e H eᵀ.

    Each of `descents` revisits the codes and refits again, and never raises that loss. A `GroupMetric` has the grids
    searched along the way, with `trials` more for each group.
    """
    grid = grid.bind(W, metric.pivots)
    if metric.H is None:
        rounded = round_to_nearest(W, *grid.search(W, metric.pivots), grid)
        return grid.finished(rounded), ((W - rounded.decode()).square_() * metric.pivots[:, None]).sum(-1)
    if isinstance(metric, GroupMetric):
        rounded = sweep_groups(W, metric, grid, trials)
    else:
        rounded = sweep(W, metric, *grid.search(W, metric.pivots), grid)
    rounded, loss = refit(W, metric.H, rounded, grid)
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
        columns.round_after(start)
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
