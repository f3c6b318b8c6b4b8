"""The backward pass through a block's routed experts, one expert at a time."""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.threads import overlapped, threads_per_item
from bitwright.measure.statistics import TEMPERING, Accumulator
from bitwright.model.run.experts import Expert, Experts, Route, Run

Sums = dict[str, Tensor]


class ExpertGradients(NamedTuple):
    """What the experts hand back to the rest of their block."""

    x: Tensor  # [tokens, hidden]: the gradient of their input
    gates: Tensor  # [tokens, k]: the gradient of their gates
    energy: Tensor  # [tokens, k]: the squared gradient of their gate and up outputs


def expert_sums(
    experts: Experts,
    route: Route,
    gradient: Tensor,
    part: slice,
    input_groups: Collection[str],
    back: ExpertGradients | None = None,
) -> dict[str, list[Sums]]:
    """The finished sums at `input_groups` of each expert of `part`, given the gradient where their output is added.

    `back` is filled in along the way.
    """
    precision = experts.backend.precision
    # Experts that run side by side keep their inputs' gradients, to be added in order. That can be all the tokens'.
    runs_alone = threads_per_item() == torch.get_num_threads()

    def backward(expert: Expert, runs: list[Run]) -> tuple[dict[str, Sums], list[tuple[Tensor, Tensor]]]:
        up, down = (
            Accumulator(len(matrix), matrix.shape[1], experts.backend, hessian=name in input_groups, power=TEMPERING)
            for matrix, name in zip(expert[:2], experts.input_groups, strict=True)
        )
        inputs_gradients = []
        for token, slot in runs:
            (inputs, gate), outer = experts.inputs(route, (token, slot)), gradient.index_select(0, token)
            outer = precision.rounded(outer)
            gate = experts.multiplier * gate
            inner = experts.linear(inputs, expert.up, expert.up_bias).requires_grad_()
            with torch.enable_grad():
                h = experts.activate(inner)
            if experts.traced.normed:
                dgate, outer = _through_norm(experts, expert, h.detach(), outer)
            dh = precision.matmul(outer, expert.down)
            if not experts.traced.normed:
                dgate = (dh * h).sum(-1) + (0 if expert.down_bias is None else outer @ expert.down_bias)
            (dinner,) = torch.autograd.grad(h, inner, dh.mul_(gate))
            if back:
                dx, dgate = precision.matmul(dinner, expert.up), experts.multiplier * dgate
                if experts.traced.scales_input:
                    dx, dgate = dx * route.gates[token, slot, None], (dx * route.x[token]).sum(-1)
                back.gates[token, slot] = dgate
                if runs_alone:
                    back.x.index_add_(0, token, dx)
                else:
                    inputs_gradients.append((token, dx))
            energy = up.add(inputs, dinner, overwrite=True)
            if back:
                back.energy[token, slot] = energy
            down.add(h.detach(), outer.mul_(gate), overwrite=True)
        both = zip(experts.input_groups, (up, down), strict=True)
        return {
            input_group: sums.finish(len(route.x)) for input_group, sums in both if input_group in input_groups
        }, inputs_gradients

    finished: dict[str, list[Sums]] = {input_group: [] for input_group in input_groups}
    each = zip(experts.load(part), experts.assignments(route.chosen)[part], strict=True)
    with overlapped(backward, each, ahead=4) as results:
        for sums, inputs_gradients in results:
            for input_group in input_groups:
                finished[input_group].append(sums[input_group])
            for token, dx in inputs_gradients:
                assert back
                back.x.index_add_(0, token, dx)
            inputs_gradients.clear()
    return finished


def _through_norm(experts: Experts, expert: Expert, h: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """For an expert whose output is normalized: the gradients of its gates, and of that output before the norm."""
    outer = experts.linear(h, expert.down, expert.down_bias).requires_grad_()
    with torch.enable_grad():
        normalized = experts.normalize(expert, outer)
    return (normalized * gradient).sum(-1), torch.autograd.grad(normalized, outer, gradient)[0]
