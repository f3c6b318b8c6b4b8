"""The backward pass through a block's routed experts, one expert at a time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from bitwright.measure.statistics import Accumulator, Measurements
from bitwright.runner.model import CHUNK_TOKENS, BlockModel


class ExpertTap(nn.Module):
    """Stands in for the experts. It notes its inputs and outputs zeros.

    A block only adds its experts' output to the residual stream, so no gradient depends on that output's value.
    """

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.x, self.gates = hidden_states, top_k_weights
        return torch.zeros_like(hidden_states)


@contextmanager
def record_experts(model: BlockModel, layer: int, saved: dict[str, Tensor]) -> Iterator[None]:
    """Add to `saved` the input, choices and gates that reach the block's experts, if it has any."""
    calls: list[tuple[Tensor, ...]] = []
    name = model.experts_name(layer)
    if name is None:
        yield
        return
    with model.module.get_submodule(name).register_forward_pre_hook(lambda _, inputs: calls.append(inputs)):
        yield
    saved.update(zip(("x", "chosen", "gates"), map(torch.cat, zip(*calls, strict=True)), strict=True))


def backward_experts(
    model: BlockModel, name: str, saved: dict[str, Tensor], gradient: Tensor, measurements: Measurements
) -> tuple[Tensor, Tensor]:
    """Save the experts' statistics, given what `record_experts` saved and the gradient of their block's output.

    Returns the gradients of their input [tokens, hidden] and of their gates [tokens, k].
    """
    x, chosen, gates, g = saved["x"], saved["chosen"], saved["gates"], gradient.flatten(0, 1)
    setting = model.family.residual_multiplier
    multiplier = getattr(model.module.config, setting) if setting else 1.0
    activation: Callable[[Tensor], Tensor] = model.module.get_submodule(name)._apply_gate
    sites = f"{name}.gate_up_proj", f"{name}.down_proj"
    dx, dgates = torch.zeros_like(x), torch.zeros_like(gates)
    finished: tuple[list[dict[str, Tensor]], ...] = [], []
    for expert in range(model.inventory.experts):
        up, down = (model.weights.load_site(model.groups[site], slice(expert, expert + 1))[0] for site in sites)
        sums = Accumulator(*up.shape), Accumulator(*down.shape)
        routed = (chosen == expert).nonzero()
        for first in range(0, len(routed), CHUNK_TOKENS):
            token, slot = routed[first : first + CHUNK_TOKENS].unbind(1)
            inputs, outer = x.index_select(0, token), g.index_select(0, token)
            gate = multiplier * gates[token, slot, None]
            inner = (inputs @ up.T).requires_grad_()
            with torch.enable_grad():
                h = activation(inner)
            dh = outer @ down
            dgates[token, slot] = multiplier * (dh * h).sum(-1)
            (dinner,) = torch.autograd.grad(h, inner, dh * gate)
            dx.index_add_(0, token, dinner @ up)
            sums[0].add(inputs, dinner)
            sums[1].add(h.detach(), outer.mul_(gate))
        for done, accumulator in zip(finished, sums, strict=True):
            done.append(accumulator.finish(len(x)))
    for site, done in zip(sites, finished, strict=True):
        measurements.save(site, done)
    return dx, dgates
