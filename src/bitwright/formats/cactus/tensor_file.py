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
#: The flag of an older layout, which is refused.
_LEGACY = 8


@dataclass(frozen=True)
class CactusCodec(Scalar):
    """Cactus's CQ: indices into a symmetric codebook, with a float16 norm for each group."""

    zero_point: int = 0
    interleaved: bool = False

    @classmethod
    def of(cls, layout: TensorFileLayout) -> "CactusCodec":
        """Return the codec for a CQ file of this layout."""
        levels = tuple(sorted(sign * level for level in _LEVELS[layout.bits] for sign in (-1.0, 1.0)))
        return cls(layout.bits, layout.group, torch.float16, levels, interleaved=bool(layout.flags & INTERLEAVED))

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        codes = rounded.codes
        norms = rounded.scales
        if self.interleaved:
            codes = _interleave(codes, self.bits)
            norms = norms.view(-1, 4, norms.shape[1]).mT
        return super().encode(replace(rounded, codes=codes, scales=norms))


def encode_file(layout: TensorFileLayout, metadata: list[Tensor], data: Tensor) -> Tensor:
    """Return the bytes of a whole file: its header, the `metadata` tensors one after another, and the data."""
    shape = layout.shape
    metadata_bytes = b"".join(raw_bytes(part.contiguous()) for part in metadata)
    groups_per_row = shape[-1] // layout.group if layout.group else 0
    dims = (*shape, 0, 0, 0)[:4]
    header = HEADER.pack(
        MAGIC,
        layout.flags,
        ALIGNMENT,
        len(shape),
        *dims,
        PRECISIONS.index(layout.precision),
        data.nbytes,
        len(metadata_bytes),
        layout.group,
        groups_per_row,
        shape[0],
    )
    start = header.ljust(DATA_START, b"\0") + metadata_bytes
    padded = torch.frombuffer(bytearray(start.ljust(aligned(len(start)), b"\0")), dtype=torch.uint8)
    return torch.cat([padded, data.contiguous().flatten().view(torch.uint8)])


def encode_cq(layout: TensorFileLayout, parts: Tensors, basis: Basis) -> Tensor:
    """Return the bytes of a CQ file. `basis.R` must be `hadamard` with signs on its rows, unless it is dense."""
    if layout.flags & DENSE_ROTATION:
        rotation = [basis.R.half()]
    else:
        left_signs = basis.R[:, 0].sign().to(torch.int8)
        right_signs = torch.ones_like(left_signs)
        permutation = torch.arange(layout.group, dtype=torch.int32)
        rotation = [left_signs, right_signs, permutation]
    s = basis.s.flatten().cpu()
    levels = torch.tensor(CactusCodec.of(layout).levels)
    metadata = [levels.half(), s.half(), (1 / s).half(), parts["scales"], *rotation]
    return encode_file(layout, metadata, parts["codes"])


def read_layout(start: bytes, size: int, name: str) -> TensorFileLayout:
    """Parse the header at the `start` of a file of `size` bytes, and refuse one whose sizes do not add up."""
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
    """Return some rows of the tensor that a file stands for.

    For CQ, each group of a row is norm · codebook[indices] · Rᵀ / s, with the rotation R and the input scales s.
    """
    layout = read_layout(content, len(content), name)
    raw = torch.frombuffer(bytearray(content), dtype=torch.uint8)
    position = DATA_START
    data = raw[len(raw) - layout.data_bytes :]

    def take(count: int, dtype: torch.dtype = torch.float16) -> Tensor:
        """Read the next values of the metadata."""
        nonlocal position
        position += count * dtype.itemsize
        return raw[position - count * dtype.itemsize : position].clone().view(dtype).float()

    if layout.precision.startswith("FP"):
        return data.view(torch.float16 if layout.bits == 16 else torch.float32).view(layout.shape)[rows]
    groups = math.prod(layout.shape) // layout.group
    if layout.precision == "INT8":
        return (data.view(torch.int8).view(groups, -1) * take(groups)[:, None]).view(layout.shape)[rows]

    height, width = layout.shape
    size = layout.group
    levels = take(1 << layout.bits)
    s = take(width)
    take(width)  # The reciprocals of s are not needed.
    norms = take(groups)
    if layout.flags & DENSE_ROTATION:
        R = take(size * size).view(size, size)
    else:
        left_signs = take(size, torch.int8)
        right_signs = take(size, torch.int8)
        permutation = take(size, torch.int32).long()
        R = left_signs[:, None] * (hadamard(size) * right_signs)[:, permutation.clamp(0, size - 1)]

    codes = unpack_bits(data[None], layout.bits).view(height, width)
    if layout.flags & INTERLEAVED:
        codes = _interleave(codes, layout.bits, undo=True)
        norms = norms.view(height // 4, -1, 4).mT
    norms = norms.reshape(height, -1)[rows]
    rotated = QuantizedTensor(codes[rows], norms, torch.zeros_like(norms), tuple(levels.tolist()))
    return Basis(s, R).backward(rotated.decode())


def _interleave(codes: Tensor, bits: int, *, undo: bool = False) -> Tensor:
    """Reorder codes [rows, columns] as the engine's kernels read them or, with `undo`, back again.

    Four rows are stored together, a few columns at a time. At 4 bits, columns j and j + 4 also share a byte.
    """
    height, width = codes.shape
    halves, columns = {4: (2, 4), 1: (1, 8)}.get(bits, (1, 4))
    if undo:
        return codes.view(height // 4, -1, 4, columns, halves).permute(0, 2, 1, 4, 3).reshape(height, width)
    return codes.reshape(height // 4, 4, -1, halves, columns).permute(0, 2, 1, 4, 3).reshape(height, width)
