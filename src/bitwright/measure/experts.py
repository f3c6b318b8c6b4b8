"""The backward pass through a block's routed experts, one expert at a time."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bitwright.backend.threads import overlapped
from bitwright.measure.statistics import TEMPERING, Accumulator
from bitwright.model.experts import Expert, Experts, Route, Run

Sums = dict[str, Tensor]


class Pull(NamedTuple):
    """What the experts hand back to the rest of their block."""

    x: Tensor  # [tokens, hidden]: the gradient of their input
    gates: Tensor  # [tokens, k]: the gradient of their gates
    energy: Tensor  # [tokens, k]: the squared gradient of their gate and up outputs


def expert_sums(
    experts: Experts, route: Route, gradient: Tensor, part: slice, sites: Collection[str], back: Pull | None = None
) -> dict[str, list[Sums]]:
    """The finished sums at `sites` of each expert of `part`, given the block's output gradient.

    `back` is filled in along the way.
    """

    def backward(expert: Expert, runs: list[Run]) -> tuple[dict[str, Sums], list[tuple[Tensor, Tensor]]]:
        up, down = (
            Accumulator(len(matrix), matrix.shape[1], gradient.device, hessian=name in sites, power=TEMPERING)
            for matrix, name in zip(expert[:2], experts.sites, strict=True)
        )
        pulls = []
        for token, slot in runs:
            inputs, outer = route.x.index_select(0, token), gradient.index_select(0, token)
            gate = experts.multiplier * route.gates[token, slot, None]
            inner = nn.functional.linear(inputs, expert.up, expert.up_bias).requires_grad_()
            with torch.enable_grad():
                h = experts.activate(inner)
            dh = outer @ expert.down
            if back:
                pull = (dh * h).sum(-1) + (0 if expert.down_bias is None else outer @ expert.down_bias)
                back.gates[token, slot] = experts.multiplier * pull
            (dinner,) = torch.autograd.grad(h, inner, dh.mul_(gate))
            if back:
                pulls.append((token, dinner @ expert.up))
            energy = up.add(inputs, dinner, spend=True)
            if back:
                back.energy[token, slot] = energy
            down.add(h.detach(), outer.mul_(gate), spend=True)
        both = zip(experts.sites, (up, down), strict=True)
        return {site: sums.finish(len(route.x)) for site, sums in both if site in sites}, pulls

    finished: dict[str, list[Sums]] = {site: [] for site in sites}
    each = zip(experts.load(part), experts.assignments(route.chosen)[part], strict=True)
    with overlapped(backward, each, ahead=4) as results:
        for sums, pulls in results:
            for site in sites:
                finished[site].append(sums[site])
            for token, dx in pulls:
                assert back
                back.x.index_add_(0, token, dx)
    return finished
