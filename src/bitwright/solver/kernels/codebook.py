"""The kernel for codebooks: block LDLQ inside one block of columns. `solver/codebook.py` describes the types.

`quantize_block` rounds each group at several of its scales, and keeps the best. `quantize_group` goes through a group
one vector of `VECTOR_DIM` columns at a time, and `nearest_codeword` searches the whole codebook for each.
"""

from typing import NamedTuple

from bitwright.solver.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    absolute,
    inline,
    load,
    load_float,
    load_int,
    maximum,
    minimum,
    read_tag,
    rint,
    splat,
    store,
    where,
    with_tag,
)
from bitwright.solver.kernels.scalar import DESCENT, HUGE, RTN, apply_error_feedback, matmul, reciprocal

#: This many columns are rounded together: one codeword, or two that share the parity of their signs.
VECTOR_DIM = 8
#: A group has at most this many columns.
MAX_GROUP = 32
#: There are at most this many different halves of codewords: three values in each of four places.
MAX_HALVES = 81
#: There are at most this many sets of second halves whose least cost is found once, for all who share them.
MAX_MERGES = 80
#: Each program has this many `Lanes` of scratch: four arrays for a group, five for a vector, and two tables.
SCRATCH_LANES = 4 * MAX_GROUP + 5 * VECTOR_DIM + 2 * MAX_HALVES + MAX_MERGES


class CodebookArgs(NamedTuple):
    """The arguments of the kernel. The fields that `ScalarArgs` also has mean the same.

    Half of a codeword is given as a number whose digits, lowest first, are indices into the alphabet.
    """

    W: Pointer
    E: Pointer
    Q: Pointer
    targets: Pointer
    grids: Pointer
    loss: Pointer
    feedback: Pointer
    H: Pointer
    #: [matrices, groups, group, group] and [matrices, columns]: the fields of `VectorLDL`.
    vector_feedback: Pointer
    weights: Pointer
    #: [alphabet_size]: the values that occur in codewords, ascending.
    alphabet: Pointer
    #: int32 [first_half_count, 2]: each first half that occurs, and where its codewords end in `second_halves`.
    first_halves: Pointer
    #: int32 [any, 2]: for each first half in turn, the second halves that make a codeword with it, two at a time.
    #: Number `MAX_HALVES` + i stands for all those of merge i.
    second_halves: Pointer
    #: int32 [merge_count, 2]: pairs of second halves, or of earlier merges, that follow many of the same first halves.
    merges: Pointer
    #: [programs, SCRATCH_LANES, LANES]
    scratch: Pointer

    mode: int
    rows: int
    columns: int
    block: int
    group: int
    alphabet_size: int
    first_half_count: int
    merge_count: int
    codeword_dim: int
    #: This many consecutive scales are tried, around the one that the group has.
    trial_count: int
    #: These are flags, 0 or 1, as in `Codebook`.
    signed: int
    even_signs: int
    #: These are 2 if each group, or each vector, chooses the sign of `delta`. Otherwise they are 1.
    deltas_per_group: int
    deltas_per_vector: int

    delta: float
    #: A scale is the super-block's scale times 2s + 1, for an integer s from 0 to this.
    max_scale_code: float


class CodebookScratch(NamedTuple):
    """The addresses of one program's scratch arrays."""

    #: [group, LANES]: the targets, the levels and errors of the present trial, and the levels of the best trial.
    t: Pointer
    q: Pointer
    e: Pointer
    best_q: Pointer
    #: [VECTOR_DIM, LANES]: a vector's target in units of the scale, its signs, and its levels under the other delta.
    u: Pointer
    signs: Pointer
    other_q: Pointer
    #: [MAX_HALVES, LANES]: the cost of each possible first half, and of each second half, which the merges follow.
    first_costs: Pointer
    second_costs: Pointer


@inline
def quantize_block(args: CodebookArgs, program: int, start: int, stop: int) -> None:
    """Quantize the columns from `start` to `stop`, a group at a time, in the `LANES` rows of one program."""
    rows = args.rows
    matrix = program * LANES // rows
    row = program * LANES % rows
    scratch = _scratch(args, program)
    loss = load(args.loss + program * LANES)
    for first in range(start, stop, args.group):
        column = matrix * args.columns + first  # This counts through all matrices.
        position = column * rows + row  # Of the group's first weight, in W, E and Q.
        grid = args.grids + column // args.group * 4 * rows + row

        apply_error_feedback(args, scratch.t, matrix, row, first, start, stop)
        super_scale = load(grid + 2 * rows)
        scale = load(grid)
        group_loss = splat(HUGE)
        if args.mode == DESCENT:  # The trials must beat what the group has.
            for j in range(args.group):
                level = load(args.Q + position + j * rows)
                store(scratch.best_q + j * LANES, level)
                store(scratch.e + j * LANES, load(scratch.t + j * LANES) - level * scale)
            group_loss = _group_loss(args, scratch, column)
            loss -= group_loss
        scale, group_loss = _try_scales(args, scratch, column, super_scale, scale, group_loss)
        loss += group_loss

        store(grid, scale)
        for j in range(args.group):
            best_level = load(scratch.best_q + j * LANES)
            store(args.Q + position + j * rows, best_level)
            if args.mode != RTN:
                store(args.E + position + j * rows, load(args.W + position + j * rows) - best_level * scale)
    store(args.loss + program * LANES, loss)


@inline
def _scratch(args: CodebookArgs, program: int) -> CodebookScratch:
    array = args.group * LANES
    vector = VECTOR_DIM * LANES
    t = args.scratch + program * SCRATCH_LANES * LANES
    u = t + 4 * array
    costs = u + 5 * vector
    return CodebookScratch(
        t, t + array, t + 2 * array, t + 3 * array, u, u + vector, u + 2 * vector, costs, costs + MAX_HALVES * LANES
    )


@inline
def _try_scales(
    args: CodebookArgs, scratch: CodebookScratch, column: int, super_scale: Lanes, best_scale: Lanes, best_loss: Lanes
) -> tuple[Lanes, Lanes]:
    """Round the group at the scales around its present one. Leave the best levels in `best_q`.

    Return the best scale and its loss.
    """
    first_code = rint((best_scale * reciprocal(super_scale) - args.trial_count) * 0.5)
    first_code = maximum(minimum(first_code, args.max_scale_code + 1 - args.trial_count), 0.0)
    for trial in range(args.trial_count * args.deltas_per_group):
        scale = super_scale * (2.0 * (first_code + trial // args.deltas_per_group) + 1.0)
        delta_sign = 1 - trial % args.deltas_per_group * 2
        quantize_group(args, scratch, column, scale, args.delta * delta_sign)
        loss = _group_loss(args, scratch, column)
        better = loss < best_loss
        if trial == 0 and args.mode != DESCENT:  # The group needs codewords, even if its loss is not finite.
            better = splat(0.0) < 1.0
        best_loss = where(better, loss, best_loss)
        best_scale = where(better, scale, best_scale)
        _copy_where(better, scratch.q, scratch.best_q, args.group)
    return best_scale, best_loss


@inline
def _group_loss(args: CodebookArgs, scratch: CodebookScratch, column: int) -> Lanes:
    """Return e H eᵀ under the group's H, or under the column weights in RTN mode. It overwrites u."""
    loss = splat(0.0)
    for first in range(0, args.group, 4):
        if args.mode != RTN:
            matmul(args.H + (column + first) * args.group, 4, args.group, scratch.e, LANES, args.group, scratch.u)
        for j in range(4):
            error = load(scratch.e + (first + j) * LANES)
            if args.mode == RTN:
                store(scratch.u + j * LANES, error * load_float(args.weights + column + first + j))
            loss += error * load(scratch.u + j * LANES)
    return loss


@inline
def quantize_group(args: CodebookArgs, scratch: CodebookScratch, column: int, scale: Lanes, delta: float) -> None:
    """Round the group at one scale, and leave its levels in q and its errors in e.

    Each vector gets the codewords nearest to u = (t + feedback from the errors of earlier vectors) / scale.
    """
    u = scratch.u
    inverse_scale = reciprocal(scale)
    for first in range(0, args.group, VECTOR_DIM):
        weights = args.weights + column + first
        q = scratch.q + first * LANES

        earlier = first
        if args.mode == RTN:
            earlier = 0
        feedback = args.vector_feedback + (column + first) * args.group
        matmul(feedback, VECTOR_DIM, args.group, scratch.e, LANES, earlier, u)
        for j in range(VECTOR_DIM):
            store(u + j * LANES, (load(u + j * LANES) + load(scratch.t + (first + j) * LANES)) * inverse_scale)

        if args.signed:
            _take_signs(u, weights, scratch.signs, args.even_signs)
        for j in range(0, VECTOR_DIM, args.codeword_dim):
            cost = nearest_codeword(args, scratch, u + j * LANES, weights + j, delta, q + j * LANES)
            if args.deltas_per_vector > 1:  # In such a type, one codeword fills the vector.
                other_cost = nearest_codeword(args, scratch, u, weights, -delta, scratch.other_q)
                _copy_where(other_cost < cost, scratch.other_q, q, VECTOR_DIM)

        for j in range(VECTOR_DIM):
            level = load(q + j * LANES)
            if args.signed:
                level = level * load(scratch.signs + j * LANES)
            store(q + j * LANES, level)
            store(scratch.e + (first + j) * LANES, load(scratch.t + (first + j) * LANES) - level * scale)


@inline
def _take_signs(u: Pointer, weights: Pointer, signs: Pointer, even_signs: int) -> None:
    """Write the signs of the vector u to `signs`, and divide u by them.

    If the number of negative signs must be even and is not, the column with the least weight · |u| gets the wrong sign.
    """
    parity = splat(1.0)
    least_cost = splat(HUGE)
    cheapest = splat(0.0)
    for j in range(VECTOR_DIM):
        cost = absolute(load(u + j * LANES)) * load_float(weights + j)
        parity = where(load(u + j * LANES) < 0.0, 0.0 - parity, parity)
        cheapest = where(cost < least_cost, splat(1.0) * j, cheapest)
        least_cost = minimum(cost, least_cost)
    for j in range(VECTOR_DIM):
        sign = where(load(u + j * LANES) < 0.0, -1.0, 1.0)
        if even_signs:
            sign = where(absolute(cheapest - j) < 0.5, sign * parity, sign)
        store(signs + j * LANES, sign)
        store(u + j * LANES, load(u + j * LANES) * sign)


@inline
def _copy_where(mask: Lanes, source: Pointer, target: Pointer, count: int) -> None:
    """Copy `count` columns, in those rows where the mask is set."""
    for j in range(count):
        store(target + j * LANES, where(mask, load(source + j * LANES), load(target + j * LANES)))


# The search of the codebook


@inline
def nearest_codeword(
    args: CodebookArgs, scratch: CodebookScratch, u: Pointer, weights: Pointer, delta: float, out: Pointer
) -> Lanes:
    """Write the c = codeword + delta that is nearest to u to `out`, and return its cost Σ_j weight_j c_j (c_j − 2 u_j).

    That cost is the weighted squared distance, less a constant. Codewords are made of few values, so there are few
    different halves. Each half's cost is computed once. Many first halves share second halves, so the least of
    those is found once too, and a codeword then takes less than one comparison.
    """
    half = args.codeword_dim // 2
    _tabulate_costs(args, u, weights, delta, scratch.first_costs)
    _tabulate_costs(args, u + half * LANES, weights + half, delta, scratch.second_costs)

    for merge in range(args.merge_count):
        store(scratch.second_costs + (MAX_HALVES + merge) * LANES, _cheaper(scratch, args.merges + 2 * merge))

    best_first = load(scratch.first_costs + load_int(args.first_halves) * LANES)
    best_second = _cheaper(scratch, args.second_halves)
    best_cost = best_first + best_second
    pair = args.second_halves
    for index in range(args.first_half_count):
        first = load(scratch.first_costs + load_int(args.first_halves + 2 * index) * LANES)
        stop = args.second_halves + 2 * load_int(args.first_halves + 2 * index + 1)
        second = _cheaper(scratch, pair)
        pair += 2
        while pair < stop:
            second = minimum(_cheaper(scratch, pair), second)
            pair += 2

        cost = first + second
        better = cost < best_cost
        best_cost = minimum(cost, best_cost)
        best_first = where(better, first, best_first)
        best_second = where(better, second, best_second)

    _decode_half(args, read_tag(best_first), delta, out)
    _decode_half(args, read_tag(best_second), delta, out + half * LANES)
    return best_cost


@inline
def _cheaper(scratch: CodebookScratch, pair: Pointer) -> Lanes:
    """Return the lesser cost of the two second halves, or merges, whose numbers lie at `pair`."""
    one = load(scratch.second_costs + load_int(pair) * LANES)
    return minimum(one, load(scratch.second_costs + load_int(pair + 1) * LANES))


@inline
def _tabulate_costs(args: CodebookArgs, u: Pointer, weights: Pointer, delta: float, table: Pointer) -> None:
    """Write the cost of every possible half to `table`, a column at a time.

    Each cost is tagged with its half's number, so that a minimum of costs also says which half has it.
    """
    size = 1
    store(table, splat(1e-30))  # A tagged zero would be subnormal, which some processors are slow at, or flush.
    for j in range(args.codeword_dim // 2):
        twice_u = 2.0 * load(u + j * LANES)
        for turn in range(args.alphabet_size):
            digit = args.alphabet_size - 1 - turn  # Digit 0 comes last, since it overwrites the entries that are read.
            value = splat(load_float(args.alphabet + digit)) + delta
            cost = (value - twice_u) * value * load_float(weights + j)
            for index in range(size):
                number = digit * size + index
                store(table + number * LANES, with_tag(load(table + index * LANES) + cost, number))
        size *= args.alphabet_size


@inline
def _decode_half(args: CodebookArgs, number: Lanes, delta: float, out: Pointer) -> None:
    """Write the values of the half that has this number, each plus delta, to `out`."""
    for j in range(args.codeword_dim // 2):
        quotient = rint((number - (args.alphabet_size - 1) * 0.5) * (1.0 / args.alphabet_size))
        digit = number - quotient * args.alphabet_size
        value = splat(load_float(args.alphabet))
        for index in range(1, args.alphabet_size):
            value = where(digit > index - 0.5, load_float(args.alphabet + index), value)
        store(out + j * LANES, value + delta)
        number = quotient
