"""Choose the faster of torch's two float32 matmul libraries, and reach oneDNN's integer matmul."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

#: AVX2 adds pairs of products in 16 bits, so the codes of a `PackedCodes` may be at most so large.
LARGEST_PACKED_CODE = 63
#: The inputs of a `PackedCodes` are unsigned, and this code stands for zero.
ZERO_CODE = 128

_USUAL_TOKENS = 128
_PROBE_SIZE = 256
#: A float32 product has a relative error below this. Bfloat16 arithmetic gives about 2e-3.
_FLOAT32_ERROR = 1e-5
# oneDNN and torch's wrapper of it each keep code for 1,024 shapes, and every expert has its own number of tokens.
_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
_CACHED_SHAPES = 64


def has_instruction(name: str) -> bool:
    """Return whether the CPU has an instruction set, given by torch's name for it."""
    return bool(torch.cpu.get_capabilities().get(name))


def has_integer_matmul() -> bool:
    """Return whether oneDNN can multiply 8-bit integers on this CPU."""
    return bool(torch.backends.mkldnn.is_available()) and has_instruction("avx2")


def has_integer_dot_product() -> bool:
    """Return whether torch multiplies two plain int8 matrices through oneDNN. Elsewhere it uses a slow loop."""
    return has_integer_matmul() and has_instruction("avx512_vnni")


class PackedCodes:
    """A matrix of int8 codes [rows, columns] with a scale for each row, laid out for oneDNN's integer matmul."""

    def __init__(self, codes: Tensor, scales: Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(codes, [_USUAL_TOKENS, codes.shape[1]])
        self._scales = scales
        self._zeros = torch.zeros(len(codes), dtype=torch.long)

    def rows(self, which: slice | Tensor) -> Tensor:
        """Return some rows in float32."""
        codes: Tensor = self._packed.to_dense().T[which]
        return codes * self._scales[which][..., None]

    def linear(self, x: Tensor) -> Tensor:
        """Return (x − ZERO_CODE) Wᵀ in float32, for uint8 x [tokens, columns]."""
        product: Tensor = torch.ops.onednn.qlinear_pointwise(
            x, 1.0, ZERO_CODE, self._packed, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
        return product


def bound_kernel_caches() -> None:
    """Limit oneDNN's caches of compiled kernels. Call this before the first matmul, which reads the limits."""
    for variable in _CACHE_VARIABLES:
        os.environ.setdefault(variable, str(_CACHED_SHAPES))


@contextmanager
def fast_matmul() -> Iterator[None]:
    """Use oneDNN in place of MKL, which runs at half speed on AMD's AVX-512 processors.

    The only switch that torch has for this also permits bfloat16 arithmetic. oneDNN takes that up only where there are
    AMX units, and a probe makes sure: results are always float32's.
    """
    onednn: Any = torch.backends.mkldnn
    bound_kernel_caches()
    with true_float32(onednn.matmul, onednn.conv, onednn.rnn):
        if has_instruction("avx512_bf16") and not has_instruction("amx_bf16"):
            onednn.matmul.fp32_precision = "bf16"
            if not _matmul_is_float32():
                onednn.matmul.fp32_precision = "ieee"
        yield


@contextmanager
def true_float32(*operations: Any) -> Iterator[None]:
    """Forbid TF32 and bfloat16 arithmetic in these of `torch.backends`' operations, whatever the caller has allowed."""
    before = [operation.fp32_precision for operation in operations]
    try:
        for operation in operations:
            operation.fp32_precision = "ieee"
        yield
    finally:
        for operation, precision in zip(operations, before, strict=True):
            operation.fp32_precision = precision


def _matmul_is_float32() -> bool:
    """Return whether a matmul under the current settings is as accurate as float32."""
    x = torch.randn(_PROBE_SIZE, _PROBE_SIZE, generator=torch.Generator().manual_seed(0))
    exact = x.double() @ x.double()
    return bool((x @ x - exact).norm() < _FLOAT32_ERROR * exact.norm())
