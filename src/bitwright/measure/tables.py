"""The two ends of the backward pass: the output head, where it starts, and the embedding, where it stops."""

import numpy as np
import torch
from torch import Tensor, nn

from bitwright.measure.measurements import Measurements
from bitwright.measure.statistics import Accumulator
from bitwright.model.blocks import BlockModel, Chunk
from bitwright.model.decoding import probabilities

_HEAD_LOGITS = 8_000_000  # a token's logits are as large as many hidden states
_HEAD_TOKENS = 512
_SIGN_ROWS = 1 << 20


def sign_offsets(seed: int, window: int, length: int) -> Tensor:
    """Where each token's signs start in `sign_table`. Each window has its own stream, so batching changes nothing."""
    return torch.from_numpy(np.random.default_rng([seed, window]).integers(_SIGN_ROWS, size=length))


def sign_table(seed: int, vocabulary: int) -> Tensor:
    """Random signs, of which each token takes a run as long as the vocabulary."""
    signs = np.random.default_rng(seed).integers(2, size=_SIGN_ROWS + vocabulary - 1) * 2 - 1
    return torch.from_numpy(signs).float()


@torch.no_grad()
def backward_head(model: BlockModel, hidden: Tensor, is_text: Tensor, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradient at the last block's output, and the head's statistics.

    The logits' gradient is √p ⊙ ε − p (√p · ε) for random signs ε. Its covariance is diag(p) − p pᵀ, the Hessian of
    the KL. A label drawn from p has the same, but its rare surprises would leave most of the weight on a few tokens.
    """
    head = model.module.get_submodule(model.family.head.removesuffix(".weight"))
    sums = Accumulator(model.inventory.vocabulary, model.inventory.hidden, model.device)
    states = hidden.flatten(0, 1)
    offsets = torch.cat([sign_offsets(seed, window, hidden.shape[1]) for window in range(len(hidden))]).to(model.device)
    signs = sign_table(seed, model.inventory.vocabulary).to(model.device).unfold(0, model.inventory.vocabulary, 1)
    gradient = torch.empty_like(states)
    seen: list[Tensor] = []

    def note(_module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[:] = inputs[0], output

    step = min(_HEAD_TOKENS, _HEAD_LOGITS // model.inventory.vocabulary)
    with model.loaded("exit"), head.register_forward_hook(note):
        for first in range(0, len(states), step):
            part = slice(first, first + step)
            x = states[None, part].requires_grad_()
            with torch.enable_grad():
                logits = model.leave(x)
            p = probabilities(logits[0])
            dlogits = p.sqrt().mul_(signs[offsets[part]].mul_(is_text.flatten(0, 1)[part]))
            dlogits.addcmul_(p, dlogits.sum(-1, keepdim=True), value=-1)
            dx, g = torch.autograd.grad(logits, [x, seen[1]], dlogits[None])
            gradient[part] = dx[0]
            sums.add(seen[0], g)
    return gradient.view_as(hidden), sums.finish(len(states))


@torch.no_grad()
def backward_embedding(
    model: BlockModel,
    windows: Tensor,
    chunks: list[Chunk],
    gradient: Tensor,
    head: dict[str, Tensor],
    measurements: Measurements,
) -> None:
    """Save the statistics of both tables. A lookup's error meets the gradient directly, so its H is Σ g gᵀ."""
    site = model.family.embedding.removesuffix(".weight")
    embedding = model.module.get_submodule(site)
    sums = Accumulator(model.inventory.vocabulary, model.inventory.hidden, model.device)
    rows: list[Tensor] = []

    def track(_module: nn.Module, _inputs: tuple[Tensor, ...], output: Tensor) -> None:
        rows[:] = [output.requires_grad_()]

    with model.loaded("entry"), embedding.register_forward_hook(track):
        for part in (chunk.windows for chunk in chunks):
            with torch.enable_grad():
                hidden = model.embed(windows[part])
            g = torch.autograd.grad(hidden, rows[0], gradient[part])[0].flatten(0, 1)
            g = g * getattr(embedding, "embed_scale", 1)  # Gemma's lookup scales its own output
            sums.add_vectors(g)
            sums.energy.index_add_(0, windows[part].flatten().to(model.device), g.square().sum(-1))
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
