"""GGUF's scalar types: those with a float scale for each group, the K-quants, and the four-bit floats.

GGUF stores each row as a run of blocks of a fixed size. A simple type's block is one group, and a K-quant's is a
super-block of 256 columns. Every type here encodes to one tensor, "blocks", which is uint8 [..., rows, bytes per row].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import Tensor

from bitwright.codecs.codebooks import GgmlCodebook
from bitwright.codecs.codec import Codec, Tensors, Tuning
from bitwright.codecs.floats import encode_e2m1, encode_e8m0
from bitwright.codecs.ggml_types import GGML_TYPES
from bitwright.codecs.microscaled import Nvfp4
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scalar import Mxfp4, Scalar
from bitwright.codecs.scheme import CODEBOOKS, MXFP4, NVFP4
from bitwright.recipe import current_recipe
from bitwright.solver.grid import Grid, QuantizedTensor, ScaleFormat, reciprocal

_HALF = torch.float16
_IQ4_LEVELS = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))


@cache
def ggml_codec(name: str) -> Codec:
    """Return the codec of a GGUF type, by the name of its scheme."""
    if name in _TYPES:
        grid, _ = _TYPES[name]
        return replace(grid, name=name)
    if name in CODEBOOKS:
        return GgmlCodebook(name)
    return {MXFP4.name: _Mxfp4(), NVFP4.name: _Nvfp4()}[name]


def fits(kind: str, shape: tuple[int, ...]) -> bool:
    """Return whether a row of this shape is a whole number of a GGUF type's blocks."""
    columns, _ = _block_size(kind)
    return shape[-1] % columns == 0


def type_bytes(kind: str, parameters: int) -> int:
    """Return the size of this many weights in a GGUF type."""
    columns, nbytes = _block_size(kind)
    return int(parameters // columns * nbytes)


def _block_size(kind: str) -> tuple[int, int]:
    """Return the columns and the bytes of one block of a GGUF type."""
    _, columns, nbytes = GGML_TYPES[kind.upper()]
    return columns, nbytes


@dataclass(frozen=True)
class _Blocks:
    """The fields of a tensor's blocks, before they are packed. Each is uint8 [blocks, any]."""

    #: The codes.
    q: Tensor
    #: The two bytes of the block's float16 scale.
    d: Tensor
    #: The two bytes of its other float16: the bias of a simple type, or the d′ of a K-quant.
    m: Tensor
    #: A K-quant's integers for each group: scale = d · i, and bias = −d′ · j.
    i: Tensor
    j: Tensor


@dataclass(frozen=True)
class Ggml(Scalar):
    """A GGUF type with a float16 scale, and perhaps a bias, for each group. `_TYPES` has its layout."""

    name: str = field(default="", kw_only=True)

    @property
    def block(self) -> int:
        """The columns in one of GGUF's blocks."""
        columns, _ = _block_size(self.name)
        return columns

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return type_bytes(self.name, math.prod(shape))

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        q = quantized.codes.reshape(-1, self.block)
        scales = quantized.scales.reshape(len(q), -1)
        biases = quantized.biases.reshape(len(q), -1)
        if quantized.outer is None:
            d = scales
            m = biases
        else:
            d, m = quantized.outer.reshape(len(q), 2).split(1, 1)
        blocks = _Blocks(q, _half_bytes(d), _half_bytes(m), i=_multiples(scales, d), j=_multiples(-biases, m))
        _, layout = _TYPES[self.name]
        return _as_rows(layout(blocks), quantized)


@dataclass(frozen=True)
class _KQuant(Ggml):
    """A type with scale = d · i, for a float16 d per super-block and an integer i per group.

    Without a zero point it also has bias = −d′ · j, likewise. `QuantizedTensor.outer` holds d and d′.
    """

    #: The range of i and of j.
    lowest: int = 0
    highest: int = 63

    @property
    def float_grid(self) -> Grid:
        return Grid(self.bits, self.group, torch.float32, self.levels, self.zero_point)

    def scale_format(self) -> ScaleFormat:
        return super().scale_format()._replace(lowest=self.lowest, highest=self.highest)

    def trials(self, count: int) -> Tensor:
        """Try some grids at any effort, since the nearest integers i and j are often not the best."""
        return super().trials(max(count, current_recipe().min_k_quant_trials))

    def super_scales(self, scales: Tensor, biases: Tensor) -> Tensor:
        d = self._super_scale(scales)
        d_bias = self._super_scale(-biases) if self.zero_point is None else 0 * d
        return torch.stack([d, d_bias], -1)

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.block)

    def tuned(self, quantized: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        assert quantized.outer is not None
        outer = self._nearest_super_scales(quantized.outer * gains[..., None])
        ratios = (outer * reciprocal(quantized.outer)).repeat_interleave(self.block // self.group, -2)
        scales = quantized.scales * ratios[..., 0]
        biases = quantized.biases * ratios[..., 1] if self.zero_point is None else -self.zero_point * scales
        return replace(quantized, scales=scales, biases=biases, outer=outer)

    def _super_scale(self, values: Tensor) -> Tensor:
        """Return the float that takes each super-block's extreme value to the far end of the integers."""
        blocks: Tensor = values.unflatten(-1, (-1, self.block // self.group))
        extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))[..., 0]
        return self._nearest_super_scales(extreme / (self.lowest or self.highest))

    def _nearest_super_scales(self, values: Tensor) -> Tensor:
        """Round to float16 and clear its last bit, so that d · i · level is exact in float32 in any order."""
        bits = self.nearest_scales(values).half().view(torch.int16)
        return (bits & ~1).view(torch.float16).float()


class _Mxfp4(Mxfp4):
    def encode(self, quantized: QuantizedTensor) -> Tensors:
        return _pack_four_bit_floats(quantized, encode_e8m0(quantized.scales).view(-1, 1), self.group)


@dataclass(frozen=True)
class _Nvfp4(Nvfp4):
    """NVFP4 without a global scale, which llama.cpp applies in only some architectures. A block has four groups."""

    has_global_scale: bool = False

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        scale_bytes = quantized.scales.to(self.dtype).view(torch.uint8).reshape(-1, 4)
        return _pack_four_bit_floats(quantized, scale_bytes, self.group)


# Packing


def _half_bytes(values: Tensor) -> Tensor:
    return values.half().contiguous().view(-1).view(torch.uint8).view(-1, 2)


def _multiples(values: Tensor, unit: Tensor) -> Tensor:
    """Return the whole numbers values / unit, each as the byte of an int8."""
    return (values * reciprocal(unit)).round().to(torch.int8).view(torch.uint8)


def _as_rows(parts: list[Tensor], quantized: QuantizedTensor) -> Tensors:
    """Join the parts [blocks, bytes] of each block, and then the blocks of each row."""
    return {"blocks": torch.cat(parts, 1).view(*quantized.codes.shape[:-1], -1)}


def _pack_four_bit_floats(quantized: QuantizedTensor, scale_bytes: Tensor, group: int) -> Tensors:
    nibbles = encode_e2m1(quantized.codes).reshape(len(scale_bytes), -1)
    return _as_rows([scale_bytes, _pack(nibbles, bits=4, stride=group // 2)], quantized)


def _pack(values: Tensor, bits: int, stride: int) -> Tensor:
    """Pack the low `bits` of each value, so that a byte holds values that lie `stride` apart, the first lowest."""
    low_bits = values & ((1 << bits) - 1)
    interleaved = low_bits.view(len(values), -1, 8 // bits, stride).mT.flatten(1)
    del low_bits  # It is as large as the codes.
    return pack_bits(interleaved, bits)


def _pack_six_bit_scales(i: Tensor, j: Tensor) -> list[Tensor]:
    """Pack eight six-bit i and j into twelve bytes.

    The first four of each have a byte, whose top two bits are those of the last four. The rest of those share bytes.
    """
    first_i = i[:, :4] | (i[:, 4:] >> 4 << 6)
    first_j = j[:, :4] | (j[:, 4:] >> 4 << 6)
    return [first_i, first_j, (i[:, 4:] & 15) | (j[:, 4:] << 4)]


def _pack_trits(q: Tensor, count: int) -> Tensor:
    """Pack `count` base-3 digits into each byte, the first highest, as a fraction of 256 that is rounded up."""
    place_values = 3 ** torch.arange(4, 4 - count, -1)[:, None]
    numbers = (q.reshape(len(q), count, -1) * place_values).sum(1)
    return ((numbers * 256 + 242) // 243).to(torch.uint8)


# The layout of each type: the parts of a block, in the order in which they are stored.


def _q4_0(b: _Blocks) -> list[Tensor]:
    return [b.d, _pack(b.q, 4, stride=16)]


def _q4_1(b: _Blocks) -> list[Tensor]:
    return [b.d, b.m, _pack(b.q, 4, stride=16)]


def _q5_0(b: _Blocks) -> list[Tensor]:
    return [b.d, _pack(b.q >> 4, 1, stride=1), _pack(b.q, 4, stride=16)]


def _q5_1(b: _Blocks) -> list[Tensor]:
    return [b.d, b.m, _pack(b.q >> 4, 1, stride=1), _pack(b.q, 4, stride=16)]


def _q8_0(b: _Blocks) -> list[Tensor]:
    return [b.d, b.q - 127]


def _q1_0(b: _Blocks) -> list[Tensor]:
    return [b.d, pack_bits(b.q, 1)]


def _q2_0(b: _Blocks) -> list[Tensor]:
    return [b.d, pack_bits(b.q, 2)]


def _tq2_0(b: _Blocks) -> list[Tensor]:
    return [_pack(b.q, 2, stride=32), b.d]


def _tq1_0(b: _Blocks) -> list[Tensor]:
    return [_pack_trits(b.q[:, :160], 5), _pack_trits(b.q[:, 160:240], 5), _pack_trits(b.q[:, 240:], 4), b.d]


def _q2_k(b: _Blocks) -> list[Tensor]:
    return [b.i | (b.j << 4), _pack(b.q, 2, stride=32), b.d, b.m]


def _q3_k(b: _Blocks) -> list[Tensor]:
    scales = b.i + 32
    codes = [_pack(b.q >> 2, 1, stride=32), _pack(b.q, 2, stride=32)]
    return [*codes, _pack(scales, 4, stride=8), _pack(scales >> 4, 2, stride=4), b.d]


def _q4_k(b: _Blocks) -> list[Tensor]:
    return [b.d, b.m, *_pack_six_bit_scales(b.i, b.j), _pack(b.q, 4, stride=32)]


def _q5_k(b: _Blocks) -> list[Tensor]:
    return [b.d, b.m, *_pack_six_bit_scales(b.i, b.j), _pack(b.q >> 4, 1, stride=32), _pack(b.q, 4, stride=32)]


def _q6_k(b: _Blocks) -> list[Tensor]:
    return [_pack(b.q, 4, stride=64), _pack(b.q >> 4, 2, stride=32), b.i, b.d]


def _iq4_xs(b: _Blocks) -> list[Tensor]:
    scales = b.i + 32
    return [b.d, _pack(scales >> 4, 2, stride=1), _pack(scales, 4, stride=1), _pack(b.q, 4, stride=16)]


_TERNARY = Ggml(2, 256, _HALF, zero_point=1, signed=False, size=3)
#: The grid and the layout of each type. A grid begins with its bits, its group, and the dtype of its floats.
_TYPES: dict[str, tuple[Ggml, Callable[[_Blocks], list[Tensor]]]] = {
    "Q4_0": (Ggml(4, 32, _HALF, zero_point=8), _q4_0),
    "Q4_1": (Ggml(4, 32, _HALF), _q4_1),
    "Q5_0": (Ggml(5, 32, _HALF, zero_point=16), _q5_0),
    "Q5_1": (Ggml(5, 32, _HALF), _q5_1),
    # Its integers go from −127 to 127, since some kernels negate a code, which −128 would not survive.
    "Q8_0": (Ggml(8, 32, _HALF, zero_point=127, size=255), _q8_0),
    "IQ4_NL": (Ggml(4, 32, _HALF, _IQ4_LEVELS, zero_point=0), _q4_0),
    "Q1_0": (Ggml(1, 128, _HALF, (-1.0, 1.0), zero_point=0, signed=False), _q1_0),
    "Q2_0": (Ggml(2, 64, _HALF, zero_point=1), _q2_0),
    "TQ2_0": (_TERNARY, _tq2_0),
    "TQ1_0": (_TERNARY, _tq1_0),
    "Q2_K": (_KQuant(2, 16, _HALF, highest=15), _q2_k),
    "Q3_K": (_KQuant(3, 16, _HALF, lowest=-32, highest=31, zero_point=4), _q3_k),
    "Q4_K": (_KQuant(4, 32, _HALF), _q4_k),
    "Q5_K": (_KQuant(5, 32, _HALF), _q5_k),
    "Q6_K": (_KQuant(6, 16, _HALF, lowest=-128, highest=127, zero_point=32), _q6_k),
    "IQ4_XS": (_KQuant(4, 32, _HALF, _IQ4_LEVELS, lowest=-32, highest=31, zero_point=0), _iq4_xs),
}
