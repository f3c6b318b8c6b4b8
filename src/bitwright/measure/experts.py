"""The backward pass through a block's routed experts, one expert at a time."""

from collections.abc import Collection, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bitwright.measure.statistics import TEMPERING, Accumulator
from bitwright.runner.experts import Experts, Route


class Pull(NamedTuple):
    """What the experts hand back to the rest of their block."""

    x: Tensor  # [tokens, hidden]: the gradient of their input
    gates: Tensor  # [tokens, k]: the gradient of their gates
    energy: Tensor  # [tokens, k]: the squared gradient of their gate and up outputs


def expert_sums(
    experts: Experts, route: Route, gradient: Tensor, part: slice, sites: Collection[str], back: Pull | None = None
) -> Iterator[tuple[Accumulator, Accumulator]]:
    """Per expert of `part`, the sums of its gate and up, and of its down, given the block's output gradient.

    Only the Hessians of `sites` are summed. `back` is filled in along the way.
    """
    for expert, runs in zip(experts.load(part), experts.assignments(route.chosen)[part], strict=True):
        up, down = (
            Accumulator(len(matrix), matrix.shape[1], gradient.device, hessian=name in sites, power=TEMPERING)
            for matrix, name in zip(expert[:2], experts.sites, strict=True)
        )
        for token, slot in runs:
            inputs, outer = route.x.index_select(0, token), gradient.index_select(0, token)
            gate = experts.multiplier * route.gates[token, slot, None]
            inner = nn.functional.linear(inputs, expert.up, expert.up_bias).requires_grad_()
            with torch.enable_grad():
                h = experts.activate(inner)
            dh = outer @ expert.down
            (dinner,) = torch.autograd.grad(h, inner, dh * gate)
            energy = up.add(inputs, dinner)
            if back:
                pull = (dh * h).sum(-1) + (0 if expert.down_bias is None else outer @ expert.down_bias)
                back.gates[token, slot], back.energy[token, slot] = experts.multiplier * pull, energy
                back.x.index_add_(0, token, dinner @ expert.up)
            down.add(h.detach(), outer.mul_(gate))
        yield up, down
