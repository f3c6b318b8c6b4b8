"""Which matrices are rounded together, so that a GPU has enough rows to work on.

A bundle is the tasks that a worker takes at once. A launch is the rows of a bundle that go to the solver at once:
ranges of rows, tiles, gate and up, experts, and the same matrix of other layers are all independent of each other.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.backend.device import BatchSizes
from bitwright.codecs.codec import Codec
from bitwright.measure.hessians import row_tiles
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.round.tasks import Task
from bitwright.solver.hessian import BlockLDL, OutputLDL, block_rows
from bitwright.solver.kernels.lanes import WARP

#: This many rows give a warp to each of the four schedulers of an H100's 132 multiprocessors.
FULL_ROWS = 4 * 132 * WARP


def bundled(
    inventory: Inventory, tasks: Sequence[Task], room: int, owner_of: Callable[[int | None], int]
) -> list[tuple[int, list[Task]]]:
    """Group tasks into bundles, and return each with the number of the worker that owns its layer.

    The same experts' projections go together, so that their Hessians are rebuilt in one run. Error feedback along rows
    lets a lone matrix give the kernel few rows at a time, so several layers go together too, within `room` bytes.
    """
    alike: dict[tuple[object, ...], list[Task]] = defaultdict(list)
    for task in tasks:
        weights = task.weights(inventory)
        first = weights[0]
        owner = owner_of(first.layer)
        if first.stacked:
            alike[owner, first.layer, task.experts.start].append(task)
        elif room and first.quantizable:
            form = tuple(
                (weight.shape, bool(row_tiles(weight)), tuple(task.schemes[weight.name])) for weight in weights
            )
            alike[owner, form].append(task)
        else:
            alike[owner, task.result].append(task)

    bundles = []
    for similar in alike.values():
        weights = similar[0].weights(inventory)
        count = 1
        if not weights[0].stacked and len(similar) > 1:
            count = -(-len(similar) // most_together(weights, room))
        for index in range(count):
            start = index * len(similar) // count
            stop = (index + 1) * len(similar) // count
            bundles.append((owner_of(weights[0].layer), similar[start:stop]))
    return bundles


def rows_at_once(weight: Weight) -> int:
    """Return how many rows of one matrix the solver can take at a time: a block of each tile, or else all."""
    return sum(block_rows(size) for size in row_tiles(weight)) or weight.shape[-2]


def most_together(input_group: list[Weight], room: int) -> int:
    """Return how many input groups like this one make a bundle: enough to fill a GPU, if they fit `room` bytes."""
    # Four float32 copies of the weights and of the Hessian are held for each.
    nbytes = 16 * (sum(weight.parameters for weight in input_group) + input_group[0].shape[-1] ** 2)
    enough = -(-FULL_ROWS // sum(rows_at_once(weight) for weight in input_group))
    return max(1, min(room // nbytes, enough))


@dataclass(frozen=True, eq=False)
class Problem:
    """Some matrices of one weight, with all that the solver needs to round them."""

    codec: Codec
    #: [matrices, rows, columns], in the dtype in which it was loaded.
    W: Tensor
    #: [matrices, rows, any], from `Codec.outer_scales`.
    outer_scales: Tensor
    #: The factors of H.
    ldl: BlockLDL
    #: The factors of G for each tile of rows, if it has a G.
    tiles: Sequence[OutputLDL]


class Piece(NamedTuple):
    """A range of a problem's rows, which is one tile if the problem has tiles."""

    problem: Problem
    rows: slice
    tile: OutputLDL | None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The piece's [matrices, rows, columns]."""
        matrices, _, columns = self.problem.W.shape
        return matrices, self.rows.stop - self.rows.start, columns


class Launch:
    """Pieces of one shape and codec, which the solver takes as one tensor [matrices, rows, columns].

    The pieces of a stack share their H, and are joined along the rows. The stacks are joined along the matrices.
    """

    def __init__(self, stacks: list[list[Piece]]) -> None:
        self._stacks = stacks
        self.pieces = [piece for stack in stacks for piece in stack]
        self.codec = self.pieces[0].problem.codec
        #: The factors of G by stack and piece. The list is empty where there is no G.
        self.tiles: list[list[OutputLDL]] = []
        if self.pieces[0].tile:
            self.tiles = [[piece.tile for piece in stack if piece.tile] for stack in stacks]

    def ldl(self) -> BlockLDL:
        """Return the factors of H for all the launch's matrices."""
        return BlockLDL.join([stack[0].problem.ldl for stack in self._stacks])

    def outer_scales(self) -> Tensor:
        """Return the outer scales of all the launch's rows, on the device of the weights."""
        return self.join(problem.outer_scales[:, rows].to(problem.W.device) for problem, rows, _ in self.pieces)

    def join(self, tensors: Iterable[Tensor]) -> Tensor:
        """Join a tensor [matrices, rows, any] for each of `pieces`. They are drawn a stack at a time to save memory."""
        remaining = iter(tensors)
        stacks = [_concatenated(list(islice(remaining, len(stack))), 1) for stack in self._stacks]
        return _concatenated(stacks, 0)

    def places(self) -> Iterator[tuple[Piece, tuple[slice, slice]]]:
        """Yield each piece with the matrices and rows that it has in a joined tensor."""
        matrices, rows, _ = self.pieces[0].shape
        for i, stack in enumerate(self._stacks):
            for j, piece in enumerate(stack):
                yield piece, (slice(i * matrices, (i + 1) * matrices), slice(j * rows, (j + 1) * rows))


def plan_launches(problems: Sequence[Problem], batches: BatchSizes) -> list[Launch]:
    """Cut problems into pieces, and group those into launches.

    Pieces that share an H are stacked, up to a batch. Where there is room, lone matrices of one shape go together too.
    """
    sharing_hessian: dict[tuple[object, int], list[Piece]] = defaultdict(list)
    for problem in problems:
        for piece in _pieces(problem, batches.elements):
            kind = problem.codec, piece.shape, bool(piece.tile), bool(problem.ldl.forward)
            sharing_hessian[kind, id(problem.ldl)].append(piece)

    launches: dict[object, list[list[Piece]]] = defaultdict(list)
    for (shared_kind, _), pieces in sharing_hessian.items():
        matrices, rows, columns = pieces[0].shape
        step = max(1, batches.elements // (matrices * rows * columns))
        if batches.room and matrices == 1 and len(pieces) <= step:
            launches[shared_kind, len(pieces)].append(pieces)
            continue
        for first in range(0, len(pieces), step):
            launches[len(launches)].append(pieces[first : first + step])  # A new key makes a launch of its own.
    return [Launch(stacks) for stacks in launches.values()]


def _pieces(problem: Problem, elements: int) -> Iterator[Piece]:
    """Yield each tile of a problem or, without tiles, as many rows at a time as make a batch."""
    matrices, rows, columns = problem.W.shape
    tiles = iter(problem.tiles)
    start = 0
    while start < rows:
        tile = next(tiles, None)
        size = len(tile.order) if tile else max(1, elements // (matrices * columns))
        stop = min(rows, start + size)
        yield Piece(problem, slice(start, stop), tile)
        start = stop


def _concatenated(tensors: list[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, axis)
