"""A model that runs a stage at a time, of which only the part in use holds weights."""

import copy
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, Literal

import torch
from torch import Tensor

from bitwright.backend.threads import overlapped
from bitwright.model.graph.meta_model import build_meta_model, meta_tensor, result_of, set_tensor, unsupported
from bitwright.model.graph.roles import TOWERS
from bitwright.model.graph.trace import find_experts
from bitwright.model.run.attention import MatmulAttention
from bitwright.model.run.examples import model_inputs, runs_of_one_length
from bitwright.model.run.experts import Experts, Route
from bitwright.model.run.lookups import Lookup, Lookups
from bitwright.model.run.lowbit import Floats, LowBitMatrix, Substitution
from bitwright.model.run.pooling import pool
from bitwright.model.run.tape import ENTRY, Recorder, Stage, State
from bitwright.model.weights.loader import Weights

#: A stage, the output head, the towers, or the few parameters between blocks, which are always loaded.
Part = int | Literal["head", "towers", "between"]
#: What the processor made of one window's images. Empty for a window of text.
Images = dict[str, Tensor]


@dataclass(frozen=True)
class Chunk:
    """Some windows that are computed together, and what the model does with them around its blocks."""

    windows: slice
    length: int
    stages: dict[int, Stage]
    #: Its token ids [windows, length].
    ids: Tensor
    #: The tokens of the stream that come before it.
    offset: int

    @property
    def tokens(self) -> slice:
        """The place of its tokens among those of all the windows."""
        return slice(self.offset, self.offset + self.ids.numel())

    def result(self, stage: int, state: State) -> Tensor:
        """Return the last hidden state [windows, length, width] up to a stage. Several streams lie side by side."""
        keys = (self.stages[index].result for index in range(stage, ENTRY - 1, -1))
        hidden = next(state[key] for key in keys if key in state)
        shape = self.windows.stop - self.windows.start, self.length
        if hidden.shape[1:-1] == shape:
            hidden = hidden.movedim(0, -2)
        return hidden.reshape(*shape, -1)


@dataclass
class Stream:
    """Windows on their way through the blocks."""

    chunks: list[Chunk]
    states: list[State]

    def results(self, stage: int) -> list[Tensor]:
        """Return each chunk's last hidden state up to a stage."""
        return [chunk.result(stage, state) for chunk, state in zip(self.chunks, self.states, strict=True)]


@dataclass(frozen=True)
class Routing:
    """What a block's experts were given and, unless it was simply added to the block's, their output."""

    route: Route
    output: Tensor | None


class Runner:
    """The steps in which `BlockModel.advance` takes a stream through a stage. A subclass may watch or replace them."""

    def loaded(self) -> AbstractContextManager[None]:
        """Return a context that is entered while the stage's weights are loaded."""
        return nullcontext()

    def run(
        self, model: "BlockModel", stage: int, chunk: Chunk, state: State, routed: Tensor | None, *, is_last: bool
    ) -> State:
        """Run one chunk, in any thread. A run that only finds the chunk's route is not its last."""
        return model.run(stage, chunk, state, routed)

    def finish(self, chunk: Chunk) -> None:
        """Take note that a chunk has run. This is called in the chunks' order, and in the caller's thread."""

    def add_experts(self, experts: Experts, route: Route, total: Tensor) -> None:
        """Add the routed experts' output to total [tokens, hidden]."""
        experts.add_output(total, route, experts.multiplier, experts.load())


class _Reached(Exception):
    """The head has its input."""


class BlockModel:
    """Runs Transformers' own code a block at a time, and loads each block's weights only while it runs.

    `record` cuts windows into chunks, `start` embeds them, `advance` takes them through one block, and `leave` gives
    the head's input, or what `read` makes of each example.
    """

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.device = weights.device
        self.backend = weights.backend
        self.inventory = weights.inventory
        self.graph = weights.inventory.graph
        self.module = build_meta_model(self.inventory.config, self.device)
        find_experts(self.module, self.graph.blocks)
        self.experts = {
            layer: Experts(weights, traced, self.module.get_submodule(traced.module))
            for layer, traced in self.graph.experts.items()
        }
        self._dtypes = {name: tensor.dtype for name, tensor in self.module.state_dict().items()}
        #: The loaded head, by its id. It takes few tokens at a time, so it is rounded to the precision only once.
        self._head: dict[int, LowBitMatrix] = {}
        #: The parameters that each part loads.
        self._parts: dict[Part, list[str]] = defaultdict(list)
        never_whole = set(self.graph.tables) - {self.graph.embedding}
        for experts in self.graph.experts.values():
            never_whole.update(experts.parameters)
        if self.graph.answer_head:
            never_whole.add(self.graph.answer_head)
        for name in (*self.inventory.filling, *self.inventory.ties):
            first = self.inventory.ties.get(name, name)
            if name not in never_whole and first in self.inventory.filling:
                self._parts[self._part_of(name, first)].append(first)
        self._load(self._parts["between"])

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockModel, (self.weights,)

    def prefetch(self, layer: int) -> None:
        """Begin to read a block's weights."""
        weights = self.inventory.weights.values()
        self.weights.prefetch(weight for weight in weights if weight.layer == layer and not weight.is_table)

    @contextmanager
    def loaded(self, *parts: Part, without: Collection[str] = ()) -> Iterator[None]:
        """Keep the weights of these parts loaded. A block's routed experts are not among them."""
        names = list(dict.fromkeys(name for part in parts for name in self._parts[part] if name not in without))
        try:
            self._load(names)
            if parts == ("head",):
                # Taping the tail replaces the head for a moment, so it is done before any thread runs the head.
                _ = self._tail
                precision = self.backend.precision
                self._head = {id(W): Floats(precision.operand(W), precision) for W in self.matrices("head")}
            yield
        finally:
            if parts == ("head",):
                self._head = {}
            self._unload(names)

    @contextmanager
    def whole(self, held: Collection[str], output_of: Callable[[Experts], Callable[[Route], Tensor]]) -> Iterator[None]:
        """Keep all of the language model loaded, but for the parameters that are `held` elsewhere."""
        try:
            with self.loaded(*range(ENTRY, self.graph.layers), "head", without=held):
                for experts in self.experts.values():
                    experts.resident = output_of(experts)
                with Lookups(self.module, self.weights) if len(self.graph.tables) > 1 else nullcontext():
                    yield
        finally:
            for experts in self.experts.values():
                experts.resident = None

    def record(self, windows: Tensor, images: Sequence[Images] = (), boundary: int = 0, offset: int = 0) -> list[Chunk]:
        """Cut token ids [windows, length] into chunks, and tape what the model does around its blocks for each.

        Windows of different lengths share no chunk, and nor do those before `boundary` with the others. `offset` counts
        the tokens of the stream that come before them all.
        """
        has_images = any(images)
        constants: list[Tensor] = []
        chunks = []
        with self.loaded("towers") if has_images else nullcontext():
            for run, length in runs_of_one_length(windows):
                step = 1 if has_images else max(1, self.backend.batches.tokens // length)
                middle = min(max(run.start, boundary), run.stop)
                starts = [*range(run.start, middle, step), *range(middle, run.stop, step)]
                for first, stop in pairwise([*starts, run.stop]):
                    ids = windows[first:stop, :length]
                    stages = self._tape(ids, images[first] if has_images else {}, constants)
                    chunks.append(Chunk(slice(first, stop), length, stages, ids, offset))
                    offset += ids.numel()
        return chunks

    def start(self, chunks: list[Chunk]) -> Stream:
        """Return the stream as it enters the first block."""
        stream = Stream(chunks, [{} for _ in chunks])
        self.advance(ENTRY, stream)
        return stream

    def advance(
        self, stage: int, stream: Stream, steer: Callable[[Route], None] | None = None, runner: Runner | None = None
    ) -> Routing | None:
        """Take a stream through a stage. `steer` may overwrite the routing before the experts run."""
        runner = runner or Runner()
        with self.loaded(stage), runner.loaded():
            self.prefetch(stage + 1)
            if stage not in self.experts:
                self._run_all(stage, stream, None, runner)
                return None
            experts = self.experts[stage]
            route, total = self._route(stage, stream, runner)
            if steer:
                steer(route)
            runner.add_experts(experts, route, total)
            if not experts.traced.gain:
                self._run_all(stage, stream, total, runner)
        return Routing(route, None if experts.traced.gain else total)

    def run(
        self,
        stage: int,
        chunk: Chunk,
        state: State,
        routed: Tensor | None = None,
        noted: list[Lookup] | None = None,
        held: Mapping[int, LowBitMatrix] | None = None,
    ) -> State:
        """Return what a loaded stage gives for one chunk, if its experts' output is `routed`, or else zero.

        `held` stands in for the stage's `matrices`, by their ids.
        """
        if stage in self.experts:
            self.experts[stage].noted.output = routed
        looks_up = stage not in self.graph.returns or len(self.graph.tables) > 1
        try:
            lookups = Lookups(self.module, self.weights, noted) if looks_up else nullcontext()
            with MatmulAttention(), lookups, Substitution(held) if held else self._narrowed(stage):
                return chunk.stages[stage].run(self.module, state)
        finally:
            if stage in self.experts:
                self.experts[stage].noted.output = None

    def leave(self, stream: Stream) -> Tensor:
        """Finish a stream that has passed every block.

        Returns:
            The head's input [windows, length, width] or, for a model with a readout, what `read` gives.
        """
        last = self.graph.layers
        self.advance(last, stream)
        if not self.inventory.readout:
            return torch.cat(stream.results(last))
        pairs = zip(stream.chunks, stream.states, strict=True)
        return torch.cat([self.read(chunk, state[chunk.stages[last].result or 0]) for chunk, state in pairs])

    def read(self, chunk: Chunk, result: Tensor) -> Tensor:
        """Return each example's pooled vector or its logits [examples, width], from the result of the last stage."""
        readout = self.inventory.readout
        assert readout
        if not readout.pooling:
            return result
        pooled = pool(result, chunk.ids, readout.pooling)
        return pooled @ self._answer_row.T if readout.answers else pooled

    @cached_property
    def _answer_row(self) -> Tensor:
        """The head's row [1, width] for a reranker's yes, less that for its no."""
        assert self.inventory.readout
        head = self.inventory.answer_weight
        yes, *no = (
            self.weights.upload(head, slice(token, token + 1)).float() for token in self.inventory.readout.answers
        )
        return yes - no[0] if no else yes

    def head(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loaded head's output for its input [1, tokens, width], and the logits made from it."""
        with Substitution(self._head) if self._head else self._narrowed("head"):
            output = self.module.get_submodule(self.graph.head.removesuffix(".weight"))(features)
        tail = self._tail
        given = tail.run(self.module, dict.fromkeys(tail.reads, output))
        return output, given.get(tail.result or 0, output)

    def matrices(self, part: Part) -> list[Tensor]:
        """Return the quantizable matrices of a loaded part."""
        weights = (self.inventory.filling[first][0] for first in self._parts[part])
        return [self.module.get_parameter(name) for weight in weights if weight.quantizable for name in weight.fills]

    def _narrowed(self, part: Part) -> AbstractContextManager[object]:
        """Return a context in which a part's quantizable matrices are multiplied in the backend's precision.

        Routers and the like stay in float32, as runtimes keep them. The lookups of the first stage multiply nothing.
        """
        if (self.backend.precision.exact and part != "head") or part == ENTRY:
            return nullcontext()
        return Substitution({id(matrix): Floats(matrix, self.backend.precision) for matrix in self.matrices(part)})

    def _run_all(self, stage: int, stream: Stream, routed: Tensor | None, runner: Runner) -> None:
        def run(index: int, chunk: Chunk) -> Chunk:
            of_chunk = None if routed is None else routed[chunk.tokens]
            _hand_on(stage, stream, index, runner.run(self, stage, chunk, stream.states[index], of_chunk, is_last=True))
            return chunk

        with overlapped(run, list(enumerate(stream.chunks))) as results:
            for chunk in results:
                runner.finish(chunk)

    def _route(self, stage: int, stream: Stream, runner: Runner) -> tuple[Route, Tensor]:
        """Return every token's route, and what the experts' output is to be added to: the block's own, or zeros."""
        experts = self.experts[stage]
        tokens = stream.chunks[-1].tokens.stop
        total = torch.zeros(tokens, experts.traced.hidden, device=self.device)

        def run(index: int, chunk: Chunk) -> tuple[Chunk, Route]:
            given = runner.run(self, stage, chunk, stream.states[index], None, is_last=bool(experts.traced.gain))
            if experts.traced.gain:  # The new state is a view of `total`, so the experts' output is added to it.
                key = chunk.stages[stage].result or 0
                given[key] = total[chunk.tokens].view_as(given[key]).copy_(given[key])
                _hand_on(stage, stream, index, given)
            return chunk, experts.noted.route

        route = None
        with overlapped(run, list(enumerate(stream.chunks))) as results:
            for chunk, chunk_route in results:
                route = route or Route(*(field.new_empty(tokens, field.shape[1]) for field in chunk_route))
                for whole, piece in zip(route, chunk_route, strict=True):
                    whole[chunk.tokens] = piece
                runner.finish(chunk)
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
        """Record the stages of a forward pass, with stand-ins for the blocks.

        It ends at the head, or `to_the_end`. The last stage of a model without a head ends where the model does.
        """
        graph = self.graph
        recorder = Recorder(self.module, graph.tables, constants)
        blocks = self.module.get_submodule(graph.blocks)
        heads = [self.module.get_submodule(graph.head.removesuffix(".weight"))] if graph.head else []

        def relay(layer: int, /, *args: Any, **kwargs: Any) -> Any:
            if layer not in graph.returns:
                raise unsupported(graph.model_type, f"block {layer} runs only for images, so calibrate on text alone")
            return recorder.block(layer, f"{graph.blocks}.{layer}", graph.returns[layer], *args, **kwargs)

        def reach(features: Tensor) -> Tensor:
            recorder.end(graph.layers, features)
            if not to_the_end:
                raise _Reached
            return recorder.fresh(features, graph.shapes[graph.head][0])

        inputs = {name: value.to(self.device) for name, value in (model_inputs(windows) | images).items()}
        try:
            for head in heads:
                head.forward = reach
            for layer, block in enumerate(blocks):
                block.forward = partial(relay, layer)
            with suppress(_Reached), recorder:
                recorder.end(graph.layers + len(heads), result_of(self.module(**inputs, use_cache=False)))
        finally:
            for module in (*heads, *blocks):
                del module.forward
        return recorder.finish(graph.layers + 1 if to_the_end else graph.layers)

    def _part_of(self, name: str, first: str) -> Part:
        """Return the part that a parameter belongs to. `first` is the parameter that it is tied to, or itself."""
        layer = self.graph.layer_of(name)
        if layer is not None:
            return layer
        if name == self.graph.head:
            return "head"
        if first == self.graph.embedding:
            return ENTRY
        return "towers" if self.inventory.filling[first][0].role in TOWERS else "between"

    def _load(self, parameters: list[str]) -> None:
        for name in parameters:
            tensors = []
            for weight in self.inventory.filling[name]:
                tensors.append(torch.empty(weight.shape, dtype=self._dtypes[name], device=self.device))
                for part in weight.runs(self.backend.batches.elements):
                    tensors[-1][part if weight.shape else ...] = self.weights.upload(weight, part)
            for filled, tensor in self._converted(name, tensors).items():
                self._set(filled, tensor)

    def _unload(self, parameters: list[str]) -> None:
        for first in parameters:
            for name in self.inventory.filling[first][0].fills:
                if name not in self._parts["between"] and name in self._dtypes:
                    self._set(name, meta_tensor(self.graph.shapes[name], self._dtypes[name], self.device))

    def _converted(self, name: str, tensors: list[Tensor]) -> dict[str, Tensor]:
        """Return the parameters that Transformers' loading rule makes of these stored tensors."""
        if name not in self.inventory.conversions:
            return {name: tensors[0]}
        conversion = self.inventory.conversions[name]
        rule = copy.deepcopy(conversion.rule)
        for source, pattern, tensor in zip(conversion.sources, conversion.patterns, tensors, strict=True):
            rule.add_tensor(name, source, pattern, lambda tensor=tensor: tensor)
        converted = rule.convert(name, model=self.module, config=self.module.config)
        return {filled: value[0] if isinstance(value, list) else value for filled, value in converted.items()}

    def _set(self, name: str, tensor: Tensor) -> None:
        set_tensor(self.module, name, tensor)
        for alias, first in self.inventory.ties.items():
            if first == name:
                set_tensor(self.module, alias, self.module.get_parameter(name))


def _hand_on(stage: int, stream: Stream, index: int, given: State) -> None:
    """Add what a stage gave to a chunk's state, and drop what no later stage needs."""
    live = stream.chunks[index].stages[stage].live
    stream.states[index] = {key: value for key, value in stream.states[index].items() if key in live} | given


def pack_states(states: list[State]) -> dict[str, Tensor]:
    """Return the states of some chunks as named tensors, which can be saved."""
    return {f"{index}.{key}": value for index, state in enumerate(states) for key, value in state.items()}


def unpack_states(tensors: dict[str, Tensor], chunks: int) -> list[State]:
    """Return the states of so many chunks from the tensors of `pack_states`."""
    states: list[State] = [{} for _ in range(chunks)]
    for name, value in tensors.items():
        index, key = map(int, name.split("."))
        states[index][key] = value
    return states
