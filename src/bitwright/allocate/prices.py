"""What each scheme would cost each weight, in KL per token, from measured statistics."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Format
from bitwright.measure.metrics import Hessians
from bitwright.measure.smoothing import gains_from_smoothing
from bitwright.model.graph.roles import Role
from bitwright.model.weights.weight import Weight
from bitwright.solver.groups import BlockLDL

SAMPLE_ELEMENTS = 1 << 16  # per weight
MIN_SAMPLE_ROWS = 32
#: On text that H did not see, the blocks' losses grow by about this much more than the tables'.
UNSEEN_TEXT = 1.2
#: The share of the way, on a logarithmic scale, that `shrink_toward_layer_mean` goes.
HEDGE = 0.4

_PIECE_ELEMENTS = 1 << 23
_EVEN_SHARE = 0.1  # of a stack's loss is spread evenly, since a cold expert is not cold on all text

Candidates = Mapping[str, Sequence[Scheme]]


@dataclass(frozen=True)
class Price:
    losses: dict[Scheme, float]
    #: In proportion to each matrix's part in the loss.
    matrices: Sequence[float]

    def loss(self, scheme: Scheme, expert: int | None = None) -> float:
        whole, total = self.losses.get(scheme, 0.0), sum(self.matrices)
        if expert is None:
            return whole
        even = _EVEN_SHARE if total > 0 else 1.0
        return whole * (even / len(self.matrices) + (1 - even) * self.matrices[expert] / (total or 1))


Prices = dict[str, Price]


def measured_price(weight: Weight, schemes: Sequence[Scheme], runs: Sequence[tuple[list[float], list[float]]]) -> Price:
    """From what `price_batch` gave for each run of the weight's matrices."""
    unseen = UNSEEN_TEXT if weight.writer else 1.0
    losses = {scheme: unseen * sum(own[index] for own, _ in runs) for index, scheme in enumerate(schemes)}
    return Price(losses, [part for _, parts in runs for part in parts])


def shrink_toward_layer_mean(weights: Mapping[str, Weight], prices: Prices) -> Prices:
    """For text of one kind. A matrix that matters less on it than its like in other layers may not on other text, so
    its coarse schemes are priced nearer to theirs."""
    kinds: dict[tuple[str, Role], dict[str, float]] = defaultdict(dict)
    for name, price in prices.items():
        if coarse := [loss for scheme, loss in price.losses.items() if scheme.is_coarse and loss > 0]:
            kinds[weights[name].part, weights[name].role][name] = geometric_mean(coarse)
    found = dict(prices)
    for sizes in kinds.values():
        usual = geometric_mean(sizes.values())
        for name, size in sizes.items():
            factor, price = max(1.0, usual / size) ** HEDGE, prices[name]
            found[name] = replace(
                price, losses={s: x * (factor if s.is_coarse else 1) for s, x in price.losses.items()}
            )
    return found


def price_batch(
    target: Format, weight: Weight, schemes: Sequence[Scheme], stored: Tensor, batch: Hessians, smoothing: Tensor | None
) -> tuple[list[float], list[float]]:
    """Each scheme's loss, and each matrix's likely part in it, for `stored` [matrices, rows, columns].

    The loss is the rounding error of a sample of rows, each column weighted by its pivot. `smoothing` is what the
    columns are multiplied by under the schemes that gain from it.
    """
    basis = target.basis(weight, next(scheme for scheme in schemes if scheme != FLOAT), stored, batch.H)
    pivots, importance = batch.pivots(basis).cpu(), batch.importance[weight.name].double()
    pieces = stored.split(max(1, _PIECE_ELEMENTS // stored[:, 0].numel()), dim=1)
    scaled = (piece.float() * basis.s.to(piece.device) if basis else piece.float() for piece in pieces)
    norms = torch.cat([torch.linalg.vector_norm(piece, dim=-1) for piece in scaled], 1).cpu()
    likely = importance * norms.double().square() * pivots.mean(-1, keepdim=True)
    count = -(-max(MIN_SAMPLE_ROWS, SAMPLE_ELEMENTS // stored.shape[2]) * len(stored) // weight.matrices)
    chance = (likely / likely.sum() if likely.sum() > 0 else torch.ones_like(likely) / likely.numel()).flatten()
    # Evenly spaced draws vary less than random ones, and need no seed.
    draws = torch.searchsorted(chance.cumsum(0), (torch.arange(count) + 0.5) / count)
    drawn, repeats = draws.unique(return_counts=True)
    stands_for = importance.flatten()[drawn] * repeats / (count * chance[drawn])
    places = drawn // stored.shape[1], drawn % stored.shape[1]
    matrices, counts = places[0].unique(return_counts=True)

    def padded(sample: Tensor) -> Tensor:
        return pad_sequence(list(sample.split(counts.tolist())), batch_first=True)

    rows, metric = padded(stored[places].cpu().float()), BlockLDL.diagonal(pivots[matrices])
    rows, stands_for = basis[matrices].forward(rows) if basis else rows, padded(stands_for)

    def loss(scheme: Scheme) -> float:
        codec = target.codec(weight, scheme)
        if smoothing is not None and gains_from_smoothing(target.inputs(weight, scheme)):
            W, scaled = rows * smoothing, BlockLDL.diagonal(metric.pivots / smoothing**2)
            return float((codec.search(W, codec.outer_scales(W), metric=scaled)[1] * stands_for).sum())
        outer = padded(codec.outer_scales(stored)[places].cpu())
        return float((codec.search(rows, outer, metric=metric)[1] * stands_for).sum())

    return [0.0 if s == FLOAT else loss(s) for s in schemes], likely.sum(-1).tolist()
