"""Solve whatever is independent in the same launches: runs of rows, tiles, gate and up, experts, and other layers."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.device import BatchSizes
from bitwright.codecs.codec import Codec
from bitwright.solver.grid import QuantizedTensor
from bitwright.solver.groups import BlockLDL
from bitwright.solver.rows import OutputLDL, solve_rows


@dataclass(frozen=True, eq=False)
class Problem:
    """Some matrices of one weight."""

    codec: Codec
    #: [matrices, rows, columns]
    shape: tuple[int, ...]
    metric: BlockLDL
    tiles: Sequence[OutputLDL]
    #: For a run of rows: gives their targets and outer scales, and takes what became of them with their losses.
    give: Callable[[slice], tuple[Tensor, Tensor]]
    take: Callable[[slice, QuantizedTensor, Tensor], None]


class _Piece(NamedTuple):
    problem: Problem
    rows: slice
    tile: OutputLDL | None


#: For each metric, the pieces that lie one above the other under it.
_Launch = list[list[_Piece]]


def solve_all(problems: Sequence[Problem], batches: BatchSizes, descents: int, trials: int) -> None:
    for launch in _launches(problems, batches):
        first, metric = launch[0][0], BlockLDL.join([own[0].problem.metric for own in launch])
        search = partial(first.problem.codec.search, metric=metric, descents=descents, trials=trials)
        W, outer = _joined([_joined([piece.problem.give(piece.rows) for piece in own], 1) for own in launch], 0)
        tiles = [[piece.tile for piece in own if piece.tile] for own in launch]
        rounded, loss = solve_rows(W, tiles, search, outer) if first.tile else search(W, outer)
        del W, metric, search
        matrices, rows = first.problem.shape[0], first.rows.stop - first.rows.start
        for index, own in enumerate(launch):
            for place, piece in enumerate(own):
                part = slice(index * matrices, (index + 1) * matrices), slice(place * rows, (place + 1) * rows)
                piece.problem.take(piece.rows, rounded[part], loss[part])


def _launches(problems: Sequence[Problem], batches: BatchSizes) -> list[_Launch]:
    """Pieces that share a metric go together up to a batch. Where there is room, so do lone matrices of one shape."""
    alike: dict[tuple[object, ...], list[_Piece]] = defaultdict(list)
    for problem in problems:
        for piece in _pieces(problem, batches.elements):
            shape = problem.shape[0], piece.rows.stop - piece.rows.start, problem.shape[2]
            alike[problem.codec, shape, bool(piece.tile), bool(problem.metric.forward), id(problem.metric)].append(
                piece
            )
    launches: dict[object, _Launch] = defaultdict(list)
    for (*kind, _), pieces in alike.items():
        matrices, _, columns = pieces[0].problem.shape
        step = max(1, batches.elements // (matrices * (pieces[0].rows.stop - pieces[0].rows.start) * columns))
        joins = batches.room and matrices == 1 and len(pieces) <= step
        for first in range(0, len(pieces), step):
            launches[(*kind, len(pieces)) if joins else len(launches)].append(pieces[first : first + step])
    return list(launches.values())


def _pieces(problem: Problem, elements: int) -> Iterator[_Piece]:
    """Each tile or, without tiles, as many rows as make a batch."""
    (matrices, rows, columns), first, tiles = problem.shape, 0, iter(problem.tiles)
    while first < rows:
        tile = next(tiles, None)
        stop = min(rows, first + (len(tile.order) if tile else max(1, elements // (matrices * columns))))
        yield _Piece(problem, slice(first, stop), tile)
        first = stop


def _joined(pairs: list[tuple[Tensor, Tensor]], axis: int) -> tuple[Tensor, Tensor]:
    if len(pairs) == 1:
        return pairs[0]
    return torch.cat([pair[0] for pair in pairs], axis), torch.cat([pair[1] for pair in pairs], axis)
