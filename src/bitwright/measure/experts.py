"""The backward pass through a block's routed experts, one expert at a time."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bitwright.measure.statistics import Accumulator, Measurements
from bitwright.runner.model import CHUNK_TOKENS, BlockModel, chunks, replaced


class ExpertTap(nn.Module):
    """Stands in for the experts. It notes its inputs and outputs zeros.

    A block only adds its experts' output to the residual stream, so no gradient depends on that output's value.
    """

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.x, self.chosen, self.gates = hidden_states, top_k_index, top_k_weights
        self.output = torch.zeros_like(hidden_states, requires_grad=True)
        return self.output


def backward_experts(
    model: BlockModel, layer: int, name: str, hidden: Tensor, gradient: Tensor, measurements: Measurements
) -> tuple[Tensor, Tensor]:
    """Save the experts' statistics. Returns the gradients of their input [tokens, hidden] and gates [tokens, k]."""
    x, chosen, gates, g = _tap(model, layer, name, hidden, gradient)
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
            inputs, outer, gate = x.index_select(0, token), g.index_select(0, token), gates[token, slot, None]
            inner = (inputs @ up.T).requires_grad_()
            with torch.enable_grad():
                h = activation(inner)
            dh = outer @ down
            dgates[token, slot] = (dh * h).sum(-1)
            (dinner,) = torch.autograd.grad(h, inner, dh * gate)
            dx.index_add_(0, token, dinner @ up)
            sums[0].add(inputs, dinner)
            sums[1].add(h.detach(), outer.mul_(gate))
        for done, accumulator in zip(finished, sums, strict=True):
            done.append(accumulator.finish(len(x)))
    for site, done in zip(sites, finished, strict=True):
        measurements.save(site, done)
    return dx, dgates


def _tap(model: BlockModel, layer: int, name: str, hidden: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
    """The experts' input, choices, gates and output gradient, for all tokens."""
    tap, pieces = ExpertTap(), []
    with replaced(model.module, name, tap), torch.enable_grad():
        for part in chunks(hidden):
            (g,) = torch.autograd.grad(model.run_block(layer, hidden[part]), tap.output, gradient[part])
            pieces.append((tap.x, tap.chosen, tap.gates, g))
    return tuple(torch.cat(piece) for piece in zip(*pieces, strict=True))
