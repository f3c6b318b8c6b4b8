"""GGUF's block types: those with a float per group, K-quants with one per block of groups, and four-bit floats."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from bitwright.codecs.codebooks import GgmlCodebook
from bitwright.codecs.codec import Codec, Tensors, Tuning
from bitwright.codecs.floats import encode_e2m1
from bitwright.codecs.microscaled import Nvfp4
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scalar import Mxfp4, Scalar
from bitwright.codecs.scheme import CODEBOOKS, MXFP4, NVFP4
from bitwright.solver.grid import Grid, QuantizedTensor, Storage, reciprocal

_HALF = torch.float16
_LEAST_TRIALS = 8  # of a K-quant, whose nearest integers are often not the best
_IQ4 = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))


def fits(kind: str, shape: tuple[int, ...]) -> bool:
    return shape[-1] % int(GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]][0]) == 0


def type_bytes(kind: str, parameters: int) -> int:
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind.upper()]]
    return int(parameters // block * size)


@dataclass(frozen=True)
class Ggml(Scalar):
    """Its one part is uint8 [..., rows, bytes per row]."""

    name: str = field(default="", kw_only=True)

    @property
    def block(self) -> int:
        return int(GGML_QUANT_SIZES[GGMLQuantizationType[self.name]][0])

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return type_bytes(self.name, math.prod(shape))

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        q = rounded.codes.reshape(-1, self.block)
        scales, biases = rounded.scales.reshape(len(q), -1), rounded.biases.reshape(len(q), -1)
        d, offset = (scales, biases) if rounded.outer is None else rounded.outer.reshape(len(q), 2).split(1, 1)
        i, j = (
            (values * reciprocal(unit)).round().to(torch.int8).view(torch.uint8)
            for values, unit in ((scales, d), (-biases, offset))
        )
        d, offset = (unit.half().contiguous().view(-1).view(torch.uint8).view(-1, 2) for unit in (d, offset))
        parts = _TYPES[self.name][1](_Fields(q, d, offset, i, j))
        return {"blocks": torch.cat(parts, 1).view(*rounded.codes.shape[:-1], -1)}


@dataclass(frozen=True)
class _KQuant(Ggml):
    """scale = d · i, with a float d for each block of groups, and i from `lowest` to `highest`.

    Without an anchor, bias = −d′ · j, with j in the same range.
    """

    lowest: int = 0
    highest: int = 63

    @property
    def unnested(self) -> Grid:
        return Grid(self.bits, self.group, torch.float32, self.levels, self.zero_point)

    def storage(self) -> Storage:
        return super().storage()._replace(lowest=self.lowest, highest=self.highest)

    def trials(self, count: int) -> Tensor:
        return super().trials(max(count, _LEAST_TRIALS))

    def units(self, scales: Tensor, biases: Tensor) -> Tensor:
        d = self._unit(scales)
        return torch.stack([d, self._unit(-biases) if self.zero_point is None else 0 * d], -1)

    @property
    def tuning(self) -> Tuning:
        return Tuning(self.block)

    def tuned(self, rounded: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        assert rounded.outer is not None
        outer = self._stored(rounded.outer * gains[..., None])
        ratios = (outer * reciprocal(rounded.outer)).repeat_interleave(self.block // self.group, -2)
        scales = rounded.scales * ratios[..., 0]
        biases = rounded.biases * ratios[..., 1] if self.zero_point is None else -self.zero_point * scales
        return replace(rounded, scales=scales, biases=biases, outer=outer)

    def _unit(self, values: Tensor) -> Tensor:
        """The float that takes each block's extreme to the far end of the integers."""
        blocks: Tensor = values.unflatten(-1, (-1, self.block // self.group))
        extreme = blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True))[..., 0]
        return self._stored(extreme / (self.lowest or self.highest))

    def _stored(self, units: Tensor) -> Tensor:
        """One bit of the float goes unused, so that d · i · level is exact in float32 however a decoder orders it."""
        return (self.store(units).half().view(torch.int16) & ~1).view(torch.float16).float()


class _Mxfp4(Mxfp4):
    def encode(self, rounded: QuantizedTensor) -> Tensors:
        return _four_bit_floats(rounded, self.exponents(rounded).view(-1, 1), self.group)


@dataclass(frozen=True)
class _Nvfp4(Nvfp4):
    """Without a scale for the whole matrix, which llama.cpp applies in only some architectures."""

    has_global_scale: bool = False

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        return _four_bit_floats(rounded, rounded.scales.to(self.dtype).view(torch.uint8).reshape(-1, 4), self.group)


def _four_bit_floats(rounded: QuantizedTensor, scales: Tensor, group: int) -> Tensors:
    nibbles = _planes(encode_e2m1(rounded.codes).reshape(len(scales), -1), 4, group // 2)
    return {"blocks": torch.cat([scales, nibbles], 1).view(*rounded.codes.shape[:-1], -1)}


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


def _trits(q: Tensor, count: int) -> Tensor:
    """`count` digits to a byte, the first highest, as a fraction of 256 that is rounded up."""
    numbers = (q.reshape(len(q), count, -1) * 3 ** torch.arange(4, 4 - count, -1)[:, None]).sum(1)
    return ((numbers * 256 + 242) // 243).to(torch.uint8)


_TERNARY = Ggml(2, 256, _HALF, zero_point=1, signed=False, size=3)
#: Per type: its grid, and the parts of a block in order.
_TYPES: dict[str, tuple[Ggml, Callable[[_Fields], list[Tensor]]]] = {
    "Q4_0": (Ggml(4, 32, _HALF, zero_point=8), lambda f: [f.d, _planes(f.q, 4, 16)]),
    "Q4_1": (Ggml(4, 32, _HALF), lambda f: [f.d, f.offset, _planes(f.q, 4, 16)]),
    "Q5_0": (Ggml(5, 32, _HALF, zero_point=16), lambda f: [f.d, _planes(f.q >> 4, 1, 1), _planes(f.q, 4, 16)]),
    "Q5_1": (Ggml(5, 32, _HALF), lambda f: [f.d, f.offset, _planes(f.q >> 4, 1, 1), _planes(f.q, 4, 16)]),
    # From −127 to 127: some kernels negate a code, which −128 would not survive.
    "Q8_0": (Ggml(8, 32, _HALF, zero_point=127, size=255), lambda f: [f.d, f.q - 127]),
    "IQ4_NL": (Ggml(4, 32, _HALF, _IQ4, zero_point=0), lambda f: [f.d, _planes(f.q, 4, 16)]),
    "Q1_0": (Ggml(1, 128, _HALF, (-1.0, 1.0), zero_point=0, signed=False), lambda f: [f.d, pack_bits(f.q, 1)]),
    "TQ2_0": (_TERNARY, lambda f: [_planes(f.q, 2, 32), f.d]),
    "TQ1_0": (_TERNARY, lambda f: [_trits(f.q[:, :160], 5), _trits(f.q[:, 160:240], 5), _trits(f.q[:, 240:], 4), f.d]),
    "Q2_K": (_KQuant(2, 16, _HALF, highest=15), lambda f: [f.i | (f.j << 4), _planes(f.q, 2, 32), f.d, f.offset]),
    "Q3_K": (
        _KQuant(3, 16, _HALF, lowest=-32, highest=31, zero_point=4),
        lambda f: [
            _planes(f.q >> 2, 1, 32),
            _planes(f.q, 2, 32),
            _planes(f.i + 32, 4, 8),
            _planes((f.i + 32) >> 4, 2, 4),
            f.d,
        ],
    ),
    "Q4_K": (_KQuant(4, 32, _HALF), lambda f: [f.d, f.offset, *_six_bit_pairs(f.i, f.j), _planes(f.q, 4, 32)]),
    "Q5_K": (
        _KQuant(5, 32, _HALF),
        lambda f: [f.d, f.offset, *_six_bit_pairs(f.i, f.j), _planes(f.q >> 4, 1, 32), _planes(f.q, 4, 32)],
    ),
    "Q6_K": (
        _KQuant(6, 16, _HALF, lowest=-128, highest=127, zero_point=32),
        lambda f: [_planes(f.q, 4, 64), _planes(f.q >> 4, 2, 32), f.i, f.d],
    ),
    "IQ4_XS": (
        _KQuant(4, 32, _HALF, _IQ4, lowest=-32, highest=31, zero_point=0),
        lambda f: [f.d, _planes((f.i + 32) >> 4, 2, 1), _planes(f.i + 32, 4, 1), _planes(f.q, 4, 16)],
    ),
}


@cache
def ggml_codec(name: str) -> Codec:
    if name in _TYPES:
        return replace(_TYPES[name][0], name=name)
    return GgmlCodebook(name) if name in CODEBOOKS else {MXFP4.name: _Mxfp4(), NVFP4.name: _Nvfp4()}[name]
