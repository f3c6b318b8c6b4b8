"""The forward pass through one block, which sums the inputs of the tokens that get no gradients.

Those tokens are called the rest. They follow the sampled ones in the stream, and sample.py chooses both.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import local
from typing import Any

from torch import Tensor, nn

from bitwright.measure.experts import forward_experts
from bitwright.measure.hessians import InputSums, Sums
from bitwright.measure.triangles import stacked
from bitwright.model.run.blocks import BlockModel, Chunk, Runner
from bitwright.model.run.experts import Experts, Route
from bitwright.model.run.lowbit import LowBitMatrix, for_many_tokens
from bitwright.model.run.tape import State
from bitwright.store.scratch import Saved

#: By the names of the input groups that read the same tensor: the sums of their one matrix, or of each expert.
RestSums = dict[tuple[str, ...], list[Sums]]

_JOINER = "+"


class Summing(Runner):
    """Runs a block, in 8-bit integers where the precision allows them, and sums the inputs of the rest."""

    def __init__(self, model: BlockModel, stage: int, rest: slice, *, sums_experts: bool) -> None:
        """`rest` is the place of those tokens in the stream."""
        self._model = model
        self._stage = stage
        self._rest = rest
        self._sums_experts = sums_experts
        self._matrices: dict[int, LowBitMatrix] = {}
        #: Its `inputs` are where the hooks of this thread put what they see.
        self._thread = local()
        #: By a chunk's first token and then by input group: the input of each call.
        self._inputs: dict[int, dict[str, list[Tensor]]] = {}
        self._dense: dict[tuple[str, ...], InputSums] = {}
        self._of_experts: RestSums = {}

    @contextmanager
    def loaded(self) -> Iterator[None]:
        model = self._model
        tokens = self._rest.stop - self._rest.start
        matrices = model.matrices(self._stage)
        self._matrices = {id(W): for_many_tokens(W, model.backend.precision, tokens) for W in matrices}
        with ExitStack() as hooks:
            for input_group, (weight, *_) in model.inventory.input_groups().items():
                if weight.layer == self._stage and weight.writer and not weight.stacked:
                    linear = model.module.get_submodule(weight.fills[0].removesuffix(".weight"))
                    hooks.enter_context(linear.register_forward_pre_hook(partial(self._note, input_group)))
            yield
        self._matrices = {}

    def run(
        self, model: BlockModel, stage: int, chunk: Chunk, state: State, routed: Tensor | None, *, is_last: bool
    ) -> State:
        self._thread.inputs = None
        is_sampled = chunk.tokens.start < self._rest.start
        if is_sampled and stage in model.experts:  # The backward pass runs it again, and must find the same routes.
            return model.run(stage, chunk, state, routed)
        if is_last and not is_sampled:
            self._thread.inputs = self._inputs[chunk.tokens.start] = defaultdict(list)
        return model.run(stage, chunk, state, routed, None, self._matrices)

    def finish(self, chunk: Chunk) -> None:
        inputs = self._inputs.pop(chunk.tokens.start, {})
        for names in _by_tensor(inputs):
            calls = inputs[names[0]]
            if names not in self._dense:
                self._dense[names] = InputSums(calls[0].shape[-1], self._model.backend)
            for x in calls:
                self._dense[names].add(x)
        inputs.clear()

    def add_experts(self, experts: Experts, route: Route, total: Tensor) -> None:
        summed = experts.input_groups if self._sums_experts else ()
        found = forward_experts(experts, route, total, self._rest.start, summed)
        self._of_experts = {(input_group,): sums for input_group, sums in found.items()}

        pooled = InputSums(route.x.shape[1], self._model.backend)
        for x in route.x[self._rest].split(self._model.backend.batches.tokens):
            pooled.add(x)
        self._dense[(f"{experts.input_groups[0]}.pooled",)] = pooled

    def sums(self) -> RestSums:
        """Return the finished sums, and let go of them."""
        return self._of_experts | {names: [self._dense.pop(names).finish()] for names in list(self._dense)}

    def _note(self, input_group: str, _module: nn.Module, inputs: tuple[Any, ...]) -> None:
        if self._thread.inputs is not None:
            self._thread.inputs[input_group].append(inputs[0])


def as_tensors(sums: RestSums) -> dict[str, Tensor]:
    """Return a block's sums as the tensors of the file that `SavedRest` reads."""
    return {
        f"{_JOINER.join(names)}:{key}": stacked([of_matrix.pop(key) for of_matrix in matrices])
        for names, matrices in sums.items()
        for key in ("hessian", "tokens")
    }


class SavedRest:
    """A block's sums over the rest, from the forward pass until the backward pass takes them in."""

    def __init__(self, file: Path | None, sampled: int, tokens: int) -> None:
        """There are `sampled` tokens with gradients, and so many `tokens` in the rest."""
        self.tokens = tokens
        self.stands_for = 1 + tokens / sampled
        self._saved = Saved(file) if file else None
        stems = {key.rpartition(":")[0] for key in self._saved.tensors} if self._saved else set()
        self._stems = {name: stem for stem in stems for name in stem.split(_JOINER)}

    def has(self, input_group: str) -> bool:
        """Return whether an input group has such sums. A table has none, since its H is made of gradients."""
        return input_group in self._stems

    def load(self, input_group: str, matrix: int = 0) -> Sums | None:
        """Return the sums of an input group's matrix, if it has any."""
        if not self._saved or not self.has(input_group):
            return None
        part = slice(matrix, matrix + 1)
        return {key: self._saved.load(f"{self._stems[input_group]}:{key}", part)[0] for key in ("hessian", "tokens")}


def _by_tensor(inputs: dict[str, list[Tensor]]) -> Collection[tuple[str, ...]]:
    """Group the input groups that read the very same tensors, as queries, keys and values do."""
    groups: dict[tuple[int, ...], tuple[str, ...]] = defaultdict(tuple)
    for name, calls in inputs.items():
        groups[tuple(map(id, calls))] += (name,)
    return groups.values()
