"""Make a measured Hessian safe to use, and factor it for error feedback."""

from dataclasses import dataclass

import torch
from torch import Tensor

#: However many tokens H saw, the model will meet other kinds of text.
MIN_SHRINKAGE = 0.12
DAMPING = 0.003
#: The diagonal is pulled toward its mean by this share of the shrinkage.
FLATTENING = 0.3

_MOST_POOLED_SHRINKAGE = 0.3


@dataclass(frozen=True)
class Metric:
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


def regularize(H: Tensor, tokens: Tensor, pooled: Tensor | None = None) -> Tensor:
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
    H *= 1 - weight.clamp_min(MIN_SHRINKAGE)
    diagonal.copy_(flattened)
    return H


def factor(H: Tensor, group: int = 1) -> Metric:
    """Write H, in activation order, as Lᵀ D L with L unit lower triangular.

    This is GPTQ in the form of Chee et al. (LDLQ, arXiv 2307.13304), which needs no inverse. Each `group` of
    consecutive columns stays together in the order.
    """
    activity = H.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, group))
    groups = activity.sum(-1).argsort(dim=-1, descending=True, stable=True)[..., None]
    inside = activity.argsort(dim=-1, descending=True, stable=True).gather(1, groups.expand_as(activity))
    order = (group * groups + inside).flatten(1)
    feedback, pivots, failed = torch.empty_like(H), H.new_empty(H.shape[:2]), torch.zeros(len(H), dtype=torch.bool)
    ordered = torch.stack([h.index_select(0, own).gather(1, own.expand_as(h)) for h, own in zip(H, order, strict=True)])
    for m, backwards in enumerate(order.flip(-1)):
        C, info = torch.linalg.cholesky_ex(ordered[m].flip(0, 1).T)  # symmetric, and LAPACK wants it column-major
        if info or not C.diagonal().isfinite().all():
            diagonal = ordered[m].diagonal().nan_to_num(1.0, 1.0, 1.0).clamp_min(DAMPING)
            ordered[m], C, failed[m] = diagonal.diag(), diagonal.flip(0).sqrt().diag(), True
        feedback[m] = (C.T / C.diagonal()[:, None]).flip(0, 1).fill_diagonal_(0)
        pivots[m, backwards] = C.diagonal().square()
    return Metric(ordered, order, feedback, pivots, failed)


def between_blocks(metric: Metric, size: int) -> tuple[Tensor, list[Tensor]]:
    """The block form of a factor, for rounding `size` columns of its order at once.

    Returns what each column takes of the errors of earlier blocks, and each block's own H under that feedback.
    """
    shift, within, pivots = torch.zeros_like(metric.feedback), [], metric.pivots.gather(1, metric.order)
    for start in range(0, shift.shape[1], size):
        own = slice(start, start + size)
        L = metric.feedback[:, own, own].clone()
        L.diagonal(dim1=-2, dim2=-1).fill_(1)
        inverse = torch.linalg.solve_triangular(L, torch.eye(L.shape[1], device=L.device).expand_as(L), upper=False)
        shift[:, own, :start] = inverse @ metric.feedback[:, own, :start]
        within.append(L.mT @ (L * pivots[:, own, None]))
    return shift, within


def _mean_diagonal(H: Tensor) -> Tensor:
    return H.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
