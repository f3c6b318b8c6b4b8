"""The kernel for scalar grids: what GPTQ does inside one block of columns. `solver/gptq.py` has the outline.

`quantize_block` takes each group of columns through four steps, which follow it here in that order:

1. `apply_error_feedback` gives the group's targets t.
2. `find_scale` searches for a scale and a bias.
3. `quantize_group` rounds column by column, on that grid and on the trial grids, and keeps the best.
4. `coordinate_descent` revisits each column's level, and refits the scale and the bias.

A weight is stored as ŵ = scale · q + bias, where q is its level. Within a group, the error is e = t − ŵ.
"""

from typing import Any, NamedTuple

from bitwright.solver.kernels.lanes import (
    LANES,
    Lanes,
    Pointer,
    absolute,
    binade,
    inline,
    load,
    load_float,
    maximum,
    minimum,
    rint,
    splat,
    store,
    where,
)

#: This mode finds each group's grid under a diagonal H, and rounds to nearest without error feedback.
RTN = 0
#: This mode finds each group's grid, rounds with error feedback, and takes one step of coordinate descent.
GPTQ = 1
#: This mode only takes a step of coordinate descent, from the levels and grids that an earlier pass left.
DESCENT = 2

#: Each program has this many scratch arrays of [group, LANES].
SCRATCH_ARRAYS = 5
#: This is above any loss, and finite in float32.
HUGE = 3e38
#: `find_scale` fits its best grid again this many times. It is compiled into the kernel, so it is not in the recipe.
_REFITS = 2

#: A scale, its reciprocal, and a bias. Triton accepts a tuple in a parameter's annotation only under a name.
_GroupGrid = tuple[Lanes, Lanes, Lanes]


class ScalarArgs(NamedTuple):
    """The arguments of the kernel. Columns are in act-order, and the rows are a multiple of `LANES`."""

    #: [matrices, columns, rows]: the weights, their errors W − Ŵ, and their levels.
    W: Pointer
    E: Pointer
    Q: Pointer
    #: [matrices, block, rows]: the block's weights, plus the feedback from the errors outside the block.
    targets: Pointer
    #: [matrices, groups, 4, rows]: each group's scale and bias, and the super-block scale of each.
    grids: Pointer
    #: [matrices, rows]: e H eᵀ.
    loss: Pointer
    #: [matrices, columns]: `BlockLDL.pivots`.
    pivots: Pointer
    #: [matrices, groups, group, group]: `BlockLDL.inner_feedback`.
    inner_feedback: Pointer
    #: [matrices, columns, block] and [matrices, groups, group, group]: the `Coupling` of this mode.
    feedback: Pointer
    H: Pointer
    #: [matrices, groups]: the sum of all entries of each group's H.
    H_sums: Pointer
    #: [start_count, 2] and [trial_count, 2]: `Grid.starts` and `Grid.trials`.
    starts: Pointer
    trials: Pointer
    #: [level_count, 2]: each level of an uneven grid, and the boundary below it.
    level_table: Pointer
    #: [programs, SCRATCH_ARRAYS, group, LANES]
    scratch: Pointer

    mode: int
    rows: int
    columns: int
    #: The columns in a block, and in a group.
    block: int
    group: int
    start_count: int
    trial_count: int
    #: This is 0 where the levels are the integers from 0 to `maxq`.
    level_count: int
    #: These are flags, 0 or 1. The bias is free if the grid has no fixed zero point.
    has_free_bias: int
    has_negative_scales: int
    has_super_scales: int

    maxq: float
    #: This is the fixed zero point or, with a free bias, the middle level.
    centre: float
    #: These four are the fields of `ScaleFormat`.
    epsilon: float
    least: float
    lowest: float
    highest: float
    #: These are `Grid.float_spacing`: zeros, unless the levels are the values of a small float such as E2M1.
    level_epsilon: float
    level_least: float


class ColumnGroup(NamedTuple):
    """What the steps need of one group of columns, for `LANES` rows."""

    #: Scratch [group, LANES]: the targets, the chosen levels, the errors, and two arrays for any use.
    t: Pointer
    q: Pointer
    e: Pointer
    x: Pointer
    y: Pointer
    #: [group]: the group's part of the diagonal of D.
    pivots: Pointer
    #: [group, group]: its block of L − I, and its Hessian.
    L: Pointer
    H: Pointer
    #: The sum of all entries of that Hessian.
    H_sum: Pointer
    #: With super-block scales, the scale and the bias are whole multiples of these.
    super_scale: Lanes
    super_bias: Lanes


@inline
def quantize_block(args: ScalarArgs, program: int, start: int, stop: int) -> None:
    """Quantize the columns from `start` to `stop`, a group at a time, in the `LANES` rows of one program."""
    rows = args.rows
    matrix = program * LANES // rows
    row = program * LANES % rows
    loss = load(args.loss + program * LANES)
    for first in range(start, stop, args.group):
        column = matrix * args.columns + first  # This counts through all matrices.
        position = column * rows + row  # Of the group's first weight, in W, E and Q.
        grid = args.grids + column // args.group * 4 * rows + row
        group = _column_group(args, program, column, grid)

        apply_error_feedback(args, group.t, matrix, row, first, start, stop)
        if args.mode == DESCENT:
            scale = load(grid)
            bias = load(grid + rows)
            for j in range(args.group):
                store(group.q + j * LANES, load(args.Q + position + j * rows))
        else:
            scale, bias = find_scale(args, group)
            scale, bias, rounding_loss = quantize_group(args, group, scale, bias)
            if args.mode == RTN:
                loss += rounding_loss
        if args.mode != RTN:
            scale, bias, loss_before, added_loss = coordinate_descent(args, group, scale, bias)
            if args.mode == DESCENT:  # The row's loss includes this group already.
                added_loss -= loss_before
            loss += added_loss

        store(grid, scale)
        store(grid + rows, bias)
        for j in range(args.group):
            level = load(group.q + j * LANES)
            store(args.Q + position + j * rows, level)
            if args.mode != RTN:
                store(args.E + position + j * rows, load(args.W + position + j * rows) - bias - level * scale)
    store(args.loss + program * LANES, loss)


@inline
def _column_group(args: ScalarArgs, program: int, column: int, grid: Pointer) -> ColumnGroup:
    """Return the addresses of a program's scratch, and of the factors of the group that begins at `column`."""
    array = args.group * LANES
    scratch = args.scratch + program * SCRATCH_ARRAYS * array
    return ColumnGroup(
        scratch,
        scratch + array,
        scratch + 2 * array,
        scratch + 3 * array,
        scratch + 4 * array,
        args.pivots + column,
        args.inner_feedback + column * args.group,
        args.H + column * args.group,
        args.H_sums + column // args.group,
        load(grid + 2 * args.rows),
        load(grid + 3 * args.rows),
    )


# Step 1: error feedback


@inline
def apply_error_feedback(args: Any, t: Pointer, matrix: int, row: int, first: int, start: int, stop: int) -> None:
    """Write the targets of the group that begins at column `first` to t [group, LANES]. Both kernels use this.

    t_j = targets_j + Σ_i feedback_ji E_i, over the columns i of this block. `targets` holds the other blocks' terms.
    """
    count = first - start  # GPTQ feeds back the errors of the earlier groups.
    if args.mode == RTN:
        count = 0
    elif args.mode == DESCENT and stop - start > args.group:  # The descent feeds back those of all other groups.
        count = stop - start
    feedback = args.feedback + (matrix * args.columns + first) * args.block
    errors = args.E + (matrix * args.columns + start) * args.rows + row
    matmul(feedback, args.group, args.block, errors, args.rows, count, t)

    targets = args.targets + (matrix * args.block + first - start) * args.rows + row
    for j in range(args.group):
        store(t + j * LANES, load(t + j * LANES) + load(targets + j * args.rows))


# Step 2: the scale search


@inline
def find_scale(args: ScalarArgs, group: ColumnGroup) -> tuple[Lanes, Lanes]:
    """Return a storable scale and bias with a small Σ_j d_j (t_j − ŵ_j)², under round-to-nearest.

    Each starting grid is improved by one weighted least-squares fit, and the best is then fitted again.
    """
    middle, unit = _normalize(args, group)
    best_error = splat(HUGE)
    best_slope = splat(1.0)
    best_offset = splat(0.0)
    mean_level = splat(0.0)
    for k in range(args.start_count + _REFITS):
        slope = best_slope
        offset = best_offset
        if k < args.start_count:
            slope = splat(load_float(args.starts + 2 * k))
            offset = splat(load_float(args.starts + 2 * k + 1))
        error, fitted_slope, fitted_offset, fitted_mean = _round_and_fit(args, group, slope, offset)
        better = error < best_error
        best_error = where(better, error, best_error)
        mean_level = where(better, fitted_mean, mean_level)
        best_slope = where(better, fitted_slope, best_slope)
        best_offset = where(better, fitted_offset, best_offset)

    scale = unit / best_slope
    if args.has_negative_scales == 0:
        scale = absolute(scale)
    return _storable_grid(args, group, scale, mean_level + args.centre, middle + (mean_level - best_offset) * scale)


@inline
def _normalize(args: ScalarArgs, group: ColumnGroup) -> tuple[Lanes, Lanes]:
    """Write (t − middle) / unit to x and the pivots' shares d / Σ d to y, and return the middle and the unit.

    With a free bias, these are the middle and the step of the min-max grid. With a fixed zero point, they are 0 and
    the target of the largest magnitude. Either way, x is well conditioned whatever the size of the weights.
    """
    low = load(group.t)
    high = load(group.t)
    pivot_sum = splat(0.0)
    for j in range(args.group):
        low = minimum(low, load(group.t + j * LANES))
        high = maximum(high, load(group.t + j * LANES))
        pivot_sum += load_float(group.pivots + j)

    middle = splat(0.0)
    unit = where(low + high > 0.0, high, low)
    if args.has_free_bias != 0:
        middle = (low + high) * 0.5
        unit = (high - low) / args.maxq

    inverse_unit = reciprocal(unit)
    inverse_sum = 1.0 / pivot_sum
    for j in range(args.group):
        store(group.x + j * LANES, (load(group.t + j * LANES) - middle) * inverse_unit)
        store(group.y + j * LANES, inverse_sum * load_float(group.pivots + j))
    return middle, unit


@inline
def _round_and_fit(
    args: ScalarArgs, group: ColumnGroup, slope: Lanes, offset: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Round x · slope + offset to levels q, counted from the centre, and regress it on them with the weights in y.

    Return the error that is left in units of x, the fitted slope and offset, and the mean of q. Only the small
    residuals r of the rounding are summed, so that the errors of an 8-bit grid stay above float32's noise.
    """
    mean_q = splat(0.0)
    mean_r = splat(0.0)
    mean_qq = splat(0.0)
    mean_qr = splat(0.0)
    mean_rr = splat(0.0)
    origin = offset + args.centre
    for j in range(args.group):
        unrounded = load(group.x + j * LANES) * slope + origin
        weight = load(group.y + j * LANES)
        level = nearest_level(args, unrounded)
        q = level - args.centre
        r = unrounded - level
        weighted_q = weight * q
        weighted_r = weight * r
        mean_q += weighted_q
        mean_r += weighted_r
        mean_qq += weighted_q * q
        mean_qr += weighted_q * r
        mean_rr += weighted_r * r

    # With a fixed zero point the fit has no intercept, so the means count as zero.
    mean_q = mean_q * args.has_free_bias
    mean_r = mean_r * args.has_free_bias
    variance = mean_qq - mean_q * mean_q
    covariance = mean_qr - mean_q * mean_r
    # This is the slope of r on q. If the levels are all alike, there is none to find.
    correction = where(variance > 1e-4 * mean_qq + 1e-9, maximum(covariance / variance, -0.99), 0.0)
    error = (mean_rr - mean_r * mean_r - correction * covariance) / (slope * slope)
    shrink = 1.0 / (1.0 + correction)
    return error, slope * shrink, (offset - mean_r + correction * mean_q) * shrink, mean_q


# Step 3: rounding, column by column


@inline
def quantize_group(
    args: ScalarArgs, group: ColumnGroup, found_scale: Lanes, found_bias: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Round the group on each trial grid around the one that was found, and leave the best one's levels in q.

    Return that grid's scale, bias and loss.
    """
    best_scale = found_scale
    best_bias = found_bias
    best_loss = splat(HUGE)
    middle = found_bias + found_scale * args.centre
    for k in range(args.trial_count + 1):  # The last turn repeats the best grid, to get its levels back.
        scale = best_scale
        bias = best_bias
        if k < args.trial_count:
            stretch = load_float(args.trials + 2 * k)
            move = load_float(args.trials + 2 * k + 1)
            moved_middle = middle + found_scale * move
            scale, bias = _storable_grid(args, group, found_scale * stretch, splat(args.centre), moved_middle)
        loss = _quantize_columns(args, group, scale, bias)
        better = loss < best_loss
        best_scale = where(better, scale, best_scale)
        best_bias = where(better, bias, best_bias)
        best_loss = where(better, loss, best_loss)
    return best_scale, best_bias, best_loss


@inline
def _quantize_columns(args: ScalarArgs, group: ColumnGroup, scale: Lanes, bias: Lanes) -> Lanes:
    """Round the group on one grid, and return the loss. Column j gets the feedback f_j = Σ_{i<j} L_ji e_i.

    Columns go four at a time, so that their feedback from all earlier columns is summed in registers.
    """
    grid = (scale, reciprocal(scale), bias)
    loss = splat(0.0)
    if args.mode == RTN:
        for j in range(args.group):
            loss = quantize_column(args, group, grid, j, splat(0.0), loss)[1]
    else:
        for j in range(0, args.group, 4):
            f0, f1, f2, f3 = _four_dot_products(group.L + j * args.group, args.group, group.e, LANES, j)
            # These are rows j + 1 to j + 3 of L, from column j on.
            L1 = group.L + (j + 1) * args.group + j
            L2 = L1 + args.group
            L3 = L1 + 2 * args.group
            e0, loss = quantize_column(args, group, grid, j, f0, loss)
            f1 = f1 + e0 * load_float(L1)
            e1, loss = quantize_column(args, group, grid, j + 1, f1, loss)
            f2 = f2 + e0 * load_float(L2) + e1 * load_float(L2 + 1)
            e2, loss = quantize_column(args, group, grid, j + 2, f2, loss)
            f3 = f3 + e0 * load_float(L3) + e1 * load_float(L3 + 1) + e2 * load_float(L3 + 2)
            loss = quantize_column(args, group, grid, j + 3, f3, loss)[1]
    return loss


@inline
def quantize_column(
    args: ScalarArgs, group: ColumnGroup, grid: _GroupGrid, j: int, feedback: Lanes, loss: Lanes
) -> tuple[Lanes, Lanes]:
    """Set q_j = round((t_j + feedback − bias) / scale) and e_j = t_j − ŵ_j.

    Return e_j, and the loss with d_j (e_j + feedback)² added.
    """
    scale, inverse_scale, bias = grid
    above_bias = load(group.t + j * LANES) - bias
    level = nearest_level(args, (above_bias + feedback) * inverse_scale)
    error = above_bias - level * scale
    store(group.q + j * LANES, level)
    store(group.e + j * LANES, error)
    residual = error + feedback
    return error, loss + residual * residual * load_float(group.pivots + j)


# Step 4: coordinate descent


@inline
def coordinate_descent(
    args: ScalarArgs, group: ColumnGroup, scale: Lanes, bias: Lanes
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Improve the group's levels, and then its scale and bias, under the group's H. No move raises the loss e H eᵀ.

    Return the new scale and bias, and the loss before and after.
    """
    loss_before = _gradient(args, group, scale, bias)
    _descend_levels(args, group, scale)
    loss_between = _gradient(args, group, scale, bias)
    scale, bias, gain = _refit_grid(args, group, scale, bias)
    return scale, bias, loss_before, loss_between - gain


@inline
def _gradient(args: ScalarArgs, group: ColumnGroup, scale: Lanes, bias: Lanes) -> Lanes:
    """Write the errors t − ŵ to e, and half the loss's gradient H eᵀ to x. Return the loss e H eᵀ."""
    for j in range(args.group):
        store(group.e + j * LANES, load(group.t + j * LANES) - bias - load(group.q + j * LANES) * scale)
    matmul(group.H, args.group, args.group, group.e, LANES, args.group, group.x)
    loss = splat(0.0)
    for j in range(args.group):
        loss += load(group.e + j * LANES) * load(group.x + j * LANES)
    return loss


@inline
def _descend_levels(args: ScalarArgs, group: ColumnGroup, scale: Lanes) -> None:
    """Give each column in turn its best level with the others fixed: q_j = round(q_j + (H eᵀ)_j / (scale · H_jj)).

    It needs the gradient in x. It keeps each column's change of error in y, by which that gradient is brought up to
    date, four columns at a time. It overwrites e.
    """
    inverse_scale = reciprocal(scale)
    for first in range(0, args.group, 4):
        matmul(group.H + first * args.group, 4, args.group, group.y, LANES, first, group.e)
        for j in range(first, first + 4):
            H_row = group.H + j * args.group
            old_level = load(group.q + j * LANES)
            gradient = load(group.x + j * LANES) + load(group.e + (j - first) * LANES)
            for i in range(first, j):
                gradient += load(group.y + i * LANES) * load_float(H_row + i)
            level = nearest_level(args, old_level + gradient * (inverse_scale / load_float(H_row + j)))
            store(group.q + j * LANES, level)
            store(group.y + j * LANES, (old_level - level) * scale)


@inline
def _refit_grid(args: ScalarArgs, group: ColumnGroup, scale: Lanes, bias: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the least-squares scale and bias for the present levels, as stored, and how much they lower the loss.

    If storing them loses the gain, the old ones are returned. It needs the gradient in x. A name such as `qHe` is a
    product under H, of the errors e, the levels q counted from the centre, and a vector u of ones.
    """
    uHe = splat(0.0)
    qHe = splat(0.0)
    qHq = splat(0.0)
    uHq = splat(0.0)
    uHu = load_float(group.H_sum)
    for j in range(args.group):
        gradient = load(group.x + j * LANES)
        q = load(group.q + j * LANES) - args.centre
        uHe += gradient
        qHe += gradient * q
        store(group.y + j * LANES, q)
    matmul(group.H, args.group, args.group, group.y, LANES, args.group, group.x)
    for j in range(args.group):
        qHq += load(group.x + j * LANES) * load(group.y + j * LANES)
        uHq += load(group.x + j * LANES)

    mean_q = uHq * args.has_free_bias / uHu  # With a fixed zero point the fit has no intercept.
    variance = qHq - mean_q * uHq
    mean_level = mean_q + args.centre
    fitted_scale = scale + where(variance > 1e-5 * qHq, (qHe - mean_q * uHe) / variance, 0.0)
    new_scale, new_bias = _storable_grid(args, group, fitted_scale, mean_level, scale * mean_level + bias + uHe / uHu)

    # The weights move by tilt · q + lift · u.
    tilt = new_scale - scale
    lift = new_bias - bias + tilt * args.centre
    gain = 2.0 * (tilt * qHe + lift * uHe) - tilt * (tilt * qHq + 2.0 * lift * uHq) - lift * lift * uHu
    better = gain > 0.0
    return where(better, new_scale, scale), where(better, new_bias, bias), where(better, gain, 0.0)


# The levels, scales and biases that a format can store


@inline
def nearest_level(args: ScalarArgs, x: Lanes) -> Lanes:
    """Return the level of the grid that is nearest to x."""
    if args.level_count == 0:  # The levels are integers.
        level = rint(minimum(maximum(x, 0.0), args.maxq))
    elif args.level_least > 0:  # They are the values of a small float.
        level = minimum(maximum(x, load_float(args.level_table)), 0.0 - load_float(args.level_table))
        quantum = maximum(binade(level) * args.level_epsilon, args.level_least)
        level = rint(level / quantum) * quantum
    else:
        level = splat(load_float(args.level_table))
        for k in range(1, args.level_count):
            boundary = load_float(args.level_table + 2 * k + 1)
            level = where(x > boundary, load_float(args.level_table + 2 * k), level)
    return level


@inline
def _storable_grid(
    args: ScalarArgs, group: ColumnGroup, wanted_scale: Lanes, level: Lanes, value: Lanes
) -> tuple[Lanes, Lanes]:
    """Return a storable scale near the wanted one, and a storable bias for it.

    A free bias is chosen so that `level` stands for `value`, which makes up for the rounding of the scale.
    """
    scale = _storable(args, wanted_scale, group.super_scale)
    bias = 0.0 - scale * args.centre
    if args.has_free_bias != 0:
        bias = _storable(args, value - scale * level, group.super_bias)
    return scale, bias


@inline
def _storable(args: ScalarArgs, x: Lanes, super_scale: Lanes) -> Lanes:
    """Round a scale or a bias to a whole multiple of its super-block scale, or else to the stored float."""
    if args.has_super_scales != 0:
        stored = minimum(maximum(rint(x * reciprocal(super_scale)), args.lowest), args.highest) * super_scale
    else:
        quantum = maximum(binade(x) * args.epsilon, args.least)
        stored = minimum(maximum(rint(x / quantum) * quantum, args.lowest), args.highest)
    return stored


# Arithmetic


@inline
def reciprocal(x: Lanes) -> Lanes:
    """Return 1 / x, or 0 for a scale so small that its group is a constant."""
    return where(absolute(x) > 1e-36, 1.0 / x, 0.0)


@inline
def matmul(A: Pointer, height: int, width: int, x: Pointer, stride: int, count: int, out: Pointer) -> None:
    """Set out_j = Σ_{i<count} A_ji x_i, for A [height, width] and lanes x_i that lie `stride` apart.

    The height must be a multiple of 4.
    """
    for j in range(0, height, 4):
        sum0, sum1, sum2, sum3 = _four_dot_products(A + j * width, width, x, stride, count)
        store(out + j * LANES, sum0)
        store(out + (j + 1) * LANES, sum1)
        store(out + (j + 2) * LANES, sum2)
        store(out + (j + 3) * LANES, sum3)


@inline
def _four_dot_products(
    A: Pointer, width: int, x: Pointer, stride: int, count: int
) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Return Σ_{i<count} A_ji x_i for the first four rows j of A. Four sums fit in registers, and share each load."""
    sum0 = splat(0.0)
    sum1 = splat(0.0)
    sum2 = splat(0.0)
    sum3 = splat(0.0)
    for i in range(count):
        x_i = load(x + i * stride)
        sum0 += x_i * load_float(A + i)
        sum1 += x_i * load_float(A + width + i)
        sum2 += x_i * load_float(A + 2 * width + i)
        sum3 += x_i * load_float(A + 3 * width + i)
    return sum0, sum1, sum2, sum3
