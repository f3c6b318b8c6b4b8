"""Codes as a gapless little-endian bit stream: code i fills bits i·b to i·b + b − 1."""

import math

import numpy as np
import torch
from torch import Tensor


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


def unpack_bits(stream: Tensor, bits: int) -> Tensor:
    """Bytes or words [..., n] to uint8 codes."""
    count, size = _period(bits)
    packed = stream.contiguous().view(torch.uint8).numpy().reshape(-1, size)
    fields = np.empty((len(packed), count), dtype=np.uint8)
    for i in range(count):
        byte, shift = divmod(i * bits, 8)
        field = packed[:, byte] >> shift
        if shift + bits > 8:
            field |= packed[:, byte + 1] << (8 - shift)
        fields[:, i] = field & ((1 << bits) - 1)
    return torch.from_numpy(fields).view(*stream.shape[:-1], -1)


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and those bytes."""
    count = 8 // math.gcd(bits, 8)
    return count, count * bits // 8
