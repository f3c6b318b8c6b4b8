"""Error feedback along rows, for a matrix whose outputs matter in some directions more than in others.

The loss is tr(G E H Eᵀ), as in YAQA (arXiv 2505.22988). Rows go a block at a time, so that each block is an ordinary
problem for the solver, with any grid.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitwright.solver.grid import Rounded
from bitwright.solver.hessian import between_blocks, factor, regularize
from bitwright.solver.kernels.lanes import WARP

BLOCKS = 16


@dataclass(frozen=True)
class RowMetric:
    """G, for rows that are rounded in `order`."""

    order: Tensor
    block: int
    #: [rows, rows] in that order: what each row's target takes of the errors of earlier blocks.
    shift: Tensor
    #: [rows] in natural order: the share of a row's loss that later blocks cannot make up for.
    discount: Tensor


def row_metric(G: Tensor, tokens: Tensor, *, shrink_more: bool = False) -> RowMetric:
    """From a measured G [1, rows, rows]."""
    metric = factor(regularize(G, tokens, shrink_more=shrink_more))
    order, block = metric.order[0], WARP * max(1, round(G.shape[1] / BLOCKS / WARP))
    shift, within = between_blocks(metric, block)
    left = torch.cat([own[0].diagonal() for own in within])
    return RowMetric(order, block, shift[0], (left / metric.H[0].diagonal())[order.argsort()])


def solve_rows(
    W: Tensor, rows: RowMetric, solve: Callable[..., tuple[Rounded, Tensor]], *beside: Tensor
) -> tuple[Rounded, Tensor]:
    """Round W [matrices, rows, columns] with `solve`, each block of rows taking up the errors of those before it.

    `solve` also gets the block's rows of each tensor `beside` W.
    Also returns each row's loss against its shifted target, which its discount turns into its part of the whole.
    """
    E, pieces, losses = W[:, rows.order], [], []
    for start in range(0, W.shape[1], rows.block):
        own = slice(start, start + rows.block)
        rounded, loss = solve(
            E[:, own] + rows.shift[own, :start] @ E[:, :start], *(x[:, rows.order[own]] for x in beside)
        )
        E[:, own] -= rounded.decode()
        pieces.append(rounded)
        losses.append(loss)
    back = rows.order.argsort()
    return Rounded.join(pieces).map(lambda field: field[:, back]), torch.cat(losses, 1)[:, back]
