"""The cost of rerouting, which no gradient sees, as a term of the gradient.

An error that moves the margin between a token's last expert and the runner-up by a variance v swaps them with a chance
of √(v / 2π) / m, where m is the mean margin. A swap costs about c = (gate · its gradient)². At the usual rate of one
swap in four tokens, a gradient of √c / m along the margin, with a random sign, prices that between its mean and its
slope in v.
"""

import torch
from torch import Tensor

from bitwright.model.run.experts import Route


def add_rerouting(
    gradient: Tensor, router: Tensor, route: Route, gate_gradients: Tensor, seed: int, chunk: int = 2048
) -> None:
    """Add the term to the `gradient` [tokens, hidden] of the experts' input, `chunk` tokens at a time.

    `router` is [experts, hidden], and `gate_gradients` [tokens, k]. Margins are those of the plain logits, whatever the
    model's rule of selection.
    """
    k = route.chosen.shape[1]
    if k >= len(router):
        return
    ranked = [(x @ router.T).topk(k + 1) for x in route.x.split(chunk)]
    # These are [tokens, 2], for each token's last expert and its runner-up.
    logits = torch.cat([top.values[:, -2:] for top in ranked])
    rivals = torch.cat([top.indices[:, -2:] for top in ranked])
    mean_margin = float((logits[:, 0] - logits[:, 1]).mean())
    if not mean_margin > 0:
        return
    # One gate's gradient is a single noisy draw, so the weaker half of a token's experts stand in for the last.
    gates, slots = route.gates.topk(max(1, k // 2), largest=False)
    gate_gradient = gate_gradients.gather(1, slots).square().mean(1).sqrt()
    signs = torch.randint(2, (len(gates),), generator=torch.Generator().manual_seed(seed)).to(gates.device) * 2 - 1
    sizes = signs * gates[:, 0] * gate_gradient / mean_margin
    for part, pair, size in zip(gradient.split(chunk), rivals.split(chunk), sizes.split(chunk), strict=True):
        part.addcmul_(router[pair[:, 0]] - router[pair[:, 1]], size[:, None])
