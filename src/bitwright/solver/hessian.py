"""The LDL factors of a Hessian, in the forms that GPTQ uses.

With its columns in act-order, a regularized H is factored as

    H = Lᵀ D L,    L unit lower triangular, D = diag(d)

so that the loss of a row's error e = w − ŵ is a sum of squares:

    e H eᵀ = Σ_j d_j (e_j + Σ_{i<j} L_ji e_i)²

Term j depends only on the columns up to j. It is least if ŵ_j is the stored value nearest to w_j + Σ_{i<j} L_ji e_i.
That is GPTQ's error feedback in the form of LDLQ (Chee et al., arXiv 2307.13304), which needs no inverse of H.

`LDL` holds L and D. `BlockLDL` regroups them for a group of columns at a time, and `OutputLDL` for a block of rows at a
time. `measure/hessians.py` measures and regularizes the Hessians. Here, a leading axis counts the matrices of a batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.recipe import current_recipe
from bitwright.solver.kernels.lanes import WARP

_CHOLESKY_BLOCK = 64


@dataclass(frozen=True)
class LDL:
    """The factors of H = Lᵀ D L, for a batch of Hessians."""

    #: [matrices, columns, columns]: H, in act-order.
    H: Tensor
    #: [matrices, columns]: the act-order, which is the order in which columns are quantized.
    order: Tensor
    #: [matrices, columns, columns]: L − I, in act-order. Row j weighs the earlier errors that column j makes up for.
    feedback: Tensor
    #: [matrices, columns]: the diagonal d of D, in natural order. d_j is the loss of a unit of rounding error in
    #: column j, once the later columns have made up for it.
    pivots: Tensor
    #: [matrices]: whether H could not be factored, so that only its diagonal is used.
    failed: Tensor


def factor(H: Tensor, group: int = 1, *, sort_inside: bool = True) -> LDL:
    """Put H [matrices, columns, columns] in act-order, and factor it as Lᵀ D L.

    A Hessian that is not positive definite is replaced by its diagonal, and marked as `failed`.
    """
    order = _act_order(H, group, sort_inside=sort_inside)
    ordered = torch.empty_like(H)
    for matrix, permutation, out in zip(H, order, ordered, strict=True):
        torch.gather(matrix.index_select(0, permutation), 1, permutation.expand_as(matrix), out=out)

    C, failed = _reverse_cholesky(ordered)
    for index in failed.nonzero()[:, 0].tolist():
        diagonal = ordered[index].diagonal().nan_to_num(1.0, 1.0, 1.0).clamp_min(current_recipe().damping)
        ordered[index] = diagonal.diag()
        C[index] = diagonal.sqrt().diag()

    # C = √D L, so dividing each row by its diagonal entry leaves L.
    roots = C.diagonal(dim1=-2, dim2=-1).clone()
    feedback = C.div_(roots[..., None])
    feedback.diagonal(dim1=-2, dim2=-1).zero_()
    pivots = torch.empty_like(roots).scatter_(1, order, roots.square())
    return LDL(ordered, order, feedback, pivots, failed)


def _act_order(H: Tensor, group: int, *, sort_inside: bool) -> Tensor:
    """Return the columns [matrices, columns] by falling diagonal of H, with each `group` of columns kept together.

    The groups are sorted by their sums. They stay whole, so no format has to store the permutation.
    """
    activity = H.diagonal(dim1=-2, dim2=-1).unflatten(-1, (-1, group))
    group_order = activity.sum(-1).argsort(dim=-1, descending=True, stable=True)[..., None]
    keys = activity if sort_inside else activity * 0  # The sort is stable, so equal keys keep their order.
    inner_order = keys.argsort(dim=-1, descending=True, stable=True)
    inner_order = inner_order.gather(1, group_order.expand_as(activity))
    order: Tensor = group * group_order + inner_order
    return order.flatten(1)


def _reverse_cholesky(H: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lower triangular C with H = Cᵀ C, and a flag [matrices] for each H that has none.

    It goes a block of rows at a time, so that nearly all the work is matmuls. LAPACK takes three times as long on
    some CPUs.
    """
    columns = H.shape[1]
    C = torch.zeros_like(H)
    failed = torch.zeros(len(H), dtype=torch.bool, device=H.device)
    for start in reversed(range(0, columns, _CHOLESKY_BLOCK)):
        stop = min(columns, start + _CHOLESKY_BLOCK)
        remainder = H[:, start:stop, :stop] - C[:, stop:, start:stop].mT @ C[:, stop:, :stop]
        # Flipping both axes turns the usual factorization C Cᵀ into Cᵀ C.
        corner, info = torch.linalg.cholesky_ex(remainder[..., start:].flip(1, 2))
        corner = corner.mT.flip(1, 2)
        failed |= (info != 0) | ~corner.diagonal(dim1=-2, dim2=-1).isfinite().all(-1)
        C[:, start:stop, start:stop] = corner
        C[:, start:stop, :start] = _invert_lower(corner).mT @ remainder[..., :start]
    return C, failed.cpu()


class VectorLDL(NamedTuple):
    """The factors of each group's Hessian, for a codebook that quantizes `vector_dim` columns as one."""

    #: [matrices, groups, group, group]: the feedback to each column from the earlier vectors of its group.
    feedback: Tensor
    #: [matrices, columns]: the diagonal of each vector's Hessian under that feedback.
    weights: Tensor


class Coupling(NamedTuple):
    """How the loss of each group of columns depends on the errors of the other groups.

    Group g aims at the target t = w_g + e feedback_gᵀ, and its loss is (t − ŵ_g) H_g (t − ŵ_g)ᵀ.
    """

    #: [matrices, columns, columns], with zeros in the blocks on the diagonal.
    feedback: Tensor
    #: [matrices, groups, group, group]
    H: Tensor
    #: Only a codebook has these.
    vectors: VectorLDL | None = None

    @classmethod
    def of(cls, feedback: Tensor, H: Tensor, vector_dim: int, device: torch.device | None) -> "Coupling":
        """Move a coupling to the device, and factor its groups' Hessians if a code stands for several columns."""
        vectors = _factor_vectors(H, vector_dim, device) if vector_dim > 1 else None
        return cls(feedback.to(device), H.to(device), vectors)


@dataclass(frozen=True)
class BlockLDL:
    """The factors of H as `gptq` takes them, for a group of columns at a time. Every field is in act-order.

    A diagonal H has only `pivots`, in natural order, and gives round-to-nearest without error feedback.
    """

    #: [matrices, columns]: the diagonal of D.
    pivots: Tensor
    #: [matrices]: whether H could not be factored, so that only its diagonal is used.
    failed: Tensor
    #: [matrices, columns]: the act-order, which keeps the columns of each group together.
    order: Tensor | None = None
    #: [matrices, groups, group, group]: the blocks on the diagonal of L − I, which feed errors back within a group.
    inner_feedback: Tensor | None = None
    #: For GPTQ's pass, where later groups make up for errors: feedback_g = L_gg⁻¹ L_g,<g and H_g = L_ggᵀ D_g L_gg.
    forward: Coupling | None = None
    #: For coordinate descent, where all other groups are fixed: feedback_g = H_gg⁻¹ H_g,≠g and H_g = H_gg.
    descent: Coupling | None = None

    @classmethod
    def of(cls, H: Tensor, group: int, device: torch.device | None = None, vector_dim: int = 1) -> "BlockLDL":
        """Factor a regularized H [matrices, columns, columns] for groups of `group` columns, onto a device.

        If a code stands for `vector_dim` > 1 columns, the columns inside each group keep their natural order.
        """
        ldl = factor(H, group, sort_inside=vector_dim == 1)
        forward_feedback, forward_hessians = _block_form(ldl, group)

        group_hessians = _diagonal_blocks(ldl.H, group).contiguous()
        descent_feedback = (torch.linalg.inv(group_hessians) @ ldl.H.unflatten(1, (-1, group))).flatten(1, 2)
        _diagonal_blocks(descent_feedback, group).zero_()

        return cls(
            pivots=ldl.pivots.gather(1, ldl.order).to(device),
            failed=ldl.failed,
            order=ldl.order.to(device),
            inner_feedback=_diagonal_blocks(ldl.feedback, group).contiguous().to(device),
            forward=Coupling.of(forward_feedback, torch.stack(forward_hessians, 1), vector_dim, device),
            descent=Coupling.of(descent_feedback, group_hessians, vector_dim, device),
        )

    @classmethod
    def diagonal(cls, weights: Tensor) -> "BlockLDL":
        """Return the factors of H = diag(weights), for column weights [matrices, columns]."""
        return cls(pivots=weights, failed=torch.zeros(len(weights), dtype=torch.bool))

    @classmethod
    def join(cls, batches: Sequence["BlockLDL"]) -> "BlockLDL":
        """Concatenate batches along the axis of matrices. They must agree in their shapes and set fields."""
        if len(batches) == 1:
            return batches[0]
        return cls(
            pivots=torch.cat([batch.pivots for batch in batches]),
            failed=torch.cat([batch.failed for batch in batches]),
            order=_join_tensors([batch.order for batch in batches]),
            inner_feedback=_join_tensors([batch.inner_feedback for batch in batches]),
            forward=_join_couplings([batch.forward for batch in batches]),
            descent=_join_couplings([batch.descent for batch in batches]),
        )


@dataclass(frozen=True)
class OutputLDL:
    """The factors of one tile of the output Hessian G, for error feedback between blocks of rows."""

    #: [rows]: the order in which rows are quantized, by falling diagonal of G.
    order: Tensor
    #: The number of rows that are quantized at once.
    block: int
    #: [rows, rows], in that order: the feedback to each row from the errors of earlier blocks.
    feedback: Tensor
    #: [rows], in natural order: the share of a row's loss that later blocks cannot make up for. It stays on its device.
    discount: Tensor

    @classmethod
    def of(cls, G: Tensor) -> "OutputLDL":
        """Factor a regularized G [1, rows, rows]."""
        ldl = factor(G)
        order = ldl.order[0]
        block = block_rows(G.shape[1])
        feedback, block_hessians = _block_form(ldl, block)
        remaining = torch.cat([hessian[0].diagonal() for hessian in block_hessians])
        discount = remaining / ldl.H[0].diagonal()
        return cls(order, block, feedback[0], discount[order.argsort()])

    def to(self, device: torch.device) -> "OutputLDL":
        """Return a copy with what the solver reads on this device."""
        return OutputLDL(self.order.to(device), self.block, self.feedback.to(device), self.discount)


def block_rows(rows: int) -> int:
    """Return how many of a tile's rows are quantized at once, which is a whole number of warps."""
    return WARP * max(1, round(rows / current_recipe().row_blocks / WARP))


def _block_form(ldl: LDL, size: int) -> tuple[Tensor, list[Tensor]]:
    """Regroup the factors into blocks b of `size` columns, of which the last may be short.

    Return the feedback between blocks, L_bb⁻¹ L_b,<b [matrices, columns, columns], and each block's Hessian under that
    feedback, L_bbᵀ D_b L_bb [matrices, size, size].
    """
    feedback = torch.zeros_like(ldl.feedback)
    pivots = ldl.pivots.gather(1, ldl.order)
    hessians = []
    for start in range(0, feedback.shape[1], size):
        block = slice(start, start + size)
        L = ldl.feedback[:, block, block].clone()
        L.diagonal(dim1=-2, dim2=-1).fill_(1)
        feedback[:, block, :start] = _invert_lower(L) @ ldl.feedback[:, block, :start]
        hessians.append(L.mT @ (L * pivots[:, block, None]))
    return feedback, hessians


def _factor_vectors(H: Tensor, vector_dim: int, device: torch.device | None) -> VectorLDL:
    """Factor each group's H [matrices, groups, group, group] in blocks of `vector_dim` columns."""
    C, failed = _reverse_cholesky(H.flatten(0, 1))
    group = C.shape[-1]
    C[failed] = torch.eye(group, device=C.device)
    vector_of_column = torch.arange(group, device=C.device) // vector_dim
    block_diagonal = C * (vector_of_column[:, None] == vector_of_column)
    feedback = torch.linalg.solve_triangular(block_diagonal, C - block_diagonal, upper=False)
    weights = block_diagonal.square().sum(1).view(len(H), -1)
    return VectorLDL(feedback.reshape(H.shape).contiguous().to(device), weights.to(device))


def _invert_lower(lower: Tensor) -> Tensor:
    identity = torch.eye(lower.shape[-1], dtype=lower.dtype, device=lower.device).expand_as(lower)
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse


def _diagonal_blocks(square: Tensor, size: int) -> Tensor:
    """Return a view [matrices, blocks, size, size] of the blocks on the diagonal of square matrices."""
    tiled: Tensor = square.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return tiled.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)


def _join_tensors(tensors: Sequence[Tensor | None]) -> Tensor | None:
    present = [tensor for tensor in tensors if tensor is not None]
    return torch.cat(present) if present else None


def _join_couplings(couplings: Sequence[Coupling | None]) -> Coupling | None:
    present = [coupling for coupling in couplings if coupling is not None]
    if not present:
        return None
    feedback = torch.cat([coupling.feedback for coupling in present])
    H = torch.cat([coupling.H for coupling in present])
    vectors = [coupling.vectors for coupling in present if coupling.vectors is not None]
    if not vectors:
        return Coupling(feedback, H)
    vector_feedback = torch.cat([factors.feedback for factors in vectors])
    vector_weights = torch.cat([factors.weights for factors in vectors])
    return Coupling(feedback, H, VectorLDL(vector_feedback, vector_weights))
