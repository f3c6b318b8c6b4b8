"""The small floats of MXFP4, NVFP4, MXFP8 and FP8. A name ExMy gives the bits of the exponent and of the mantissa."""

import torch
from torch import Tensor

#: The values of E2M1, ascending.
E2M1 = (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
#: The value of each byte as an E4M3.
E4M3 = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist())
#: The values of E4M3, ascending, without the two NaNs and the negative zero.
E4M3_ASCENDING = (*E4M3[254:128:-1], *E4M3[:127])
E4M3_MAX = 448.0
E4M3_LEAST = 2.0**-9
E4M3_EPSILON = 2.0**-3

_E2M1_ZERO = E2M1.index(0.0)
_E2M1_SIGN = 8
_E4M3_ZERO = len(E4M3_ASCENDING) // 2
_E4M3_SIGN = 128
_E8M0_BIAS = 127


def encode_e2m1(codes: Tensor) -> Tensor:
    """Turn indices into `E2M1` into the stored nibbles, which hold a sign and a magnitude."""
    return torch.where(codes < _E2M1_ZERO, _E2M1_SIGN + _E2M1_ZERO - codes, codes - _E2M1_ZERO)


def decode_e2m1(nibbles: Tensor) -> Tensor:
    """Turn stored nibbles into indices into `E2M1`."""
    return torch.where(nibbles < _E2M1_SIGN, _E2M1_ZERO + nibbles, _E2M1_ZERO + _E2M1_SIGN - nibbles)


def encode_e4m3(codes: Tensor) -> Tensor:
    """Turn indices into `E4M3_ASCENDING` into the stored bytes, which hold a sign and a magnitude."""
    return torch.where(codes < _E4M3_ZERO, _E4M3_SIGN + _E4M3_ZERO - codes, codes - _E4M3_ZERO)


def decode_e4m3(stored: Tensor) -> Tensor:
    """Return the float32 values of stored bytes. A table is several times faster than torch's cast on a CPU."""
    table = torch.tensor(E4M3).to(stored.device)
    return table.index_select(0, stored.view(torch.uint8).flatten().int()).view(stored.shape)


def encode_e8m0(scales: Tensor) -> Tensor:
    """Return the stored byte of each power of two."""
    return (scales.log2().round() + _E8M0_BIAS).to(torch.uint8)


def decode_e8m0(stored: Tensor) -> Tensor:
    """Return the power of two that each stored byte stands for, as float32."""
    return torch.exp2(stored.view(torch.uint8).float() - _E8M0_BIAS)


def binade(x: Tensor) -> Tensor:
    """Return the greatest power of two that is not above the magnitude of each float32."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def nearest_e2m1(x: Tensor) -> Tensor:
    """Round float32 values to those of E2M1."""
    return _nearest_float(x, epsilon=0.5, least=0.5, largest=E2M1[-1])


def nearest_e4m3(x: Tensor) -> Tensor:
    """Round float32 values to those of E4M3."""
    return _nearest_float(x, epsilon=E4M3_EPSILON, least=E4M3_LEAST, largest=E4M3_MAX)


def _nearest_float(x: Tensor, epsilon: float, least: float, largest: float) -> Tensor:
    """Round to a small float. Ties go to an even mantissa, and what is too large saturates."""
    x = x.clamp(-largest, largest)
    quantum = binade(x).mul_(epsilon).clamp_min_(least)
    return x.div_(quantum).round_().mul_(quantum)
