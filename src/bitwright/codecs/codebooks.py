"""GGUF's codebook types, IQ1_S to IQ3_S. The codewords themselves come from the `gguf` package.

Each type encodes to one tensor, "blocks", which is uint8 [..., rows, bytes per row].
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from gguf import quants
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors, Tuning
from bitwright.codecs.packing import pack_bits
from bitwright.solver.codebook import Codebook, gptq_codebook
from bitwright.solver.grid import QuantizedTensor, reciprocal
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.kernels.codebook import VECTOR_DIM

_SUPER_BLOCK = 256


class GgmlCodebook(Codec):
    """One of GGUF's codebook types. `QuantizedTensor.outer` holds d · unit for each super-block."""

    vector_dim = VECTOR_DIM

    def __init__(self, name: str) -> None:
        settings, _ = _TYPES[name]
        self.name = name
        self.group = settings["group"]
        self._gguf_type = getattr(quants, name)

    @cached_property
    def book(self) -> Codebook:
        """The type's codebook, which is built when it is first used."""
        settings, _ = _TYPES[self.name]
        self._gguf_type.init_grid()
        return Codebook(torch.tensor(self._gguf_type.grid[0, 0]), super_block=_SUPER_BLOCK, **settings)

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return int(math.prod(shape) // _SUPER_BLOCK * self._gguf_type.type_size)

    def search(
        self, W: Tensor, outer: Tensor, ldl: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        return gptq_codebook(W, ldl, self.book, descents)

    @property
    def tuning(self) -> Tuning:
        return Tuning(_SUPER_BLOCK)

    def tuned(self, quantized: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        assert quantized.outer is not None
        d = (quantized.outer * gains / self.book.unit).clamp(0, torch.finfo(torch.float16).max)
        outer = d.half().float() * self.book.unit
        ratios = (outer * reciprocal(quantized.outer)).repeat_interleave(_SUPER_BLOCK // self.group, -1)
        return replace(quantized, scales=quantized.scales * ratios, outer=outer)

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        assert quantized.outer is not None
        codes = quantized.codes.reshape(-1, _SUPER_BLOCK)
        super_scales = quantized.outer.reshape(-1, 1)
        odd_multiples = quantized.scales.reshape(len(codes), -1) * reciprocal(super_scales)  # These are 2s + 1.
        blocks = _Blocks(
            d=(super_scales / self.book.unit).half().view(torch.int16).long(),
            index=_codeword_indices(self.book, codes),
            s=(odd_multiples / 2).long(),
            signs=_sign_bits(self.book, codes),
        )
        _, layout = _TYPES[self.name]
        return {"blocks": torch.cat(layout(blocks), 1).view(*quantized.codes.shape[:-1], -1)}


def _codeword_indices(book: Codebook, codes: Tensor) -> Tensor:
    """Return the index of each codeword [blocks, codewords], given the code of each weight [blocks, columns]."""
    count, length = book.codewords.shape
    levels = torch.tensor(book.levels)
    values = levels.abs() if book.signed else levels.round()  # This takes away the sign, or the delta.
    digits = _look_up(torch.bucketize(values, book.alphabet), codes)
    place_values = (len(book.alphabet) ** torch.arange(length)).short()
    numbers = (digits.view(len(codes), -1, length) * place_values).sum(-1, dtype=torch.int32)

    index_of_number = torch.zeros(len(book.alphabet) ** length, dtype=torch.long)
    index_of_number[book.as_numbers(book.codewords)] = torch.arange(count)
    return index_of_number[numbers]


def _sign_bits(book: Codebook, codes: Tensor) -> Tensor:
    """Return `_Blocks.signs`, given the code of each weight [blocks, columns]."""
    levels = torch.tensor(book.levels)
    is_negative = levels < 0 if book.signed else levels < levels.round()
    bits = pack_bits(_look_up(is_negative, codes), 1).long()
    return bits if book.signed else bits & 1


def _look_up(table: Tensor, codes: Tensor) -> Tensor:
    """Return table[codes] as uint8. NumPy takes uint8 indices as they are, where torch would need wider ones."""
    return torch.from_numpy(table.byte().numpy()[codes.numpy()])


@dataclass(frozen=True)
class _Blocks:
    """The fields of a tensor's super-blocks, before they are packed. Each is int64 [blocks, any]."""

    #: The bits of the float16 scale.
    d: Tensor
    #: The index of each codeword.
    index: Tensor
    #: The scale code of each group.
    s: Tensor
    #: For each vector, a bit for each negative weight. In a type with a delta, 1 if the delta is negative.
    signs: Tensor


def _join_bits(values: Tensor, bits: int, count: int) -> Tensor:
    """Join the low `bits` of each `count` consecutive values into one number, the first lowest."""
    low_bits = (values & ((1 << bits) - 1)).view(len(values), -1, count)
    return (low_bits << bits * torch.arange(count)).sum(-1)


def _bytes(numbers: Tensor, size: int = 1) -> Tensor:
    """Return the low `size` bytes of each number, little-endian."""
    return (numbers[..., None] >> 8 * torch.arange(size)).to(torch.uint8).flatten(1)


def _signs_and_scale(b: _Blocks) -> Tensor:
    """Return 32 bits for each group: seven signs for each vector, and s. The eighth sign follows from the parity."""
    return _join_bits(b.signs, 7, count=4) | b.s << 28


# The layout of each type: the parts of a super-block, in the order in which they are stored.


def _iq2_xxs(b: _Blocks) -> list[Tensor]:
    groups = torch.stack([_join_bits(b.index, 8, count=4), _signs_and_scale(b)], -1)
    return [_bytes(b.d, 2), _bytes(groups, 4)]


def _iq2_xs(b: _Blocks) -> list[Tensor]:
    return [_bytes(b.d, 2), _bytes(b.index | b.signs << 9, 2), _bytes(_join_bits(b.s, 4, count=2))]


def _iq2_s(b: _Blocks) -> list[Tensor]:
    high_index = _join_bits(b.index >> 8, 2, count=4)
    scales = _join_bits(b.s, 4, count=2)
    return [_bytes(b.d, 2), _bytes(b.index), _bytes(b.signs), _bytes(high_index), _bytes(scales)]


def _iq3_xxs(b: _Blocks) -> list[Tensor]:
    return [_bytes(b.d, 2), _bytes(b.index), _bytes(_signs_and_scale(b), 4)]


def _iq3_s(b: _Blocks) -> list[Tensor]:
    high_index = _join_bits(b.index >> 8, 1, count=8)
    scales = _join_bits(b.s, 4, count=2)
    return [_bytes(b.d, 2), _bytes(b.index), _bytes(high_index), _bytes(b.signs), _bytes(scales)]


def _iq1_s(b: _Blocks) -> list[Tensor]:
    high_index = _join_bits(b.index >> 8, 3, count=4)
    delta_sign = b.signs[:, ::4]  # The four vectors of a group share it.
    return [_bytes(b.d, 2), _bytes(b.index), _bytes(high_index | b.s << 12 | delta_sign << 15, 2)]


def _iq1_m(b: _Blocks) -> list[Tensor]:
    high_index_and_sign = _join_bits(b.index >> 8 | b.signs << 3, 4, count=2)
    d_nibbles = b.d >> 4 * torch.arange(4)  # The float has no field, but takes the top nibbles of the four scale words.
    scales = _join_bits(b.s, 3, count=4) | d_nibbles << 12
    return [_bytes(b.index), _bytes(high_index_and_sign), _bytes(scales, 2)]


_IQ1 = {"max_scale_code": 7, "unit": 1.0, "headroom": 0.65, "signed": False, "delta": 0.125}
_IQ2 = {"max_scale_code": 15, "unit": 1 / 8, "headroom": 1.03}
_IQ3 = {"max_scale_code": 15, "group": 32, "headroom": 1.12}
#: The settings of each type's `Codebook`, and its layout.
_TYPES: dict[str, tuple[dict[str, Any], Callable[[_Blocks], list[Tensor]]]] = {
    "IQ1_S": ({"group": 32, "delta_columns": 32, **_IQ1}, _iq1_s),
    "IQ1_M": ({"group": 16, "delta_columns": VECTOR_DIM, **_IQ1}, _iq1_m),
    "IQ2_XXS": ({"group": 32, "even_signs": True, **_IQ2}, _iq2_xxs),
    "IQ2_XS": ({"group": 16, "even_signs": True, **_IQ2}, _iq2_xs),
    "IQ2_S": ({"group": 16, **_IQ2}, _iq2_s),
    "IQ3_XXS": ({"unit": 1 / 4, "even_signs": True, **_IQ3}, _iq3_xxs),
    "IQ3_S": ({"unit": 1.0, **_IQ3}, _iq3_s),
}
