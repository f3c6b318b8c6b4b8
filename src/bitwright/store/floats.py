"""Small float tensors as numpy arrays, for code that must not import torch."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_NUMPY = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_F16_MAX = 65504.0


def decode(data: bytes, dtype: str) -> Floats:
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.frombuffer(data, _NUMPY[dtype]).astype(np.float32)


def encode(values: Floats, dtype: str) -> bytes:
    """Round finite values to nearest, ties to even. Those beyond the dtype's range become its largest."""
    if dtype == "BF16":
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
        return np.where((rounded & 0x7FFF) == 0x7F80, rounded - 1, rounded).astype("<u2").tobytes()
    return (values.clip(-_F16_MAX, _F16_MAX) if dtype == "F16" else values).astype(_NUMPY[dtype]).tobytes()


def through(values: Floats, dtype: str) -> Floats:
    """The values after a cast to `dtype` and back."""
    return decode(encode(values, dtype), dtype).reshape(values.shape)
