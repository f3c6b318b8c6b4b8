"""Codes as a gapless little-endian bit stream, where code i fills bits i·b to i·b + b − 1, or as base-3 digits."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitwright.codecs.scheme import TERNARY_BYTES, TERNARY_GROUP
from bitwright.errors import BitwrightError

_POWERS = torch.tensor([1, 3, 9, 27, 81], dtype=torch.uint8)


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """uint8 codes [..., n] to uint8 bytes [..., n · bits / 8]."""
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
    """Bytes or words [..., n] to uint8 codes. They travel to a `device` as they are, and are unpacked there."""
    count, size = _period(bits)
    stored = stream.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).view(-1, size).to(device)
    codes = stored.new_empty(len(stored), count)
    packed: Any = stored.numpy() if stored.is_cpu else stored  # torch is slow over strided bytes
    fields: Any = codes.numpy() if stored.is_cpu else codes
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        field = packed[:, byte] >> shift
        if shift + bits > 8:
            field |= packed[:, byte + 1] << (8 - shift)
        fields[:, i] = field & ((1 << bits) - 1)
    return codes.view(*stream.shape[:-1], -1)


def pack_trits(codes: Tensor) -> Tensor:
    """Five codes to a byte, each group of 128 in 26 bytes of its own."""
    groups = torch.nn.functional.pad(codes.unflatten(-1, (-1, TERNARY_GROUP)), (0, 5 * TERNARY_BYTES - TERNARY_GROUP))
    return (groups.view(*groups.shape[:-1], -1, 5) * _POWERS).sum(-1, dtype=torch.uint8).flatten(-2)


def unpack_trits(packed: Tensor, name: str) -> Tensor:
    groups: Tensor = packed.unflatten(-1, (-1, TERNARY_BYTES))
    if groups.max() >= 3**5 or groups[..., -1].max() >= 3**3:
        raise BitwrightError(f"{name} holds bytes that are not packed ternary. Fetch or export the bundle again.")
    return (groups[..., None] // _POWERS % 3).flatten(-2)[..., :TERNARY_GROUP].flatten(-2)


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    count = 8 // math.gcd(bits, 8)
    return count, count * bits // 8
