"""The output head, where the backward pass starts."""

import numpy as np
import torch
from torch import Tensor

from bitwright.backend.threads import overlapped
from bitwright.measure.statistics import Accumulator
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.generate import probabilities

_SIGN_ROWS = 1 << 20


def sign_offsets(seed: int, window: int, length: int) -> Tensor:
    """Where each token's signs start in `sign_table`. Each window has its own stream, so batching changes nothing."""
    return torch.from_numpy(np.random.default_rng([seed, window]).integers(_SIGN_ROWS, size=length))


def sign_table(seed: int, vocabulary: int) -> Tensor:
    """Random signs, of which each token takes a run as long as the vocabulary."""
    signs = np.random.default_rng(seed).integers(2, size=_SIGN_ROWS + vocabulary - 1) * 2 - 1
    return torch.from_numpy(signs).float()


@torch.no_grad()
def backward_head(model: BlockModel, features: Tensor, is_text: Tensor, seed: int) -> tuple[Tensor, dict[str, Tensor]]:
    """The gradient of the head's input, which overwrites `features`, and the head's statistics.

    The logits' gradient is √p ⊙ ε − p (√p · ε) for random signs ε. Its covariance is diag(p) − p pᵀ, the Hessian of
    the KL. A label drawn from p has the same, but its rare surprises would leave most of the weight on a few tokens.
    """
    states, (rows, columns) = features.flatten(0, 1), model.graph.shapes[model.graph.head]
    sums = Accumulator(rows, columns, model.backend)
    offsets = torch.cat([sign_offsets(seed, i, features.shape[1]) for i in range(len(features))]).to(model.device)
    signs = sign_table(seed, rows).to(model.device).unfold(0, rows, 1)
    step = max(1, min(model.backend.batches.tokens // 4, model.backend.batches.logits // rows))

    def backward(part: slice) -> tuple[Tensor, Tensor]:
        x = states[None, part].clone().requires_grad_()
        with torch.enable_grad():
            output, logits = model.head(x)
        dlogits = torch.empty_like(logits[0])
        for rows in model.backend.cached_rows(dlogits):
            p = probabilities(logits[0, rows])
            own = p.sqrt().mul_(signs[offsets[part][rows], : p.shape[1]].mul_(is_text.flatten(0, 1)[part][rows]))
            torch.addcmul(own, p, own.sum(-1, keepdim=True), value=-1, out=dlogits[rows])
        dx, g = torch.autograd.grad(logits, [x, output], dlogits[None])
        states[part] = dx[0]
        return x.detach(), g

    parts = [slice(first, first + step) for first in range(0, len(states), step)]
    with model.loaded("head"), overlapped(backward, zip(parts)) as results:
        for x, g in results:
            sums.add(x, g)
    return states.view_as(features), sums.finish(len(states))


def tied_sums(head: dict[str, Tensor], lookup: dict[str, Tensor], columns: int) -> dict[str, Tensor]:
    """A tied table's statistics: the Hessians add, and the rows' shares mix in proportion to their traces."""
    diagonal, lookup = torch.arange(1, columns + 1).cumsum(0) - 1, lookup | {"hessian": lookup["hessian"].cpu()}
    as_head, as_lookup = head["hessian"][diagonal].sum(), lookup["hessian"][diagonal].sum()
    shares = torch.lerp(head["shares"], lookup["shares"], (as_lookup / (as_head + as_lookup)).nan_to_num(0.5))
    return {"hessian": head["hessian"] + lookup["hessian"], "shares": shares, "tokens": head["tokens"]}
