"""A block's routed experts, run one at a time over all their tokens, so that they are never in memory together."""

import threading
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from bitwright.backend.threads import overlapped, overlapping
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights

CHUNK_TOKENS = 2048

_LOAD_ELEMENTS = 1 << 22


class Route(NamedTuple):
    """What a router hands to its experts."""

    x: Tensor  # [tokens, hidden]
    chosen: Tensor  # [tokens, k]
    gates: Tensor  # [tokens, k]


#: Some of an expert's tokens, and the slot in which each chose it.
Run = tuple[Tensor, Tensor]


class Expert(NamedTuple):
    up: Tensor  # [2 · width, hidden]: gate above up
    down: Tensor  # [hidden, width]
    up_bias: Tensor | None
    down_bias: Tensor | None


class Experts:
    def __init__(self, weights: Weights, name: str, gate: Callable[[Tensor], Tensor], multiplier: float) -> None:
        """`gate` is the model's own activation, and the block multiplies the experts' output by `multiplier`."""
        self.name, self.multiplier = name, multiplier
        self.sites = f"{name}.gate_up_proj", f"{name}.down_proj"
        self._weights, self._gate = weights, gate
        self._interleaved = weights.inventory.family.interleaved

    def load(self, part: slice = slice(None)) -> Iterator[Expert]:
        known = self._weights.inventory.weights
        gate, up, down = (known[f"{self.name}.{kind}_proj.weight"] for kind in ("gate", "up", "down"))
        biases = [self._bias(known.get(f"{site}_bias")) for site in self.sites]
        if biases[0] is not None and self._interleaved:
            biases[0] = biases[0].unflatten(-1, (-1, 2)).mT.flatten(-2)
        start, stop, _ = part.indices(down.matrices)
        step = max(1, _LOAD_ELEMENTS * down.matrices // down.parameters)
        for first in range(start, stop, step):
            run = slice(first, min(stop, first + step))
            stacks = self._weights.load_site([gate, up], run), self._weights.load_site([down], run)
            for index, matrices in enumerate(zip(*stacks, strict=True), first):
                yield Expert(*matrices, *(None if bias is None else bias[index] for bias in biases))

    def assignments(self, chosen: Tensor) -> list[list[Run]]:
        """Per expert, the tokens and slots that chose it, in runs of at most CHUNK_TOKENS."""
        counts = torch.bincount(chosen.flatten(), minlength=self._weights.inventory.experts).tolist()
        order = chosen.flatten().argsort(stable=True)
        pairs = zip((order // chosen.shape[1]).split(counts), (order % chosen.shape[1]).split(counts), strict=True)
        return [
            list(zip(t.split(CHUNK_TOKENS), s.split(CHUNK_TOKENS), strict=True)) if len(t) else [] for t, s in pairs
        ]

    def activate(self, inner: Tensor) -> Tensor:
        return self._gate(inner.unflatten(-1, (2, -1)).mT.flatten(-2) if self._interleaved else inner)

    def add_output(self, total: Tensor, route: Route, scale: float, experts: Iterable[Expert]) -> Tensor:
        """Add `scale` times the experts' output to total [tokens, hidden]."""

        def output(expert: Expert, run: Run) -> tuple[Tensor, Tensor]:
            inner = nn.functional.linear(route.x.index_select(0, run[0]), expert.up, expert.up_bias)
            outer = nn.functional.linear(self.activate(inner), expert.down, expert.down_bias)
            return run[0], outer.mul_(scale * route.gates[run][:, None])

        each = zip(experts, self.assignments(route.chosen), strict=True)
        with overlapped(output, ((expert, run) for expert, runs in each for run in runs), ahead=4) as outputs:
            for token, outer in outputs:
                total.index_add_(0, token, outer)
        return total

    def _bias(self, weight: Weight | None) -> Tensor | None:
        return None if weight is None else self._weights.load(weight).to(self._weights.device, torch.float32)


class ExpertTap(nn.Module):
    """Stands in for the experts: notes what they are given, and outputs zeros.

    A block only adds its experts' output to the residual stream. So it can be added afterwards, and no gradient
    depends on its value.
    """

    def __init__(self) -> None:
        super().__init__()
        self._noted = threading.local()

    @property
    def route(self) -> Route:
        """What this thread last gave them."""
        route: Route = self._noted.route
        return route

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self._noted.route = Route(hidden_states, top_k_index, top_k_weights)
        return torch.zeros_like(hidden_states)


class ResidentExperts(ExpertTap):
    """Holds the experts in memory, for generating a token at a time."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts, self.resident = experts, list(experts.load())

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        zeros = super().forward(hidden_states, top_k_index, top_k_weights)
        with overlapping(allowed=False):  # a few tokens are not worth starting threads for
            return self.experts.add_output(zeros, self.route, 1.0, self.resident)
