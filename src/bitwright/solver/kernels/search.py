"""A group's first grid, from its columns' weights alone."""

from bitwright.solver.kernels.lanes import (
    LANES,
    Lanes,
    load,
    magnitude,
    maximum,
    minimum,
    part,
    scalar,
    spread,
    store,
    where,
)
from bitwright.solver.kernels.values import nearest, reciprocal, stored_line
from bitwright.solver.kernels.work import Group, Work

_POLISHES = 2


@part
def search(work: Work, group: Group) -> tuple[Lanes, Lanes]:
    """Round on each starting grid, fit a line to the levels by weighted least squares, and polish the best."""
    middle, unit = _normalize(work, group)
    least, slope, offset, level = spread(3e38), spread(1.0), spread(0.0), spread(0.0)
    for k in range(work.start_count + _POLISHES):
        tried_slope, tried_offset = slope, offset
        if k < work.start_count:
            tried_slope, tried_offset = spread(scalar(work.starts + 2 * k)), spread(scalar(work.starts + 2 * k + 1))
        error, new_slope, new_offset, new_level = _fit(work, group, tried_slope, tried_offset)
        better = error < least
        least, level = where(better, error, least), where(better, new_level, level)
        slope, offset = where(better, new_slope, slope), where(better, new_offset, offset)
    scale = unit / slope
    if work.mirrors == 0:
        scale = magnitude(scale)
    return stored_line(work, group, scale, level + work.centre, middle + (level - offset) * scale)


@part
def _normalize(work: Work, group: Group) -> tuple[Lanes, Lanes]:
    """Put (t − middle) / unit in x, which is well conditioned at any magnitude, and the columns' shares in y."""
    low, high, total = load(group.t), load(group.t), spread(0.0)
    for i in range(work.group):
        low, high = minimum(low, load(group.t + i * LANES)), maximum(high, load(group.t + i * LANES))
        total += scalar(group.pivots + i)
    middle, unit = spread(0.0), where(low + high > 0.0, high, low)
    if work.free != 0:
        middle, unit = (low + high) * 0.5, (high - low) / work.top
    per_unit, share = reciprocal(unit), 1.0 / total
    for i in range(work.group):
        store(group.x + i * LANES, (load(group.t + i * LANES) - middle) * per_unit)
        store(group.y + i * LANES, share * scalar(group.pivots + i))
    return middle, unit


@part
def _fit(work: Work, group: Group, slope: Lanes, offset: Lanes) -> tuple[Lanes, Lanes, Lanes, Lanes]:
    """Round x · slope + offset, and regress it on its levels: the error, the better slope and offset, the mean level.

    Levels count from the centre, and only their small distance r is summed, so that 8-bit errors stay above float32's
    noise.
    """
    q1, r1, qq, qr, rr = spread(0.0), spread(0.0), spread(0.0), spread(0.0), spread(0.0)
    origin = offset + work.centre
    for i in range(work.group):
        wanted, share = load(group.x + i * LANES) * slope + origin, load(group.y + i * LANES)
        level = nearest(work, wanted)
        q, r = level - work.centre, wanted - level
        weighted_q, weighted_r = share * q, share * r
        q1, r1 = q1 + weighted_q, r1 + weighted_r
        qq, qr, rr = qq + weighted_q * q, qr + weighted_q * r, rr + weighted_r * r
    q1, r1 = q1 * work.free, r1 * work.free
    variance, covariance = qq - q1 * q1, qr - q1 * r1
    correction = where(variance > 1e-4 * qq + 1e-9, maximum(covariance / variance, -0.99), 0.0)
    error, shrink = (rr - r1 * r1 - correction * covariance) / (slope * slope), 1.0 / (1.0 + correction)
    return error, slope * shrink, (offset - r1 + correction * q1) * shrink, q1
