"""Read a GGUF model back as the float tensors of the checkpoint that it was made from.

`decode` turns a tensor's blocks into floats. `layout_in` finds the layout that the file follows, and `GgufTensors`
applies that layout in reverse. `read_beside` joins these steps for a file whose source is at hand, and `standalone.py`
does so for a file alone.
"""

import copy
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
from bitwright.formats.gguf.convert.lazy import ComputedError, can_undo, locate, undo, weights_of
from bitwright.formats.gguf.convert.run import ConverterError, ConverterRequest
from bitwright.formats.gguf.convert.trace import Tracer
from bitwright.formats.gguf.hadamard import stored_bases
from bitwright.formats.gguf.hadamard_keys import read_keys
from bitwright.formats.gguf.readout import TOKEN_TYPES
from bitwright.model.graph.roles import TOWERS, Role
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.store.header import TensorInfo
from bitwright.store.tensors import TORCH_DTYPES, raw_bytes

#: Even one bit leaves a matrix with a smaller relative error than this.
_UNRELATED = 0.95
#: About so many elements of a matrix are compared with the source.
_SAMPLE_ELEMENTS = 1 << 20
_HEAD = "output.weight"
#: The bits of a code in the types that the gguf package cannot decode.
_CODE_BITS = {"Q1_0": 1, "Q2_0": 2}
#: The dtype in which a tensor of each of these types is kept, if it stays in float.
_KEPT_AS = {"BF16": "BF16", "F16": "F16", "Q8_0": "BF16"}


def read_rows(model: GgufModel, name: str, rows: range | None = None) -> Tensor:
    """Return a tensor's packed rows as uint8 [rows, bytes per row]. All axes but the last count as rows."""
    tensor = model.tensors[name]
    height = math.prod(tensor.shape[:-1])
    row_bytes = tensor.nbytes // height
    if rows is None:
        rows = range(height)
    data = torch.empty(len(rows), row_bytes, dtype=torch.uint8)
    model.store.read_into(tensor.file, tensor.start + rows.start * row_bytes, raw_bytes(data))
    return data


def decode(model: GgufModel, name: str, rows: range | None = None) -> Tensor:
    """Return a tensor's rows as float32 [rows, columns].

    NaN becomes infinity, since `GgufTensors` takes NaN for an element that the file lacks.
    """
    kind = model.tensors[name].kind
    data = read_rows(model, name, rows)
    if kind in TORCH_DTYPES:
        values = data.view(TORCH_DTYPES[kind]).float()
    elif kind in _CODE_BITS:
        values = _decode_low_bits(data, _CODE_BITS[kind])
    else:
        try:
            values = torch.from_numpy(np.array(dequantize(data.numpy(), GGMLQuantizationType[kind])))
        except NotImplementedError as error:
            raise BitwrightError(f"{name} is of type {kind}, which cannot be decoded. Use another file.") from error
    return values.nan_to_num_(nan=torch.inf, posinf=torch.inf, neginf=-torch.inf)


def _decode_low_bits(data: Tensor, bits: int) -> Tensor:
    """Decode rows of Q1_0, where w = d (2q − 1), or of Q2_0, where w = d (q − 1).

    A block is a float16 d and 16 bytes of codes q, with the first code of each byte in its lowest bits.
    """
    blocks = data.view(-1, 18)
    d = blocks[:, :2].contiguous().view(torch.float16)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)
    mask = (1 << bits) - 1
    q = ((blocks[:, 2:, None] >> shifts) & mask).flatten(1).float()
    return (d * (q * (2 // bits) - 1)).view(len(data), -1)


class UnrelatedError(BitwrightError):
    """The file's matrices are not those of the source that it was read beside."""


def require_whole(model: GgufModel) -> GgufModel:
    """Return the model, or refuse it if its download is unfinished."""
    if unfinished := [*model.missing, *model.truncated]:
        raise BitwrightError(f"{unfinished[0]} is missing or cut short. The download is unfinished: fetch it again.")
    return model


def on_disk(model: GgufModel) -> GgufModel:
    """Return the model with all its parts on the local disk."""
    return replace(model, store=require_whole(model).store.on_disk(list(model.parts)))


def layout_in(model: GgufModel, inventory: Inventory, llama_cpp: str | None) -> Layout:
    """Return the layout that a file follows.

    Converters have written a family in several ways. Each weight is read by the first candidate that fits the file.
    """
    layout = Layout(model.architecture, {})
    for candidate in _candidate_layouts(model, inventory, llama_cpp):
        fitting = candidate.fitted(model.tensors)
        redundant: set[str] = set()
        for name in {*layout.places, *layout.computed}:
            redundant.update(place.stored.name for place in fitting.places.get(name, ()))
            redundant.update(stored.name for stored in fitting.computed.get(name, ()))
        added = {name: stored for name, stored in fitting.tensors.items() if name not in redundant}
        layout = Layout(model.architecture, added | layout.tensors)
        if all(layout.holds(name) for name, weight in inventory.weights.items() if weight.quantizable):
            break
    return layout


def _candidate_layouts(model: GgufModel, inventory: Inventory, llama_cpp: str | None) -> Iterator[Layout]:
    """Yield the layouts that a file may follow. The converter is fetched and run only once its layouts are needed."""
    named = named_layout(inventory, model.architecture)
    if inventory.graph.model_type in ARCHITECTURES:
        yield named
    # The converter may be missing or fail, since names alone fit many families, and the values are checked later.
    with suppress(NoConverterError, ConverterError):
        tracer = Tracer(inventory, find_checkout(llama_cpp))
        unmerged = tracer.trace(ConverterRequest())
        yield unmerged.layout
        for fusions in ((), ("fuse_gate_up_exps", "fuse_qkv")):
            yield tracer.trace(ConverterRequest(merges=True, fusions=fusions), unmerged.spelling).layout
    yield named


def read_beside(
    model: GgufModel, source: Weights, llama_cpp: str | None = None, *, towers: bool = False, is_ours: bool = False
) -> "GgufTensors":
    """Open a file as the tensors of its `source`, or raise `UnrelatedError` if it was made from another model.

    With `towers`, those of the source stand in for an mmproj file. A file that `is_ours` was just made from this
    source, so it is read however far its values are from the source's.
    """
    inventory = with_head_of(model, source.inventory)
    layout = layout_in(model, inventory, llama_cpp)
    tensors = GgufTensors(on_disk(model), inventory, layout, source, towers=towers)
    return tensors.check_related(compare_values=not is_ours)


def with_head_of(model: GgufModel, inventory: Inventory) -> Inventory:
    """Return the inventory, untied if the file has a head of its own although the source's is its embedding."""
    if not inventory.tied or _HEAD not in model.tensors:
        return inventory
    tensors = {
        name: TensorInfo(weight.dtype, weight.shape)
        for name, weight in inventory.weights.items()
        if weight.role not in TOWERS
    }
    tensors[inventory.graph.head] = tensors[inventory.graph.embedding]
    config: dict[str, Any] = inventory.config | {"tie_word_embeddings": False}
    if config.get("text_config"):
        config["text_config"] = {**config["text_config"], "tie_word_embeddings": False}
    return take_inventory(config, tensors)


class GgufTensors:
    """This presents a GGUF model under the names and in the shapes of an inventory's weights.

    What the file lacks is taken from the source, or is zero without one: rows that no token has, and unused tensors.
    """

    def __init__(
        self, model: GgufModel, inventory: Inventory, layout: Layout, source: Weights | None, *, towers: bool = False
    ) -> None:
        self._model = require_whole(model)
        keys = read_keys(model)
        self._bases = stored_bases(model, keys) if keys else {}
        #: The tensors whose columns are in the source's order, although the converter would reorder them.
        self._unpermuted = {name for name in self._bases if ".ssm_out." in name and keys and keys.gdn_v_grouped}
        self.layout = layout
        self._source = source
        self._inventory = inventory
        self._weights = {
            name: weight for name, weight in inventory.weights.items() if weight.role not in (*TOWERS, Role.MTP)
        }
        if towers and source:
            self._weights |= {
                name: weight for name, weight in source.inventory.weights.items() if weight.role in TOWERS
            }
        self.config = inventory.config
        largest = max(model.tensors.values(), key=lambda tensor: tensor.nbytes, default=None)
        usual = _KEPT_AS.get(largest.kind, "F32") if largest and not source else "F32"
        self.tensors = {
            name: TensorInfo(self._dtype(weight, usual), weight.shape) for name, weight in self._weights.items()
        }

    def _dtype(self, weight: Weight, usual: str) -> str:
        """Return the dtype that a weight is kept in, if the file's largest tensor is kept in `usual`.

        Converters widen norms and biases to float32, so those go back to the model's dtype. What decides the routing
        may have been in float32 from the start, and stays so.
        """
        if "F" not in weight.dtype:
            return weight.dtype
        if weight.role in (Role.ROUTER, Role.SELECTION_BIAS, Role.STATE):
            return "F32"
        kinds = {self._model.tensors[name].kind for name in self.origins(weight.name)}
        return kinds.pop() if usual != "F32" and kinds in ({"BF16"}, {"F16"}) else usual

    def origins(self, name: str) -> tuple[str, ...]:
        """Return the file's tensors that hold a weight."""
        placed = (place.stored for place in self.layout.places.get(name, ()))
        return tuple(dict.fromkeys(stored.name for stored in (*placed, *self.layout.computed.get(name, ()))))

    def reading(self, model: GgufModel) -> "GgufTensors":
        """Return the same tensors, read from another copy of the file."""
        other = copy.copy(self)
        other._model = model
        return other

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        """Return a weight, or a slice of its first axis, in its dtype or in float32. Integers are in int64."""
        weight = self._weights[name]
        if self._is_stored_as_it_is(weight):
            return self._read_as_it_is(weight, part)
        first, last, _ = part.indices(weight.shape[0] if weight.shape else 1)
        # NaN marks the elements that no tensor has given yet.
        values = torch.full((last - first, *weight.shape[1:]), torch.nan)
        for place in self.layout.places.get(name, ()):
            self._restore_rows(weight, place, values, first)
        for stored in self.layout.computed.get(name, ()) if values.isnan().any() else ():
            decoded = self._decode(stored.name).view(stored.shape)
            if stored.name == TOKEN_TYPES:
                decoded[1:] = decoded[0]
            recovered = undo(stored.node, decoded, name)
            if recovered is not None:
                values = torch.where(values.isnan(), recovered.reshape(-1, *weight.shape[1:])[first:last], values)
        if not weight.shape:
            values = values[0]
        lacking = values.isnan()
        if "F" not in weight.dtype:
            values = values.nan_to_num().long()
            self._copy_integers(weight, values, first)
        if lacking.any():
            values = torch.where(lacking, self._original(weight, part).to(values.dtype), values)
        return values

    def _is_stored_as_it_is(self, weight: Weight) -> bool:
        """Tell whether a weight is one tensor of 16-bit floats, which needs no decoding."""
        places = self.layout.places.get(weight.name, ())
        if len(places) != 1 or self._source or self._bases:
            return False
        stored, part = places[0].stored, places[0].part
        is_whole = (
            stored.shape == weight.shape and isinstance(part.rows, range) and part.rows == range(weight.shape[-2])
        )
        is_unchanged = (
            part.columns is None and part.factor == 1 and scale_name_of(stored.name) not in self._model.tensors
        )
        return is_whole and is_unchanged and self._model.tensors[stored.name].kind in ("BF16", "F16")

    def _read_as_it_is(self, weight: Weight, part: slice) -> Tensor:
        (name,) = self.origins(weight.name)
        first, last, _ = part.indices(weight.shape[0])
        height = math.prod(weight.shape[1:-1])
        data = read_rows(self._model, name, range(first * height, last * height))
        values = data.view(TORCH_DTYPES[self._model.tensors[name].kind]).view(last - first, *weight.shape[1:])
        self._check_finite(name, values)
        return values

    def _check_finite(self, name: str, values: Tensor) -> None:
        if values.numel() and not torch.stack(values.aminmax()).isfinite().all():
            file = self._model.tensors[name].file
            raise NotFiniteError(f"{name} holds NaN or infinity. {file} is damaged: fetch it or make it again.")

    def _copy_integers(self, weight: Weight, values: Tensor, first: int) -> None:
        """Copy the integers that the file holds unchanged into `values`, since float32 keeps only 24 of their bits.

        `values` stands for `weight[first : first + len(values)]`.
        """
        start = first * math.prod(weight.shape[1:])
        for stored in self.layout.computed.get(weight.name, ()):
            dtype = TORCH_DTYPES.get(self._model.tensors[stored.name].kind)
            if dtype is None or dtype.is_floating_point:
                continue
            integers = read_rows(self._model, stored.name).view(dtype).flatten().long()
            names = weights_of(stored.node)
            with suppress(ComputedError):  # The values that `undo` computed then stand.
                origins = locate(stored.node, np.arange(len(integers)), names)
                indices = origins.indices - start
                is_copy = (origins.weights == names.index(weight.name)) & (origins.factors == 1)
                wanted = is_copy & (indices >= 0) & (indices < values.numel())
                values.view(-1)[indices[wanted]] = integers[wanted]

    def _restore_rows(self, weight: Weight, place: Place, values: Tensor, first: int) -> None:
        """Decode the rows at one place into `values`, which stands for `weight[first : first + len(values)]`."""
        part = place.part
        name = place.stored.name
        last = first + len(values)
        in_part = slice(place.first, place.first + len(part.rows))
        if weight.stacked:
            # The first axis counts experts, and each expert has its rows of every part.
            height = place.stored.shape[1]
            experts = self._decode(name, range(first * height, last * height)).unflatten(0, (-1, height))
            rows = part.index
            decoded = experts[:, in_part]
        elif isinstance(part.rows, range):
            # The rows are consecutive, so only those that are asked for are read.
            low = max(first, part.rows.start)
            high = min(last, part.rows.stop)
            if low >= high:
                return
            offset = place.first - part.rows.start
            rows = slice(low - first, high - first)
            decoded = self._decode(name, range(offset + low, offset + high))
        else:
            all_rows = torch.from_numpy(part.rows) - first
            wanted = (all_rows >= 0) & (all_rows < len(values))
            rows = all_rows[wanted]
            decoded = self._decode(name, range(in_part.start, in_part.stop))[wanted]
        if part.columns is not None and name not in self._unpermuted:
            decoded = decoded[..., part.columns.argsort()]
        values[..., rows, :] = decoded if part.factor == 1 else decoded / part.factor

    def _decode(self, name: str, rows: range | None = None) -> Tensor:
        """Decode rows of a tensor, apply its separate `.scale` tensor if any, and undo its Hadamard transform."""
        tensor = self._model.tensors[name]
        values = decode(self._model, name, rows)
        scale_name = scale_name_of(name)
        if scale_name in self._model.tensors and scale_name not in self.layout.tensors:
            scales = decode(self._model, scale_name).flatten()
            height = math.prod(tensor.shape[:-1])
            first = rows.start if rows else 0
            matrix_of_row = torch.arange(first, first + len(values)) * len(scales) // height
            values = values * scales[matrix_of_row, None]
        self._check_finite(name, values)
        basis = self._bases.get(name)
        return basis.backward(values) if basis else values

    def _original(self, weight: Weight, part: slice) -> Tensor:
        """Return the source's values, or zero without a source. A tied source gives its embedding for the head."""
        if not self._source:
            return torch.zeros(())
        weights = self._source.inventory.weights
        in_source = weights.get(weight.name) or weights[self._inventory.graph.embedding]
        return self._source.load(in_source, part)

    def lacking(self) -> list[str]:
        """Return the weights that the model needs and the file does not give."""

        def is_given(name: str) -> bool:
            computed = self.layout.computed.get(name, ())
            return name in self.layout.places or any(can_undo(stored.node) for stored in computed)

        used = self._inventory.graph.used
        needed = (name for name, weight in self._weights.items() if used.intersection(weight.fills))
        return [name for name in needed if not is_given(name)]

    def distance(self, weight: Weight, *, up_to_scales: bool = False) -> float:
        """Return ‖stored − source‖ / ‖source‖ over some later rows. Two orders of heads may agree in the first ones.

        `up_to_scales` first gives each column and then each row the source's norm, which undoes folded channel scales.
        """
        slices = weight.runs(_SAMPLE_ELEMENTS)
        part = slices[len(slices) * 3 // 4]
        expected = self._original(weight, part).float()
        stored = self.load(weight.name, part)
        for axis in (-2, -1) if up_to_scales else ():
            stored *= expected.norm(dim=axis, keepdim=True) / stored.norm(dim=axis, keepdim=True).clamp_min(1e-30)
        return float((stored - expected).norm() / expected.norm().clamp_min(1e-30))

    def check_related(self, *, compare_values: bool = True) -> "GgufTensors":
        """Raise `UnrelatedError` unless the file has the source's matrices. A misread layout would pass for a loss."""
        if unrelated := self._first_unrelated(compare_values):
            raise UnrelatedError(
                f"{next(iter(self._model.parts))} does not hold {unrelated.name} as the source does. Name the model "
                f"that it was made from; if this is it, name a llama.cpp that converts {self._model.architecture!r} "
                "with --llama-cpp."
            )
        return self

    def _first_unrelated(self, compare_values: bool) -> Weight | None:
        """Return a matrix that the file lacks, or else one that is far from the source's."""
        matrices = [weight for weight in self._weights.values() if weight.quantizable]
        for weight in matrices:
            if not self.layout.holds(weight.name) and not self._is_split_in_float(weight):
                return weight
        if compare_values:
            one_of_each_kind = {(weight.role, weight.part): weight for weight in matrices}
            for weight in one_of_each_kind.values():
                # Scales are folded into norms too, so they are allowed only if the file gives those.
                distances = (self.distance(weight, up_to_scales=scaled) for scaled in {False, not self.lacking()})
                if not any(distance <= _UNRELATED for distance in distances):  # A distance of NaN fails too.
                    return weight
        return None

    def _is_split_in_float(self, weight: Weight) -> bool:
        """Tell whether the file has latent attention's `kv_b_proj` as two halves in float.

        Only the converter knows how to join them, so without it the source's values stand in.
        """
        halves = [tensor for name, tensor in self._model.tensors.items() if "_k_b." in name or "_v_b." in name]
        return weight.part == "kv_b_proj" and bool(halves) and all(map(_is_float, halves))


def scale_name_of(name: str) -> str:
    """Return the name of the tensor that holds a matrix's separate scale, where a file has one."""
    return f"{name.removesuffix('.weight')}.scale"


def _is_float(tensor: GgufTensor) -> bool:
    return tensor.nbytes >= 2 * math.prod(tensor.shape)
