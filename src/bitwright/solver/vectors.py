"""Error feedback for codebooks, whose codes stand for runs of columns.

A run takes the codeword that is nearest under the diagonal of its block of the factored H, and its errors are fed back
as one (block LDLQ: Tseng et al., arXiv 2402.04396). A group's scale is judged under its whole block.
"""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import torch
from torch import Tensor

from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.hessian import BlockLDL, Coupling
from bitwright.solver.kernels.codewords import TABLE
from bitwright.solver.kernels.vectors import ROOM, VectorWork
from bitwright.solver.kernels.work import DESCENT, NEAREST, SWEEP
from bitwright.solver.solver import State

_DESCENT_TRIALS = 3


@dataclass(frozen=True, eq=False)
class Codebook:
    """w = unit · (2s + 1) · (± codeword + offset), with s for each group, and a float16 for each block's unit."""

    #: [codewords, length]
    words: Tensor
    group: int
    block: int
    #: The largest s.
    top: int
    #: The unit, where the stored float is 1.
    unit: float
    #: The largest value that a block can hold, over its largest weight.
    headroom: float
    #: Whether signs are stored apart, and whether a run must have an even number of negative ones.
    signed: bool = True
    even: bool = False
    #: The offset's size, and how many columns share its sign.
    offset: float = 0.0
    offset_columns: int = 0

    @cached_property
    def values(self) -> Tensor:
        values: Tensor = self.words.unique()
        return values

    @cached_property
    def levels(self) -> tuple[float, ...]:
        values = torch.cat([self.values, -self.values]) if self.signed else self.values
        return tuple(torch.cat([values - self.offset, values + self.offset]).unique().tolist())

    def numbers(self, words: Tensor) -> Tensor:
        """Each of `words` [..., length], read as digits."""
        return (
            torch.bucketize(words.contiguous(), self.values) * len(self.values) ** torch.arange(words.shape[-1])
        ).sum(-1)

    def units(self, W: Tensor) -> Tensor:
        """[matrices, rows, blocks]"""
        reach = self.levels[-1] * (2 * self.top + 1) * self.unit
        stored = W.unflatten(-1, (-1, self.block)).abs().amax(-1) * (self.headroom / reach)
        floats = torch.finfo(torch.float16)
        kept: Tensor = stored.clamp(floats.tiny * floats.eps, floats.max).half().float() * (stored > 0)
        return kept * self.unit


def solve_vectors(W: Tensor, metric: BlockLDL, book: Codebook, descents: int = 0) -> tuple[QuantizedTensor, Tensor]:
    """As `solver.solve` does for a grid. Each group is rounded at every scale. `Rounded.outer` holds the units.

    Descents gain little, so every second one is left out.
    """
    own = W.to(metric.pivots.device)
    state, units = _VectorState(own, metric, book), book.units(own)
    state.nest(torch.stack([units, units], -1))
    state.run(NEAREST if metric.forward is None else SWEEP, book, book.top + 1)
    for _ in range(descents // 2 if metric.descent else 0):
        state.run(DESCENT, book, _DESCENT_TRIALS)
    rounded = replace(state.rounded(), outer=units).map(lambda field: field.to(W.device))
    return rounded, state.loss[:, : W.shape[1]].clamp_min(0).to(W.device)


class _VectorState(State[Codebook]):
    def room(self) -> int:
        return ROOM

    def work(self, step: int, grid: Codebook, trials: int, targets: Tensor, coupling: Coupling) -> VectorWork:
        values, halves, seconds = _tables(grid, self.W.device)
        assert step == NEAREST or coupling.vectors
        inner, weights = coupling.vectors or (coupling.H, self.metric.pivots.contiguous())
        return VectorWork(
            **self.places(step, targets, coupling),
            inner=inner,
            weights=weights,
            alphabet=values,
            halves=halves,
            seconds=seconds,
            value_count=len(values),
            half_count=len(halves),
            length=grid.words.shape[1],
            trial_count=trials,
            signed=grid.signed,
            even=grid.even,
            group_offsets=1 + (grid.offset_columns == grid.group),
            run_offsets=1 + (0 < grid.offset_columns < grid.group),
            offset=grid.offset,
            top=grid.top,
        )


@lru_cache(maxsize=16)
def _tables(book: Codebook, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `Codewords`."""
    firsts, seconds = (book.numbers(half) for half in book.words.chunk(2, 1))
    assert len(book.values) ** (book.words.shape[1] // 2) <= TABLE and book.group <= 32  # the kernel checks no bounds
    halves, counts = firsts.unique(return_counts=True)
    tables = book.values, torch.stack([halves, counts.cumsum(0)], 1).int(), seconds[firsts.argsort(stable=True)].int()
    return tables[0].to(device), tables[1].to(device), tables[2].to(device)
