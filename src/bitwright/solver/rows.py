"""Error feedback along rows, for a matrix whose outputs matter in some directions more than in others.

The loss is tr(G E H Eᵀ), as in YAQA (arXiv 2505.22988). Rows go a block at a time, so that each block is an ordinary
problem for the solver, with any grid.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.hessian import OutputLDL as OutputLDL
from bitwright.solver.hessian import block_rows as block_rows
from bitwright.solver.hessian import regularize


def row_metric(G: Tensor, tokens: Tensor, *, shrink_more: bool = False) -> OutputLDL:  # SHIM
    return OutputLDL.of(regularize(G, tokens, shrink_more=shrink_more))


def solve_rows(
    W: Tensor,
    tiles: Sequence[Sequence[OutputLDL]],
    solve: Callable[..., tuple[QuantizedTensor, Tensor]],
    *beside: Tensor,
) -> tuple[QuantizedTensor, Tensor]:
    """Round W [matrices, rows, columns] with `solve`, each block of rows taking up the errors of those before it.

    The rows are equal `tiles`, given for each matrix or once for all. Tiles do not depend on each other, so a block of
    every one goes to `solve` together, with the same rows of each tensor `beside` W.
    Also returns each row's loss against its shifted target, which its discount turns into its part of the whole.
    """
    size, block = len(tiles[0][0].order), tiles[0][0].block
    order = torch.stack([torch.stack([tile.order + size * i for i, tile in enumerate(own)]) for own in tiles])
    shift = torch.stack([tile.feedback for own in tiles for tile in own]).view(*order.shape, size)
    matrices, blocks = torch.arange(len(W), device=W.device)[:, None], range(0, size, block)
    E, pieces, losses = W[matrices[..., None], order], [], []
    for start in blocks:
        own = slice(start, start + block)
        target = E[:, :, own] + shift[:, :, own, :start] @ E[:, :, :start]
        rounded, loss = solve(target.flatten(1, 2), *(x[matrices, order[..., own].flatten(1)] for x in beside))
        E[:, :, own] -= rounded.decode().view_as(target)
        pieces.append(rounded)
        losses.append(loss)
    back = torch.cat([order[..., start : start + block].flatten(1) for start in blocks], 1).argsort(1)
    return QuantizedTensor.join(pieces).map(lambda field: field[matrices, back]), torch.cat(losses, 1)[matrices, back]
