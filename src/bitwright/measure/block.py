"""The backward pass through one stage, which finds each linear's inputs x and output gradients g for its Hessians."""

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
from bitwright.measure.experts import ExpertGradients, Rest, expert_sums
from bitwright.measure.forward import SavedRest
from bitwright.measure.held_out import NO_VALIDATION, ValidationShape, validated_groups
from bitwright.measure.hessians import Accumulator, OutputHessian, Sums
from bitwright.measure.input_losses import input_losses
from bitwright.measure.measurements import Measurements
from bitwright.measure.rerouting import add_rerouting
from bitwright.model.run.blocks import BlockModel, Chunk, Routing, Stream
from bitwright.model.run.experts import Expert, Route
from bitwright.model.run.lookups import Lookup
from bitwright.model.run.tape import ENTRY, State
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe

#: The new gradients seldom fit the holes that the states leave, so the heap is trimmed after so many bytes of those.
_TRIM_BYTES = 200_000_000

#: By parameter, the (x, g) of each time that it was used. An embedding has the ids in place of x.
Calls = dict[str, list[tuple[Tensor, Tensor]]]
#: By parameter, what `input_losses` gives for each time that it was used.
InputLosses = dict[str, list[Tensor]]


@torch.no_grad()
def backward_stage(
    model: BlockModel,
    stage: int,
    stream: Stream,
    routing: Routing | None,
    gradients: list[State],
    measurements: Measurements,
    rest: SavedRest,
    validation: ValidationShape,
) -> dict[str, Sums]:
    """Return the sums of a stage's linears and embeddings. Its experts' sums and each G are saved on the way.

    `gradients` holds each chunk's gradients by variable. Those of the stage's outputs are replaced by those of its
    inputs. The stream is emptied a chunk at a time, so that the new gradients take the memory of its states. It holds
    the sampled tokens alone, and `rest` has the sums of the others.
    """
    input_groups = _dense_input_groups(model, stage)
    validated = dict.fromkeys(validated_groups(model.inventory), validation)
    H: dict[str, Accumulator] = {}
    G: dict[str, OutputHessian] = {}
    for name, weights in input_groups.items():
        rows = sum(weight.shape[0] for weight in weights)
        stands_for = rest.stands_for if rest.has(name) else 1.0
        holds_out = validated.get(name, NO_VALIDATION)
        H[name] = Accumulator(rows, weights[0].shape[1], model.backend, stands_for=stands_for, holds_out=holds_out)
        G[name] = OutputHessian(weights[0], model.backend, holds_out)

    with model.loaded(stage), model.backend.differentiating(), ExitStack() as stack:
        model.prefetch(stage - 1)
        from_experts = None
        if routing:
            gradient = _routed_gradient(model, stage, stream, routing, gradients)
            release_memory()  # The chunks' gradients may just have moved into one tensor.
            holds_out = validated.get(model.experts[stage].input_groups[0], NO_VALIDATION)
            from_experts = _backward_experts(model, stage, routing.route, gradient, measurements, rest, holds_out)
            del gradient

        backward = _ChunkBackward(model, stage, routing, from_experts)
        linears = [weight for weights in input_groups.values() for weight in weights if weight.writer]
        for parameter in {parameter for weight in linears for parameter in weight.fills}:
            backward.hook(parameter, stack)

        chunk_bytes = sum(value.nbytes for value in stream.states[0].values())
        chunks_per_trim = max(1, _TRIM_BYTES // max(1, chunk_bytes))
        chunks = list(zip(stream.chunks, stream.states, gradients, strict=True))
        for count, (calls, losses) in enumerate(stack.enter_context(overlapped(backward.run, chunks)), 1):
            places = _places(stream.chunks[count - 1].tokens, model)
            for name, weights in input_groups.items():
                _add_calls(model, weights, calls, places, H[name], G[name])
                H[name].input_losses += sum(loss for parameter in _parameters(weights) for loss in losses[parameter])
            calls.clear()
            if count % chunks_per_trim == 0:
                release_memory()

    for name in input_groups:
        measurements.save_output_hessian(name, G.pop(name))
    tokens = stream.chunks[-1].tokens.stop
    return {name: H.pop(name).finish(tokens, rest.load(name)) for name in input_groups}


def _dense_input_groups(model: BlockModel, stage: int) -> dict[str, list[Weight]]:
    """Return a stage's input groups, without those of routed experts and of the head."""
    layer = None if stage == ENTRY else stage
    return {
        name: weights
        for name, weights in model.inventory.input_groups().items()
        if weights[0].layer == layer and not weights[0].stacked and weights[0].name != model.graph.head
    }


class _ChunkBackward:
    """Runs one stage forward and backward on a chunk of windows. Several threads may do so at once."""

    def __init__(
        self, model: BlockModel, stage: int, routing: Routing | None, from_experts: ExpertGradients | None
    ) -> None:
        self._model = model
        self._stage = stage
        self._routing = routing
        self._from_experts = from_experts
        #: By thread: the parameter, the input and the output of each linear that has run.
        self._noted: dict[int, list[tuple[str, Tensor, GradientEdge]]] = defaultdict(list)
        #: By thread: where the backward pass of its chunk puts the linears' input losses.
        self._losses: dict[int, InputLosses] = {}

    def hook(self, parameter: str, stack: ExitStack) -> None:
        """Note the calls of a parameter's linear until the stack is closed."""
        model = self._model
        module = model.module.get_submodule(parameter.removesuffix(".weight"))
        stack.enter_context(module.register_forward_pre_hook(partial(self._watch_input, parameter)))
        stack.enter_context(module.register_forward_hook(partial(self._note, parameter)))
        traced = model.graph.linears.get(parameter)
        if type(module) is nn.Linear and traced and traced.is_last_op:
            module.forward = partial(_GradientOnly.apply, module, model.backend.precision)  # type: ignore[method-assign]
            stack.callback(delattr, module, "forward")

    def run(self, chunk: Chunk, state: State, gradient: State) -> tuple[Calls, InputLosses]:
        """Return what was seen of the hooked linears and the embeddings. `gradient` is updated and `state` emptied."""
        losses = self._losses[get_ident()] = defaultdict(list)
        inputs = {key: state[key].detach().requires_grad_() for key in sorted(state) if state[key].is_floating_point()}
        routed = None
        if self._routing and self._routing.output is not None:
            routed = self._routing.output[chunk.tokens]
        lookups: list[Lookup] = []
        with torch.enable_grad():
            outputs = self._model.run(self._stage, chunk, state | inputs, routed, lookups)

        seeds = [(outputs[key], gradient.pop(key)) for key in outputs if key in gradient]
        if self._from_experts:
            route = self._model.experts[self._stage].noted.route
            seeds.append((route.x, self._from_experts.x[chunk.tokens]))
            seeds.append((route.gates, self._from_experts.gates[chunk.tokens]))
        noted = self._noted.pop(get_ident(), [])
        noted += [(table, ids, get_gradient_edge(rows)) for table, ids, rows in lookups]
        found = _gradients(seeds, [*inputs.values(), *(output for _, _, output in noted)])

        for key, g in zip(inputs, found[: len(inputs)], strict=True):
            if g is not None:
                gradient[key] = gradient[key] + g if key in gradient else g
        calls: Calls = defaultdict(list)
        for (parameter, x, _), g in zip(noted, found[len(inputs) :], strict=True):
            if g is not None:
                calls[parameter].append((x, g))
        state.clear()
        return calls, losses

    def _watch_input(self, parameter: str, _module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Give a linear its own view of its input, whose gradient then holds nothing from the input's other readers."""
        if not inputs or not inputs[0].requires_grad:
            return inputs
        x = inputs[0].view_as(inputs[0])
        values = x.detach()
        losses = self._losses[get_ident()][parameter]
        x.register_hook(lambda dx: losses.append(input_losses(values, dx)))
        return x, *inputs[1:]

    def _note(self, parameter: str, _module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        # The edge leads to this output's gradient even if the model overwrites the output.
        if output.requires_grad:
            self._noted[get_ident()].append((parameter, inputs[0].detach(), get_gradient_edge(output)))


class _GradientOnly(torch.autograd.Function):
    """Stands in for a block's last linear. No gradient depends on its output, so that is not computed again."""

    @staticmethod
    def forward(ctx: Any, linear: nn.Linear, precision: Precision, x: Tensor) -> Tensor:
        ctx.linear = linear
        ctx.precision = precision
        return x.new_zeros(*x.shape[:-1], linear.out_features)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.precision.matmul(gradients[0], ctx.linear.weight)


def _gradients(seeds: list[tuple[Tensor, Tensor]], inputs: list[Any]) -> tuple[Tensor | None, ...]:
    """Return the gradient of each input, given pairs of an output and its gradient. An unused input gets None."""
    seeds = [(output, seed) for output, seed in seeds if output.requires_grad]
    if not seeds or not inputs:
        return (None,) * len(inputs)
    outputs = [output for output, _ in seeds]
    return torch.autograd.grad(outputs, inputs, [seed for _, seed in seeds], allow_unused=True)


def _parameters(input_group: list[Weight]) -> list[str]:
    return list(dict.fromkeys(name for weight in input_group for name in weight.fills))


def _places(tokens: slice, model: BlockModel) -> Tensor:
    return torch.arange(tokens.start, tokens.stop, device=model.device)


def _add_calls(
    model: BlockModel, input_group: list[Weight], calls: Calls, places: Tensor, H: Accumulator, G: OutputHessian
) -> None:
    """Add the calls of one chunk, whose tokens have these `places`, to the sums of an input group."""
    parameters = _parameters(input_group)
    # Several stored weights may be joined into one parameter of the model.
    joined = [weight for name in parameters for weight in model.inventory.filling.get(name, ())]
    for call in zip(*(calls[name] for name in parameters), strict=True):
        x = call[0][0]
        gradients = [g for _, g in call]
        if input_group[0].is_table:
            first_row = sum(weight.shape[0] for weight in joined[: joined.index(input_group[0])])
            H.add_lookups(x - first_row, gradients[0])
            continue
        g = torch.cat(gradients, -1) if len(gradients) > 1 else gradients[0]
        if joined != input_group:  # The linear has its rows in another order.
            by_weight = dict(zip(joined, g.split([weight.shape[0] for weight in joined], -1), strict=True))
            g = torch.cat([by_weight[weight] for weight in input_group], -1)
        if model.inventory.readout and current_recipe().joins_tokens and x.dim() == 3:
            H.add(*_as_independent_tokens(x, g), places)
        else:
            H.add(x, g, places)
        G.add(g, places)


def _as_independent_tokens(x: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    """Mix each example's inputs and gradients [examples, length, ...], so that its gradients become orthogonal.

    An example has one output, so its tokens' errors add up before they are squared. Its exact H is

        Σₜ Σₛ (gₜ · gₛ) xₜ xₛᵀ

    Under mean pooling the tokens have much the same gradient, and the terms between two of them are most of that sum.
    With the eigenvectors U of g gᵀ, the tokens Uᵀx and Uᵀg give the same sum, and have no such terms.
    """
    products = g @ g.mT
    products /= products.diagonal(dim1=1, dim2=2).amax(1).clamp_min(torch.finfo(g.dtype).tiny)[:, None, None]
    U = torch.linalg.eigh(products.nan_to_num_().cpu().double()).eigenvectors.to(g)  # A GPU is slow at small ones.
    return U.mT @ x, U.mT @ g


def _routed_gradient(model: BlockModel, layer: int, stream: Stream, routing: Routing, gradients: list[State]) -> Tensor:
    """Return the gradient [tokens, hidden] at the place where the experts' output is added."""
    total = routing.route.x.new_zeros(stream.chunks[-1].tokens.stop, routing.route.x.shape[1])

    def fill(chunk: Chunk, state: State, gradient: State) -> None:
        part = total[chunk.tokens]
        if routing.output is None:
            # The block only adds the experts' output, so this is the gradient of its result. It is held only once.
            key = chunk.stages[layer].result or 0
            gradient[key] = part.view_as(gradient[key]).copy_(gradient[key])
            return
        routed = routing.output[chunk.tokens].requires_grad_()
        with torch.enable_grad():
            outputs = model.run(layer, chunk, state, routed)
        (found,) = _gradients([(outputs[key], gradient[key]) for key in outputs if key in gradient], [routed])
        if found is not None:
            part.copy_(found)

    with overlapped(fill, list(zip(stream.chunks, stream.states, gradients, strict=True))) as results:
        list(results)
    return total


def _backward_experts(
    model: BlockModel,
    layer: int,
    whole: Route,
    gradient: Tensor,
    measurements: Measurements,
    rest: SavedRest,
    holds_out: ValidationShape,
) -> ExpertGradients:
    """Save all the sums of a layer's routed experts, and return the gradients that they pass back to their block.

    The route goes on beyond the sampled tokens if the experts' Hessians are to be rebuilt from it.
    """
    experts = model.experts[layer]
    up_group, down_group = experts.input_groups
    tokens = len(gradient)
    route = whole.of(slice(tokens))
    chunk_tokens = model.backend.batches.tokens
    parts = [slice(first, min(tokens, first + chunk_tokens)) for first in range(0, tokens, chunk_tokens)]
    keeps_hessians = measurements.keeps_hessians(layer, tokens + rest.tokens)
    back = ExpertGradients(torch.zeros_like(route.x), torch.zeros_like(route.gates), torch.zeros_like(route.gates))
    summed_groups = experts.input_groups if keeps_hessians else ()

    def sums_of_rest(expert: Expert) -> dict[str, Sums]:
        return {name: sums for name in summed_groups if (sums := rest.load(name, expert.number))}

    finished = expert_sums(
        experts, route, gradient, slice(None), summed_groups, Rest(rest.stands_for, sums_of_rest), holds_out, back
    )

    def save_pooled() -> None:
        pooled = Accumulator(1, route.x.shape[1], model.backend, stands_for=rest.stands_for, holds_out=holds_out)
        for part in parts:
            pooled.add(route.x[part], back.energy[part].sum(-1, keepdim=True).sqrt(), _places(part, model))
        measurements.save(f"{up_group}.pooled", [pooled.finish(tokens, rest.load(f"{up_group}.pooled"))])

    def save_output_hessian() -> None:
        G = OutputHessian(model.inventory.input_groups()[down_group][0], model.backend, holds_out)
        for part in parts:
            G.add(gradient[part], _places(part, model))
        measurements.save_output_hessian(down_group, G)

    def save_sums() -> None:
        for input_group, matrices in finished.items():
            measurements.save(input_group, matrices)
        if not keeps_hessians:
            measurements.save_activations(experts.name, whole, gradient, holds_out)

    def reroute() -> None:
        if experts.traced.router:
            router = model.module.get_parameter(experts.traced.router)
            add_rerouting(back.x, router, route, back.gates, layer, chunk_tokens)

    together(save_pooled, save_output_hessian, save_sums, reroute)
    return back
