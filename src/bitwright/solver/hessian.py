"""Make a measured Hessian safe to use, and factor it for error feedback."""

from dataclasses import dataclass

import torch
from torch import Tensor

#: However many tokens H saw, the model will meet other kinds of text.
MIN_SHRINKAGE = 0.12
#: The same for an H that may have seen one kind alone.
NARROW_SHRINKAGE = 0.25
DAMPING = 0.003
#: The diagonal is pulled toward its mean by this share of the shrinkage.
FLATTENING = 0.3
#: By whether the input is behind a gate: the shrinkage and the flattening that `loosen` adds.
COARSE = {False: (0.15, 0.0), True: (0.3, 0.3)}

_MOST_POOLED_SHRINKAGE = 0.3
_BLOCK = 64


@dataclass(frozen=True)
class LDL:
    """What an error e in a row costs: e H eᵀ. Each field has a leading axis over the matrices of a batch."""

    #: [columns, columns] in `order`.
    H: Tensor
    #: [columns]: the order in which columns are rounded, most active first.
    order: Tensor
    #: [columns, columns] in that order, strictly lower: row j holds what column j takes of each earlier error.
    feedback: Tensor
    #: [columns] in natural order: what a unit of rounding error costs once later columns have made up for it.
    pivots: Tensor
    #: Per matrix, whether its Hessian could not be factored and only the diagonal is used.
    failed: Tensor


def regularize(H: Tensor, tokens: Tensor, pooled: Tensor | None = None, *, shrink_more: bool = False) -> Tensor:
    """Shrink H [matrices, columns, columns] toward a `pooled` Hessian, if any, then toward its diagonal, and damp it.

    The result has a mean diagonal near 1, so that float32 serves whatever the scale of the gradients. A matrix that
    saw nothing gets the pooled Hessian or the identity, never zeros, which would erase its weights.
    """
    H = H / _mean_diagonal(H).clamp_min(torch.finfo(H.dtype).tiny)
    weight = (H.shape[-1] / (H.shape[-1] + tokens / 2)).to(H.device)[:, None, None]
    if pooled is not None:
        H = torch.lerp(H, pooled / _mean_diagonal(pooled).clamp_min(torch.finfo(H.dtype).tiny), weight)
        weight = weight.clamp_max(_MOST_POOLED_SHRINKAGE)
    diagonal = H.diagonal(dim1=-2, dim2=-1)
    flattened = diagonal + FLATTENING * weight[:, 0] * (1 - diagonal) + DAMPING
    H *= 1 - weight.clamp_min(NARROW_SHRINKAGE if shrink_more else MIN_SHRINKAGE)
    diagonal.copy_(flattened)
    return H


def loosen(H: Tensor, *, gated: bool) -> Tensor:
    """A regularized H of one kind of text, for two bits or fewer. There, feedback moves errors that are too large to
    be safe in channels which that text leaves quiet. Behind a gate, other text wakes the most."""
    shrinkage, flattening = COARSE[gated]
    loose = (1 - shrinkage) * H
    loose.diagonal(dim1=-2, dim2=-1).copy_(H.diagonal(dim1=-2, dim2=-1).lerp(_mean_diagonal(H)[..., 0], flattening))
    return loose


def factor(H: Tensor, group: int = 1, *, sort_inside: bool = True) -> LDL:
    """Write H, in activation order, as Lᵀ D L with L unit lower triangular.

    This is GPTQ in the form of Chee et al. (LDLQ, arXiv 2307.13304), which needs no inverse. Each `group` of
    consecutive columns stays together in the order.
    """
    activity = H.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, group))
    groups = activity.sum(-1).argsort(dim=-1, descending=True, stable=True)[..., None]
    inside = (
        (activity * sort_inside).argsort(dim=-1, descending=True, stable=True).gather(1, groups.expand_as(activity))
    )
    order = (group * groups + inside).flatten(1)
    ordered = torch.empty_like(H)
    for h, own, out in zip(H, order, ordered, strict=True):
        torch.gather(h.index_select(0, own), 1, own.expand_as(h), out=out)
    C, failed = _root(ordered)
    for m in failed.nonzero()[:, 0].tolist():
        diagonal = ordered[m].diagonal().nan_to_num(1.0, 1.0, 1.0).clamp_min(DAMPING)
        ordered[m], C[m] = diagonal.diag(), diagonal.sqrt().diag()
    roots = C.diagonal(dim1=-2, dim2=-1).clone()
    C.div_(roots[..., None]).diagonal(dim1=-2, dim2=-1).zero_()
    return LDL(ordered, order, C, torch.empty_like(roots).scatter_(1, order, roots.square()), failed)


def _root(H: Tensor) -> tuple[Tensor, Tensor]:
    """The lower triangular C with H = Cᵀ C, and for which matrices there is none.

    A block of rows at a time, so that nearly all the work is matmuls. LAPACK takes three times as long on some CPUs.
    """
    C, failed = torch.zeros_like(H), torch.zeros(len(H), dtype=torch.bool, device=H.device)
    for start in reversed(range(0, H.shape[1], _BLOCK)):
        stop = min(H.shape[1], start + _BLOCK)
        rest = H[:, start:stop, :stop] - C[:, stop:, start:stop].mT @ C[:, stop:, :stop]
        corner, info = torch.linalg.cholesky_ex(rest[..., start:].flip(1, 2))
        corner = corner.mT.flip(1, 2)
        failed |= (info != 0) | ~corner.diagonal(dim1=-2, dim2=-1).isfinite().all(-1)
        C[:, start:stop, start:stop] = corner
        C[:, start:stop, :start] = _inverse(corner).mT @ rest[..., :start]
    return C, failed.cpu()


def _inverse(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device).expand_as(lower)
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse


def between_blocks(metric: LDL, size: int) -> tuple[Tensor, list[Tensor]]:
    """The block form of a factor, for rounding `size` columns of its order at once.

    Returns what each column takes of the errors of earlier blocks, and each block's own H under that feedback.
    """
    shift, within, pivots = torch.zeros_like(metric.feedback), [], metric.pivots.gather(1, metric.order)
    for start in range(0, shift.shape[1], size):
        own = slice(start, start + size)
        L = metric.feedback[:, own, own].clone()
        L.diagonal(dim1=-2, dim2=-1).fill_(1)
        shift[:, own, :start] = _inverse(L) @ metric.feedback[:, own, :start]
        within.append(L.mT @ (L * pivots[:, own, None]))
    return shift, within


def between_runs(blocks: Tensor, run: int) -> tuple[Tensor, Tensor]:
    """The same inside each of `blocks` [matrices, blocks, size, size], with only the diagonal of a run's H."""
    C, failed = _root(blocks.flatten(0, 1))
    identity = torch.eye(C.shape[-1], device=C.device)
    C[failed] = identity
    place = torch.arange(C.shape[-1], device=C.device) // run
    own = C * (place[:, None] == place)
    shift = torch.linalg.solve_triangular(own, C - own, upper=False)
    return shift.reshape(blocks.shape).contiguous(), own.square().sum(1).view(len(blocks), -1)


def _mean_diagonal(H: Tensor) -> Tensor:
    return H.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
