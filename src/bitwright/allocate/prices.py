"""Each weight's predicted loss at each scheme, in KL per token, from the measured Hessians.

The allocator calls these losses prices. With H = Lᵀ D L, GPTQ leaves a row the loss Σⱼ Dⱼ eⱼ², where eⱼ is the error of
rounding column j. So a scheme can be priced without running GPTQ, by rounding a sample of rows under the diagonal D.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from bitwright.allocate.bases import Shares
from bitwright.allocate.sampling import RowSample
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.base import Format
from bitwright.measure.smoothing import gains_from_smoothing
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe

#: By weight, the schemes that it may have.
Candidates = Mapping[str, Sequence[Scheme]]


class PredictedLosses(NamedTuple):
    """What is predicted for a range of a weight's matrices. It is saved as JSON."""

    #: The loss at each scheme: from rounding the weights, and from the runtime's rounding of their inputs.
    of_weights: list[float]
    of_inputs: list[float]
    #: Numbers in proportion to each matrix's part in the loss.
    by_matrix: list[float]
    #: The fields of `Shares`.
    shares: Sequence[float]


@dataclass(frozen=True)
class Price:
    """One weight's predicted losses."""

    losses: dict[Scheme, float]
    #: Numbers in proportion to each matrix's part in the loss.
    matrices: Sequence[float]
    #: The losses that it would have under a Hadamard transform, and under channel scales. Priors have neither.
    mixed: dict[Scheme, float] = field(default_factory=dict)
    scaled: dict[Scheme, float] = field(default_factory=dict)

    def loss(self, scheme: Scheme, expert: int | None = None) -> float:
        """Return the predicted loss of the whole weight at a scheme, or of one of its experts."""
        whole = self.losses.get(scheme, 0.0)
        if expert is None:
            return whole
        total = sum(self.matrices)
        even = current_recipe().even_expert_share if total > 0 else 1.0
        return whole * (even / len(self.matrices) + (1 - even) * self.matrices[expert] / (total or 1))


Prices = dict[str, Price]


def predict_losses(
    target: Format, weight: Weight, schemes: Sequence[Scheme], W: Tensor, sample: RowSample, smoothing: Tensor | None
) -> list[float]:
    """Predict each scheme's loss Σ importance · Σⱼ Dⱼ eⱼ² over W [matrices, rows, columns], from a sample of its rows.

    `smoothing` [columns] is what the columns are multiplied by under the schemes that gain from it.
    """

    def loss(scheme: Scheme) -> float:
        if scheme == FLOAT:
            return 0.0
        codec = target.codec(weight, scheme)
        if smoothing is not None and gains_from_smoothing(target.inputs(weight, scheme)):
            return sample.scaled(smoothing).loss(codec)
        return sample.loss(codec, W)

    return [loss(scheme) for scheme in schemes]


def measured_price(schemes: Sequence[Scheme], ranges: Sequence[PredictedLosses], factor: float) -> Price:
    """Return a weight's price, from what was predicted for each range of its matrices.

    `factor` is how much more the weight's rounding loses on held-out text than its Hessians predict.
    """
    price = Price({}, [part for losses in ranges for part in losses.by_matrix])
    for index, scheme in enumerate(schemes):
        price.losses[scheme] = price.mixed[scheme] = price.scaled[scheme] = 0.0
        for losses in ranges:
            shares = Shares(*losses.shares)
            of_weights = factor * losses.of_weights[index]
            of_inputs = losses.of_inputs[index]
            # Once the channels are evened out, any block of inputs loses as little as the narrowest did.
            least_of_inputs = min(of_inputs, min(filter(None, losses.of_inputs), default=0.0))
            price.losses[scheme] += of_weights + of_inputs
            price.mixed[scheme] += shares.mixed * of_weights + least_of_inputs
            price.scaled[scheme] += shares.scaled * of_weights + shares.scaled_inputs * of_inputs
    return price
