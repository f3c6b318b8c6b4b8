"""GPTQ (Frantar et al., arXiv 2210.17323), in the form of LDLQ (Chee et al., arXiv 2307.13304).

It finds a storable Ŵ with a small loss tr(E H Eᵀ), where E = W − Ŵ. Rows are independent, so for one row w:

    H = Lᵀ D L, with the columns in act-order                           hessian.factor
    for each block b of 128 columns:                                    GptqState.run_pass
        t_b = w_b + e_<b F_b,<bᵀ                                            the error update, as one matmul
        for each group g of the block:                                  kernels/scalar.py: quantize_block
            t_g += e F_gᵀ, over the block's earlier groups                  apply_error_feedback
            search for a scale and a bias that suit t_g                     find_scale
            for that grid and each trial grid around it:                    quantize_group
                for each column j of the group:                             quantize_column
                    u_j = t_j + Σ_i L_ji (t_i − ŵ_i), over the group's earlier columns i
                    q_j = clamp(round((u_j − bias) / scale), 0, maxq)
                    ŵ_j = scale · q_j + bias
            keep the grid with the least Σ_j d_j (u_j − ŵ_j)²
            revisit each q_j, then refit the scale and the bias             coordinate_descent
            e_g = w_g − ŵ_g
    repeat `descents` times:                                            GptqState.run_pass
        for each group g:
            t_g = w_g + e_≠g H_≠g,g H_gg⁻¹                                  the best ŵ_g while the others stay fixed
            revisit each q_j, then refit the scale and the bias             coordinate_descent
            e_g = w_g − ŵ_g

F is L regrouped for whole groups: F_g,<g = L_gg⁻¹ L_g,<g. Trial grids and coordinate descent are additions to GPTQ.

    GPTQ                        LDLQ              Here
    W, Q (dequantized)          W, Ŵ              W, and `QuantizedTensor.decode()`. Our Q holds the levels q
    H = 2 X Xᵀ + λ I            H                 H = Σ |g|² x xᵀ, regularized in measure/hessians.py
    Cholesky factor C of H⁻¹    U + I = Lᵀ        L, with C = D^−½ L⁻ᵀ. `LDL.feedback` is L − I, and `Coupling` holds F
    1 / C_jj²                   D_jj              d_j, the `pivots`
    E = (w − q) / C_jj          W − Ŵ             E = W − Ŵ, against the original weights
    W, as updated so far        W + (W − Ŵ) U     the `targets` t. W itself is never changed
    block size B                                  `BLOCK_COLUMNS`
    act-order, `perm`                             `order`, which keeps each group's columns together
    scale, zero, maxq                             scale, bias = −zero · scale, `Grid.maxq`

With an output Hessian G, `quantize_row_blocks` also feeds errors back along the rows.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from importlib import import_module
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.backend.precision import EXACT, Precision
from bitwright.recipe import Recipe, current_recipe
from bitwright.solver.grid import Grid, QuantizedTensor
from bitwright.solver.hessian import BlockLDL, Coupling, OutputLDL, block_columns
from bitwright.solver.kernels.codebook import CodebookArgs
from bitwright.solver.kernels.lanes import LANES, WARP
from bitwright.solver.kernels.scalar import DESCENT, GPTQ, RTN, SCRATCH_ARRAYS, ScalarArgs


def gptq(
    W: Tensor, ldl: BlockLDL, grid: Grid, descents: int = 0, trials: int = 0, super_scales: Tensor | None = None
) -> tuple[QuantizedTensor, Tensor]:
    """Quantize W [matrices, rows, columns] to a grid, and return it with each row's loss e H eᵀ [matrices, rows].

    The work is done on the device of `ldl`, and the results are on that of W. A diagonal `ldl` gives round-to-nearest
    on searched grids. Each group is rounded on about `trials` grids, and none of the `descents` raises the loss.
    If `super_scales` are given, in the form of `Grid.super_scales`, all scales and biases are whole multiples of them.
    """
    device = ldl.pivots.device
    state = GptqState(W.to(device), ldl, grid.group, scratch_lanes=SCRATCH_ARRAYS * grid.group)

    if grid.float_grid:
        # A K-quant's super-block scales must be fixed first. They follow from the scales that its groups would like.
        state.run_pass(_kernel_args(state, RTN, grid.float_grid))
        super_scales = grid.super_scales(*state.scales_and_biases())
    if super_scales is not None:
        super_scales = super_scales.to(device)
        state.set_super_scales(super_scales)

    if ldl.forward is None:
        state.run_pass(_kernel_args(state, RTN, grid, trials))
    else:
        state.run_pass(_kernel_args(state, GPTQ, grid, trials))
        for _ in range(descents):
            state.run_pass(_kernel_args(state, DESCENT, grid))
    return state.result(grid.levels, super_scales, W.device)


def quantize_row_blocks(
    W: Tensor,
    tiles: Sequence[Sequence[OutputLDL]],
    search: Callable[..., tuple[QuantizedTensor, Tensor]],
    *per_row: Tensor,
    precision: Precision = EXACT,
) -> tuple[QuantizedTensor, Tensor]:
    """Quantize W [matrices, rows, columns] for the two-sided loss tr(G E H Eᵀ), as in YAQA (arXiv 2505.22988).

    This is the same error feedback along the rows, with the factors of G. Each block b of rows is an ordinary problem
    for `search`, which is given the targets W_b + F_b,<b E_<b and the same rows of each tensor in `per_row`.

    G is block-diagonal, and `tiles` holds its equal tiles for each matrix, or once for all. Tiles do not depend on each
    other, so one block of every tile goes to `search` at once. The returned losses [matrices, rows] are against the
    rows' targets. `OutputLDL.discount` turns each into its part of the two-sided loss.
    """
    tile_rows = len(tiles[0][0].order)
    block_rows = tiles[0][0].block
    # The order is [matrices or 1, tiles, tile_rows], and counts rows through the whole matrix.
    order = torch.stack([_row_order(matrix_tiles) for matrix_tiles in tiles])
    feedback = torch.stack([tile.feedback for matrix_tiles in tiles for tile in matrix_tiles])
    feedback = precision.operand(feedback.view(*order.shape, tile_rows))
    matrices = torch.arange(len(W), device=W.device)[:, None]

    E = feedback.new_empty(len(W), *order.shape[1:], W.shape[2])
    pieces = []
    losses = []
    rows_done = []
    for start in range(0, tile_rows, block_rows):
        block = slice(start, start + block_rows)
        rows = order[..., block].flatten(1)
        weights = W[matrices[..., None], order[..., block]]
        targets = weights + feedback[:, :, block, :start] @ E[:, :, :start]
        quantized, loss = search(targets.flatten(1, 2), *(tensor[matrices, rows] for tensor in per_row))
        E[:, :, block] = precision.operand(weights.sub_(quantized.decode().view_as(targets)))
        pieces.append(quantized)
        losses.append(loss)
        rows_done.append(rows)

    natural_order = torch.cat(rows_done, 1).argsort(1)
    quantized = QuantizedTensor.join(pieces).map(lambda field: field[matrices, natural_order])
    return quantized, torch.cat(losses, 1)[matrices, natural_order]


class GptqState:
    """A batch of matrices while it is being quantized.

    W, the errors E and the levels Q are [matrices, columns, rows]: transposed, so that a kernel loads one column of
    many rows at once. The columns are in act-order, and the rows are padded to whole warps.
    """

    def __init__(self, W: Tensor, ldl: BlockLDL, group: int, scratch_lanes: int) -> None:
        matrices, rows, columns = W.shape
        # The kernels check no bounds.
        assert ldl.pivots.shape == (matrices, columns)
        assert columns % group == 0
        assert group % 4 == 0
        assert ldl.inner_feedback is None or ldl.inner_feedback.shape[-1] == group
        self.ldl = ldl
        self.group = group
        self.rows = rows
        self.has_super_scales = False

        self.W = _transpose_and_pad(W)
        if ldl.order is None:
            self.E = self.W  # Round-to-nearest keeps no errors, so any address serves.
        else:
            self.W = _permute(self.W, ldl.order)
            self.E = torch.empty_like(self.W)
        self.Q = torch.empty_like(self.W)
        #: E as the matmuls of the error update take it.
        self._operand = self.E if ldl.precision.exact else ldl.precision.operand(self.E[:0]).new_empty(self.E.shape)

        padded_rows = self.W.shape[2]
        #: Each group's scale and bias, and the super-block scale of each.
        self.grids = W.new_zeros(matrices, columns // group, 4, padded_rows)
        self.loss = W.new_zeros(matrices, padded_rows)
        lanes = LANES if W.device.type == "cpu" else WARP
        self.programs = matrices * padded_rows // lanes
        self.scratch = W.new_empty(self.programs, scratch_lanes, lanes)

    def run_pass(self, args: ScalarArgs | CodebookArgs) -> None:
        """Take all columns through the kernel once, a block at a time, with GPTQ's error update before each block."""
        if args.mode != DESCENT:
            self.loss.zero_()
        launch = import_module(f"bitwright.solver.kernels.{self.W.device.type}").launcher(args, self.programs)
        if args.mode == RTN:
            launch(0, args.columns)
            return
        for start, F in zip(range(0, args.columns, args.block), self.coupling(args.mode).strips, strict=True):
            stop = start + F.shape[1]
            # The error update: T_b = W_b + F_b,<b E_<b. The descent adds the errors of the later blocks too.
            update = F @ self._operand[:, : F.shape[2]]
            args.targets[:, : stop - start].copy_(update).add_(self.W[:, start:stop])
            launch(start, stop)  # This runs `quantize_block`, which fills in Q, E and the grids for these columns.
            if self._operand is not self.E:
                self._operand[:, start:stop] = self.ldl.precision.operand(self.E[:, start:stop])

    def coupling(self, mode: int) -> Coupling:
        """Return the coupling between groups for a pass. For round-to-nearest it is empty, and is never read."""
        if mode == RTN:
            return Coupling(feedback=self.W[:0], strips=(), H=self.W[:0, :, :, None])
        coupling = self.ldl.forward if mode == GPTQ else self.ldl.descent
        assert coupling is not None
        return coupling

    def shared_args(self, mode: int) -> dict[str, Any]:
        """Return the arguments that both kernels take for one pass."""
        matrices, columns, padded_rows = self.W.shape
        if mode == RTN:  # Without feedback, the whole matrix is one block, and the weights are the targets.
            block = columns
            targets = self.W
        else:
            block = block_columns(columns, self.group)
            targets = self.W.new_empty(matrices, block, padded_rows)
        coupling = self.coupling(mode)
        return {
            "W": self.W,
            "E": self.E,
            "Q": self.Q,
            "targets": targets,
            "grids": self.grids,
            "loss": self.loss,
            "feedback": coupling.feedback,
            "H": coupling.H,
            "scratch": self.scratch,
            "mode": mode,
            "rows": padded_rows,
            "columns": columns,
            "block": block,
            "group": self.group,
        }

    def set_super_scales(self, super_scales: Tensor) -> None:
        """Make later passes store scale = i · d and bias = −j · d′, for (d, d′) [matrices, rows, super-blocks, 2]."""
        self.has_super_scales = True
        groups_per_super_block = self.grids.shape[1] // super_scales.shape[2]
        signed = super_scales * super_scales.new_tensor([1, -1])
        per_group = signed.permute(0, 2, 3, 1).repeat_interleave(groups_per_super_block, 1)
        if self.ldl.order is not None:
            per_group = _permute(per_group, self._group_order(self.ldl.order))
        self.grids[:, :, 2:, : self.rows] = per_group

    def scales_and_biases(self) -> tuple[Tensor, Tensor]:
        """Return the scales and the biases, each [matrices, rows, groups] in natural order."""
        grids = self.grids[:, :, :2, : self.rows]
        if self.ldl.order is not None:
            grids = _permute(grids, self._group_order(self.ldl.order).argsort(-1))
        return grids[:, :, 0].mT.contiguous(), grids[:, :, 1].mT.contiguous()

    def result(
        self, levels: tuple[float, ...] | None, outer: Tensor | None, device: torch.device
    ) -> tuple[QuantizedTensor, Tensor]:
        """Return the quantized matrices and each row's loss, on a device. Uneven `levels` must be ascending."""
        codes = self._codes(levels)
        scales, biases = self.scales_and_biases()
        quantized = QuantizedTensor(codes, scales, biases, levels, outer)
        loss = self.loss[:, : self.rows].clamp_min(0)
        return quantized.map(lambda field: field.to(device)), loss.to(device)

    def _codes(self, levels: tuple[float, ...] | None) -> Tensor:
        """Return the index of each weight's level, as uint8 [matrices, rows, columns] in natural order."""
        codes = _level_indices(self.Q, levels) if levels else self.Q.to(torch.uint8)
        if self.ldl.order is not None:
            codes = _permute(codes, self.ldl.order.argsort(-1))
        return torch.stack([matrix[:, : self.rows].T.contiguous() for matrix in codes])

    def _group_order(self, column_order: Tensor) -> Tensor:
        return column_order[:, :: self.group] // self.group


def _level_indices(Q: Tensor, levels: tuple[float, ...]) -> Tensor:
    """Return the index of each element of Q among the ascending levels, of which it is one, as uint8.

    A search takes ten times as long as this lookup in a table, whose cells are so narrow that no two levels share one.
    """
    cell = min(above - below for below, above in pairwise(levels) if above > below) / 2

    def cells(values: Tensor) -> Tensor:
        return (values - levels[0]).div_(cell).int()

    of_levels = cells(Q.new_tensor(levels))
    count = int((levels[-1] - levels[0]) / cell) + 2
    table = torch.bucketize(torch.arange(count, dtype=torch.int32, device=Q.device), of_levels).to(torch.uint8)
    return table.index_select(0, cells(Q).clamp_(0, count - 1).flatten()).view(Q.shape)


def _kernel_args(state: GptqState, mode: int, grid: Grid, trials: int = 0) -> ScalarArgs:
    """Return the scalar kernel's arguments for one pass."""
    tables = _grid_tables(grid, trials, state.W.device, current_recipe())
    group_hessians = state.coupling(mode).H
    inner_feedback = state.ldl.inner_feedback
    return ScalarArgs(
        **state.shared_args(mode),
        pivots=state.ldl.pivots.contiguous(),
        inner_feedback=group_hessians if inner_feedback is None else inner_feedback,  # RTN does not read it.
        H_sums=group_hessians.sum((2, 3)),
        starts=tables.starts,
        trials=tables.trials,
        level_table=tables.levels,
        start_count=len(tables.starts),
        trial_count=len(tables.trials),
        level_count=len(tables.levels),
        has_free_bias=grid.zero_point is None,
        has_negative_scales=len(grid.extreme_levels) > 1,
        has_super_scales=state.has_super_scales,
        maxq=grid.maxq,
        centre=grid.maxq / 2 if grid.zero_point is None else grid.zero_point,
        **grid.scale_format()._asdict(),
        level_epsilon=tables.level_epsilon,
        level_least=tables.level_least,
    )


class _GridTables(NamedTuple):
    starts: Tensor
    trials: Tensor
    levels: Tensor
    level_epsilon: float
    level_least: float


@lru_cache(maxsize=64)
def _grid_tables(grid: Grid, trials: int, device: torch.device, _recipe: Recipe) -> _GridTables:
    """Return what the kernel looks up about a grid. The grid reads the recipe, which is therefore part of the key."""
    levels = torch.tensor(grid.levels or ())
    boundaries = (levels + levels.roll(1)) / 2
    level_table = torch.stack([levels, boundaries], 1)
    return _GridTables(
        grid.starts().to(device), grid.trials(trials).to(device), level_table.to(device), *grid.float_spacing
    )


def _transpose_and_pad(W: Tensor) -> Tensor:
    """Return W as [matrices, columns, rows], with rows of zeros added up to a whole number of warps."""
    matrices, rows, columns = W.shape
    padded_rows = -(-rows // WARP) * WARP
    allocate = W.new_empty if padded_rows == rows else W.new_zeros
    transposed = allocate(matrices, columns, padded_rows)
    for out, matrix in zip(transposed, W, strict=True):
        out[:, :rows] = matrix.T
    return transposed


def _permute(stack: Tensor, order: Tensor) -> Tensor:
    """Reorder the second axis of a stack, each matrix by its row of `order` [matrices, length]."""
    indices = order + stack.shape[1] * torch.arange(len(stack), device=order.device)[:, None]
    return stack.flatten(0, 1).index_select(0, indices.flatten()).view(stack.shape)


def _row_order(tiles: Sequence[OutputLDL]) -> Tensor:
    """Return the order of each of a matrix's tiles [tiles, tile_rows], as rows of the whole matrix."""
    return torch.stack([tile.order + len(tile.order) * index for index, tile in enumerate(tiles)])
