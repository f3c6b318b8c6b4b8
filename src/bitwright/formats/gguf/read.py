"""A GGUF model as the float tensors of the checkpoint that it was made from."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize
from torch import Tensor

from bitwright.errors import BitwrightError, NotFiniteError
from bitwright.formats.gguf.checkout import NoConverterError, find_checkout
from bitwright.formats.gguf.container import GgufModel, GgufTensor
from bitwright.formats.gguf.convert.builtin import ARCHITECTURES, named_layout
from bitwright.formats.gguf.convert.layout import Layout, Place
from bitwright.formats.gguf.convert.lazy import can_undo, filled, undo
from bitwright.formats.gguf.convert.run import ConverterError, ConverterRequest
from bitwright.formats.gguf.convert.trace import Tracer
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.store.header import TensorInfo
from bitwright.store.tensors import TORCH_DTYPES


def read_rows(model: GgufModel, name: str, rows: range | None = None) -> Tensor:
    """Uint8 [rows, bytes per row]. All axes but the last count as rows."""
    tensor = model.tensors[name]
    height = math.prod(tensor.shape[:-1])
    rows, size = range(height) if rows is None else rows, tensor.nbytes // height
    span = model.store.read_range(tensor.file, tensor.start + rows.start * size, len(rows) * size)
    return torch.frombuffer(bytearray(span.data if span else b""), dtype=torch.uint8).view(len(rows), size)


def decode(model: GgufModel, name: str, rows: range | None = None) -> Tensor:
    """Float32 [rows, columns]. NaN becomes infinity, since readers take NaN for what a file lacks."""
    kind, data = model.tensors[name].kind, read_rows(model, name, rows)
    if kind in TORCH_DTYPES:
        values = data.view(TORCH_DTYPES[kind]).float()
    elif kind in ("Q1_0", "Q2_0"):
        blocks, bits = data.view(-1, 18), int(kind[1])
        codes = (
            (blocks[:, 2:, None] >> torch.arange(0, 8, bits, dtype=torch.uint8) & (1 << bits) - 1).flatten(1).float()
        )
        values = (blocks[:, :2].contiguous().view(torch.float16) * (codes * (2 // bits) - 1)).view(len(data), -1)
    else:
        try:
            values = torch.from_numpy(np.array(dequantize(data.numpy(), GGMLQuantizationType[kind])))
        except NotImplementedError as error:
            raise BitwrightError(f"{name} is of type {kind}, which cannot be decoded. Use another file.") from error
    return values.nan_to_num_(torch.inf, torch.inf, -torch.inf)


_UNRELATED = 0.95  # even one bit leaves a matrix closer to its source than this
_SAMPLE_ELEMENTS = 1 << 20
_HEAD = "output.weight"


class UnrelatedError(BitwrightError):
    """The file's matrices are not those of the source that it was read beside."""


def on_disk(model: GgufModel) -> GgufModel:
    if unfinished := [*model.missing, *model.truncated]:
        raise BitwrightError(f"{unfinished[0]} is missing or cut short. The download is unfinished: fetch it again.")
    return replace(model, store=model.store.on_disk(list(model.parts)))


def layout_in(model: GgufModel, inventory: Inventory, llama_cpp: str | None) -> Layout:
    """Converters have written a family in several ways. Each weight is taken by the first that the file follows."""
    layout = Layout(model.architecture, {})
    for way in _ways(model, inventory, llama_cpp):
        found, taken = way.fitted(model.tensors), {*layout.places, *layout.computed}
        old = {place.stored.name for name in taken for place in found.places.get(name, ())}
        old |= {stored.name for name in taken for stored in found.computed.get(name, ())}
        layout = Layout(model.architecture, {n: s for n, s in found.tensors.items() if n not in old} | layout.tensors)
        if all(layout.holds(name) for name, weight in inventory.weights.items() if weight.quantizable):
            break
    return layout


def _ways(model: GgufModel, inventory: Inventory, llama_cpp: str | None) -> Iterator[Layout]:
    named = named_layout(inventory, model.architecture)
    if inventory.graph.model_type in ARCHITECTURES:
        yield named
    with suppress(NoConverterError, ConverterError):  # names alone fit many families, and values are checked
        tracer = Tracer(inventory, find_checkout(llama_cpp))
        yield (first := tracer.trace(ConverterRequest())).layout
        for fusions in ((), ("fuse_gate_up_exps", "fuse_qkv")):
            yield tracer.trace(ConverterRequest(merges=True, fusions=fusions), first.spelling).layout
    yield named


def read_beside(
    model: GgufModel, source: Weights, llama_cpp: str | None = None, *, towers: bool = False, is_ours: bool = False
) -> "GgufTensors":
    """With `towers`, those of the source stand in for an mmproj file.

    A file that `is_ours` was just made from this source, so it is read however far its values are from the source's.
    """
    inventory = with_head_of(model, source.inventory)
    layout = layout_in(model, inventory, llama_cpp)
    return GgufTensors(model, inventory, layout, source, towers=towers).check_related(compare_values=not is_ours)


def with_head_of(model: GgufModel, inventory: Inventory) -> Inventory:
    """A file may have a head of its own, though its source is tied."""
    if not inventory.tied or _HEAD not in model.tensors:
        return inventory
    weights = {name: TensorInfo(w.dtype, w.shape) for name, w in inventory.weights.items() if w.role not in TOWERS}
    config: dict[str, Any] = inventory.config | {"tie_word_embeddings": False}
    if config.get("text_config"):
        config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
    return take_inventory(config, weights | {inventory.graph.head: weights[inventory.graph.embedding]})


class GgufTensors:
    """What the file lacks is taken from the source, if there is one: rows that no token has, and unused tensors."""

    def __init__(
        self, model: GgufModel, inventory: Inventory, layout: Layout, source: Weights | None, *, towers: bool = False
    ) -> None:
        self._model, self._layout, self._source, self._inventory = on_disk(model), layout, source, inventory
        self._weights = {name: w for name, w in inventory.weights.items() if w.role not in (*TOWERS, Role.MTP)}
        if towers and source:
            self._weights |= {name: w for name, w in source.inventory.weights.items() if w.role in TOWERS}
        self.config = inventory.config
        self.tensors = {
            name: TensorInfo("F32" if "F" in weight.dtype else weight.dtype, weight.shape)
            for name, weight in self._weights.items()
        }

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        weight = self._weights[name]
        first, last, _ = part.indices(weight.shape[0] if weight.shape else 1)
        values = torch.full((last - first, *weight.shape[1:]), torch.nan)
        for place in self._layout.places.get(name, ()):
            self._restore(weight, place, values, first)
        for stored in self._layout.computed.get(name, ()):
            decoded = self._decode(stored.name).view(stored.shape)
            if (known := undo(stored.node, decoded, name)) is not None:
                values = torch.where(values.isnan(), known.reshape(-1, *weight.shape[1:])[first:last], values)
        values = values if weight.shape else values[0]
        if values.isnan().any():
            values = filled(values, self._original(weight, part))  # type: ignore[assignment]
        return values if self.tensors[name].dtype == "F32" else values.long()

    def _restore(self, weight: Weight, place: Place, values: Tensor, first: int) -> None:
        """Into `values`, which is the weight from `first` on."""
        part, name, start = place.part, place.stored.name, place.first
        if weight.stacked:
            height = place.stored.shape[1]
            experts = self._decode(name, range(first * height, (first + len(values)) * height))
            rows, found = part.index, experts.unflatten(0, (-1, height))[:, start : start + len(part.rows)]
        elif isinstance(part.rows, range):
            low, high = max(first, part.rows.start), min(first + len(values), part.rows.stop)
            if low >= high:
                return
            start -= part.rows.start
            rows, found = slice(low - first, high - first), self._decode(name, range(start + low, start + high))
        else:
            rows = torch.from_numpy(part.rows) - first
            wanted = (rows >= 0) & (rows < len(values))
            rows, found = rows[wanted], self._decode(name, range(start, start + len(rows)))[wanted]
        found = found if part.columns is None else found[..., part.columns.argsort()]
        values[..., rows, :] = found if part.factor == 1 else found / part.factor

    def _decode(self, name: str, rows: range | None = None) -> Tensor:
        """Some types have a scale for each matrix, in a tensor of its own."""
        values, scale = decode(self._model, name, rows), f"{name.removesuffix('.weight')}.scale"
        if scale in self._model.tensors and scale not in self._layout.tensors:
            scales, height = decode(self._model, scale).flatten(), math.prod(self._model.tensors[name].shape[:-1])
            first = rows.start if rows else 0
            values = values * scales[torch.arange(first, first + len(values)) * len(scales) // height, None]
        if not values.isfinite().all():
            file = self._model.tensors[name].file
            raise NotFiniteError(f"{name} holds NaN or infinity. {file} is damaged: fetch it or make it again.")
        return values

    def lacking(self) -> list[str]:
        """The weights that the model needs and the file does not give."""

        def given(name: str) -> bool:
            computed = self._layout.computed.get(name, ())
            return name in self._layout.places or any(can_undo(stored.node) for stored in computed)

        used = self._inventory.graph.used
        return [name for name, weight in self._weights.items() if used.intersection(weight.fills) and not given(name)]

    def _original(self, weight: Weight, part: slice) -> Tensor:
        if not self._source:
            return torch.zeros(())
        weights, graph = self._source.inventory.weights, self._inventory.graph
        return self._source.load(weights.get(weight.name) or weights[graph.embedding], part).float()

    def distance(self, weight: Weight) -> float:
        """‖stored − source‖ / ‖source‖, over some later rows: two orders of heads may agree in the first."""
        part = weight.runs(_SAMPLE_ELEMENTS)[len(weight.runs(_SAMPLE_ELEMENTS)) * 3 // 4]
        expected = self._original(weight, part)
        return float((self.load(weight.name, part) - expected).norm() / expected.norm().clamp_min(1e-30))

    def check_related(self, *, compare_values: bool = True) -> "GgufTensors":
        """One matrix of each kind, since a layout that is misread would pass for a large loss."""
        matrices = [weight for weight in self._weights.values() if weight.quantizable]
        lacking = [weight for weight in matrices if not self._layout.holds(weight.name) and not self._is_split(weight)]
        kinds = {(weight.role, weight.part): weight for weight in matrices if compare_values}.values()
        if odd := next(iter(lacking), None) or next((w for w in kinds if not self.distance(w) <= _UNRELATED), None):
            raise UnrelatedError(
                f"{next(iter(self._model.parts))} does not hold {odd.name} as the source does. Name the model that it "
                f"was made from; if this is it, name a llama.cpp that converts {self._model.architecture!r} with "
                "--llama-cpp."
            )
        return self

    def _is_split(self, weight: Weight) -> bool:
        """Without the converter, latent attention's two halves are taken from the source, if they are in float."""
        halves = [tensor for name, tensor in self._model.tensors.items() if "_k_b." in name or "_v_b." in name]
        return weight.part == "kv_b_proj" and bool(halves) and all(map(_is_float, halves))


def _is_float(tensor: GgufTensor) -> bool:
    return tensor.nbytes >= 2 * math.prod(tensor.shape)
