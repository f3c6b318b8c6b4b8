"""A GGUF model as the float tensors of the checkpoint that it was made from."""

from dataclasses import replace

import numpy as np
import torch
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel, GgufTensor
from bitwright.formats.gguf.names import ARCHITECTURES, gguf_name, row_order
from bitwright.model.roles import TOWERS, Role
from bitwright.model.weight import Weight
from bitwright.model.weights import Weights
from bitwright.store.header import FLOAT_DTYPES, TensorInfo

_UNRELATED = 0.9  # even two bits leave a matrix closer to its source than this
_SAMPLE_ELEMENTS = 1 << 20


def on_disk(model: GgufModel) -> GgufModel:
    if unfinished := [*model.missing, *model.truncated]:
        raise BitwrightError(f"{unfinished[0]} is missing or cut short. The download is unfinished: fetch it again.")
    return replace(model, store=model.store.on_disk(list(model.parts)))


def read_rows(model: GgufModel, tensor: GgufTensor, part: slice = slice(None)) -> Tensor:
    """The bytes of a run of a tensor's first axis."""
    first, last, _ = part.indices(tensor.shape[0])
    size = tensor.nbytes // tensor.shape[0]
    span = model.store.read_range(tensor.file, tensor.start + first * size, (last - first) * size)
    return torch.frombuffer(bytearray(span.data if span else b""), dtype=torch.uint8)


class GgufTensors:
    """Converters rewrite some families' norms and other small tensors in ways of their own, always in float.

    For the families that Bitwright does not describe itself, those are therefore taken from the source.
    """

    def __init__(self, model: GgufModel, source: Weights) -> None:
        self._model, self._source, inventory = on_disk(model), source, source.inventory
        self._weights = {name: w for name, w in inventory.weights.items() if w.role not in (*TOWERS, Role.MTP)}
        self.config = inventory.config
        if inventory.tied and "output.weight" in model.tensors:
            head = replace(inventory.weights[inventory.graph.embedding], name=inventory.graph.head, role=Role.HEAD)
            self._weights[head.name], self.config = head, self.config | {"tie_word_embeddings": False}
        self.tensors = {name: TensorInfo("F32", weight.shape) for name, weight in self._weights.items()}
        self._stored = {name: found for name, weight in self._weights.items() if (found := self._find(weight))}

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        weight, tensor = self._weights[name], self._stored.get(name)
        if tensor is None:
            return self._source.load(weight, part)
        order = row_order(self._source.inventory, self._model.architecture, weight)
        data = read_rows(self._model, tensor, part if order is None else slice(None)).numpy()
        try:
            decoded = np.array(dequantize(data, GGMLQuantizationType[tensor.kind]))
        except NotImplementedError as error:
            raise BitwrightError(
                f"{name} is of type {tensor.kind}, which cannot be decoded. Use another file."
            ) from error
        values = torch.from_numpy(decoded).view(-1, *tensor.shape[1:])
        return values if order is None else values[order.argsort()][part]

    def distance(self, weight: Weight) -> float:
        """‖stored − source‖ / ‖source‖, over some later rows: two orders of heads may agree in the first."""
        part = weight.runs(_SAMPLE_ELEMENTS)[len(weight.runs(_SAMPLE_ELEMENTS)) * 3 // 4]
        expected = self._source.load(weight, part).float()
        return float((self.load(weight.name, part) - expected).norm() / expected.norm().clamp_min(1e-30))

    def check_related(self) -> "GgufTensors":
        """One matrix of each kind, since a layout that is misread would pass for a large loss."""
        for weight in {(w.role, w.part): w for w in self._weights.values() if w.quantizable}.values():
            if self.distance(weight) > _UNRELATED:
                raise self._mismatch(weight)
        return self

    def _find(self, weight: Weight) -> GgufTensor | None:
        inventory = self._source.inventory
        if not weight.quantizable and inventory.graph.model_type not in ARCHITECTURES:
            return None
        tensor = self._model.tensors.get(gguf_name(inventory, self._model.architecture, weight) or "")
        if tensor and tensor.shape == weight.shape:
            return tensor
        if weight.part == "kv_b_proj" and all(
            t.kind in FLOAT_DTYPES for n, t in self._model.tensors.items() if "_k_b." in n or "_v_b." in n
        ):
            return None
        raise self._mismatch(weight)

    def _mismatch(self, weight: Weight) -> BitwrightError:
        return BitwrightError(
            f"{next(iter(self._model.parts))} does not hold {weight.name} as the source does. Name the model that it "
            f"was made from; if this is it, the layout of {self._model.architecture!r} files cannot be read."
        )
