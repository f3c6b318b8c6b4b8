"""The best scales and biases for given codes."""

from dataclasses import replace

import torch
from torch import Tensor

from bitwright.rounding.grid import Grid, Moments, Rounded

_REFIT_BLOCK = 128


def refit(W: Tensor, H: Tensor, rounded: Rounded, grid: Grid) -> tuple[Rounded, Tensor]:
    """With the codes frozen, move each group's scale and bias to the least-squares optimum under H.

    Groups take turns (Gauss-Seidel), so each sees the stored values of the others, and a move is kept only where it
    lowers the loss. Also returns each row's e H eᵀ.
    """
    scales, biases = rounded.scales.clone(), rounded.biases.clone()
    E, loss = W - rounded.decode(), W.new_zeros(W.shape[:2])
    step = grid.group * max(1, _REFIT_BLOCK // grid.group)
    for start in range(0, W.shape[2], step):
        block = slice(start, start + step)
        before = E[..., :start] @ H[:, :start, block]
        pull = torch.baddbmm(before, E[..., start:], H[:, start:, block])
        within, levels = H[:, block, block], rounded.values(block)
        for first in range(0, levels.shape[2], grid.group):
            own, g = slice(first, first + grid.group), (start + first) // grid.group
            change = refit_group(levels[..., own], pull[..., own], within[:, own, own], scales, biases, grid, g)
            E[..., block][..., own] -= change
            pull[..., own.stop :] -= change @ within[:, own, own.stop :]
        loss += (torch.baddbmm(before, E[..., block], within, beta=2) * E[..., block]).sum(-1)
    return replace(rounded, scales=scales, biases=biases), loss


def refit_group(q: Tensor, pull: Tensor, H: Tensor, scales: Tensor, biases: Tensor, grid: Grid, g: int) -> Tensor:
    """Move group g's scale and bias in place, given its levels and its part of E H. Returns how its values change."""
    q, scale, bias = q.contiguous(), scales[..., g].clone(), biases[..., g].clone()
    qH = q @ H
    moments = Moments((qH * q).sum(-1), qH.sum(-1), H.sum((1, 2))[:, None], (pull * q).sum(-1), pull.sum(-1))
    new_scale, new_bias = grid.improve(scale, bias, moments, g)
    better = moments.gain(new_scale - scale, new_bias - bias) > 0
    scales[..., g], biases[..., g] = torch.where(better, new_scale, scale), torch.where(better, new_bias, bias)
    return torch.addcmul((biases[..., g] - bias)[..., None], q, (scales[..., g] - scale)[..., None])
