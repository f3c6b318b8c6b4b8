"""Round a group for real on many grids, and keep the best."""

from bitwright.solver.kernels.lanes import LANES, Lanes, load, part, scalar, spread, store, where
from bitwright.solver.kernels.products import four_sums
from bitwright.solver.kernels.values import nearest, reciprocal, stored_line
from bitwright.solver.kernels.work import NEAREST, Group, Work

#: A scale, its reciprocal, and a bias.
Line = tuple[Lanes, Lanes, Lanes]


@part
def round_on_best(work: Work, group: Group, first_scale: Lanes, first_bias: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The best scale and bias around the first, and their loss. Their levels are left in q."""
    best_scale, best_bias, least = first_scale, first_bias, spread(3e38)
    middle = first_bias + first_scale * work.centre
    for k in range(work.trial_count + 1):
        scale, bias = best_scale, best_bias
        if k < work.trial_count:
            stretch, move = scalar(work.trials + 2 * k), scalar(work.trials + 2 * k + 1)
            centre, value = spread(work.centre), middle + first_scale * move
            scale, bias = stored_line(work, group, first_scale * stretch, centre, value)
        loss = _round(work, group, scale, bias)
        better = loss < least
        best_scale, best_bias = where(better, scale, best_scale), where(better, bias, best_bias)
        least = where(better, loss, least)
    return best_scale, best_bias, least


@part
def _round(work: Work, group: Group, scale: Lanes, bias: Lanes) -> Lanes:
    """Round column by column, each taking up the errors of those before it."""
    line, loss = (scale, reciprocal(scale), bias), spread(0.0)
    if work.step == NEAREST:
        for j in range(work.group):
            loss = _place(work, group, line, j, spread(0.0), loss)[1]
    else:
        for j in range(0, work.group, 4):
            a, b, c, d = four_sums(group.feedback + j * work.group, work.group, group.e, LANES, j)
            second = group.feedback + (j + 1) * work.group + j
            third, fourth = second + work.group, second + 2 * work.group
            a, loss = _place(work, group, line, j, a, loss)
            b, loss = _place(work, group, line, j + 1, b + a * scalar(second), loss)
            c, loss = _place(work, group, line, j + 2, c + a * scalar(third) + b * scalar(third + 1), loss)
            d = d + a * scalar(fourth) + b * scalar(fourth + 1) + c * scalar(fourth + 2)
            d, loss = _place(work, group, line, j + 3, d, loss)
    return loss


@part
def _place(work: Work, group: Group, line: Line, j: int, taken: Lanes, loss: Lanes) -> tuple[Lanes, Lanes]:
    """Round column j with what it has `taken` of other errors. Returns its own error, and the loss so far."""
    scale, inverse, bias = line
    above = load(group.t + j * LANES) - bias
    level = nearest(work, (above + taken) * inverse)
    error = above - level * scale
    store(group.q + j * LANES, level)
    store(group.e + j * LANES, error)
    left = error + taken
    return error, loss + left * left * scalar(group.pivots + j)
