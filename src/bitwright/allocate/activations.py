"""What rounding a matrix's inputs costs, in KL per token."""

import torch
from torch import Tensor

from bitwright.measure.measurements import Measurements
from bitwright.measure.metrics import Batch
from bitwright.model.weight import Weight


def channel_costs(measurements: Measurements, batch: Batch, weight: Weight, stored: Tensor) -> Tensor:
    """The KL of noise in each input channel that is as large as a whole token, for `stored` [matrices, rows, columns].

    That is diag(Wᵀ G W) tr H. No later row or column makes up for such noise, and G is diagonal where it is not known.
    """
    shares = batch.plain_importance[weight.name].to(batch.diagonal.device) * stored.shape[2]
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
    return costs.mean().expand_as(costs) if weight.stacked and weight.writes else costs
