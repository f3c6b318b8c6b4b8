"""The levels, scales and biases that a format can store."""

from bitwright.solver.kernels.lanes import Lanes, binade, magnitude, maximum, minimum, part, rint, scalar, spread, where
from bitwright.solver.kernels.work import Group, Work


@part
def reciprocal(x: Lanes) -> Lanes:
    """1 / x, and 0 for an x so small that its group is a constant."""
    return where(magnitude(x) > 1e-36, 1.0 / x, 0.0)


@part
def nearest(work: Work, x: Lanes) -> Lanes:
    if work.level_count == 0:
        level = rint(minimum(maximum(x, 0.0), work.top))
    elif work.level_least > 0:
        level = minimum(maximum(x, scalar(work.codebook)), 0.0 - scalar(work.codebook))
        quantum = maximum(binade(level) * work.level_epsilon, work.level_least)
        level = rint(level / quantum) * quantum
    else:
        level = spread(scalar(work.codebook))
        for k in range(1, work.level_count):
            level = where(x > scalar(work.codebook + 2 * k + 1), scalar(work.codebook + 2 * k), level)
    return level


@part
def _stored(work: Work, x: Lanes, unit: Lanes) -> Lanes:
    if work.nested != 0:
        kept = minimum(maximum(rint(x * reciprocal(unit)), work.lowest), work.highest) * unit
    else:
        quantum = maximum(binade(x) * work.epsilon, work.least)
        kept = minimum(maximum(rint(x / quantum) * quantum, work.lowest), work.highest)
    return kept


@part
def stored_line(work: Work, group: Group, slope: Lanes, level: Lanes, value: Lanes) -> tuple[Lanes, Lanes]:
    """A storable scale near `slope`, and its bias. A free one takes `level` to `value`, whatever the scale became."""
    scale = _stored(work, slope, group.scale_unit)
    bias = 0.0 - scale * work.centre
    if work.free != 0:
        bias = _stored(work, value - scale * level, group.bias_unit)
    return scale, bias
