"""The solver as its textbooks give it: float64, fresh inverses, and no care for time."""

import torch

from bitwright.solver import solver
from bitwright.solver.hessian import BlockLDL


def solve(W, H, order, grid, descents):
    """The rounded values of one matrix. Only each group's first grid is taken from the real solver."""
    W, H, groups = W.double(), H.double(), order.split(grid.group)
    found, state = torch.zeros_like(W), []
    for index, own in enumerate(groups):
        past, left = order.tensor_split([index * grid.group])
        inverse = torch.linalg.inv(H[left][:, left])
        target = (W[:, left] + (W - found)[:, past] @ H[past][:, left] @ inverse)[:, : grid.group]
        within = torch.linalg.inv(inverse[: grid.group, : grid.group])
        pivots = torch.stack([1 / torch.linalg.inv(within[i:, i:])[0, 0] for i in range(grid.group)])
        first, _ = solver.solve(target[None].float(), BlockLDL.diagonal(pivots[None].float()), grid)
        line = first.scales[0].double(), first.biases[0].double()
        state.append(_polish(target, within, _gptq(target, within, *line, grid), *line, grid))
        found[:, own] = _values(*state[-1])
    for _ in range(descents):
        for index, own in enumerate(groups):
            within = H[own][:, own]
            target = found[:, own] + (W - found) @ H[:, own] @ torch.linalg.inv(within)
            state[index] = _polish(target, within, *state[index], grid)
            found[:, own] = _values(*state[index])
    return found


def _values(levels, scale, bias):
    return levels * scale + bias


def _levels(grid):
    return torch.tensor(grid.levels or range(grid.top + 1), dtype=torch.float64)


def _loss(E, H):
    return (E @ H * E).sum(-1)


def _gptq(W, H, scale, bias, grid):
    W, levels = W.clone(), torch.zeros_like(W)
    for j in range(grid.group):
        inverse = torch.linalg.inv(H[j:, j:])
        errors = W[:, j, None] - _values(_levels(grid), scale, bias)
        best = errors.abs().argmin(1)
        levels[:, j] = _levels(grid)[best]
        W[:, j:] -= errors.gather(1, best[:, None]) * inverse[0] / inverse[0, 0]
    return levels


def _polish(W, H, levels, scale, bias, grid):
    """Try every level of every column, and refit."""
    for j in range(grid.group):
        tried = levels.repeat(grid.top + 1, 1, 1)
        tried[..., j] = _levels(grid)[:, None]
        levels[:, j] = _levels(grid)[_loss(W - _values(tried, scale, bias), H).argmin(0)]
    return levels, *_refit(W, H, levels, scale, bias, grid)


def _refit(W, H, levels, scale, bias, grid):
    free = grid.zero_point is None
    A = torch.stack([levels, torch.ones_like(levels)] if free else [levels - grid.zero_point], -1)
    new_scale = grid.store(torch.linalg.solve(A.mT @ H @ A, A.mT @ H @ W[..., None])[:, 0]).double()
    best_bias = ((W - levels * new_scale) @ H).sum(-1, keepdim=True) / H.sum()
    new_bias = grid.store(best_bias).double() if free else -grid.zero_point * new_scale
    better = _loss(W - _values(levels, new_scale, new_bias), H) < _loss(W - _values(levels, scale, bias), H)
    return new_scale.where(better[:, None], scale), new_bias.where(better[:, None], bias)
