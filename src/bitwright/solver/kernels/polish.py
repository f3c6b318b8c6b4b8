"""Improve a rounded group under its own H. No move raises the loss."""

from bitwright.solver.kernels.lanes import LANES, Lanes, load, part, scalar, spread, store, where
from bitwright.solver.kernels.products import multiply
from bitwright.solver.kernels.values import nearest, reciprocal, stored_line
from bitwright.solver.kernels.work import Group, Work


@part
def polish(work: Work, group: Group, scale: Lanes, bias: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Revisit the levels, and refit. Returns the scale, the bias, and the loss before and after."""
    before = _pull(work, group, scale, bias)
    _descend(work, group, scale)
    between = _pull(work, group, scale, bias)
    scale, bias, gain = _refit(work, group, scale, bias)
    return scale, bias, before, between - gain


@part
def _pull(work: Work, group: Group, scale: Lanes, bias: Lanes) -> Lanes:
    """Put the errors in e, and H e in x. Returns e H e."""
    for j in range(work.group):
        store(group.e + j * LANES, load(group.t + j * LANES) - bias - load(group.q + j * LANES) * scale)
    multiply(group.H, work.group, work.group, group.e, LANES, work.group, group.x)
    loss = spread(0.0)
    for j in range(work.group):
        loss += load(group.e + j * LANES) * load(group.x + j * LANES)
    return loss


@part
def _descend(work: Work, group: Group, scale: Lanes) -> None:
    """After `_pull`: give each column in turn its best level, with the others held."""
    inverse = reciprocal(scale)
    for four in range(0, work.group, 4):
        multiply(group.H + four * work.group, 4, work.group, group.y, LANES, four, group.e)
        for j in range(four, four + 4):
            row, old = group.H + j * work.group, load(group.q + j * LANES)
            pull = load(group.x + j * LANES) + load(group.e + (j - four) * LANES)
            for i in range(four, j):
                pull += load(group.y + i * LANES) * scalar(row + i)
            level = nearest(work, old + pull * (inverse / scalar(row + j)))
            store(group.q + j * LANES, level)
            store(group.y + j * LANES, (old - level) * scale)


@part
def _refit(work: Work, group: Group, scale: Lanes, bias: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """After `_pull`: the least-squares scale and bias, as stored, and how much of the loss they gain.

    The sums are inner products under H of the errors e, the centred levels q, and a vector of ones.
    """
    e1, qe, qq, q1, ones = spread(0.0), spread(0.0), spread(0.0), spread(0.0), scalar(group.total)
    for j in range(work.group):
        pull, q = load(group.x + j * LANES), load(group.q + j * LANES) - work.centre
        e1, qe = e1 + pull, qe + pull * q
        store(group.y + j * LANES, q)
    multiply(group.H, work.group, work.group, group.y, LANES, work.group, group.x)
    for j in range(work.group):
        qq, q1 = qq + load(group.x + j * LANES) * load(group.y + j * LANES), q1 + load(group.x + j * LANES)
    mean = q1 * work.free / ones
    variance, level = qq - mean * q1, mean + work.centre
    slope = scale + where(variance > 1e-5 * qq, (qe - mean * e1) / variance, 0.0)
    new_scale, new_bias = stored_line(work, group, slope, level, scale * level + bias + e1 / ones)
    tilt = new_scale - scale
    lift = new_bias - bias + tilt * work.centre
    gain = 2.0 * (tilt * qe + lift * e1) - tilt * (tilt * qq + 2.0 * lift * q1) - lift * lift * ones
    better = gain > 0.0
    return where(better, new_scale, scale), where(better, new_bias, bias), where(better, gain, 0.0)
