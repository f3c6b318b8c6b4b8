"""What each scheme would cost each weight, in KL per token, from measured statistics."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from bitwright.families.weight import Weight
from bitwright.formats.format import Format
from bitwright.formats.scheme import FLOAT, Scheme
from bitwright.measure.metrics import Batch, batches
from bitwright.measure.statistics import Measurements
from bitwright.progress import Reporter
from bitwright.rounding.solver import round_to_nearest
from bitwright.runner.weights import Weights

Prices = dict[str, dict[Scheme, float]]
Candidates = Mapping[str, Sequence[Scheme]]

SAMPLE_ELEMENTS = 1 << 16  # per weight
MIN_SAMPLE_ROWS = 32


def measured_prices(
    weights: Weights,
    target: Format,
    candidates: Candidates,
    measurements: Measurements,
    reporter: Reporter,
) -> Prices:
    """A scheme's loss is the rounding error of a sample of rows, each column weighted by its pivot."""
    prices: Prices = {}
    sites = weights.inventory.sites().values()
    with reporter.stage("Pricing", sum(map(len, sites))) as advance:
        for site in sites:
            samples: dict[str, list[tuple[Tensor, ...]]] = {weight.name: [] for weight in site}
            for batch in batches(site, measurements):
                for weight in site:
                    samples[weight.name].append(_sample(weights, weight, batch))
            for weight in site:
                rows, pivots, factors = (torch.cat(piece) for piece in zip(*samples[weight.name], strict=True))
                prices[weight.name] = {
                    scheme: 0.0 if scheme == FLOAT else float(_errors(rows, pivots, target, scheme) @ factors)
                    for scheme in candidates[weight.name]
                }
            advance(len(site))
    return prices


def _sample(weights: Weights, weight: Weight, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Rows drawn in proportion to their likely loss, their pivots, and what each one's error stands for."""
    assert batch.importance is not None
    W = weights.load_site([weight], batch.experts)
    pivots, importance = batch.metric.pivots, batch.importance[weight.name].double()
    likely = (importance * torch.linalg.vector_norm(W, dim=-1).double() ** 2 * pivots.mean(-1, keepdim=True)).flatten()
    likely = likely / likely.sum() if likely.sum() > 0 else torch.full_like(likely, 1 / len(likely))
    count = -(-max(MIN_SAMPLE_ROWS, SAMPLE_ELEMENTS // W.shape[2]) * len(W) // weight.matrices)
    # Evenly spaced draws vary less than random ones, and need no seed.
    drawn, repeats = torch.searchsorted(likely.cumsum(0), (torch.arange(count) + 0.5) / count).unique(
        return_counts=True
    )
    factors = importance.flatten()[drawn] * repeats / (count * likely[drawn])
    return W.flatten(0, 1)[drawn], pivots[drawn // W.shape[1]], factors


def _errors(rows: Tensor, pivots: Tensor, target: Format, scheme: Scheme) -> Tensor:
    grid, W = target.grid(scheme), rows[:, None]
    rounded = round_to_nearest(W, *grid.search(W, pivots), grid)
    return ((W - rounded.decode())[:, 0].double().square() * pivots).sum(-1)
