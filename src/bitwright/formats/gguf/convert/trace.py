"""Trace llama.cpp's converter on a model, to learn the layout and the metadata of its GGUF.

One attempt shows the model to the converter in one spelling, runs it on symbolic tensors, and turns their expressions
into a `Layout`. In a spelling that it does not expect, the converter may skip tensors or scramble experts without an
error, so each attempt is checked, and the next spelling is tried if it fails.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

from bitwright.formats.gguf.container import Field
from bitwright.formats.gguf.convert.layout import Layout, Stored
from bitwright.formats.gguf.convert.run import ConverterError, ConverterRequest, ConverterRun, FinalError, convert
from bitwright.formats.gguf.convert.spelling import (
    POOLING_HEAD,
    Spelling,
    class_names,
    converter_config,
    symbolic_checkpoint,
    text_spellings,
    tower_spellings,
    traced_dtype,
)
from bitwright.formats.gguf.readout import with_head
from bitwright.model.graph.roles import TOWERS
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.side_files import copy_side_files

#: This matches the failures that only say that the converter did not know a tensor's name.
_UNKNOWN_NAME = re.compile("map tensor|leaves out")


@dataclass(frozen=True)
class ConverterTrace:
    """A trace holds what the converter would write, with the request and the spelling that made it do so."""

    layout: Layout
    fields: dict[str, Field]
    request: ConverterRequest
    spelling: Spelling
    #: Weights whose values the converter read, as it does to put them in the metadata.
    read: frozenset[str]


@dataclass(frozen=True)
class Tracer:
    """A tracer runs the converter in `checkout` on one model."""

    inventory: Inventory
    checkout: Path
    #: Without these, the converter sees ones for values and no tokenizer. That is enough for the layout.
    weights: Weights | None = None
    side_files: Checkpoint | None = None

    def trace(self, request: ConverterRequest, spelling: Spelling | None = None) -> ConverterTrace:
        """Trace the language model in the given spelling, or else in the first that the converter gets right."""
        spellings = [spelling] if spelling else text_spellings(self.inventory)
        failures = []
        for candidate in spellings:
            try:
                return self._attempt(request, candidate)
            except FinalError:
                raise
            except ConverterError as error:
                failures.append(error)
        raise failures[0]

    def trace_towers(self, request: ConverterRequest) -> ConverterTrace:
        """Trace the towers in the spelling in which the converter keeps the most, since it skips unknown names."""
        traces = []
        failures = []
        for spelling in tower_spellings():
            try:
                traces.append(self._attempt(request, spelling))
            except FinalError:
                raise
            except ConverterError as error:
                failures.append(error)
            if traces and not _lost_tower_weights(self.inventory, traces[-1]):
                break
        if not traces:
            # A failure that is not about names comes from the spelling that got furthest.
            raise next((error for error in failures if not _UNKNOWN_NAME.search(str(error))), failures[0])
        return min(traces, key=lambda trace: len(_lost_tower_weights(self.inventory, trace)))

    def _attempt(self, request: ConverterRequest, spelling: Spelling) -> ConverterTrace:
        """Run the converter once, and raise `ConverterError` if it fails or its layout is wrong."""
        inventory = self.inventory
        read: set[str] = set()

        def load(name: str) -> Tensor:
            read.add(name)
            weight = inventory.weights[name]
            if self.weights:
                return self.weights.load(weight)
            return torch.ones((), dtype=traced_dtype(weight)).expand(weight.shape)

        with_classes = replace(request, classes=class_names(inventory))
        with self._model_folder(with_classes) as folder:
            tensors = symbolic_checkpoint(inventory, request, spelling, load)
            converted = convert(self.checkout, folder, tensors, with_classes)
        store = self.side_files.store if self.side_files else None
        layout = with_head(_layout_of(inventory, converted, request), inventory, store)
        trace = ConverterTrace(layout, converted.fields, request, spelling, frozenset(read))
        if request.towers:
            _check_towers(inventory, trace)
        else:
            _check_language_model(inventory, layout)
        return trace

    @contextmanager
    def _model_folder(self, request: ConverterRequest) -> Iterator[Path]:
        """Yield a temporary folder with the files that the converter reads: the config and the side files."""
        config = converter_config(self.inventory, request)
        with TemporaryDirectory(prefix="bitwright-") as location:
            folder = Path(location)
            if self.side_files:
                copy_side_files(self.side_files, folder)
            else:
                # Gemma's converter counts the embedding's rows to keep from this file.
                vocabulary = {"model": {"vocab": [0] * self.inventory.vocabulary}, "added_tokens": []}
                (folder / "tokenizer.json").write_text(json.dumps(vocabulary))
            (folder / CONFIG).write_text(json.dumps(config))
            for file in folder.glob("*config*.json"):
                with suppress(ValueError):  # The converter cannot read such a file either.
                    settings = json.loads(file.read_bytes(), object_hook=_without_code)
                    file.write_text(json.dumps(settings))
            yield folder


def _without_code(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the references to a checkpoint's code, so that Transformers uses its own whatever the converter trusts."""
    return {key: value for key, value in settings.items() if key != "auto_map"}


def _layout_of(inventory: Inventory, converted: ConverterRun, request: ConverterRequest) -> Layout:
    tensors = {}
    for name, (node, kind) in converted.tensors.items():
        any_type_will_do = kind in (request.kind, "Q8_0")
        tensors[name] = Stored.of(name, node, None if any_type_will_do else kind, inventory.weights)
    return Layout(converted.architecture, tensors)


def _check_language_model(inventory: Inventory, layout: Layout) -> None:
    """Raise unless the layout holds every matrix that the model uses, and keeps each stack of experts in one place."""
    for name, weight in inventory.weights.items():
        if weight.quantizable and not layout.holds(name) and inventory.graph.used.intersection(weight.fills):
            raise ConverterError(f"it leaves out {weight.sources[0]}")
        if weight.stacked:
            places = layout.places.get(name, [])
            if name in layout.computed or len(places) != 1 or places[0].part.columns is not None:
                raise ConverterError(f"it does not keep the rows of {weight.sources[0]} whole")


def _check_towers(inventory: Inventory, trace: ConverterTrace) -> None:
    """Raise if most of the towers are lost. The converter rightly drops a little, such as layers that nothing reads."""
    total = sum(weight.parameters for weight in inventory.weights.values() if weight.role in TOWERS)
    lost = _lost_tower_weights(inventory, trace)
    if 2 * sum(weight.parameters for weight in lost) > total:
        raise ConverterError(f"it leaves out most of them, such as {lost[0].sources[0]}")


def _lost_tower_weights(inventory: Inventory, trace: ConverterTrace) -> list[Weight]:
    return [
        weight
        for weight in inventory.weights.values()
        if weight.role in TOWERS and not POOLING_HEAD.search(weight.name) and not trace.layout.holds(weight.name)
    ]
