"""An objective says what a model is there to give, and how far two such outputs are from each other.

| Objective   | Outputs                                    | Divergence                                     |
|-------------|--------------------------------------------|------------------------------------------------|
| `NextToken` | The logits of each token                   | The KL                                         |
| `Embedding` | Each example's pooled vector, normalized   | 1 − cosine, which is half the squared distance |
| `Scores`    | Each example's logits, from a scoring head | The KL of the labels, or of relevant or not    |

The backward pass starts from a `probe`: a random gradient whose covariance is the Hessian of the divergence. The
Hessians of all the matrices then predict that divergence, so pricing, allocation and rounding are the same for all.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor, nn

from bitwright.formats.read.model import Artifact
from bitwright.model.run.generate import probabilities
from bitwright.model.weights.loader import Weights
from bitwright.recipe import current_recipe
from bitwright.store.dense import load_dense
from bitwright.store.files import Store
from bitwright.store.readout import Dense, Task, labels_of


class Objective(ABC):
    """What a model gives, for each token or for each example, and how its errors are counted."""

    def outputs(self, read: Tensor) -> Tensor:
        """Return the outputs [count, ...] for what the model's own weights give [count, width]."""
        return read

    def served_outputs(self, given: Tensor) -> Tensor:
        """Return the outputs for what a runtime gives [count, width]."""
        return self.outputs(given)

    @abstractmethod
    def probe(self, outputs: Tensor, signs: Tensor) -> Tensor:
        """Return a gradient of the outputs, from random signs of the same shape."""

    @abstractmethod
    def divergence(self, source: Tensor, artifact: Tensor) -> Tensor:
        """Return how far each of an artifact's outputs is from the source's, [count]."""


class NextToken(Objective):
    """A language model's distribution over its next token."""

    def probe(self, outputs: Tensor, signs: Tensor) -> Tensor:
        return _fisher_probe(probabilities(outputs), signs)

    def divergence(self, source: Tensor, artifact: Tensor) -> Tensor:
        return token_kl(source.log_softmax(-1), artifact.log_softmax(-1))


class Embedding(Objective):
    """An embedder's direction. Its length is left out, as the cosine of a search leaves it out."""

    def __init__(self, dense: tuple[Dense, ...], store: Store) -> None:
        self._layers = [(*load_dense(layer, store), getattr(nn, layer.activation)()) for layer in dense]

    def outputs(self, read: Tensor) -> Tensor:
        for weight, bias, activation in self._layers:
            read = activation(nn.functional.linear(read, weight.to(read), None if bias is None else bias.to(read)))
        return nn.functional.normalize(read, dim=-1)

    def served_outputs(self, given: Tensor) -> Tensor:
        return nn.functional.normalize(given, dim=-1)

    def probe(self, outputs: Tensor, signs: Tensor) -> Tensor:
        return signs

    def divergence(self, source: Tensor, artifact: Tensor) -> Tensor:
        return (source - artifact).square().sum(-1) / 2


class Scores(Objective):
    """A reranker's or a classifier's logits, as [examples, choices, options].

    One label among several is one choice. A label that holds or not, as a reranker's one score does, is a choice
    between its logit and zero.
    """

    def __init__(self, *, is_one_choice: bool) -> None:
        self._is_one_choice = is_one_choice

    def outputs(self, read: Tensor) -> Tensor:
        return read[:, None] if self._is_one_choice else torch.stack([read, torch.zeros_like(read)], -1)

    def probe(self, outputs: Tensor, signs: Tensor) -> Tensor:
        """Return the probe of a softened distribution, with the total weight of the true one.

        Such a model is sure of nearly every example, so under its true distribution a handful would decide every
        Hessian. A ranking also depends on the scores of which it is sure.
        """
        true = outputs.softmax(-1)
        softened = (outputs / current_recipe().score_temperature).softmax(-1)
        scale = (true * (1 - true)).sum() / (softened * (1 - softened)).sum()
        return _fisher_probe(softened, signs) * scale.nan_to_num(1.0).clamp_min(1e-6).sqrt()

    def divergence(self, source: Tensor, artifact: Tensor) -> Tensor:
        return token_kl(source.log_softmax(-1), artifact.log_softmax(-1)).sum(-1)


def objective_of(weights: Weights) -> Objective:
    """Return the objective of the model that has these weights."""
    readout = weights.inventory.readout
    if not readout:
        return NextToken()
    if readout.task is Task.EMBEDDING:
        assert isinstance(weights.source, Artifact)
        return Embedding(readout.dense, weights.source.store)
    config = weights.inventory.config
    has_several = not readout.answers and len(labels_of(config)) > 1
    return Scores(is_one_choice=has_several and config.get("problem_type") in (None, "single_label_classification"))


def token_kl(p: Tensor, q: Tensor) -> Tensor:
    """Return KL(P ‖ Q) = Σ exp(p) (p − q) along the last axis, from log-probabilities."""
    return (p - q).mul_(p.exp()).sum(-1).clamp_min_(0)


def _fisher_probe(p: Tensor, signs: Tensor) -> Tensor:
    """Return √p ⊙ ε − p (√p · ε) for signs ε, whose covariance is diag(p) − p pᵀ, the Hessian of the KL.

    A label drawn from p has the same, but its rare surprises would leave most of the weight on a few outputs.
    """
    noise = p.sqrt().mul_(signs)
    return noise.addcmul_(p, noise.sum(-1, keepdim=True), value=-1)
