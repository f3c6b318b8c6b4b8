"""Round a batch of matrices W so that the error e = W − Ŵ of each row has a small e H eᵀ.

Error feedback follows GPTQ (Frantar et al., arXiv 2210.17323). Errors travel between panels of columns by matmul, and
the kernel does all that happens inside a panel. Rows are independent of each other throughout.
"""

from abc import ABC, abstractmethod
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor

from bitwright.solver.grid import Grid, QuantizedTensor
from bitwright.solver.hessian import BlockLDL, Coupling
from bitwright.solver.kernels.lanes import LANES, WARP
from bitwright.solver.kernels.work import DESCENT, NEAREST, SCRATCH, SWEEP, Work

_PANEL = 128


class _Grouped(Protocol):
    @property
    def group(self) -> int: ...

    @property
    def levels(self) -> tuple[float, ...] | None: ...


Kind = TypeVar("Kind", bound=_Grouped)


def solve(
    W: Tensor, metric: BlockLDL, grid: Grid, descents: int = 0, trials: int = 0, units: Tensor | None = None
) -> tuple[QuantizedTensor, Tensor]:
    """Round W [matrices, rows, columns], on the metric's device. Also returns each row's e H eᵀ.

    Each group is rounded on its searched grid and on `trials` around it, and keeps the best. Each of `descents`
    revisits every group's codes and grid, and never raises the loss. Given `units`, as `Grid.units` has them, scales
    are whole multiples of those.
    """
    state = _GridState(W.to(metric.pivots.device), metric, grid)
    outer = None if units is None else units.to(state.W.device)
    if grid.unnested:
        state.run(NEAREST, grid.unnested, trials=0)
        outer = grid.units(*state.lines())
    if outer is not None:
        state.nest(outer)
    state.run(NEAREST if metric.forward is None else SWEEP, grid, trials)
    for _ in range(descents if metric.descent else 0):
        state.run(DESCENT, grid, trials=0)
    rounded = replace(state.rounded(), outer=outer).map(lambda field: field.to(W.device))
    return rounded, state.loss[:, : W.shape[1]].clamp_min(0).to(W.device)


class State(ABC, Generic[Kind]):
    """The matrices as the kernel takes them: transposed, in the metric's order, and padded to whole lanes."""

    def __init__(self, W: Tensor, metric: BlockLDL, grid: Kind) -> None:
        (matrices, self.rows, columns), self.metric, self.grid = W.shape, metric, grid
        # The kernel checks no bounds.
        assert metric.pivots.shape == (matrices, columns) and not columns % grid.group and not grid.group % 4
        assert metric.inner_feedback is None or metric.inner_feedback.shape[-1] == grid.group
        padded, lanes = -(-self.rows // WARP) * WARP, LANES if W.device.type == "cpu" else WARP
        self.W = (W.new_empty if padded == self.rows else W.new_zeros)(matrices, columns, padded)
        for own, w in zip(self.W, W, strict=True):
            own[:, : self.rows] = w.T
        self.W = self.W if metric.order is None else _take(self.W, metric.order)
        self.E, self.levels = self.W if metric.order is None else torch.empty_like(self.W), torch.empty_like(self.W)
        self.grids, self.loss = W.new_zeros(matrices, columns // grid.group, 4, padded), W.new_zeros(matrices, padded)
        self.programs = matrices * padded // lanes
        self.nested = False
        self.scratch = W.new_empty(self.programs, self.room(), lanes)

    @abstractmethod
    def room(self) -> int:
        """The floats of scratch that each row needs."""

    @abstractmethod
    def work(self, step: int, grid: Kind, trials: int, targets: Tensor, coupling: Coupling) -> Any:
        """What the kernel is given."""

    def places(self, step: int, targets: Tensor, coupling: Coupling) -> dict[str, Any]:
        """The fields that every kernel takes."""
        tensors = {name: getattr(self, name) for name in ("W", "E", "levels", "grids", "loss", "scratch")}
        sizes = {"rows": self.W.shape[2], "columns": self.W.shape[1], "panel": targets.shape[1]}
        own = {"targets": targets, "shift": coupling.feedback, "blocks": coupling.H}
        return tensors | sizes | own | {"step": step, "group": self.grid.group}

    def nest(self, outer: Tensor) -> None:
        self.nested = True
        order, groups = self.metric.order, self.grids.shape[1] // outer.shape[2]
        units = (outer * outer.new_tensor([1, -1])).permute(0, 2, 3, 1).repeat_interleave(groups, 1)
        self.grids[:, :, 2:, : self.rows] = units if order is None else _take(units, self._of_groups(order))

    def run(self, step: int, grid: Kind, trials: int) -> None:
        """Take one step over all the groups."""
        W, E, columns = self.W, self.E, self.W.shape[1]
        coupling = {SWEEP: self.metric.forward, DESCENT: self.metric.descent}.get(step)
        panel = min(columns, grid.group * max(1, _PANEL // grid.group)) if coupling else columns
        targets = W.new_empty(len(W), panel, W.shape[2]) if coupling else W
        if step != DESCENT:
            self.loss.zero_()
        work = self.work(step, grid, trials, targets, coupling or Coupling(W[:0], W[:0, :, :, None]))
        launch = import_module(f"bitwright.solver.kernels.{W.device.type}").launcher(work, self.programs)
        for start in range(0, columns, panel):
            stop = min(columns, start + panel)
            if coupling:
                own = torch.baddbmm(W[:, start:stop], coupling.feedback[:, start:stop, :start], E[:, :start])
                if step == DESCENT:
                    own.baddbmm_(coupling.feedback[:, start:stop, stop:], E[:, stop:])
                targets[:, : stop - start] = own
            launch(start, stop)

    def lines(self) -> tuple[Tensor, Tensor]:
        """The scales and biases, as a `QuantizedTensor` holds them."""
        grids, order = self.grids[:, :, :2, : self.rows], self.metric.order
        if order is not None:
            grids = _take(grids, self._of_groups(order).argsort(-1))
        return grids[:, :, 0].mT.contiguous(), grids[:, :, 1].mT.contiguous()

    def rounded(self) -> QuantizedTensor:
        levels = self.levels
        if self.grid.levels:
            levels = torch.bucketize(levels, levels.new_tensor(self.grid.levels), out_int32=True)
        codes = levels.to(torch.uint8)
        if self.metric.order is not None:
            codes = _take(codes, self.metric.order.argsort(-1))
        codes = torch.stack([own[:, : self.rows].T.contiguous() for own in codes])
        return QuantizedTensor(codes, *self.lines(), self.grid.levels)

    def _of_groups(self, order: Tensor) -> Tensor:
        return order[:, :: self.grid.group] // self.grid.group


class _GridState(State[Grid]):
    def room(self) -> int:
        return SCRATCH * self.grid.group

    def work(self, step: int, grid: Grid, trials: int, targets: Tensor, coupling: Coupling) -> Work:
        starts, tried, codebook, spacing = _tables(grid, trials, self.W.device)
        return Work(
            **self.places(step, targets, coupling),
            pivots=self.metric.pivots.contiguous(),
            feedback=coupling.H if self.metric.inner_feedback is None else self.metric.inner_feedback,
            totals=coupling.H.sum((2, 3)),
            starts=starts,
            trials=tried,
            codebook=codebook,
            start_count=len(starts),
            trial_count=len(tried),
            level_count=len(codebook),
            free=grid.zero_point is None,
            mirrors=len(grid.ends) > 1,
            nested=self.nested,
            top=grid.top,
            centre=grid.top / 2 if grid.zero_point is None else grid.zero_point,
            **grid.storage()._asdict(),
            level_epsilon=spacing[0],
            level_least=spacing[1],
        )


@lru_cache(maxsize=64)
def _tables(grid: Grid, trials: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor, tuple[float, float]]:
    levels = torch.tensor(grid.levels or ())
    codebook = torch.stack([levels, (levels + levels.roll(1)) / 2], 1)
    return grid.starts().to(device), grid.trials(trials).to(device), codebook.to(device), grid.spacing


def _take(stack: Tensor, order: Tensor) -> Tensor:
    """Reorder the second axis, each matrix in its own way."""
    places = order + stack.shape[1] * torch.arange(len(stack), device=order.device)[:, None]
    return stack.flatten(0, 1).index_select(0, places.flatten()).view(stack.shape)
