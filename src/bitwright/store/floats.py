"""Convert small float tensors to and from NumPy arrays, for code that must not import torch."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]

_NUMPY = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_F16_MAX = 65504.0


def decode(data: bytes, dtype: str) -> Floats:
    """Return the little-endian values of a safetensors float dtype as a flat float32 array."""
    if dtype == "BF16":
        return (np.frombuffer(data, "<u2").astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore", invalid="ignore"):
        return np.frombuffer(data, _NUMPY[dtype]).astype(np.float32)


def encode(values: Floats, dtype: str) -> bytes:
    """Round finite values to nearest, ties to even. Those beyond the dtype's range become its largest."""
    if dtype == "BF16":
        bits = np.ascontiguousarray(values, np.float32).view(np.uint32)
        is_odd = (bits >> 16) & 1
        rounded = (bits + 0x7FFF + is_odd) >> 16
        is_infinite = (rounded & 0x7FFF) == 0x7F80
        return np.where(is_infinite, rounded - 1, rounded).astype("<u2").tobytes()
    if dtype == "F16":
        values = values.clip(-_F16_MAX, _F16_MAX)
    return values.astype(_NUMPY[dtype]).tobytes()


def through(values: Floats, dtype: str) -> Floats:
    """Return the values after a cast to `dtype` and back."""
    return decode(encode(values, dtype), dtype).reshape(values.shape)
