"""The backward pass through one block."""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from bitwright.measure.experts import ExpertTap, backward_experts
from bitwright.measure.statistics import Accumulator, Measurements
from bitwright.runner.model import BlockModel, chunks, replaced


@torch.no_grad()
def backward_block(
    model: BlockModel, layer: int, saved: dict[str, Tensor], gradient: Tensor, measurements: Measurements
) -> None:
    """Save the block's statistics, and turn `gradient`, in place, from that of its output into that of its input."""
    hidden = saved["hidden"]
    sites = {
        site: weights
        for site, weights in model.inventory.sites().items()
        if weights[0].layer == layer and not weights[0].stacked
    }
    sums = {site: Accumulator(sum(w.shape[0] for w in ws), ws[0].shape[1]) for site, ws in sites.items()}
    linears = [weight.module for weights in sites.values() for weight in weights]
    seen: dict[str, tuple[Tensor, Tensor]] = {}

    def note(name: str, _module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[name] = inputs[0].detach(), output

    with model.loaded(layer, experts=False), ExitStack() as stack:
        experts, tap = model.experts_name(layer), ExpertTap()
        if experts:
            from_experts = backward_experts(model, experts, saved, gradient, measurements)
            dx, dgates = (g.unflatten(0, hidden.shape[:2]) for g in from_experts)
            stack.enter_context(replaced(model.module, experts, tap))
        for name in linears:
            module = model.module.get_submodule(model.family.memory_name(name))
            stack.enter_context(module.register_forward_hook(partial(note, name)))
        for part in chunks(hidden):
            x = hidden[part].requires_grad_()
            with torch.enable_grad():
                # A copy, since autograd hands this very tensor on to the last projection, and it is overwritten below.
                outputs, seeds = [model.run_block(layer, x)], [gradient[part].clone()]
            if experts:
                outputs += [tap.x, tap.gates]
                seeds += [dx[part].flatten(0, 1), dgates[part].flatten(0, 1)]
            gradient[part], *found = torch.autograd.grad(outputs, [x, *(seen[name][1] for name in linears)], seeds)
            g = dict(zip(linears, found, strict=True))
            for site, weights in sites.items():
                sums[site].add(seen[weights[0].module][0], torch.cat([g[weight.module] for weight in weights], -1))
    for site, accumulator in sums.items():
        measurements.save(site, [accumulator.finish(hidden.shape[0] * hidden.shape[1])])
