"""The kernel for codebooks: each group is rounded at several of its scales, a run of columns at a time."""

from typing import NamedTuple

from bitwright.solver.kernels.codewords import TABLE, Codewords, nearest_codeword
from bitwright.solver.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    load,
    magnitude,
    maximum,
    minimum,
    part,
    rint,
    scalar,
    spread,
    store,
    where,
)
from bitwright.solver.kernels.panel import aim
from bitwright.solver.kernels.products import multiply
from bitwright.solver.kernels.values import reciprocal
from bitwright.solver.kernels.work import DESCENT, NEAREST

#: The columns that are rounded together: one codeword, or two that share the parity of their signs.
RUN = 8
#: How many `Lanes` each program has to itself: four for each column of a group, five for each of a run, two tables.
ROOM = 4 * 32 + 5 * RUN + 2 * TABLE


class VectorWork(NamedTuple):
    """The fields that `Work` also has mean the same."""

    W: Pointer
    E: Pointer
    levels: Pointer
    targets: Pointer
    grids: Pointer
    loss: Pointer
    #: The fields of a `Coupling`.
    shift: Pointer
    blocks: Pointer
    inner: Pointer
    weights: Pointer
    #: The fields of `Codewords`.
    values: Pointer
    halves: Pointer
    seconds: Pointer
    scratch: Pointer

    step: int
    rows: int
    columns: int
    panel: int
    group: int
    value_count: int
    half_count: int
    length: int
    #: How many consecutive scales are tried.
    trial_count: int
    #: Whether signs are stored apart, and whether a run must have an even number of negative ones.
    signed: int
    even: int
    #: 2 if a group, or else a run, chooses the sign of `offset`, and otherwise 1.
    group_offsets: int
    run_offsets: int

    offset: float
    #: A scale is unit · (2s + 1), for s from 0 to `top`.
    top: float
    #: The mean magnitude of weights that a scale of 1 suits.
    typical: float


@part
def settle_vectors(work: VectorWork, program: int, start: int, stop: int) -> None:
    matrix, row = program * LANES // work.rows, program * LANES % work.rows
    rows, size, room = work.rows, work.group, work.group * LANES
    t, loss = work.scratch + program * ROOM * LANES, load(work.loss + program * LANES)
    q, e, kept = t + room, t + 2 * room, t + 3 * room
    for first in range(start, stop, size):
        column = matrix * work.columns + first
        grid, place = work.grids + column // size * 4 * rows + row, column * rows + row
        aim(work, t, matrix, row, first, start, stop)
        unit, scale, least = load(grid + 2 * rows), _guess(work, t, column), spread(3e38)
        if work.step == DESCENT:
            scale = load(grid)
            for j in range(size):
                store(kept + j * LANES, load(work.levels + place + j * rows))
                store(e + j * LANES, load(t + j * LANES) - load(kept + j * LANES) * scale)
            least = _loss(work, e, column)
            loss -= least
        lowest = rint((scale * reciprocal(unit) - work.trial_count) * 0.5)
        lowest = maximum(minimum(lowest, work.top + 1 - work.trial_count), 0.0)
        for trial in range(work.trial_count * work.group_offsets):
            tried = unit * (2.0 * (lowest + trial // work.group_offsets) + 1.0)
            _round_group(work, t, column, tried, work.offset * (1 - trial % work.group_offsets * 2))
            found = _loss(work, e, column)
            better = found < least
            if trial + (work.step == DESCENT) == 0:  # whatever its loss, the group needs codewords
                better = spread(0.0) < 1.0
            least, scale = where(better, found, least), where(better, tried, scale)
            for j in range(size):
                store(kept + j * LANES, where(better, load(q + j * LANES), load(kept + j * LANES)))
        loss += least
        store(grid, scale)
        for j in range(size):
            level = load(kept + j * LANES)
            store(work.levels + place + j * rows, level)
            if work.step != NEAREST:
                store(work.E + place + j * rows, load(work.W + place + j * rows) - level * scale)
    store(work.loss + program * LANES, loss)


@part
def _guess(work: VectorWork, t: Pointer, column: int) -> Lanes:
    total, weight = spread(0.0), spread(0.0)
    for j in range(work.group):
        total += magnitude(load(t + j * LANES)) * scalar(work.weights + column + j)
        weight += scalar(work.weights + column + j)
    return total * reciprocal(weight * work.typical)


@part
def _loss(work: VectorWork, e: Pointer, column: int) -> Lanes:
    loss, x = spread(0.0), e + 2 * work.group * LANES
    for four in range(0, work.group, 4):
        if work.step != NEAREST:
            multiply(work.blocks + (column + four) * work.group, 4, work.group, e, LANES, work.group, x)
        for j in range(4):
            own = load(e + (four + j) * LANES)
            if work.step == NEAREST:
                store(x + j * LANES, own * scalar(work.weights + column + four + j))
            loss += own * load(x + j * LANES)
    return loss


@part
def _round_group(work: VectorWork, t: Pointer, column: int, scale: Lanes, offset: float) -> None:
    """Each run takes up the errors of those before it. Leaves the levels in q, and the errors in e."""
    room, inverse = work.group * LANES, reciprocal(scale)
    q, e, u = t + room, t + 2 * room, t + 4 * room
    signs, other, tables = u + RUN * LANES, u + 2 * RUN * LANES, u + 5 * RUN * LANES
    book = Codewords(work.values, work.halves, work.seconds, work.value_count, work.half_count, work.length, tables)
    for run in range(0, work.group, RUN):
        weights, chosen = work.weights + column + run, q + run * LANES
        multiply(work.inner + (column + run) * work.group, RUN, work.group, e, LANES, run * (work.step != NEAREST), u)
        for j in range(RUN):
            store(u + j * LANES, (load(u + j * LANES) + load(t + (run + j) * LANES)) * inverse)
        if work.signed:
            _take_signs(u, weights, signs, work.even)
        for j in range(0, RUN, work.length):
            cost = nearest_codeword(book, u + j * LANES, weights + j, offset, chosen + j * LANES)
            if work.run_offsets > 1:
                better = nearest_codeword(book, u, weights, -offset, other) < cost
                for i in range(RUN):
                    store(chosen + i * LANES, where(better, load(other + i * LANES), load(chosen + i * LANES)))
        for j in range(RUN):
            level = load(chosen + j * LANES)
            if work.signed:
                level = level * load(signs + j * LANES)
            store(chosen + j * LANES, level)
            store(e + (run + j) * LANES, load(t + (run + j) * LANES) - level * scale)


@part
def _take_signs(u: Pointer, weights: Pointer, signs: Pointer, even: int) -> None:
    """Divide u by its signs. Where their parity is wrong, the one that costs least is turned."""
    parity, least, cheapest = spread(1.0), spread(3e38), spread(0.0)
    for j in range(RUN):
        cost = magnitude(load(u + j * LANES)) * scalar(weights + j)
        parity = where(load(u + j * LANES) < 0.0, 0.0 - parity, parity)
        cheapest, least = where(cost < least, spread(1.0) * j, cheapest), minimum(cost, least)
    for j in range(RUN):
        sign = where(load(u + j * LANES) < 0.0, -1.0, 1.0)
        if even:
            sign = where(magnitude(cheapest - j) < 0.5, sign * parity, sign)
        store(signs + j * LANES, sign)
        store(u + j * LANES, load(u + j * LANES) * sign)
