"""Symmetric matrices, of which only the lower triangle is computed and stored."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from bitwright.backend.device import Backend
from bitwright.backend.matmul import LARGEST_PACKED_CODE, ZERO_CODE, PackedCodes, has_integer_dot_product

#: Each strip's narrow operands are packed anew, so narrower strips than this are slow.
_MIN_NARROW_STRIP = 256
#: The products of a strip are summed in tiles of this many columns, which stay in a CPU's cache meanwhile.
_TILE = 2048
#: Torch's integer matmul gives wrong results where a side is 1, and gains nothing where one is short.
_LEAST_INTEGER_SIDE = 16
#: Without an integer dot product, integers gain nothing where either side is shorter than this.
_LEAST_PACKED_SIDE = 768
#: So many tokens are transposed at a time. All are padded to a multiple, as oneDNN compiles a kernel for each count.
_TRANSPOSED_TOKENS = 32
#: A triangle is unpacked this many rows at a time.
_PACKED_ROWS = 256


def add_gram(lower: Tensor, v: Tensor, backend: Backend, *, may_round: bool = False) -> None:
    """Add vᵀ v to `lower` [columns, columns] on and below its diagonal, for v [tokens, columns].

    With `may_round`, v is overwritten, and is multiplied in 8-bit integers if the precision allows that.
    """
    precision = backend.precision
    if may_round and precision.integers:
        if has_integer_dot_product() and len(v) >= _LEAST_INTEGER_SIDE and v.shape[1] % _LEAST_INTEGER_SIDE == 0:
            _add_integer_gram(lower, v)
            return
        if min(v.shape) >= _LEAST_PACKED_SIDE:
            _add_packed_gram(lower, v)
            return
    strip = backend.batches.strip if precision.exact else max(_MIN_NARROW_STRIP, backend.batches.strip)
    v = precision.operand(v)
    for start in range(0, v.shape[1], strip):
        end = start + strip
        precision.add_product(lower[start:end, :end], v[:, start:end].T, v[:, :end])


def _add_integer_gram(lower: Tensor, v: Tensor) -> None:
    """Add vᵀ v as S Qᵀ Q S, where Q holds v in 8 bits and S a scale for each column."""
    Q, scales = _rounded_columns(v, 127)
    tiles = [(first, Q[:, first : first + _TILE].contiguous()) for first in range(0, Q.shape[1], _TILE)]
    for start in range(0, Q.shape[1], _MIN_NARROW_STRIP):
        rows = slice(start, start + _MIN_NARROW_STRIP)
        left = Q[:, rows].contiguous().T
        for first, tile in tiles[: start // _TILE + 1]:
            right = tile[:, : rows.stop - first].contiguous()
            columns = slice(first, first + right.shape[1])
            product = torch._int_mm(left, right).float().mul_(scales[columns])
            lower[rows, columns].addcmul_(product, scales[rows, None])


def _add_packed_gram(lower: Tensor, v: Tensor) -> None:
    """Add the same sum with Q in 7 bits, on a processor without an integer dot product. Q must be transposed for it."""
    Q, scales = _rounded_columns(v, LARGEST_PACKED_CODE)
    signed = Q.new_zeros(Q.shape[1], -(-len(Q) // _TRANSPOSED_TOKENS) * _TRANSPOSED_TOKENS)
    for tokens, out in zip(Q.split(_TRANSPOSED_TOKENS), signed.split(_TRANSPOSED_TOKENS, 1), strict=True):
        out[:, : len(tokens)] = tokens.T
    unsigned = signed.view(torch.uint8) + ZERO_CODE
    for start in range(0, len(signed), _MIN_NARROW_STRIP):
        strip = slice(start, start + _MIN_NARROW_STRIP)
        product = PackedCodes(signed[strip], scales[strip]).linear(unsigned[start:])
        lower[start:, strip].addcmul_(product, scales[start:, None])


def _rounded_columns(v: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Return v [tokens, columns] as int8 codes of at most this size, and each column's scale. It overwrites v."""
    scales = torch.maximum(v.amax(0), -v.amin(0)).clamp_min_(1e-30).div_(largest)
    return v.mul_(1 / scales).round_().to(torch.int8), scales


def pack_triangle(square: Tensor) -> Tensor:
    """Return the lower triangle of a matrix [n, n] as a new vector [n (n + 1) / 2], row after row."""
    size = len(square)
    if not square.is_cpu:
        return square.flatten().index_select(0, _places_in_square(size, square.device))
    packed = square.new_empty(size * (size + 1) // 2)
    rows = square.numpy()
    if size:
        np.concatenate([rows[row, : row + 1] for row in range(size)], out=packed.numpy())
    return packed


def stacked(tensors: list[Tensor]) -> Tensor:
    """Stack tensors along a new first axis. A lone triangle is large, and is not copied."""
    return tensors[0][None] if len(tensors) == 1 else torch.stack(tensors)


def unpack_triangles(packed: Tensor) -> Tensor:
    """Return the symmetric matrices [matrices, n, n] whose lower triangles are the rows of `packed`."""
    size = int((2 * packed.shape[1]) ** 0.5)
    packed = packed.contiguous()
    squares = packed.new_empty(len(packed), size, size)
    starts = torch.arange(size, device=packed.device).cumsum(0)
    for first in range(0, size, _PACKED_ROWS):
        stop = min(size, first + _PACKED_ROWS)
        # Each row is copied with what follows it in the triangle, which the mirror image then overwrites.
        for triangle, square in zip(packed, squares, strict=True):
            square[first:stop, :stop] = triangle.unfold(0, stop, 1)[starts[first:stop]]
        corner = squares[:, first:stop, first:stop]
        corner.copy_(corner.tril() + corner.tril(-1).mT)
        squares[:, :first, first:stop] = squares[:, first:stop, :first].mT
    return squares


@lru_cache(maxsize=4)
def _places_in_square(size: int, device: torch.device) -> Tensor:
    """Return where each element of the packed triangle lies in the flattened square."""
    index = torch.arange(size, dtype=torch.int32 if size < 2**15 else torch.int64, device=device)
    # This is each row's place in the square, less its place in the triangle.
    offsets = index * size - index * (index + 1) // 2
    places = offsets.repeat_interleave(index + 1, output_size=size * (size + 1) // 2)
    return places.add_(torch.arange(len(places), dtype=places.dtype, device=device))
