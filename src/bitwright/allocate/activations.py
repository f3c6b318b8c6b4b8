"""What rounding a matrix's inputs costs, in KL per token."""

import torch
from torch import Tensor

from bitwright.measure.inputs import Inputs
from bitwright.measure.measurements import Measurements
from bitwright.measure.metrics import Hessians
from bitwright.model.weights.weight import Weight

_MOST_TRACE = 1.5  # of the real one, since the median of a sparse input says little


def channel_costs(measurements: Measurements, batch: Hessians, weight: Weight, stored: Tensor, seen: Inputs) -> Tensor:
    """The KL of noise in each input channel that is as large as a whole token, for `stored` [matrices, rows, columns].

    That is diag(Wᵀ G W) tr H. No later row or column makes up for such noise, and G is diagonal where it is not known.
    The trace is the one that H would have if its median channel had the share that it has in a usual token. A sink's
    massive channels can make the real one a hundred times larger, and their noise does no harm.
    """
    shares = batch.plain_importance[weight.name].to(batch.diagonal.device) * stored.shape[2]
    if batch.median_share is not None and (usual := float(seen.squares.median())):
        shares = shares * (batch.median_share[:, None] / usual).clamp_max(_MOST_TRACE)
    costs = torch.zeros(stored.shape[2])
    tiles = [tile.H[0] for tile in measurements.directions(weight)]
    for matrix, own in zip(stored, shares, strict=True):
        W = matrix.to(own.device).float()
        if not tiles:
            costs += (own @ W.square()).cpu()
        sizes = [len(G) for G in tiles] or [len(W)]
        for G, rows, share in zip(tiles, W.split(sizes), own.split(sizes), strict=False):
            costs += ((G @ rows * rows).sum(0) * share.sum() / G.trace().clamp_min(1e-30)).cpu()
    # A channel of one expert's down projection has nothing to do with that of another.
    return costs.mean().expand_as(costs) if weight.stacked and weight.writes_residual else costs
