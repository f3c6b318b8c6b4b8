"""A model that runs a stage at a time, of which only the part in use holds weights."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor

from bitwright.backend.threads import overlapped
from bitwright.model.graph.meta_model import build_meta_model, meta_tensor, set_tensor, unsupported
from bitwright.model.graph.roles import TOWERS
from bitwright.model.graph.trace import find_experts
from bitwright.model.run.attention import MatmulAttention
from bitwright.model.run.experts import Experts, Route
from bitwright.model.run.lookups import Lookup, Lookups
from bitwright.model.run.lowbit import Floats, Substitution
from bitwright.model.run.tape import ENTRY, Recorder, Stage, State
from bitwright.model.weights.loader import Weights

#: A stage, the output head, the towers, or the few parameters between blocks, which are always held.
Part = int | Literal["head", "towers", "between"]
#: What the processor made of one window's images. Empty for a window of text.
Images = dict[str, Tensor]


@dataclass(frozen=True)
class Chunk:
    """A run of windows that are computed together, and what the model does with them around its blocks."""

    windows: slice
    length: int
    stages: dict[int, Stage]

    @property
    def tokens(self) -> slice:
        return slice(self.windows.start * self.length, self.windows.stop * self.length)

    def result(self, stage: int, state: State) -> Tensor:
        """The last hidden state [windows, length, width] up to a stage. Several residual streams lie side by side."""
        key = next(key for index in range(stage, ENTRY - 1, -1) if (key := self.stages[index].result) in state)
        shape = self.windows.stop - self.windows.start, self.length
        return (state[key].movedim(0, -2) if state[key].shape[1:-1] == shape else state[key]).reshape(*shape, -1)


@dataclass
class Stream:
    """Windows on their way through the blocks."""

    chunks: list[Chunk]
    states: list[State]

    def results(self, stage: int) -> list[Tensor]:
        return [chunk.result(stage, state) for chunk, state in zip(self.chunks, self.states, strict=True)]


@dataclass(frozen=True)
class Routing:
    """What a block's experts were given and, unless it was simply added to the block's, their output."""

    route: Route
    output: Tensor | None


class _Reached(Exception):
    """The head has its input."""


class BlockModel:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.device, self.inventory = weights, weights.device, weights.inventory
        self.backend = weights.backend
        self.graph = graph = weights.inventory.graph
        self.module = build_meta_model(self.inventory.config, self.device)
        find_experts(self.module, graph.blocks)
        self.experts = {
            layer: Experts(weights, traced, self.module.get_submodule(traced.module))
            for layer, traced in graph.experts.items()
        }
        self._dtypes = {name: tensor.dtype for name, tensor in self.module.state_dict().items()}
        self._parts: dict[Part, list[str]] = defaultdict(list)
        read_in_parts = {*graph.tables} - {graph.embedding} | {n for e in graph.experts.values() for n in e.parameters}
        for name in (*self.inventory.filling, *self.inventory.ties):
            first = self.inventory.ties.get(name, name)
            if name not in read_in_parts and first in self.inventory.filling:
                self._parts[self._part_of(name, first)].append(first)
        self._load(self._parts["between"])

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockModel, (self.weights,)

    def prefetch(self, layer: int) -> None:
        self.weights.prefetch(w for w in self.inventory.weights.values() if w.layer == layer and not w.is_table)

    @contextmanager
    def loaded(self, *parts: Part, without: Collection[str] = ()) -> Iterator[None]:
        """Hold the weights of these parts. A block's routed experts are not among them."""
        names = list(dict.fromkeys(name for part in parts for name in self._parts[part] if name not in without))
        try:
            self._load(names)
            if parts == ("head",):
                _ = self._tail  # taping it replaces the head for a moment, so no other thread may be running that
            yield
        finally:
            for name in (own for first in names for own in self.inventory.filling[first][0].fills):
                if name not in self._parts["between"] and name in self._dtypes:
                    self._set(name, meta_tensor(self.graph.shapes[name], self._dtypes[name], self.device))

    @contextmanager
    def whole(self, held: Collection[str], output_of: Callable[[Experts], Callable[[Route], Tensor]]) -> Iterator[None]:
        """Hold all of the language model, but for the parameters that are `held` elsewhere."""
        try:
            with self.loaded(*range(ENTRY, self.graph.layers), "head", without=held):
                for experts in self.experts.values():
                    experts.resident = output_of(experts)
                with Lookups(self.module, self.weights) if len(self.graph.tables) > 1 else nullcontext():
                    yield
        finally:
            for experts in self.experts.values():
                experts.resident = None

    def record(self, windows: Tensor, images: Sequence[Images] = ()) -> list[Chunk]:
        """Cut token ids [windows, length] into chunks."""
        step = 1 if any(images) else max(1, self.backend.batches.tokens // windows.shape[1])
        parts = [slice(first, min(len(windows), first + step)) for first in range(0, len(windows), step)]
        constants: list[Tensor] = []
        with self.loaded("towers") if any(images) else nullcontext():
            return [
                Chunk(
                    part,
                    windows.shape[1],
                    self._tape(windows[part], images[part.start] if any(images) else {}, constants),
                )
                for part in parts
            ]

    def start(self, chunks: list[Chunk]) -> Stream:
        """The first block's input."""
        stream = Stream(chunks, [{} for _ in chunks])
        self.advance(ENTRY, stream)
        return stream

    def advance(self, stage: int, stream: Stream, steer: Callable[[Route], None] | None = None) -> Routing | None:
        """Take a stream through a stage. `steer` may overwrite the routing before the experts run."""
        with self.loaded(stage):
            self.prefetch(stage + 1)
            if stage not in self.experts:
                self._run_all(stage, stream, None)
                return None
            experts = self.experts[stage]
            route, total = self._route(stage, stream)
            if steer:
                steer(route)
            experts.add_output(total, route, experts.multiplier, experts.load())
            if not experts.traced.gain:
                self._run_all(stage, stream, total)
        return Routing(route, None if experts.traced.gain else total)

    def run(
        self, stage: int, chunk: Chunk, state: State, routed: Tensor | None = None, noted: list[Lookup] | None = None
    ) -> State:
        """What a stage gives for one chunk, if its experts' output is `routed`, or else zero. Needs `loaded(stage)`."""
        if stage in self.experts:
            self.experts[stage].noted.output = routed
        looks_up = stage not in self.graph.returns or len(self.graph.tables) > 1
        try:
            lookups = Lookups(self.module, self.weights, noted) if looks_up else nullcontext()
            with MatmulAttention(), lookups, self._narrowed(stage):
                return chunk.stages[stage].run(self.module, state)
        finally:
            if stage in self.experts:
                self.experts[stage].noted.output = None

    def leave(self, stream: Stream) -> Tensor:
        """The head's input [windows, length, width], for a stream that has passed every block."""
        self.advance(self.graph.layers, stream)
        return torch.cat(stream.results(self.graph.layers))

    def head(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The head's output for its input [1, tokens, width], and the logits. Needs `loaded("head")`."""
        with self._narrowed("head"):
            output = self.module.get_submodule(self.graph.head.removesuffix(".weight"))(features)
        tail = self._tail
        return output, tail.run(self.module, dict.fromkeys(tail.reads, output)).get(tail.result or 0, output)

    def _narrowed(self, part: Part) -> AbstractContextManager[object]:
        """Routers and the like stay in float32, as runtimes keep them. Lookups multiply nothing."""
        if (self.backend.precision.exact and part != "head") or part == ENTRY:
            return nullcontext()
        names = (name for name in self._parts[part] if self.inventory.filling[name][0].quantizable)
        matrices = (self.module.get_parameter(own) for name in names for own in self.inventory.filling[name][0].fills)
        return Substitution({id(matrix): Floats(matrix, self.backend.precision) for matrix in matrices})

    def _run_all(self, stage: int, stream: Stream, routed: Tensor | None) -> None:
        def run(index: int, chunk: Chunk) -> None:
            given = self.run(stage, chunk, stream.states[index], None if routed is None else routed[chunk.tokens])
            _hand_on(stage, stream, index, given)

        with overlapped(run, list(enumerate(stream.chunks))) as results:
            list(results)

    def _route(self, stage: int, stream: Stream) -> tuple[Route, Tensor]:
        """Every token's route, and what the experts' output is to be added to: the block's own, or zeros."""
        experts, tokens, route = self.experts[stage], stream.chunks[-1].tokens.stop, None
        total = torch.zeros(tokens, experts.traced.hidden, device=self.device)

        def run(index: int, chunk: Chunk) -> tuple[Chunk, Route]:
            given, key = self.run(stage, chunk, stream.states[index]), chunk.stages[stage].result or 0
            if experts.traced.gain:
                given[key] = total[chunk.tokens].view_as(given[key]).copy_(given[key])
                _hand_on(stage, stream, index, given)
            return chunk, experts.noted.route

        with overlapped(run, list(enumerate(stream.chunks))) as results:
            for chunk, own in results:
                route = route or Route(*(field.new_empty(tokens, field.shape[1]) for field in own))
                for whole, piece in zip(route, own, strict=True):
                    whole[chunk.tokens] = piece
        assert route
        return route, total

    @cached_property
    def _tail(self) -> Stage:
        """What the model does to its head's output, such as capping it."""
        return self._tape(torch.tensor([[3, 4]]), {}, [], to_the_end=True)[self.graph.layers + 1]

    @torch.no_grad()
    def _tape(
        self, windows: Tensor, images: Images, constants: list[Tensor], *, to_the_end: bool = False
    ) -> dict[int, Stage]:
        graph, recorder = self.graph, Recorder(self.module, self.graph.tables, constants)
        blocks, head = self.module.get_submodule(graph.blocks), self.module.get_submodule(graph.head[: -len(".weight")])

        def relay(layer: int, /, *args: Any, **kwargs: Any) -> Any:
            if layer not in graph.returns:
                raise unsupported(graph.model_type, f"block {layer} runs only for images, so calibrate on text alone")
            return recorder.block(layer, f"{graph.blocks}.{layer}", graph.returns[layer], *args, **kwargs)

        def reach(features: Tensor) -> Tensor:
            recorder.end(graph.layers, features)
            if not to_the_end:
                raise _Reached
            return recorder.fresh(features, graph.shapes[graph.head][0])

        inputs = {name: value.to(self.device) for name, value in {"input_ids": windows.clone(), **images}.items()}
        try:
            head.forward = reach
            for layer, block in enumerate(blocks):
                block.forward = partial(relay, layer)
            with suppress(_Reached), recorder:
                recorder.end(graph.layers + 1, self.module(**inputs, use_cache=False).logits)
        finally:
            for module in (head, *blocks):
                del module.forward
        return recorder.finish(graph.layers + to_the_end)

    def _part_of(self, name: str, first: str) -> Part:
        if (layer := self.graph.layer_of(name)) is not None:
            return layer
        if name == self.graph.head or first == self.graph.embedding:
            return "head" if name == self.graph.head else ENTRY
        return "towers" if self.inventory.filling[first][0].role in TOWERS else "between"

    def _load(self, parameters: list[str]) -> None:
        for name in parameters:
            tensors = []
            for weight in self.inventory.filling[name]:
                tensors.append(torch.empty(weight.shape, dtype=self._dtypes[name], device=self.device))
                for part in weight.runs(self.backend.batches.elements):
                    tensors[-1][part if weight.shape else ...] = self.weights.upload(weight, part)
            for own, tensor in self._converted(name, tensors).items():
                self._set(own, tensor)

    def _converted(self, name: str, tensors: list[Tensor]) -> dict[str, Tensor]:
        if name not in self.inventory.conversions:
            return {name: tensors[0]}
        conversion = self.inventory.conversions[name]
        rule = copy.deepcopy(conversion.rule)
        for source, pattern, tensor in zip(conversion.sources, conversion.patterns, tensors, strict=True):
            rule.add_tensor(name, source, pattern, lambda tensor=tensor: tensor)
        converted = rule.convert(name, model=self.module, config=self.module.config)
        return {own: value[0] if isinstance(value, list) else value for own, value in converted.items()}

    def _set(self, name: str, tensor: Tensor) -> None:
        set_tensor(self.module, name, tensor)
        for alias in (alias for alias, first in self.inventory.ties.items() if first == name):
            set_tensor(self.module, alias, self.module.get_parameter(name))


def _hand_on(stage: int, stream: Stream, index: int, given: State) -> None:
    live = stream.chunks[index].stages[stage].live
    stream.states[index] = {key: value for key, value in stream.states[index].items() if key in live} | given


def pack_states(states: list[State]) -> dict[str, Tensor]:
    """The states of some chunks, as they are saved."""
    return {f"{index}.{key}": value for index, state in enumerate(states) for key, value in state.items()}


def unpack_states(tensors: dict[str, Tensor], chunks: int) -> list[State]:
    states: list[State] = [{} for _ in range(chunks)]
    for name, value in tensors.items():
        index, key = map(int, name.split("."))
        states[index][key] = value
    return states
