"""The passes through a block's routed experts, one expert at a time.

An expert computes gate · down(h), with h = activate(up(x)). A name such as `dh` is the gradient of h.
"""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.threads import overlapped, threads_per_item
from bitwright.measure.held_out import NO_VALIDATION, ValidationShape, validated_matrices
from bitwright.measure.hessians import Accumulator, InputSums, Sums
from bitwright.measure.input_losses import input_losses
from bitwright.model.run.experts import Expert, Experts, Route, Run
from bitwright.model.run.lowbit import for_many_tokens
from bitwright.recipe import current_recipe

#: Pairs of some tokens and what is to be added for them.
_Outputs = list[tuple[Tensor, Tensor]]


class ExpertGradients(NamedTuple):
    """What the experts hand back to the rest of their block."""

    #: [tokens, hidden]: the gradient of their input.
    x: Tensor
    #: [tokens, k]: the gradient of their gates, which are the router's weights.
    gates: Tensor
    #: [tokens, k]: |g|² of the outputs of their gate and up projections.
    energy: Tensor


class Rest(NamedTuple):
    """The tokens that get no gradients, as `expert_sums` takes them in."""

    #: The tokens of the text for each one that has a gradient.
    stands_for: float = 1.0
    #: Gives an expert's finished `InputSums`, by input group.
    sums: Callable[[Expert], dict[str, Sums]] = lambda _: {}


def forward_experts(
    experts: Experts, route: Route, total: Tensor, sampled: int, input_groups: Collection[str]
) -> dict[str, list[Sums]]:
    """Add the experts' output to total [tokens, hidden], and return each expert's `InputSums` for `input_groups`.

    The sums are over the tokens after the first `sampled`.
    """
    rest = route.of(slice(sampled, None))

    def forward(expert: Expert, of_sample: list[Run], of_rest: list[Run]) -> tuple[dict[str, Sums], _Outputs]:
        outputs: _Outputs = []
        expert = for_runs(experts, expert, of_rest, down=True)

        def keep(first: int, token: Tensor, output: Tensor) -> None:
            if runs_alone:
                total[first:].index_add_(0, token, output)
            else:
                outputs.append((token + first, output))

        for run in of_sample:
            x, gates = experts.inputs(route, run)
            keep(0, run[0], experts.outer(expert, experts.hidden(expert, x)).mul_(experts.multiplier * gates))
        return rest_sums(experts, expert, rest, of_rest, input_groups, partial(keep, sampled)), outputs

    # Experts that run side by side keep their outputs, to be added in order.
    runs_alone = threads_per_item() == torch.get_num_threads()
    finished: dict[str, list[Sums]] = {input_group: [] for input_group in input_groups}
    assignments = (experts.assignments(chosen) for chosen in (route.chosen[:sampled], rest.chosen))
    with overlapped(forward, zip(experts.load(), *assignments, strict=True), ahead=4) as results:
        for sums, outputs in results:
            for input_group in input_groups:
                finished[input_group].append(sums[input_group])
            for token, output in outputs:
                total.index_add_(0, token, output)
            outputs.clear()
    return finished


def for_runs(experts: Experts, expert: Expert, runs: list[Run], *, down: bool) -> Expert:
    """Return an expert with its gate and up, and perhaps its `down` projection, in the fastest form for these runs."""
    tokens = sum(len(token) for token, _ in runs)
    held = partial(for_many_tokens, precision=experts.backend.precision, tokens=tokens)
    return expert._replace(up=held(expert.up), down=held(expert.down) if down else expert.down)


def rest_sums(
    experts: Experts,
    expert: Expert,
    route: Route,
    runs: list[Run],
    input_groups: Collection[str],
    keep: Callable[[Tensor, Tensor], None] | None = None,
) -> dict[str, Sums]:
    """Return one expert's `InputSums` for `input_groups`. If there is a `keep`, it gets each run's tokens and output.

    An expert's gradients are in proportion to its gate, so that weights its tokens.
    """
    backend = experts.backend
    up_group, down_group = experts.input_groups
    columns = {up_group: expert.up.shape[1], down_group: expert.down.shape[1]}
    sums = {input_group: InputSums(columns[input_group], backend) for input_group in input_groups}
    for run in runs:
        x, gates = experts.inputs(route, run)
        h = experts.hidden(expert, x) if keep or down_group in sums else None
        weights = gates[:, 0].square() ** current_recipe().expert_tempering
        for input_group, inputs in ((up_group, x), (down_group, h)):
            if input_group in sums and inputs is not None:
                sums[input_group].add(inputs, weights)
        if keep and h is not None:
            keep(run[0], experts.outer(expert, h).mul_(experts.multiplier * gates))
    return {input_group: of_group.finish() for input_group, of_group in sums.items()}


def expert_sums(
    experts: Experts,
    route: Route,
    gradient: Tensor,
    part: slice,
    input_groups: Collection[str],
    rest: Rest,
    holds_out: ValidationShape = NO_VALIDATION,
    back: ExpertGradients | None = None,
) -> dict[str, list[Sums]]:
    """Return, for each of `input_groups`, the finished sums of each expert in the range `part`.

    `gradient` [tokens, hidden] is that of the place where the experts' output is added. `back` is filled in on the way.
    In a layer that `holds_out` validation tokens, only a few of the experts do.
    """
    precision = experts.backend.precision
    up_group, down_group = experts.input_groups
    # Experts that run side by side keep their inputs' gradients, to be added in order. That can be all the tokens'.
    runs_alone = threads_per_item() == torch.get_num_threads()

    validated = validated_matrices(experts.traced.count)

    def accumulator(expert: Expert, matrix: Tensor, input_group: str) -> Accumulator:
        rows, columns = matrix.shape
        return Accumulator(
            rows,
            columns,
            experts.backend,
            hessian=input_group in input_groups,
            power=current_recipe().expert_tempering,
            stands_for=rest.stands_for,
            holds_out=holds_out if expert.number in validated else NO_VALIDATION,
        )

    def backward(expert: Expert, token_chunks: list[Run]) -> tuple[dict[str, Sums], list[tuple[Tensor, Tensor]]]:
        """Return one expert's sums, and the gradients of its inputs that are still to be added, with their tokens."""
        up = accumulator(expert, expert.up, up_group)
        down = accumulator(expert, expert.down, down_group)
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
            dx = precision.matmul(dinner, expert.up)
            up.input_losses += input_losses(x, dx)
            down.input_losses += input_losses(h.detach(), dh)

            if back:
                if experts.traced.scales_input:
                    back.gates[token, slot] = (dx * route.x[token]).sum(-1)
                    dx = dx * route.gates[token, slot, None]
                else:
                    back.gates[token, slot] = experts.multiplier * dgate
                if runs_alone:
                    back.x.index_add_(0, token, dx)
                else:
                    input_gradients.append((token, dx))

            energy = up.add(x, dinner, token, overwrite=True)
            if back:
                back.energy[token, slot] = energy
            down.add(h.detach(), doutput.mul_(gate), token, overwrite=True)
        accumulators = {up_group: up, down_group: down}
        of_rest = rest.sums(expert)
        sums = {name: accumulators[name].finish(len(route.x), of_rest.get(name)) for name in input_groups}
        return sums, input_gradients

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
