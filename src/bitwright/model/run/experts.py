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

    def of(self, tokens: slice) -> "Route":
        """Return the route of some of the tokens."""
        return Route(*(field[tokens] for field in self))


#: Some of an expert's tokens, and the slot in which each chose it.
Run = tuple[Tensor, Tensor]
#: Given a matrix's input, and its number if it is an expert's, what the matrix is to read instead.
Hook = Callable[[Tensor, int | None], Tensor]
#: A tensor, or a `LowBitMatrix` while the model generates.
Matrix = Any


class Expert(NamedTuple):
    """The matrices and biases of one expert."""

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
        self.traced = traced
        #: What their output is multiplied by as it is added up.
        self.multiplier = traced.gain or 1.0
        self.backend = weights.backend
        self._weights = weights
        self._module = module
        up = weights.inventory.filling[traced.up]
        down = weights.inventory.filling[traced.down]
        #: The weights of gate and up, and the weight of down.
        self.stacks = up, down
        self.input_groups = up[0].input_group, down[0].input_group
        self.name = down[0].input_group.rpartition(".")[0]
        #: Gives their output at once, while the whole model is loaded.
        self.resident: Callable[[Route], Tensor] | None = None
        #: This thread's last `route`, and the `output` that it is to be answered with.
        self.noted = threading.local()
        #: The hooks on their inputs, by parameter. `hidden` and `outer` apply them.
        self.taps: dict[str, Hook] = {}
        self.biases = cache(self._load_biases)
        module.forward = self._answer

    def load(self, part: slice = slice(None)) -> Iterator[Expert]:
        """Yield a slice of the experts, which are loaded a batch at a time."""
        down = self.stacks[1][0]
        start, stop, _ = part.indices(down.matrices)
        step = max(1, self.backend.batches.elements * down.matrices // down.parameters)
        for first in range(start, stop, step):
            stacks = [
                self._weights.load_input_group(input_group, slice(first, min(stop, first + step)))
                for input_group in self.stacks
            ]
            for number, matrices in enumerate(zip(*stacks, strict=True), first):
                yield self.expert(number, *matrices)

    def expert(self, number: int, up: Matrix, down: Matrix) -> Expert:
        """Return an expert with these matrices and its own biases."""
        up_bias, down_bias = (None if bias is None else bias[number] for bias in self.biases())
        return Expert(up, down, up_bias, down_bias, number)

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        """Return x Wᵀ + bias, in whatever form the matrix W is held."""
        if isinstance(matrix, Tensor):
            return self.backend.precision.linear(x, matrix, bias)
        product: Tensor = matrix.linear(x)
        return product if bias is None else product + bias

    def assignments(self, chosen: Tensor) -> list[list[Run]]:
        """Return the tokens and slots that chose each expert in chosen [tokens, k], cut into batches."""
        k = chosen.shape[1]
        counts = torch.bincount(chosen.flatten(), minlength=self.traced.count).tolist()
        order = chosen.flatten().argsort(stable=True)
        assignments = []
        for tokens, slots in zip((order // k).split(counts), (order % k).split(counts), strict=True):
            sizes = self.backend.runs(len(tokens))
            assignments.append(list(zip(tokens.split(sizes), slots.split(sizes), strict=True)) if sizes else [])
        return assignments

    def inputs(self, route: Route, run: Run) -> tuple[Tensor, Tensor]:
        """Return what an expert reads for these tokens [tokens, hidden], and the gates [tokens, 1] on its output."""
        x = self.backend.precision.rounded(route.x.index_select(0, run[0]))
        gates = route.gates[run][:, None]
        if self.traced.scales_input:
            return x.mul_(gates), torch.ones_like(gates)
        return x, gates

    def activate(self, inner: Tensor) -> Tensor:
        """Return the down projection's input [tokens, width], given the outputs of gate and up side by side."""
        if self.traced.interleaved:
            inner = inner.unflatten(-1, (2, -1)).mT.flatten(-2)
        activation = self._module._apply_gate if self.traced.gated else self._module.act_fn
        activated: Tensor = activation(inner)
        return activated

    def normalize(self, expert: Expert, outer: Tensor) -> Tensor:
        """Apply the norm that some models put on each expert's output [tokens, hidden]."""
        if not self.traced.normed:
            return outer
        numbers = torch.full((len(outer),), expert.number, device=outer.device)
        normalized: Tensor = self._module._apply_post_expert_norm(outer, numbers)
        return normalized

    def hidden(self, expert: Expert, x: Tensor) -> Tensor:
        """Return what an expert's down projection reads [tokens, width], given what its gate and up read."""
        hook = self.taps.get(self.traced.up, _unchanged)
        return self.activate(self.linear(hook(x, expert.number), expert.up, expert.up_bias))

    def outer(self, expert: Expert, h: Tensor) -> Tensor:
        """Return an expert's output [tokens, hidden] before its gate, given what its down projection reads."""
        hook = self.taps.get(self.traced.down, _unchanged)
        return self.normalize(expert, self.linear(hook(h, expert.number), expert.down, expert.down_bias))

    def add_output(self, total: Tensor, route: Route, scale: float, experts: Iterable[Expert]) -> Tensor:
        """Add `scale` times the experts' output to total [tokens, hidden]."""

        def output(expert: Expert, run: Run) -> tuple[Tensor, Tensor]:
            x, gates = self.inputs(route, run)
            return run[0], self.outer(expert, self.hidden(expert, x)).mul_(scale * gates)

        each = zip(experts, self.assignments(route.chosen), strict=True)
        with overlapped(output, ((expert, run) for expert, runs in each for run in runs), ahead=4) as outputs:
            for token, outer in outputs:
                total.index_add_(0, token, outer)
        return total

    def output(self, experts: Iterable[Expert], route: Route) -> Tensor:
        """Return the output [tokens, hidden] of experts that are all in memory."""
        with overlapping(allowed=False):  # A few tokens are not worth starting threads for.
            return self.add_output(torch.zeros_like(route.x), route, 1.0, experts)

    def _answer(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
        given = (*args, *kwargs.values())
        route = Route(*(tensor.flatten(0, -2) for tensor in given))
        self.noted.route = route
        output: Tensor | None = getattr(self.noted, "output", None)
        if self.resident:
            with torch._C.DisableTorchFunction():  # The modes of the model around them would see every small step.
                output = self.resident(route)
        return torch.zeros_like(given[0]) if output is None else output.view_as(given[0]).clone()

    def _load_biases(self) -> tuple[Tensor, Tensor] | tuple[None, None]:
        if not self.traced.biased:
            return None, None
        filling = self._weights.inventory.filling
        up = self._weights.upload(filling[f"{self.traced.up}_bias"][0]).float()
        down = self._weights.upload(filling[f"{self.traced.down}_bias"][0]).float()
        if self.traced.interleaved:
            up = up.unflatten(-1, (-1, 2)).mT.flatten(-2)
        return up, down


def _unchanged(x: Tensor, _expert: int | None) -> Tensor:
    return x
