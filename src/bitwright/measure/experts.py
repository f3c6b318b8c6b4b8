"""The backward pass through a block's routed experts, one expert at a time.

An expert computes gate · down(h), with h = activate(up(x)). A name such as `dh` is the gradient of h.
"""

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.threads import overlapped, threads_per_item
from bitwright.measure.hessians import Accumulator, Sums
from bitwright.model.run.experts import Expert, Experts, Route, Run
from bitwright.recipe import current_recipe


class ExpertGradients(NamedTuple):
    """What the experts hand back to the rest of their block."""

    #: [tokens, hidden]: the gradient of their input.
    x: Tensor
    #: [tokens, k]: the gradient of their gates, which are the router's weights.
    gates: Tensor
    #: [tokens, k]: |g|² of the outputs of their gate and up projections.
    energy: Tensor


def expert_sums(
    experts: Experts,
    route: Route,
    gradient: Tensor,
    part: slice,
    input_groups: Collection[str],
    back: ExpertGradients | None = None,
) -> dict[str, list[Sums]]:
    """Return, for each of `input_groups`, the finished sums of each expert in the range `part`.

    `gradient` [tokens, hidden] is that of the place where the experts' output is added. `back` is filled in on the way.
    """
    precision = experts.backend.precision
    up_group, down_group = experts.input_groups
    # Experts that run side by side keep their inputs' gradients, to be added in order. That can be all the tokens'.
    runs_alone = threads_per_item() == torch.get_num_threads()

    def accumulator(matrix: Tensor, input_group: str) -> Accumulator:
        rows, columns = matrix.shape
        power = current_recipe().expert_tempering
        return Accumulator(rows, columns, experts.backend, hessian=input_group in input_groups, power=power)

    def backward(expert: Expert, token_chunks: list[Run]) -> tuple[dict[str, Sums], list[tuple[Tensor, Tensor]]]:
        """Return one expert's sums, and the gradients of its inputs that are still to be added, with their tokens."""
        up = accumulator(expert.up, up_group)
        down = accumulator(expert.down, down_group)
        input_gradients = []
        for token, slot in token_chunks:
            x, gate = experts.inputs(route, (token, slot))
            gate = experts.multiplier * gate
            inner = experts.linear(x, expert.up, expert.up_bias).requires_grad_()
            with torch.enable_grad():
                h = experts.activate(inner)

            doutput = precision.rounded(gradient.index_select(0, token))
            if experts.traced.normed:
                dgate, doutput = _through_norm(experts, expert, h.detach(), doutput)
                dh = precision.matmul(doutput, expert.down)
            else:
                dh = precision.matmul(doutput, expert.down)
                dgate = (dh * h).sum(-1) + (0 if expert.down_bias is None else doutput @ expert.down_bias)
            (dinner,) = torch.autograd.grad(h, inner, dh.mul_(gate))

            if back:
                dx = precision.matmul(dinner, expert.up)
                if experts.traced.scales_input:
                    back.gates[token, slot] = (dx * route.x[token]).sum(-1)
                    dx = dx * route.gates[token, slot, None]
                else:
                    back.gates[token, slot] = experts.multiplier * dgate
                if runs_alone:
                    back.x.index_add_(0, token, dx)
                else:
                    input_gradients.append((token, dx))

            energy = up.add(x, dinner, overwrite=True)
            if back:
                back.energy[token, slot] = energy
            down.add(h.detach(), doutput.mul_(gate), overwrite=True)
        accumulators = {up_group: up, down_group: down}
        return {name: accumulators[name].finish(len(route.x)) for name in input_groups}, input_gradients

    finished: dict[str, list[Sums]] = {input_group: [] for input_group in input_groups}
    assignments = zip(experts.load(part), experts.assignments(route.chosen)[part], strict=True)
    with overlapped(backward, assignments, ahead=4) as results:
        for sums, input_gradients in results:
            for input_group in input_groups:
                finished[input_group].append(sums[input_group])
            for token, dx in input_gradients:
                assert back
                back.x.index_add_(0, token, dx)
            input_gradients.clear()
    return finished


def _through_norm(experts: Experts, expert: Expert, h: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Return the gradients of the gates and of the output before the norm, for an expert that normalizes its output."""
    output = experts.linear(h, expert.down, expert.down_bias).requires_grad_()
    with torch.enable_grad():
        normalized = experts.normalize(expert, output)
    dgate = (normalized * gradient).sum(-1)
    (doutput,) = torch.autograd.grad(normalized, output, gradient)
    return dgate, doutput
