"""A block's routed experts in batched matmuls: for a few tokens, on a device that is slow to launch each."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.model.experts import Experts, Route
from bitwright.model.held import Held


class Abreast(NamedTuple):
    """Consecutive experts, with their matrices one above the other."""

    numbers: slice
    up: Held
    down: Held


def output_abreast(experts: Experts, runs: Sequence[Abreast], route: Route) -> Tensor:
    """Every expert gets as many rows as the busiest. The spare ones go to a place after the last token's."""
    (tokens, k), device = route.chosen.shape, route.x.device
    counts = torch.bincount(route.chosen.flatten(), minlength=experts.traced.count)
    depth = 1 << (int(counts.max()) - 1).bit_length()  # so that there are few shapes
    rows, order = torch.arange(depth, device=device), route.chosen.flatten().argsort(stable=True)
    choices = order[((counts.cumsum(0) - counts)[:, None] + rows).clamp_max_(tokens * k - 1)]
    places, outputs = (
        choices.where(rows < counts[:, None], tokens * k),
        route.x.new_empty(tokens * k + 1, route.x.shape[1]),
    )
    for numbers, up, down in runs:
        own = choices[numbers]
        x, gates = experts.inputs(route, (own.flatten() // k, own.flatten() % k))
        up_bias, down_bias = (0 if bias is None else bias[numbers, None] for bias in experts.biases())
        inner = up.each(x.unflatten(0, own.shape)).add_(up_bias)
        outer = down.each(experts.activate(inner.flatten(0, 1)).unflatten(0, own.shape)).add_(down_bias)
        outputs[places[numbers].flatten()] = outer.flatten(0, 1).mul_(gates)
    return outputs[:-1].view(tokens, k, -1).sum(1)
