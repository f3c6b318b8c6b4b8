"""The two ends of the backward pass: the output head, where it starts, and the embedding, where it stops."""

import numpy as np
import torch
from torch import Tensor, nn

from bitwright.measure.statistics import Accumulator, Measurements
from bitwright.runner.model import BlockModel, chunks

_HEAD_TOKENS = 256  # a token's logits are as large as many hidden states


def label_draws(seed: int, window: int, length: int) -> Tensor:
    """Uniform numbers that pick a window's labels. Each window has its own stream, so batching changes nothing."""
    return torch.from_numpy(np.random.default_rng([seed, window]).random(length, dtype=np.float32))


def probabilities(logits: Tensor) -> Tensor:
    """Softmax, but never so small as to be subnormal when squared: a CPU multiplies those a hundred times slower."""
    return (logits - logits.amax(-1, keepdim=True)).clamp_min_(-28.0).softmax(-1)


def draw(p: Tensor, uniform: Tensor) -> Tensor:
    """One token [n, 1] from each distribution [n, vocabulary]."""
    cumulative = p.cumsum(-1)
    return torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:]).clamp_max_(cumulative.shape[1] - 1)


@torch.no_grad()
def backward_head(model: BlockModel, hidden: Tensor, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradient at the last block's output of labels drawn from the model itself, and the head's statistics.

    With such labels the squared gradient estimates the Fisher information, which is the Hessian of the KL.
    """
    head = model.module.get_submodule(model.family.head.removesuffix(".weight"))
    sums = Accumulator(*head.weight.shape)
    states = hidden.flatten(0, 1)
    draws = torch.cat([label_draws(seed, window, hidden.shape[1]) for window in range(len(hidden))])
    gradient = torch.empty_like(states)
    seen: list[Tensor] = []

    def note(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[:] = inputs[0], output

    with head.register_forward_hook(note):
        for first in range(0, len(states), _HEAD_TOKENS):
            part = slice(first, first + _HEAD_TOKENS)
            x = states[None, part].requires_grad_()
            with torch.enable_grad():
                logits = model.leave(x)
            p = probabilities(logits[0])
            labels = draw(p, draws[part])
            dlogits = p.scatter_add_(1, labels, torch.full(labels.shape, -1.0))
            dx, g = torch.autograd.grad(logits, [x, seen[1]], dlogits[None])
            gradient[part] = dx[0]
            sums.add(seen[0], g)
    return gradient.view_as(hidden), sums.finish(len(states))


@torch.no_grad()
def backward_embedding(
    model: BlockModel, windows: Tensor, gradient: Tensor, head: dict[str, Tensor], measurements: Measurements
) -> None:
    """Save the statistics of both tables. A lookup's error meets the gradient directly, so its H is Σ g gᵀ."""
    site = model.family.embedding.removesuffix(".weight")
    embedding = model.module.get_submodule(site)
    sums = Accumulator(*embedding.weight.shape)
    rows: list[Tensor] = []

    def track(_module: nn.Module, _inputs: tuple[Tensor, ...], output: Tensor) -> None:
        rows[:] = [output.requires_grad_()]

    with embedding.register_forward_hook(track):
        for part in chunks(windows):
            with torch.enable_grad():
                hidden = model.enter(windows[part])
            g = torch.autograd.grad(hidden, rows[0], gradient[part])[0].flatten(0, 1)
            sums.add_vectors(g)
            sums.energy.index_add_(0, windows[part].flatten(), g.square().sum(-1))
            sums.tokens += len(g)
    lookup = sums.finish(windows.numel())
    if model.inventory.tied:
        measurements.save(site, [_both(head, lookup, len(sums.lower))])
    else:
        measurements.save(site, [lookup])
        measurements.save(model.family.head.removesuffix(".weight"), [head])


def _both(head: dict[str, Tensor], lookup: dict[str, Tensor], columns: int) -> dict[str, Tensor]:
    """A tied table's statistics: the Hessians add, and the rows' shares mix in proportion to their traces."""
    diagonal = torch.arange(1, columns + 1).cumsum(0) - 1
    as_head, as_lookup = head["hessian"][diagonal].sum(), lookup["hessian"][diagonal].sum()
    shares = torch.lerp(head["shares"], lookup["shares"], (as_lookup / (as_head + as_lookup)).nan_to_num(0.5))
    return {"hessian": head["hessian"] + lookup["hessian"], "shares": shares, "tokens": head["tokens"]}
