"""Pool each example's last hidden states into one vector, in the ways that Sentence Transformers has."""

import torch
from torch import Tensor

from bitwright.model.run.examples import NOT_POOLED
from bitwright.store.readout import PoolingMode


def pool(states: Tensor, ids: Tensor, modes: tuple[PoolingMode, ...]) -> Tensor:
    """Return [examples, modes · width] for states [examples, length, width] and their ids [examples, length]."""
    is_pooled = (ids & NOT_POOLED == 0).to(states.device)[..., None]
    return torch.cat([_pool(states, is_pooled, mode) for mode in modes], -1)


def _pool(states: Tensor, is_pooled: Tensor, mode: PoolingMode) -> Tensor:
    if mode == "lasttoken":
        return states[:, -1]
    if mode == "max":
        return states.masked_fill(~is_pooled, -torch.inf).amax(1)
    weights = is_pooled.to(states.dtype)
    if mode == "cls":
        weights = weights * (weights.cumsum(1) == 1)
    if mode == "weightedmean":
        weights = weights * torch.arange(1, states.shape[1] + 1, device=states.device)[:, None]
    total = weights.sum(1)
    return (states * weights).sum(1) / (total.sqrt() if mode == "mean_sqrt_len_tokens" else total)
