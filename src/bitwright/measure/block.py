"""The backward pass through one stage."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from bitwright.backend.memory import release_memory
from bitwright.backend.precision import Precision
from bitwright.backend.threads import overlapped, together
from bitwright.measure.experts import ExpertGradients, Sums, expert_sums
from bitwright.measure.measurements import Measurements
from bitwright.measure.rerouting import add_rerouting
from bitwright.measure.statistics import Accumulator, OutputHessian
from bitwright.model.run.blocks import BlockModel, Chunk, Routing, Stream
from bitwright.model.run.experts import Route
from bitwright.model.run.lookups import Lookup
from bitwright.model.run.tape import ENTRY, State
from bitwright.model.weights.weight import Weight

#: The new gradients seldom fit the holes that the states leave, so the heap is trimmed after so many bytes of those.
_TRIM_BYTES = 200_000_000

#: Each time that a linear ran, its input and its output's gradient; for a table, the ids and their rows' gradient.
Calls = dict[str, list[tuple[Tensor, Tensor]]]


@torch.no_grad()
def backward_stage(
    model: BlockModel, stage: int, stream: Stream, routing: Routing | None, gradients: list[State], saving: Measurements
) -> dict[str, Sums]:
    """The sums of the stage's linears and tables. Its experts' sums and all directions are saved on the way.

    `gradients` holds each chunk's, by variable. Those of what the stage gives are passed on to what it reads. The
    stream is emptied a chunk at a time, so that the new gradients take the memory of its states.
    """
    layer = None if stage == ENTRY else stage
    input_groups = {
        input_group: ws
        for input_group, ws in model.inventory.input_groups().items()
        if ws[0].layer == layer and not ws[0].stacked
    }
    input_groups = {
        input_group: weights for input_group, weights in input_groups.items() if weights[0].name != model.graph.head
    }
    sums = {
        input_group: Accumulator(sum(w.shape[0] for w in ws), ws[0].shape[1], model.backend)
        for input_group, ws in input_groups.items()
    }
    directions = {
        input_group: OutputHessian(weights[0], model.backend) for input_group, weights in input_groups.items()
    }
    linears = {
        name for weights in input_groups.values() for weight in weights if weight.writer for name in weight.fills
    }
    seen: dict[int, list[tuple[str, Tensor, GradientEdge]]] = defaultdict(list)  # per thread

    def note(name: str, _module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        """The edge leads to this output's gradient even if the model overwrites it."""
        if output.requires_grad:
            seen[get_ident()].append((name, inputs[0].detach(), get_gradient_edge(output)))

    def backward(chunk: Chunk, state: State, gradient: State) -> Calls:
        read = {key: state[key].detach().requires_grad_() for key in sorted(state) if state[key].is_floating_point()}
        routed, lookups = (
            None if not routing or routing.output is None else routing.output[chunk.tokens],
            list[Lookup](),
        )
        with torch.enable_grad():
            given = model.run(stage, chunk, state | read, routed, lookups)
        seeds = [(given[key], gradient.pop(key)) for key in given if key in gradient]
        if back:
            route = model.experts[stage].noted.route
            seeds += [(route.x, back.x[chunk.tokens]), (route.gates, back.gates[chunk.tokens])]
        calls = seen.pop(get_ident(), []) + [(table, ids, get_gradient_edge(rows)) for table, ids, rows in lookups]
        found = _gradients(seeds, [*read.values(), *(output for _, _, output in calls)])
        for key, g in zip(read, found, strict=False):
            if g is not None:
                gradient[key] = gradient[key] + g if key in gradient else g
        results: Calls = defaultdict(list)
        for (name, x, _), g in zip(calls, found[len(read) :], strict=True):
            results[name] += [] if g is None else [(x, g)]
        state.clear()
        return results

    with model.loaded(stage), model.backend.differentiating(), ExitStack() as stack:
        model.prefetch(stage - 1)
        back = None
        if routing:
            gradient = _routed_gradient(model, stage, stream, routing, gradients)
            release_memory()  # the chunks' gradients may just have moved into one tensor
            back = _backward_experts(model, stage, routing.route, gradient, saving)
            del gradient
        for name in linears:
            module = model.module.get_submodule(name.removesuffix(".weight"))
            stack.enter_context(module.register_forward_hook(partial(note, name)))
            if type(module) is nn.Linear and name in model.graph.linears and model.graph.linears[name].is_last_op:
                module.forward = partial(_GradientOnly.apply, module, model.backend.precision)  # type: ignore[method-assign]
                stack.callback(delattr, module, "forward")
        each = zip(stream.chunks, stream.states, gradients, strict=True)
        chunk_bytes = sum(value.nbytes for value in stream.states[0].values())
        chunks_per_trim = max(1, _TRIM_BYTES // max(1, chunk_bytes))
        for count, calls in enumerate(stack.enter_context(overlapped(backward, each)), 1):
            for input_group, weights in input_groups.items():
                _add(model, weights, calls, sums[input_group], directions[input_group])
            calls.clear()
            if count % chunks_per_trim == 0:
                release_memory()
    for input_group in input_groups:
        saving.save_directions(input_group, directions.pop(input_group))
    return {input_group: sums.pop(input_group).finish(stream.chunks[-1].tokens.stop) for input_group in input_groups}


class _GradientOnly(torch.autograd.Function):
    """For a linear that closes its block. No gradient depends on its output, so that is not computed again."""

    @staticmethod
    def forward(ctx: Any, linear: nn.Linear, precision: Precision, x: Tensor) -> Tensor:
        ctx.linear, ctx.precision = linear, precision
        return x.new_zeros(*x.shape[:-1], linear.out_features)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.precision.matmul(gradients[0], ctx.linear.weight)


def _gradients(seeds: list[tuple[Tensor, Tensor]], of: list[Any]) -> tuple[Tensor | None, ...]:
    seeds = [(output, seed) for output, seed in seeds if output.requires_grad]
    if not seeds or not of:
        return (None,) * len(of)
    return torch.autograd.grad([output for output, _ in seeds], of, [seed for _, seed in seeds], allow_unused=True)


def _add(
    model: BlockModel, input_group: list[Weight], calls: Calls, sums: Accumulator, directions: OutputHessian
) -> None:
    parameters = list(dict.fromkeys(name for weight in input_group for name in weight.fills))
    joined = [weight for name in parameters for weight in model.inventory.filling.get(name, ())]
    for call in zip(*(calls[name] for name in parameters), strict=True):
        x, gs = call[0][0], [g for _, g in call]
        if input_group[0].is_table:  # it may be one of several that are joined into a table
            sums.add_lookups(x - sum(weight.shape[0] for weight in joined[: joined.index(input_group[0])]), gs[0])
            continue
        g = torch.cat(gs, -1) if len(gs) > 1 else gs[0]
        if joined != input_group:  # the linear has its rows in another order
            rows = dict(zip(joined, g.split([weight.shape[0] for weight in joined], -1), strict=True))
            g = torch.cat([rows[weight] for weight in input_group], -1)
        sums.add(x, g)
        directions.add(g)


def _routed_gradient(model: BlockModel, layer: int, stream: Stream, routing: Routing, gradients: list[State]) -> Tensor:
    """The gradient [tokens, hidden] where the experts' output is added."""
    total = torch.zeros_like(routing.route.x)

    def find(chunk: Chunk, state: State, gradient: State) -> None:
        own = total[chunk.tokens]
        if routing.output is None:
            key = chunk.stages[layer].result or 0
            gradient[key] = own.view_as(gradient[key]).copy_(gradient[key])  # so that it is held once
            return
        routed = routing.output[chunk.tokens].requires_grad_()
        with torch.enable_grad():
            given = model.run(layer, chunk, state, routed)
        (found,) = _gradients([(given[key], gradient[key]) for key in given if key in gradient], [routed])
        if found is not None:
            own.copy_(found)

    with overlapped(find, zip(stream.chunks, stream.states, gradients, strict=True)) as results:
        list(results)
    return total


def _backward_experts(
    model: BlockModel, layer: int, route: Route, gradient: Tensor, saving: Measurements
) -> ExpertGradients:
    experts, tokens, keep = model.experts[layer], len(route.x), saving.keeps_hessians(layer, len(route.x))
    chunk = model.backend.batches.tokens
    back = ExpertGradients(torch.zeros_like(route.x), torch.zeros_like(route.gates), torch.zeros_like(route.gates))
    finished = expert_sums(experts, route, gradient, slice(None), experts.input_groups if keep else (), back)

    def reroute() -> None:
        if router := experts.traced.router:
            add_rerouting(back.x, model.module.get_parameter(router), route, back.gates, layer, chunk)

    def save_sums() -> None:
        for input_group, matrices in finished.items():
            saving.save(input_group, matrices)
        if not keep:
            saving.save_activations(experts.name, route, gradient)

    def save_pooled() -> None:
        pooled = Accumulator(1, route.x.shape[1], model.backend)
        for x, energy in zip(route.x.split(chunk), back.energy.split(chunk), strict=True):
            pooled.add(x, energy.sum(-1, keepdim=True).sqrt())
        saving.save(f"{experts.input_groups[0]}.pooled", [pooled.finish(tokens)])

    def save_directions() -> None:
        directions = OutputHessian(model.inventory.input_groups()[experts.input_groups[1]][0], model.backend)
        for g in gradient.split(chunk):
            directions.add(g)
        saving.save_directions(experts.input_groups[1], directions)

    together(save_pooled, save_directions, save_sums, reroute)
    return back
