"""Rescale a block's channels without changing what it computes, as SmoothQuant does (arXiv 2211.10438).

A norm's weight or a linear's rows are divided by a scale s for each channel, and the columns of the linears that read
those channels are multiplied by it: W x = (W diag(s)) (x / s). This module finds the places where that holds, and
applies given scales. Each likely place is tried on a few tokens, so no family needs a rule of its own. The scales are
chosen in `measure`.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel, Chunk
from bitwright.model.run.tape import State
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.weight import Weight
from bitwright.store.tensors import TORCH_DTYPES

_TOLERANCE = 1e-4
_OCTAVES = 6  # Trial scales span so many powers of two each way, so that a clamp on the way shows.


class SmoothingMapping(NamedTuple):
    """One place where channels can be rescaled. Its names are those of weights."""

    #: The linears whose columns are multiplied.
    readers: tuple[str, ...]
    #: The weight that gives the channels, then its bias if it has one.
    divided: tuple[str, ...]
    #: What a norm adds to its weight.
    offset: float = 0.0

    def divide(self, name: str, values: Tensor, scales: Tensor) -> Tensor:
        """Return (values + offset) / scales - offset along the first axis, in float32. A bias has no offset."""
        offset = self.offset if name == self.divided[0] else 0.0
        scales = scales.view(-1, *[1] * (values.dim() - 1))
        return (values.float() + offset) / scales - offset


class ChannelSmoothing(Transform):
    """The transform that folds each mapping's scales [channels] into its weights."""

    name = "smoothed"

    def __init__(self, scales: Mapping[SmoothingMapping, Tensor]) -> None:
        #: By weight: what its columns are multiplied by.
        self.columns = {name: scales[mapping] for mapping in scales for name in mapping.readers}
        #: By weight: what its first axis is divided by.
        self.rows = {name: scales[mapping] for mapping in scales for name in mapping.divided}
        self._divided_by = {name: mapping for mapping in scales for name in mapping.divided}

    def changes(self, weight: Weight) -> bool:
        """Return whether the weight gives or reads any rescaled channels."""
        return weight.name in self.rows or weight.name in self.columns

    def apply(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        """Return a slice of the rescaled weight. A norm or a bias is rounded to the dtype that it will be stored in."""
        values = before.load(weight, part)
        if weight.name in self.rows:
            values = self._divided_by[weight.name].divide(weight.name, values, self.rows[weight.name][part])
            if not weight.quantizable:
                values = values.to(TORCH_DTYPES[weight.dtype])
        if weight.name in self.columns:
            values = values * self.columns[weight.name]
        return values


def find_smoothing_mappings(model: BlockModel, layer: int, chunk: Chunk, state: State) -> list[SmoothingMapping]:
    """Return the mappings of a block that leave its results on these tokens unchanged. The block must be loaded.

    Routers and indexers are never changed, so what they read is left alone.
    """
    search = _MappingSearch(model, layer, chunk, state)
    found = []
    for alternatives in (*search.after_norms(), *search.inside_mlps()):
        mapping = next(filter(search.keeps_results, alternatives), None)
        if mapping:
            found.append(mapping)
    return found


class _MappingSearch:
    """Proposes mappings from one run of a loaded block, and tries each by running the block again."""

    def __init__(self, model: BlockModel, layer: int, chunk: Chunk, state: State) -> None:
        self._model = model
        self._layer = layer
        self._chunk = chunk
        self._state = state
        loaded = dict(model.module.named_parameters())
        #: By the name of its parameter: each weight that can be rescaled.
        self._weights = {name: weight for name, weight in _rescalable(model, layer).items() if name in loaded}
        self._parameters = {weight.name: loaded[name] for name, weight in self._weights.items()}
        #: By the name of its weight's parameter: what each module read and gave.
        self._inputs: dict[str, Tensor] = {}
        self._outputs: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for name in self._weights:
                if name.endswith(".weight"):
                    module = model.module.get_submodule(name.removesuffix(".weight"))
                    hooks.enter_context(module.register_forward_hook(partial(self._note, name)))
            self._expected = self._results()
        self._linears = [name for name in self._inputs if name in model.graph.linears]

    def after_norms(self) -> Iterator[list[SmoothingMapping]]:
        """Yield the alternatives for each norm whose output linears read: it may or may not add one to its weight."""
        graph = self._model.graph
        if any(role is Role.INDEXER and graph.layer_of(name) == self._layer for name, role in graph.choosers.items()):
            return
        for norm, output in self._outputs.items():
            shape = self._weights[norm].shape
            if len(shape) != 1:
                continue
            readers = [self._weights[name] for name in self._linears if self._inputs[name].equal(output)]
            if readers and readers[0].shape[1:] == shape:
                names = tuple(reader.name for reader in readers)
                yield [SmoothingMapping(names, self._with_bias(norm), offset) for offset in (0.0, 1.0)]

    def inside_mlps(self) -> Iterator[list[SmoothingMapping]]:
        """Yield the alternatives for each down projection: either of gate and up may be the one that is linear."""
        traced = self._model.graph.linears
        for down in self._linears:
            reader = self._weights[down]
            pair = [name for name in self._linears if traced[name].pair and traced[name].writer == down]
            pair = [name for name in pair if self._weights[name].shape[0] == reader.shape[1]]
            yield [SmoothingMapping((reader.name,), self._with_bias(name)) for name in reversed(pair)]

    def keeps_results(self, mapping: SmoothingMapping) -> bool:
        """Return whether the block gives the same results with random scales folded in at this place."""
        channels = len(self._parameters[mapping.divided[0]])
        exponents = torch.randint(-_OCTAVES, _OCTAVES + 1, (channels,), generator=torch.Generator().manual_seed(0))
        scales = exponents.to(self._model.device).float().exp2()
        originals = {name: self._parameters[name].data for name in (*mapping.readers, *mapping.divided)}
        try:
            for name, values in originals.items():
                if name in mapping.readers:
                    self._parameters[name].data = values * scales
                else:
                    self._parameters[name].data = mapping.divide(name, values, scales)
            return all(
                (found - expected).abs().mean() <= _TOLERANCE * expected.abs().median()
                for found, expected in zip(self._results(), self._expected, strict=True)
            )
        finally:
            for name, values in originals.items():
                self._parameters[name].data = values

    def _note(self, name: str, _module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
            self._inputs[name] = args[0].flatten().clone()
            self._outputs[name] = output.flatten().clone()

    def _results(self) -> list[Tensor]:
        """Run the block, and return the float tensors that it passes on or hands to its experts."""
        results = list(self._model.run(self._layer, self._chunk, self._state).values())
        if self._layer in self._model.experts:
            results += self._model.experts[self._layer].noted.route
        return [tensor.clone() for tensor in results if tensor.is_floating_point() and tensor.numel()]

    def _with_bias(self, name: str) -> tuple[str, ...]:
        """Return the names of a parameter's weight and of its bias, if it has one."""
        parameters = name, name.removesuffix("weight") + "bias"
        return tuple(self._weights[parameter].name for parameter in parameters if parameter in self._weights)


def _rescalable(model: BlockModel, layer: int) -> dict[str, Weight]:
    """Return a block's vectors and linears that are each exactly one parameter, by that parameter's name."""
    inventory = model.inventory
    graph = model.graph
    tied_or_converted = {*graph.ties, *graph.ties.values(), *inventory.conversions}
    found = {}
    for name, weights in inventory.filling.items():
        if graph.layer_of(name) != layer or name in tied_or_converted:
            continue
        if len(weights) == 1 and weights[0].fills == (name,) and (len(weights[0].shape) == 1 or name in graph.linears):
            found[name] = weights[0]
    return found
