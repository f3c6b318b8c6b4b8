"""GPTQ and coordinate descent as a textbook gives them: in float64, with fresh inverses, and with no care for time."""

import torch

from bitwright.solver.gptq import gptq
from bitwright.solver.hessian import BlockLDL


def solve(W, H, order, grid, descents):
    """Return the dequantized values of one matrix. Only each group's first grid is taken from the real solver."""
    W = W.double()
    H = H.double()
    groups = order.split(grid.group)
    W_hat = torch.zeros_like(W)
    states = []  # Each holds a group's levels, scale and bias.
    for index, columns in enumerate(groups):
        done, rest = order.tensor_split([index * grid.group])
        inverse = torch.linalg.inv(H[rest][:, rest])
        target = (W[:, rest] + (W - W_hat)[:, done] @ H[done][:, rest] @ inverse)[:, : grid.group]
        H_group = torch.linalg.inv(inverse[: grid.group, : grid.group])
        pivots = torch.stack([1 / torch.linalg.inv(H_group[i:, i:])[0, 0] for i in range(grid.group)])
        searched, _ = gptq(target[None].float(), BlockLDL.diagonal(pivots[None].float()), grid)
        scale = searched.scales[0].double()
        bias = searched.biases[0].double()
        levels = _gptq(target, H_group, scale, bias, grid)
        states.append(_coordinate_descent(target, H_group, levels, scale, bias, grid))
        W_hat[:, columns] = _values(*states[-1])
    for _ in range(descents):
        for index, columns in enumerate(groups):
            H_group = H[columns][:, columns]
            target = W_hat[:, columns] + (W - W_hat) @ H[:, columns] @ torch.linalg.inv(H_group)
            states[index] = _coordinate_descent(target, H_group, *states[index], grid)
            W_hat[:, columns] = _values(*states[index])
    return W_hat


def _values(levels, scale, bias):
    return levels * scale + bias


def _levels(grid):
    return torch.tensor(grid.levels or range(grid.maxq + 1), dtype=torch.float64)


def _loss(E, H):
    return (E @ H * E).sum(-1)


def _gptq(W, H, scale, bias, grid):
    W = W.clone()
    levels = torch.zeros_like(W)
    for j in range(grid.group):
        inverse = torch.linalg.inv(H[j:, j:])
        errors = W[:, j, None] - _values(_levels(grid), scale, bias)
        best = errors.abs().argmin(1)
        levels[:, j] = _levels(grid)[best]
        W[:, j:] -= errors.gather(1, best[:, None]) * inverse[0] / inverse[0, 0]
    return levels


def _coordinate_descent(W, H, levels, scale, bias, grid):
    """Try every level of every column, and refit."""
    for j in range(grid.group):
        tried = levels.repeat(grid.maxq + 1, 1, 1)
        tried[..., j] = _levels(grid)[:, None]
        levels[:, j] = _levels(grid)[_loss(W - _values(tried, scale, bias), H).argmin(0)]
    return levels, *_refit(W, H, levels, scale, bias, grid)


def _refit(W, H, levels, scale, bias, grid):
    free = grid.zero_point is None
    A = torch.stack([levels, torch.ones_like(levels)] if free else [levels - grid.zero_point], -1)
    new_scale = grid.nearest_scales(torch.linalg.solve(A.mT @ H @ A, A.mT @ H @ W[..., None])[:, 0]).double()
    best_bias = ((W - levels * new_scale) @ H).sum(-1, keepdim=True) / H.sum()
    new_bias = grid.nearest_scales(best_bias).double() if free else -grid.zero_point * new_scale
    better = _loss(W - _values(levels, new_scale, new_bias), H) < _loss(W - _values(levels, scale, bias), H)
    return new_scale.where(better[:, None], scale), new_bias.where(better[:, None], bias)
