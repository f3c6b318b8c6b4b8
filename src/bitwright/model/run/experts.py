"""A block's routed experts, run one at a time over all their tokens, so that they are never in memory together."""

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.backend.threads import overlapped, overlapping
from bitwright.model.graph.trace import RoutedExperts
from bitwright.model.weights.loader import Weights


class Route(NamedTuple):
    """What a router hands to its experts."""

    x: Tensor  # [tokens, hidden]
    chosen: Tensor  # [tokens, k]
    gates: Tensor  # [tokens, k]


#: Some of an expert's tokens, and the slot in which each chose it.
Run = tuple[Tensor, Tensor]
#: Given a matrix's input, and its number if it is an expert's, what the matrix is to read instead.
Hook = Callable[[Tensor, int | None], Tensor]
#: A tensor, but for one that is `LowBitMatrix` while the model generates.
Matrix = Any


class Expert(NamedTuple):
    up: Matrix  # [width, hidden], below the gate if there is one
    down: Matrix  # [hidden, width]
    up_bias: Tensor | None
    down_bias: Tensor | None
    number: int


class Experts:
    """Takes the place of the model's own module. It notes the route, and answers with the output that it was given.

    So a block runs once to find every token's route, and again with the experts' output. Where it only adds that output
    to its own, once is enough.
    """

    def __init__(self, weights: Weights, traced: RoutedExperts, module: Any) -> None:
        self.traced, self.multiplier = traced, traced.gain or 1.0
        self.backend = weights.backend
        self._weights, self._module, filling = weights, module, weights.inventory.filling
        self.stacks = filling[traced.up], filling[traced.down]
        self.input_groups = self.stacks[0][0].input_group, self.stacks[1][0].input_group
        self.name = self.input_groups[1].rpartition(".")[0]
        #: Gives their output at once, while the whole model is held.
        self.resident: Callable[[Route], Tensor] | None = None
        #: This thread's last `route`, and the `output` that it is to be answered with.
        self.noted = threading.local()
        #: By parameter. `add_output` applies them.
        self.taps: dict[str, Hook] = {}
        self.biases = cache(self._load_biases)
        module.forward = self._answer

    def load(self, part: slice = slice(None)) -> Iterator[Expert]:
        down = self.stacks[1][0]
        start, stop, _ = part.indices(down.matrices)
        step = max(1, self.backend.batches.elements * down.matrices // down.parameters)
        for first in range(start, stop, step):
            stacks = [
                self._weights.load_input_group(input_group, slice(first, min(stop, first + step)))
                for input_group in self.stacks
            ]
            for number, (up, own) in enumerate(zip(*stacks, strict=True), first):
                yield self.expert(number, up, own)

    def expert(self, number: int, up: Matrix, down: Matrix) -> Expert:
        up_bias, down_bias = (None if bias is None else bias[number] for bias in self.biases())
        return Expert(up, down, up_bias, down_bias, number)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        if isinstance(matrix, Tensor):
            return self.backend.precision.linear(x, matrix, bias)
        product: Tensor = matrix.linear(x)
        return product if bias is None else product + bias

    def assignments(self, chosen: Tensor) -> list[list[Run]]:
        """Per expert, the tokens and slots that chose it, a run at a time."""
        counts = torch.bincount(chosen.flatten(), minlength=self.traced.count).tolist()
        order = chosen.flatten().argsort(stable=True)
        pairs = zip((order // chosen.shape[1]).split(counts), (order % chosen.shape[1]).split(counts), strict=True)
        return [
            list(zip(t.split(sizes), s.split(sizes), strict=True)) if (sizes := self.backend.runs(len(t))) else []
            for t, s in pairs
        ]

    def inputs(self, route: Route, run: Run) -> tuple[Tensor, Tensor]:
        """What an expert reads for these tokens, and the weights [tokens, 1] of its output."""
        x, gates = self.backend.precision.rounded(route.x.index_select(0, run[0])), route.gates[run][:, None]
        return (x.mul_(gates), torch.ones_like(gates)) if self.traced.scales_input else (x, gates)

    def activate(self, inner: Tensor) -> Tensor:
        inner = inner.unflatten(-1, (2, -1)).mT.flatten(-2) if self.traced.interleaved else inner
        activated: Tensor = (self._module._apply_gate if self.traced.gated else self._module.act_fn)(inner)
        return activated

    def normalize(self, expert: Expert, outer: Tensor) -> Tensor:
        if not self.traced.normed:
            return outer
        numbers = torch.full((len(outer),), expert.number, device=outer.device)
        normalized: Tensor = self._module._apply_post_expert_norm(outer, numbers)
        return normalized

    def add_output(self, total: Tensor, route: Route, scale: float, experts: Iterable[Expert]) -> Tensor:
        """Add `scale` times the experts' output to total [tokens, hidden]."""

        def output(expert: Expert, run: Run) -> tuple[Tensor, Tensor]:
            x, gates = self.inputs(route, run)
            up, down = (self.taps.get(name, lambda x, _: x) for name in (self.traced.up, self.traced.down))
            inner = self.linear(up(x, expert.number), expert.up, expert.up_bias)
            outer = self.linear(down(self.activate(inner), expert.number), expert.down, expert.down_bias)
            return run[0], self.normalize(expert, outer).mul_(scale * gates)

        each = zip(experts, self.assignments(route.chosen), strict=True)
        with overlapped(output, ((expert, run) for expert, runs in each for run in runs), ahead=4) as outputs:
            for token, outer in outputs:
                total.index_add_(0, token, outer)
        return total

    def output(self, experts: Iterable[Expert], route: Route) -> Tensor:
        with overlapping(allowed=False):  # a few tokens are not worth starting threads for
            return self.add_output(torch.zeros_like(route.x), route, 1.0, experts)

    def _answer(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        given = (*args, *kwargs.values())
        self.noted.route = route = Route(*(tensor.flatten(0, -2) for tensor in given))
        output: Tensor | None = getattr(self.noted, "output", None)
        if self.resident:
            with torch._C.DisableTorchFunction():  # the modes of the model around them would see every small step
                output = self.resident(route)
        return torch.zeros_like(given[0]) if output is None else output.view_as(given[0]).clone()

    def _load_biases(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if not self.traced.biased:
            return None, None
        filling = self._weights.inventory.filling
        up, down = (self._weights.upload(filling[f"{n}_bias"][0]).float() for n in (self.traced.up, self.traced.down))
        return up.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.traced.interleaved else up, down
