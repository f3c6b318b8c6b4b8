"""The small float types of MXFP4, NVFP4, MXFP8 and block-scaled FP8."""

import torch
from torch import Tensor

E2M1 = (-6.0, -4.0, -3.0, -2.0, -1.5, -1.0, -0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
#: The value of each byte.
E4M3 = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().tolist())
E4M3_MAX = 448.0
E4M3_ASCENDING = (*E4M3[254:128:-1], *E4M3[:127])

_ZERO = E2M1.index(0.0)
_SIGN = 8


def encode_e2m1(codes: Tensor) -> Tensor:
    """From places among the ascending values to sign and magnitude."""
    return torch.where(codes < _ZERO, _SIGN + _ZERO - codes, codes - _ZERO)


def decode_e2m1(nibbles: Tensor) -> Tensor:
    return torch.where(nibbles < _SIGN, _ZERO + nibbles, _ZERO + _SIGN - nibbles)


def decode_e8m0(stored: Tensor) -> Tensor:
    return torch.exp2(stored.view(torch.uint8).float() - 127)


def decode_e4m3(stored: Tensor) -> Tensor:
    """By table, which is several times faster than torch's cast on a CPU."""
    table = torch.tensor(E4M3).to(stored.device)
    return table.index_select(0, stored.view(torch.uint8).flatten().int()).view(stored.shape)


def e4m3_bytes(codes: Tensor) -> Tensor:
    """From places among the ascending values to sign and magnitude."""
    zero = len(E4M3_ASCENDING) // 2
    return torch.where(codes < zero, 128 + zero - codes, codes - zero)


def binade(x: Tensor) -> Tensor:
    """The greatest power of two that is not above the magnitude of a float32."""
    return (x.view(torch.int32) & 0x7F800000).view(torch.float32)


def nearest_e2m1(x: Tensor) -> Tensor:
    return _nearest(x, 0.5, 0.5, E2M1[-1])


def nearest_e4m3(x: Tensor) -> Tensor:
    return _nearest(x, 2.0**-3, 2.0**-9, E4M3_MAX)


def _nearest(x: Tensor, epsilon: float, least: float, largest: float) -> Tensor:
    """Ties go to an even mantissa, and what is too large saturates."""
    x = x.clamp(-largest, largest)
    quantum = binade(x).mul_(epsilon).clamp_min_(least)
    return x.div_(quantum).round_().mul_(quantum)
