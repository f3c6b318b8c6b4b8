"""What rounding a matrix's inputs costs, in KL per token."""

import torch
from torch import Tensor

from bitwright.measure.hessians import Hessians
from bitwright.measure.inputs import Inputs
from bitwright.measure.measurements import Measurements
from bitwright.model.weights.weight import Weight

#: The estimated trace of H is at most this multiple of the real one, since the median of a sparse input says little.
_MOST_TRACE = 1.5


def channel_costs(measurements: Measurements, batch: Hessians, weight: Weight, stored: Tensor, seen: Inputs) -> Tensor:
    """Return the KL [columns] that noise as large as a whole token adds in each input channel of a weight.

    For each W of `stored` [matrices, rows, columns], that is diag(Wᵀ G W) tr H, where G is the output Hessian. No later
    row or column makes up for such noise, and G is diagonal where it is not known.

    The trace is the one that H would have if its median channel had the share that it has in a usual token. A sink's
    massive channels can make the real one a hundred times larger, and their noise does no harm.
    """
    shares = batch.plain_importance[weight.name].to(batch.diagonal.device) * stored.shape[2]
    if batch.median_share is not None:
        usual_share = float(seen.squares.median())
        if usual_share:
            shares = shares * (batch.median_share[:, None] / usual_share).clamp_max(_MOST_TRACE)
    costs = torch.zeros(stored.shape[2])
    tiles = [tile.H[0] for tile in measurements.output_hessians(weight)]
    for matrix, row_shares in zip(stored, shares, strict=True):
        W = matrix.to(row_shares.device).float()
        if not tiles:
            costs += (row_shares @ W.square()).cpu()
            continue
        sizes = [len(G) for G in tiles]
        for G, rows, share in zip(tiles, W.split(sizes), row_shares.split(sizes), strict=True):
            costs += ((G @ rows * rows).sum(0) * share.sum() / G.trace().clamp_min(1e-30)).cpu()
    # A channel of one expert's down projection has nothing to do with that of another.
    return costs.mean().expand_as(costs) if weight.stacked and weight.writes_residual else costs
