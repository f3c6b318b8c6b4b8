"""From saved statistics to the metrics that pricing and rounding use."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from bitwright.families.weight import Weight
from bitwright.measure.statistics import Measurements
from bitwright.rounding.hessian import Metric, diagonal_metric, factor, regularize, shrinkage

_BATCH_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Batch:
    """A run of a site's experts, or its one matrix."""

    experts: slice
    metric: Metric
    #: Per weight [matrices, rows]: the KL that a unit of each row's e H eᵀ adds. None without calibration.
    importance: dict[str, Tensor] | None
    tokens: list[int]
    #: Per matrix, how it departs from the full recipe, if it does.
    fallbacks: list[str | None]


def batches(site: list[Weight], measurements: Measurements | None) -> Iterator[Batch]:
    """The site's matrices, as many at a time as are solved together."""
    first = site[0]
    rows, columns = first.shape[-2:]
    step = max(1, _BATCH_ELEMENTS // (max(rows, columns) * columns))
    # All experts read the same residual stream, so their pooled Hessian is a better guess than a diagonal.
    pooling = first.stacked and first.part != "down_proj"
    pooled = measurements.pooled(first.site) if measurements and pooling else None
    for start in range(0, first.matrices, step):
        experts = slice(start, min(start + step, first.matrices))
        if measurements is None:
            count = experts.stop - start
            yield Batch(experts, diagonal_metric(torch.ones(count, columns)), None, [0] * count, [None] * count)
            continue
        statistics = measurements.load(first.site, experts)
        metric = factor(regularize(statistics.H, statistics.tokens, pooled))
        shares = (statistics.shares * statistics.magnitude[:, None]).split([w.shape[-2] for w in site], dim=1)
        importance = {weight.name: share for weight, share in zip(site, shares, strict=True)}
        tokens = statistics.tokens.tolist()
        outcomes = zip(tokens, shrinkage(columns, statistics.tokens).tolist(), metric.failed.tolist(), strict=True)
        yield Batch(experts, metric, importance, tokens, [_fallback(*outcome, pooling) for outcome in outcomes])


def _fallback(tokens: int, distrust: float, failed: bool, pooling: bool) -> str | None:
    if failed:
        return "its Hessian is not positive definite: rounded on the diagonal, without error feedback"
    if distrust < 1:
        return None
    cause = "too few tokens reached it" if tokens else "no token reached it"
    return f"{cause}: rounded {'with the pooled Hessian of its layer' if pooling else 'without error feedback'}"
