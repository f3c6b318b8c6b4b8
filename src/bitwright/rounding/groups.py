"""Error feedback a group at a time, so that each group's grid is searched after the feedback has moved its weights."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bitwright.rounding.columns import BLOCK, Columns
from bitwright.rounding.grid import Grid, Rounded
from bitwright.rounding.hessian import Metric, between_blocks
from bitwright.rounding.refit import refit_group

_TRIAL_ELEMENTS = 1 << 20


@dataclass(frozen=True)
class GroupMetric(Metric):
    """A metric whose order keeps each group's columns together."""

    #: [matrices, columns, columns] in that order: what each column takes of the errors of earlier groups.
    shift: Tensor
    #: Per group [matrices, group, group]: its H, once later groups have made up for what they can.
    within: list[Tensor]

    @classmethod
    def of(cls, metric: Metric, group: int) -> "GroupMetric":
        return cls(
            metric.H, metric.order, metric.feedback, metric.pivots, metric.failed, *between_blocks(metric, group)
        )


def sweep_groups(W: Tensor, metric: GroupMetric, grid: Grid, trials: int) -> Rounded:
    """Search, round and refit each group in turn. It keeps the best of about `trials` more grids, each really tried."""
    assert metric.feedback is not None
    E, pivots = W.gather(2, metric.order[:, None].expand_as(W)), metric.pivots.gather(1, metric.order)
    pieces = []
    for start, H in zip(range(0, W.shape[2], grid.group), metric.within, strict=True):
        own = slice(start, start + grid.group)
        target = torch.baddbmm(E[..., own], E[..., :start], metric.shift[:, own, :start].mT)
        grids = grid.variations(target, *grid.search(target, pivots[:, own]), trials)
        feedback = metric.feedback[:, own, own].contiguous()
        step = max(1, _TRIAL_ELEMENTS // (grids[0][:, 0].numel() * grid.group))
        runs = zip(*(part.split(step, dim=1) for part in (target, *grids)), strict=True)
        rounded = Rounded.join([_best(t, scales, biases, feedback, H, grid) for t, scales, biases in runs], 1)
        error = target - (values := rounded.decode())
        E[..., own] -= values.add_(refit_group(rounded.values(), error @ H, H, rounded.scales, rounded.biases, grid, 0))
        pieces.append(rounded)
    swept, back = Rounded.join(pieces, 2), metric.order.argsort(-1)[:, None]
    groups = (back[..., :: grid.group] // grid.group).expand_as(swept.scales)
    return Rounded(
        swept.codes.gather(2, back.expand_as(W)),
        swept.scales.gather(2, groups),
        swept.biases.gather(2, groups),
        grid.levels,
    )


def _best(target: Tensor, scales: Tensor, biases: Tensor, feedback: Tensor, H: Tensor, grid: Grid) -> Rounded:
    """Round one group [matrices, rows, group] on each of its grids [matrices, rows, grids], and keep the best."""
    matrices, rows, grids = scales.shape
    E = target.new_empty(matrices, grid.group, rows, grids).copy_(target.mT[..., None]).flatten(2)
    order = torch.arange(grid.group, device=E.device).repeat(matrices, 1)
    columns = Columns(E, feedback, order, scales.reshape(matrices, -1, 1), biases.reshape(matrices, -1, 1), grid)
    for start in range(0, grid.group, BLOCK):
        columns.round_after(start)
    if grids == 1:
        return Rounded(columns.codes.mT.contiguous(), scales, biases, grid.levels)
    best = (H @ E).mul_(E).sum(1).view(matrices, rows, grids).argmin(-1, keepdim=True)
    codes = columns.codes.view(matrices, -1, rows, grids).gather(3, best[:, None].expand(-1, grid.group, -1, -1))
    return Rounded(codes[..., 0].mT.contiguous(), scales.gather(2, best), biases.gather(2, best), grid.levels)
