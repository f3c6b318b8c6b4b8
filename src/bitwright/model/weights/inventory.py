"""A checkpoint's weights, each in its place in the model's graph."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

from bitwright.model.graph.roles import TOWERS
from bitwright.model.graph.settings import count
from bitwright.model.graph.trace import Graph
from bitwright.model.weights.weight import Weight
from bitwright.store.readout import Readout, Task, readout_of


class LeftOut(StrEnum):
    """The reasons for which a stored tensor is no weight."""

    TIED = "tied to the embedding, which is stored once"
    SHARED = "tied to another tensor, which is stored once"
    COMPUTED = "position table, which runtimes compute from the config"
    UNEXPECTED = "the model has no place for it, so Transformers ignores it too"


class Conversion(NamedTuple):
    """A rule of Transformers that rearranges stored tensors, each of which matches one of its patterns."""

    rule: Any
    patterns: tuple[str | None, ...]
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Inventory:
    """An account of a checkpoint: each stored tensor is part of a weight, or is left out for a reason."""

    graph: Graph
    config: dict[str, Any]
    weights: dict[str, Weight]
    #: Stored tensors that the model does not use, each with the reason.
    left_out: dict[str, str]
    #: Parameters that take the values of another.
    ties: dict[str, str]
    #: By the first parameter that each fills.
    conversions: dict[str, Conversion]
    #: Whether this model's checkpoints call an expert's projections w1, w3 and w2.
    numbered_experts: bool

    @cached_property
    def readout(self) -> Readout | None:
        """How an embedder, a reranker or a classifier is read. It is None for a model that generates text."""
        return readout_of(self.config)

    @property
    def task(self) -> Task:
        """What the model is for."""
        return self.readout.task if self.readout else Task.GENERATION

    @property
    def answer_weight(self) -> Weight:
        """The weight whose rows give a reranker's answers, which is the embedding if the two are tied."""
        head = self.graph.answer_head
        return self.filling[self.ties.get(head, head)][0]

    @property
    def layers(self) -> int:
        """The number of decoder blocks."""
        return self.graph.layers

    @property
    def tied(self) -> bool:
        """Whether the head takes the embedding's values."""
        return self.graph.head in self.ties

    @cached_property
    def experts(self) -> int:
        """The number of routed experts in a layer, which is zero in a dense model."""
        return max((experts.count for experts in self.graph.experts.values()), default=0)

    @cached_property
    def top_k(self) -> int:
        """The number of routed experts that each token takes in a layer."""
        return max((experts.top_k for experts in self.graph.experts.values()), default=0)

    @cached_property
    def parameters(self) -> int:
        """The number of values in all the weights."""
        return sum(weight.parameters for weight in self.weights.values())

    @cached_property
    def dtype(self) -> str:
        """The dtype that most of the model is stored in."""
        totals: Counter[str] = Counter()
        for weight in self.weights.values():
            totals[weight.dtype] += weight.parameters
        return totals.most_common(1)[0][0]

    @property
    def active_parameters(self) -> int:
        """The number of the blocks' parameters that one token is multiplied with."""
        total = 0
        for weight in self.weights.values():
            if weight.layer is not None and not weight.is_table:
                total += weight.parameters * self.top_k // self.experts if weight.stacked else weight.parameters
        return total

    @property
    def hidden(self) -> int:
        """The width of the embedding."""
        return self.graph.shapes[self.graph.embedding][1]

    @property
    def vocabulary(self) -> int:
        """The number of rows in the embedding."""
        return self.graph.shapes[self.graph.embedding][0]

    @property
    def has_towers(self) -> bool:
        """Whether the checkpoint holds a vision or audio tower."""
        return any(weight.role in TOWERS for weight in self.weights.values())

    def longest(self, tokens: int) -> int:
        """Return a window length, cut to what the model's positions allow."""
        return min(tokens, count(self.config, "max_position_embeddings", "n_positions", "max_seq_len") or tokens)

    def parameters_of(self, weight: Weight) -> tuple[str, ...]:
        """Return the names of the parameters that a weight fills, and then of those that are tied to them."""
        return *weight.fills, *(alias for alias, first in self.ties.items() if first in weight.fills)

    def input_groups(self) -> dict[str, list[Weight]]:
        """Return the quantizable weights, grouped by the Hessian that they share."""
        return self._input_groups

    @cached_property
    def filling(self) -> dict[str, list[Weight]]:
        """The weights of each parameter, in the order of its rows, under the first parameter that they fill."""
        found = defaultdict(list)
        for weight in self.weights.values():
            if weight.fills:
                found[weight.fills[0]].append(weight)
        for parameter, conversion in self.conversions.items():
            found[parameter].sort(key=lambda weight, order=conversion.sources: order.index(weight.sources[0]))  # type: ignore[misc]
        return dict(found)

    @cached_property
    def _input_groups(self) -> dict[str, list[Weight]]:
        input_groups = defaultdict(list)
        for weight in self.weights.values():
            if weight.quantizable:
                input_groups[weight.input_group].append(weight)
        return dict(input_groups)
