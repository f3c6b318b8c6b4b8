"""The backward pass through one block."""

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from threading import get_ident

import torch
from torch import Tensor, nn

from bitwright.backend.threads import overlapped, together
from bitwright.measure.experts import Pull, expert_sums
from bitwright.measure.measurements import Measurements, keeps_hessians
from bitwright.measure.rerouting import add_rerouting
from bitwright.measure.statistics import Accumulator, Directions
from bitwright.model.blocks import BlockModel, Chunk, Stream
from bitwright.model.experts import CHUNK_TOKENS, ExpertTap, Route
from bitwright.model.roles import Role


@torch.no_grad()
def backward_block(
    model: BlockModel, layer: int, stream: Stream, route: Route | None, gradient: Tensor, measurements: Measurements
) -> None:
    """Save the block's statistics, and turn `gradient`, in place, from that of its output into that of its input."""
    shape, tap = stream.hidden.shape[:2], ExpertTap()
    pull = _backward_experts(model, layer, route, gradient.flatten(0, 1), measurements) if route else None
    sites = {site: ws for site, ws in model.inventory.sites().items() if ws[0].layer == layer and not ws[0].stacked}
    sums = {site: Accumulator(sum(w.shape[0] for w in ws), ws[0].shape[1], model.device) for site, ws in sites.items()}
    directions = {site: Directions(weights[0], model.device) for site, weights in sites.items()}
    linears = [weight.module for weights in sites.values() for weight in weights]
    seen: dict[int, dict[str, tuple[Tensor, Tensor]]] = defaultdict(dict)  # per thread

    def note(name: str, _module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[get_ident()][name] = inputs[0].detach(), output

    def backward(chunk: Chunk) -> dict[str, tuple[Tensor, Tensor]]:
        """Each linear's input and output gradient."""
        part = chunk.windows
        x = stream.hidden[part].requires_grad_()
        with torch.enable_grad():
            # A copy, since autograd hands this very tensor on to the last projection, and it is overwritten below.
            outputs, seeds = [model.run_block(layer, stream, chunk, x)[0]], [gradient[part].clone()]
        if pull:
            outputs += [tap.route.x, tap.route.gates]
            seeds += [whole.unflatten(0, shape)[part].flatten(0, 1) for whole in (pull.x, pull.gates)]
        own = seen.pop(get_ident(), {})
        gradient[part], *found = torch.autograd.grad(outputs, [x, *(own[name][1] for name in linears)], seeds)
        return {name: (own[name][0], g) for name, g in zip(linears, found, strict=True)}

    with model.loaded(layer), model.standing_in(model.experts.get(layer), tap), ExitStack() as stack:
        for name in linears:
            module = model.module.get_submodule(model.family.memory_name(name))
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        for found in stack.enter_context(overlapped(backward, zip(stream.chunks))):
            for site, weights in sites.items():
                inputs, gs = zip(*(found.pop(weight.module) for weight in weights), strict=True)
                sums[site].add(inputs[0], torch.cat(gs, -1) if len(gs) > 1 else gs[0])
                directions[site].add(gs[0])
    for site in sites:
        measurements.save(site, [sums.pop(site).finish(shape.numel())])
        measurements.save_directions(site, directions.pop(site))


def _backward_experts(model: BlockModel, layer: int, route: Route, gradient: Tensor, saving: Measurements) -> Pull:
    experts, tokens, keep = model.experts[layer], len(route.x), keeps_hessians(model.inventory, layer)
    pull = Pull(torch.zeros_like(route.x), torch.zeros_like(route.gates), torch.zeros_like(route.gates))
    finished = expert_sums(experts, route, gradient, slice(None), experts.sites if keep else (), pull)

    def reroute() -> None:
        for weight in model.inventory.weights.values():
            if weight.layer == layer and weight.role is Role.ROUTER and weight.shape[1:] == route.x.shape[1:]:
                add_rerouting(pull.x, model.weights.load(weight).to(model.device).float(), route, pull.gates, layer)

    def save_sums() -> None:
        for site, matrices in finished.items():
            saving.save(site, matrices)
        if not keep:
            saving.save_activations(experts.name, route, gradient)

    def save_pooled() -> None:
        pooled = Accumulator(1, route.x.shape[1], model.device)
        for x, energy in zip(route.x.split(CHUNK_TOKENS), pull.energy.split(CHUNK_TOKENS), strict=True):
            pooled.add(x, energy.sum(-1, keepdim=True).sqrt())
        saving.save(f"{experts.sites[0]}.pooled", [pooled.finish(tokens)])

    def save_directions() -> None:
        directions = Directions(model.inventory.sites()[experts.sites[1]][0], model.device)
        for g in gradient.split(CHUNK_TOKENS):
            directions.add(g)
        saving.save_directions(experts.sites[1], directions)

    together(save_pooled, save_directions, save_sums, reroute)
    return pull
