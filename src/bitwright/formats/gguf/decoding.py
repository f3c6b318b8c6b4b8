"""The bytes and the values of a GGUF's tensors."""

import math

import numpy as np
import torch
from gguf.constants import GGMLQuantizationType
from gguf.quants import dequantize
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import GgufModel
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
