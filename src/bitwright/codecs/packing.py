"""Pack codes into bytes, as a stream of bits or as base-3 digits.

The stream is little-endian and has no gaps: with b bits for each code, code i fills bits i·b to i·b + b − 1.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitwright.codecs.scheme import TERNARY_BYTES, TERNARY_GROUP
from bitwright.errors import BitwrightError

_POWERS_OF_THREE = torch.tensor([1, 3, 9, 27, 81], dtype=torch.uint8)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """Pack uint8 codes [..., n] into uint8 bytes [..., n · bits / 8]."""
    count, size = _period(bits)
    fields = codes.contiguous().numpy().reshape(-1, count)
    packed = np.zeros((len(fields), size), dtype=np.uint8)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        packed[:, byte] |= fields[:, i] << shift
        if shift + bits > 8:
            packed[:, byte + 1] |= fields[:, i] >> (8 - shift)
    return torch.from_numpy(packed).view(*codes.shape[:-1], codes.shape[-1] * bits // 8)


def unpack_bits(stream: Tensor, bits: int, device: torch.device | None = None) -> Tensor:
    """Unpack bytes or wider words [..., n] into uint8 codes. They go to the `device` packed, and are unpacked there."""
    count, size = _period(bits)
    stored = stream.flatten().clone(memory_format=torch.contiguous_format)
    stored = stored.view(torch.uint8).view(-1, size).to(device)
    codes = stored.new_empty(len(stored), count)
    # On a CPU, NumPy is faster than torch over strided bytes.
    packed: Any = stored.numpy() if stored.is_cpu else stored
    fields: Any = codes.numpy() if stored.is_cpu else codes
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        field = packed[:, byte] >> shift
        if shift + bits > 8:
            field |= packed[:, byte + 1] << (8 - shift)
        fields[:, i] = field & ((1 << bits) - 1)
    return codes.view(*stream.shape[:-1], -1)


def pack_trits(codes: Tensor) -> Tensor:
    """Pack codes 0, 1 and 2 five to a byte, the first lowest. Each group of 128 is padded to fill 26 bytes."""
    padding = 5 * TERNARY_BYTES - TERNARY_GROUP
    groups = torch.nn.functional.pad(codes.unflatten(-1, (-1, TERNARY_GROUP)), (0, padding))
    digits = groups.view(*groups.shape[:-1], -1, 5)
    return (digits * _POWERS_OF_THREE).sum(-1, dtype=torch.uint8).flatten(-2)


def unpack_trits(packed: Tensor, name: str) -> Tensor:
    """Undo `pack_trits`. Bytes that it cannot have written raise an error, which gives the tensor's `name`."""
    groups: Tensor = packed.unflatten(-1, (-1, TERNARY_BYTES))
    if groups.max() >= 3**5 or groups[..., -1].max() >= 3**3:  # A group's last byte holds three codes.
        raise BitwrightError(f"{name} holds bytes that are not packed ternary. Fetch or export the bundle again.")
    digits = groups[..., None] // _POWERS_OF_THREE % 3
    return digits.flatten(-2)[..., :TERNARY_GROUP].flatten(-2)


def _period(bits: int) -> tuple[int, int]:
    """Return the fewest codes that fill whole bytes, and the number of those bytes."""
    count = 8 // math.gcd(bits, 8)
    return count, count * bits // 8
