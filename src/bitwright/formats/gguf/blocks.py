"""GGUF's block types: each one's grid, and its bytes."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from bitwright.codecs.packing import pack_bits
from bitwright.solver.affine import AffineGrid
from bitwright.solver.grid import Grid, Rounded, reciprocal
from bitwright.solver.nested import BLOCK, NestedGrid
from bitwright.solver.scaled import ScaledGrid

_HALF = torch.float16
_IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))


@dataclass(frozen=True)
class _Int8Grid(ScaledGrid):
    """From −127 to 127: some kernels negate a code, which −128 would not survive."""

    @property
    def top(self) -> int:
        return 254


@dataclass(frozen=True)
class _Fields:
    """Of each block: its codes, its floats as bytes, and its groups' integer scales and biases."""

    q: Tensor
    d: Tensor
    offset: Tensor
    i: Tensor
    j: Tensor


def _planes(fields: Tensor, bits: int, run: int) -> Tensor:
    """Pack so that a byte holds fields which lie `run` apart, the first lowest."""
    return pack_bits((fields & ((1 << bits) - 1)).view(len(fields), -1, 8 // bits, run).mT.flatten(1), bits)


def _six_bit_pairs(i: Tensor, j: Tensor) -> list[Tensor]:
    tops = [own[:, :4] | (own[:, 4:] >> 4 << 6) for own in (i, j)]
    return [*tops, (i[:, 4:] & 15) | (j[:, 4:] << 4)]


#: Per type: its grid, and the parts of a block in order.
_TYPES: dict[str, tuple[Grid, Callable[[_Fields], list[Tensor]]]] = {
    "Q4_0": (ScaledGrid(4, 32, _HALF, zero=8), lambda f: [f.d, _planes(f.q, 4, 16)]),
    "Q4_1": (AffineGrid(4, 32, _HALF), lambda f: [f.d, f.offset, _planes(f.q, 4, 16)]),
    "Q5_0": (ScaledGrid(5, 32, _HALF, zero=16), lambda f: [f.d, _planes(f.q >> 4, 1, 1), _planes(f.q, 4, 16)]),
    "Q5_1": (AffineGrid(5, 32, _HALF), lambda f: [f.d, f.offset, _planes(f.q >> 4, 1, 1), _planes(f.q, 4, 16)]),
    "Q8_0": (_Int8Grid(8, 32, _HALF, zero=127), lambda f: [f.d, f.q - 127]),
    "IQ4_NL": (ScaledGrid(4, 32, _HALF, _IQ4), lambda f: [f.d, _planes(f.q, 4, 16)]),
    "Q2_K": (NestedGrid(2, 16, _HALF, highest=15), lambda f: [f.i | (f.j << 4), _planes(f.q, 2, 32), f.d, f.offset]),
    "Q3_K": (
        NestedGrid(3, 16, _HALF, lowest=-32, highest=31, zero=4),
        lambda f: [
            _planes(f.q >> 2, 1, 32),
            _planes(f.q, 2, 32),
            _planes(f.i + 32, 4, 8),
            _planes((f.i + 32) >> 4, 2, 4),
            f.d,
        ],
    ),
    "Q4_K": (NestedGrid(4, 32, _HALF), lambda f: [f.d, f.offset, *_six_bit_pairs(f.i, f.j), _planes(f.q, 4, 32)]),
    "Q5_K": (
        NestedGrid(5, 32, _HALF),
        lambda f: [f.d, f.offset, *_six_bit_pairs(f.i, f.j), _planes(f.q >> 4, 1, 32), _planes(f.q, 4, 32)],
    ),
    "Q6_K": (
        NestedGrid(6, 16, _HALF, lowest=-128, highest=127, zero=32),
        lambda f: [_planes(f.q, 4, 64), _planes(f.q >> 4, 2, 32), f.i, f.d],
    ),
    "IQ4_XS": (
        NestedGrid(4, 32, _HALF, _IQ4, lowest=-32, highest=31, zero=0),
        lambda f: [f.d, _planes((f.i + 32) >> 4, 2, 1), _planes(f.i + 32, 4, 1), _planes(f.q, 4, 16)],
    ),
}


def grid_of(name: str) -> Grid:
    return _TYPES[name][0]


def pack_blocks(name: str, rounded: Rounded) -> Tensor:
    """uint8 [..., rows, bytes per row]."""
    grid, parts = _TYPES[name]
    q = rounded.codes.reshape(-1, grid.group if rounded.outer is None else BLOCK)
    scales, biases = (field.reshape(len(q), -1) for field in (rounded.scales, rounded.biases))
    d, offset = (scales, biases) if rounded.outer is None else rounded.outer.reshape(len(q), 2).split(1, 1)
    i, j = (
        (values * reciprocal(unit)).round().to(torch.int8).view(torch.uint8)
        for values, unit in ((scales, d), (-biases, offset))
    )
    floats = (unit.half().contiguous().view(-1).view(torch.uint8).view(-1, 2) for unit in (d, offset))
    return torch.cat(parts(_Fields(q, next(floats), next(floats), i, j)), 1).view(*rounded.codes.shape[:-1], -1)
