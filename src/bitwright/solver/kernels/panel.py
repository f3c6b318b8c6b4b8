"""The kernel: each program takes `LANES` rows of one matrix through a panel of columns, a group at a time."""

from typing import Any

from bitwright.solver.kernels.lanes import LANES, Pointer, load, part, store
from bitwright.solver.kernels.polish import polish
from bitwright.solver.kernels.products import multiply
from bitwright.solver.kernels.search import search
from bitwright.solver.kernels.trials import round_on_best
from bitwright.solver.kernels.work import DESCENT, NEAREST, SCRATCH, Group, Work


@part
def settle_panel(work: Work, program: int, start: int, stop: int) -> None:
    matrix, row = program * LANES // work.rows, program * LANES % work.rows
    rows, size, room = work.rows, work.group, work.group * LANES
    own, loss = work.scratch + program * SCRATCH * room, load(work.loss + program * LANES)
    for first in range(start, stop, size):
        column = matrix * work.columns + first
        grid, place = work.grids + column // size * 4 * rows + row, column * rows + row
        group = Group(
            own,
            own + room,
            own + 2 * room,
            own + 3 * room,
            own + 4 * room,
            work.pivots + column,
            work.feedback + column * size,
            work.blocks + column * size,
            work.totals + column // size,
            load(grid + 2 * rows),
            load(grid + 3 * rows),
        )
        aim(work, group.t, matrix, row, first, start, stop)
        if work.step == DESCENT:
            scale, bias = load(grid), load(grid + rows)
            for j in range(size):
                store(group.q + j * LANES, load(work.levels + place + j * rows))
        else:
            scale, bias = search(work, group)
            scale, bias, plain = round_on_best(work, group, scale, bias)
            if work.step == NEAREST:
                loss += plain
        if work.step != NEAREST:
            scale, bias, before, after = polish(work, group, scale, bias)
            if work.step == DESCENT:
                after -= before
            loss += after
        store(grid, scale)
        store(grid + rows, bias)
        for j in range(size):
            level = load(group.q + j * LANES)
            store(work.levels + place + j * rows, level)
            if work.step != NEAREST:
                store(work.E + place + j * rows, load(work.W + place + j * rows) - bias - level * scale)
    store(work.loss + program * LANES, loss)


@part
def aim(work: Any, t: Pointer, matrix: int, row: int, first: int, start: int, stop: int) -> None:
    """Put the group's targets in t, with what they take of the errors inside the panel."""
    others = (first - start) * (work.step != NEAREST)
    if work.step == DESCENT:
        others = (stop - start) * (stop - start > work.group)  # a group takes nothing of its own errors
    shift = work.shift + (matrix * work.columns + first) * work.columns + start
    errors = work.E + (matrix * work.columns + start) * work.rows + row
    multiply(shift, work.group, work.columns, errors, work.rows, others, t)
    targets = work.targets + (matrix * work.panel + first - start) * work.rows + row
    for j in range(work.group):
        store(t + j * LANES, load(t + j * LANES) + load(targets + j * work.rows))
