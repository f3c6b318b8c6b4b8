"""Cactus tensor files, to and from tensors."""

import math
import struct
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitwright.codecs.codec import Tensors
from bitwright.codecs.packing import unpack_bits
from bitwright.codecs.scalar import Scalar
from bitwright.errors import BitwrightError
from bitwright.formats.cactus.layout import (
    ALIGNMENT,
    DATA_START,
    DENSE_ROTATION,
    HEADER,
    INTERLEAVED,
    MAGIC,
    PRECISIONS,
    TensorFileLayout,
    aligned,
)
from bitwright.solver.basis import Basis, hadamard
from bitwright.solver.grid import QuantizedTensor
from bitwright.store.tensors import raw_bytes

# The positive Lloyd-Max levels of a normal variable, as integers up to 127: the engine rounds its codebook to those.
_LEVELS = {1: (127,), 2: (38, 127), 3: (14, 45, 79, 127), 4: (6, 18, 31, 44, 58, 75, 96, 127)}
_LEGACY = 8


@dataclass(frozen=True)
class CactusCodec(Scalar):
    anchor: int = 0
    interleaved: bool = False

    @classmethod
    def of(cls, layout: TensorFileLayout) -> "CactusCodec":
        levels = tuple(sorted(sign * level for level in _LEVELS[layout.bits] for sign in (-1.0, 1.0)))
        return cls(layout.bits, layout.group, torch.float16, levels, interleaved=bool(layout.flags & INTERLEAVED))

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        codes, norms = rounded.codes, rounded.scales
        if self.interleaved:
            codes, norms = _interleave(codes, self.bits), norms.view(-1, 4, norms.shape[1]).mT
        return super().encode(replace(rounded, codes=codes, scales=norms))


def encode_file(layout: TensorFileLayout, metadata: list[Tensor], data: Tensor) -> Tensor:
    """A whole file's bytes."""
    shape, described = layout.shape, b"".join(raw_bytes(part.contiguous()) for part in metadata)
    groups = shape[-1] // layout.group if layout.group else 0
    dims = (*shape, 0, 0, 0)[:4]
    fields = PRECISIONS.index(layout.precision), data.nbytes, len(described), layout.group, groups, shape[0]
    start = HEADER.pack(MAGIC, layout.flags, ALIGNMENT, len(shape), *dims, *fields).ljust(DATA_START, b"\0") + described
    head = torch.frombuffer(bytearray(start.ljust(aligned(len(start)), b"\0")), dtype=torch.uint8)
    return torch.cat([head, data.contiguous().flatten().view(torch.uint8)])


def encode_cq(layout: TensorFileLayout, parts: Tensors, basis: Basis) -> Tensor:
    """`basis.R` must be `hadamard` with signs on its rows, unless the layout is dense."""
    s, rotation = basis.s.flatten().cpu(), [basis.R.half()]
    if not layout.flags & DENSE_ROTATION:
        left, order = basis.R[:, 0].sign().to(torch.int8), torch.arange(layout.group, dtype=torch.int32)
        rotation = [left, torch.ones_like(left), order]
    levels = torch.tensor(CactusCodec.of(layout).levels)
    metadata = [levels.half(), s.half(), (1 / s).half(), parts["scales"], *rotation]
    return encode_file(layout, metadata, parts["codes"])


def read_layout(start: bytes, size: int, name: str) -> TensorFileLayout:
    try:
        magic, flags, _, rank, *dims, precision, data, metadata, group, _, _ = HEADER.unpack_from(start)
        layout = TensorFileLayout(PRECISIONS[precision], tuple(dims[:rank]), group, flags)
        sizes = layout.metadata_bytes, layout.data_bytes, layout.file_bytes
        sound = magic == MAGIC and (metadata, data, size) == sizes
    except (struct.error, IndexError, ZeroDivisionError):
        sound = False
    if not sound or flags & _LEGACY:
        raise BitwrightError(f"{name} is damaged, or in Cactus's legacy layout. Convert the model again.")
    return layout


def decode_file(content: bytes, name: str, rows: slice = slice(None)) -> Tensor:
    layout = read_layout(content, len(content), name)
    raw, position = torch.frombuffer(bytearray(content), dtype=torch.uint8), DATA_START
    data = raw[len(raw) - layout.data_bytes :]

    def take(count: int, dtype: torch.dtype = torch.float16) -> Tensor:
        nonlocal position
        position += count * dtype.itemsize
        return raw[position - count * dtype.itemsize : position].clone().view(dtype).float()

    if layout.precision.startswith("FP"):
        return data.view(torch.float16 if layout.bits == 16 else torch.float32).view(layout.shape)[rows]
    groups = math.prod(layout.shape) // layout.group
    if layout.precision == "INT8":
        return (data.view(torch.int8).view(groups, -1) * take(groups)[:, None]).view(layout.shape)[rows]
    (height, width), size = layout.shape, layout.group
    levels, s, _, norms = take(1 << layout.bits), take(width), take(width), take(groups)
    if layout.flags & DENSE_ROTATION:
        R = take(size * size).view(size, size)
    else:
        left, right, order = take(size, torch.int8), take(size, torch.int8), take(size, torch.int32).long()
        R = left[:, None] * (hadamard(size) * right)[:, order.clamp(0, size - 1)]
    codes = unpack_bits(data[None], layout.bits).view(height, width)
    if layout.flags & INTERLEAVED:
        codes, norms = _interleave(codes, layout.bits, undo=True), norms.view(height // 4, -1, 4).mT
    norms = norms.reshape(height, -1)[rows]
    return Basis(s, R).backward(
        QuantizedTensor(codes[rows], norms, torch.zeros_like(norms), tuple(levels.tolist())).decode()
    )


def _interleave(codes: Tensor, bits: int, *, undo: bool = False) -> Tensor:
    """Four rows are stored together, a few columns at a time. At 4 bits, columns j and j + 4 also share a byte."""
    height, width = codes.shape
    halves, run = {4: (2, 4), 1: (1, 8)}.get(bits, (1, 4))
    if undo:
        return codes.view(height // 4, -1, 4, run, halves).permute(0, 2, 1, 4, 3).reshape(height, width)
    return codes.reshape(height // 4, 4, -1, halves, run).permute(0, 2, 1, 4, 3).reshape(height, width)
