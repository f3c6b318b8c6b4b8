"""Improve a rounded group under its own H. No move raises the loss."""

from bitwright.kernels.lanes import LANES, Lanes, load, part, scalar, spread, store, where
from bitwright.kernels.products import multiply
from bitwright.kernels.values import nearest, reciprocal, stored_line
from bitwright.kernels.work import Group, Work


@part
def polish(work: Work, group: Group, scale: Lanes, bias: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Refit, revisit the levels, and refit again. Returns the scale, the bias, and the loss before and after."""
    before, after = spread(0.0), spread(0.0)
    for turn in range(2):
        if turn == 1:
            _descend(work, group, scale, bias)
        scale, bias, loss, gain = _refit(work, group, scale, bias)
        after = loss - gain
        if turn == 0:
            before = loss
    return scale, bias, before, after


@part
def _pull(work: Work, group: Group, scale: Lanes, bias: Lanes) -> None:
    """Put the errors in e, and H e in x."""
    for j in range(work.group):
        store(group.e + j * LANES, load(group.t + j * LANES) - bias - load(group.q + j * LANES) * scale)
    multiply(group.H, work.group, work.group, group.e, LANES, work.group, group.x)


@part
def _descend(work: Work, group: Group, scale: Lanes, bias: Lanes) -> None:
    """Give each column in turn its best level, with the others held."""
    _pull(work, group, scale, bias)
    inverse = reciprocal(scale)
    for j in range(work.group):
        row, pull, old = group.H + j * work.group, load(group.x + j * LANES), load(group.q + j * LANES)
        for i in range(j):
            pull += load(group.y + i * LANES) * scalar(row + i)
        level = nearest(work, old + pull * inverse / scalar(row + j))
        store(group.q + j * LANES, level)
        store(group.y + j * LANES, (old - level) * scale)


@part
def _refit(work: Work, group: Group, scale: Lanes, bias: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """The least-squares scale and bias, as stored. Also returns the loss before, and how much of it is gained.

    The sums are inner products under H of the errors e, the centred levels q, and a vector of ones.
    """
    _pull(work, group, scale, bias)
    ee, e1, qe, qq, q1, ones = spread(0.0), spread(0.0), spread(0.0), spread(0.0), spread(0.0), scalar(group.total)
    for j in range(work.group):
        pull, q = load(group.x + j * LANES), load(group.q + j * LANES) - work.centre
        ee, e1, qe = ee + pull * load(group.e + j * LANES), e1 + pull, qe + pull * q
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
    return where(better, new_scale, scale), where(better, new_bias, bias), ee, where(better, gain, 0.0)
