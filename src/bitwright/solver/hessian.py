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

from bitwright.backend.precision import EXACT, Precision
from bitwright.recipe import current_recipe
from bitwright.solver.kernels.lanes import WARP

#: Errors travel between blocks of about this many columns by matmul, which GPTQ calls lazy batch updates.
BLOCK_COLUMNS = 128

_CHOLESKY_BLOCK = 128
_CHOLESKY_PANEL = 512
#: Factoring a narrower H than this takes too little time to be worth bfloat16.
_LEAST_NARROWED_COLUMNS = 4096
#: Bfloat16 moves a pivot by up to a few thousandths of H's diagonal, so every pivot must be at least this share of it.
_LEAST_NARROWED_PIVOT = 0.1
#: So many rows of H are permuted at a time on a CPU, so that they stay in its cache.
_PERMUTED_ROWS = 32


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


def factor(H: Tensor, group: int = 1, precision: Precision = EXACT, *, sort_inside: bool = True) -> LDL:
    """Put H [matrices, columns, columns] in act-order, and factor it as Lᵀ D L.

    A Hessian that is not positive definite is replaced by its diagonal, and marked as `failed`. A wide one is
    first tried with its matmuls in `precision`, which is kept if H turns out to be well conditioned.
    """
    order = _act_order(H, group, sort_inside=sort_inside)
    ordered = _permuted(H, order)
    if precision.exact or H.shape[1] < _LEAST_NARROWED_COLUMNS:
        C, failed = _reverse_cholesky(ordered)
    else:
        C, failed = _reverse_cholesky(ordered, precision)
        shares = C.diagonal(dim1=-2, dim2=-1).square() / ordered.diagonal(dim1=-2, dim2=-1)
        if not shares.min() >= _LEAST_NARROWED_PIVOT:  # A NaN fails too.
            del C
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


def _permuted(H: Tensor, order: Tensor) -> Tensor:
    """Return H with the rows and the columns of each matrix in its `order`."""
    ordered = torch.empty_like(H)
    step = _PERMUTED_ROWS if H.is_cpu else H.shape[1]
    for matrix, permutation, out in zip(H, order, ordered, strict=True):
        for rows, part in zip(permutation.split(step), out.split(step), strict=True):
            torch.index_select(matrix.index_select(0, rows), 1, permutation, out=part)
    return ordered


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


def _reverse_cholesky(H: Tensor, precision: Precision = EXACT) -> tuple[Tensor, Tensor]:
    """Return the lower triangular C with H = Cᵀ C, and a flag [matrices] for each H that has none.

    It goes a block of rows at a time, so that nearly all the work is matmuls. LAPACK takes three times as long on
    some CPUs.
    """
    columns = H.shape[1]
    C = torch.zeros_like(H)
    failed = torch.zeros(len(H), dtype=torch.bool, device=H.device)
    panel_rows = columns if precision.exact else _CHOLESKY_PANEL
    for first in reversed(range(0, columns, panel_rows)):
        # The finished rows below a panel enter in `precision`, and the panel's own rows in float32.
        last = min(columns, first + panel_rows)
        panel = H[:, first:last, :last]
        if last < columns:
            finished = precision.operand(C[:, last:, :last])
            panel = panel - _product(finished[..., first:].mT, finished)
            del finished
        for start in reversed(range(first, last, _CHOLESKY_BLOCK)):
            stop = min(last, start + _CHOLESKY_BLOCK)
            below = C[:, stop:last, :stop]
            remainder = panel[:, start - first : stop - first, :stop] - _product(below[..., start:].mT, below)
            # Flipping both axes turns the usual factorization C Cᵀ into Cᵀ C.
            corner, info = torch.linalg.cholesky_ex(remainder[..., start:].flip(1, 2))
            corner = corner.mT.flip(1, 2)
            failed |= (info != 0) | ~corner.diagonal(dim1=-2, dim2=-1).isfinite().all(-1)
            C[:, start:stop, start:stop] = corner
            C[:, start:stop, :start] = _product(_invert_lower(corner).mT, remainder[..., :start])
    return C, failed.cpu()


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Return a @ b for batches of matrices. A CPU's batched matmul would first copy the slices of a lone one."""
    return (a[0] @ b[0])[None] if len(a) == 1 else a @ b


class VectorLDL(NamedTuple):
    """The factors of each group's Hessian, for a codebook that quantizes `vector_dim` columns as one."""

    #: [matrices, groups, group, group]: the feedback to each column from the earlier vectors of its group.
    feedback: Tensor
    #: [matrices, columns]: the diagonal of each vector's Hessian under that feedback.
    weights: Tensor


class Coupling(NamedTuple):
    """How the loss of each group of columns depends on the errors of the other groups.

    Group g aims at the target t = w_g + e F_gᵀ, and its loss is (t − ŵ_g) H_g (t − ŵ_g)ᵀ. The feedback F is held a
    block of columns at a time, and has zeros between the columns of one group.
    """

    #: [matrices, columns, block]: the feedback to each column from those of its own block, which the kernel applies.
    feedback: Tensor
    #: For each block [matrices, block, columns up to the last that it reads]: the feedback from the other blocks, as
    #: an operand of the precision.
    strips: Sequence[Tensor]
    #: [matrices, groups, group, group]
    H: Tensor
    #: Only a codebook has these.
    vectors: VectorLDL | None = None

    def to(self, device: torch.device | None, vector_dim: int) -> "Coupling":
        """Move a coupling to the device, and factor its groups' Hessians if a code stands for several columns."""
        vectors = _factor_vectors(self.H, vector_dim, device) if vector_dim > 1 else None
        strips = [strip.to(device) for strip in self.strips]
        return Coupling(self.feedback.to(device), strips, self.H.to(device), vectors)


def block_columns(columns: int, group: int) -> int:
    """Return the columns of a block, which is a whole number of groups."""
    return min(columns, group * max(1, BLOCK_COLUMNS // group))


def _coupling(A: Tensor, inverses: Tensor, H: Tensor, precision: Precision, *, causal: bool) -> Coupling:
    """Return the coupling with F_g = inverses_g A_g, for `inverses` and H of [matrices, groups, group, group].

    A `causal` one has feedback from the earlier columns alone.
    """
    matrices, columns, _ = A.shape
    group = H.shape[-1]
    block = block_columns(columns, group)
    feedback = A.new_zeros(matrices, columns, block)
    strips = []
    for start in range(0, columns, block):
        stop = min(columns, start + block)
        rows = A[:, start:stop, : stop if causal else columns].unflatten(1, (-1, group))
        F = (inverses[:, start // group : stop // group] @ rows).flatten(1, 2)
        within_block = F[:, :, start:stop]
        _diagonal_blocks(within_block, group).zero_()
        feedback[:, start:stop, : stop - start] = within_block
        within_block.zero_()
        strips.append(precision.operand(F[:, :, :start] if causal else F).contiguous())
    return Coupling(feedback, strips, H)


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
    #: The precision of the feedback between blocks. Its rounding is far below that of the weights.
    precision: Precision = EXACT

    @classmethod
    def of(
        cls,
        H: Tensor,
        group: int,
        device: torch.device | None = None,
        vector_dim: int = 1,
        precision: Precision = EXACT,
        *,
        descends: bool = True,
    ) -> "BlockLDL":
        """Factor a regularized H [matrices, columns, columns] for groups of `group` columns, onto a device.

        If a code stands for `vector_dim` > 1 columns, the columns inside each group keep their natural order. Only a
        factoring that `descends` serves for passes of coordinate descent.
        """
        ldl = factor(H, group, precision, sort_inside=vector_dim == 1)
        pivots = ldl.pivots.gather(1, ldl.order)
        inner_feedback = _diagonal_blocks(ldl.feedback, group).contiguous()
        L = inner_feedback + torch.eye(group, device=H.device)
        forward_hessians = L.mT @ (L * pivots.unflatten(1, (-1, group, 1)))
        forward = _coupling(ldl.feedback, _invert_lower(L), forward_hessians, precision, causal=True)

        descent = None
        if descends:
            group_hessians = _diagonal_blocks(ldl.H, group).contiguous()
            descent = _coupling(ldl.H, torch.linalg.inv(group_hessians), group_hessians, precision, causal=False)

        return cls(
            pivots=pivots.to(device),
            failed=ldl.failed,
            order=ldl.order.to(device),
            inner_feedback=inner_feedback.to(device),
            forward=forward.to(device, vector_dim),
            descent=descent.to(device, vector_dim) if descent else None,
            precision=precision,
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
            precision=batches[0].precision,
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
        feedback[:, block, :start] = _product(_invert_lower(L), ldl.feedback[:, block, :start])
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
    strips = [torch.cat(of_block) for of_block in zip(*(coupling.strips for coupling in present), strict=True)]
    H = torch.cat([coupling.H for coupling in present])
    vectors = [coupling.vectors for coupling in present if coupling.vectors is not None]
    if not vectors:
        return Coupling(feedback, strips, H)
    vector_feedback = torch.cat([factors.feedback for factors in vectors])
    vector_weights = torch.cat([factors.weights for factors in vectors])
    return Coupling(feedback, strips, H, VectorLDL(vector_feedback, vector_weights))
