"""GGUF's codebook types, IQ1_S to IQ3_S. The codebooks themselves come from the `gguf` package."""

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
from bitwright.solver.grid import QuantizedTensor, reciprocal
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.kernels.vectors import RUN
from bitwright.solver.vectors import Codebook, solve_vectors

_BLOCK = 256
_OFFSET = 0.125


@dataclass(frozen=True)
class _Fields:
    """Of each block, as integers: its float's bits, its codewords' places, and its groups' s."""

    d: Tensor
    index: Tensor
    s: Tensor
    #: For each run: a bit for each negative column or, in a type with an offset, whether that is negative.
    signs: Tensor


def _joined(fields: Tensor, bits: int, count: int) -> Tensor:
    """Each `count` consecutive fields as one number, the first lowest."""
    return ((fields & ((1 << bits) - 1)).view(len(fields), -1, count) << bits * torch.arange(count)).sum(-1)


def _bytes(numbers: Tensor, size: int = 1) -> Tensor:
    return (numbers[..., None] >> 8 * torch.arange(size)).to(torch.uint8).flatten(1)


def _signs_and_scale(f: _Fields) -> Tensor:
    """Four bytes for each group. The eighth sign of a run follows from its parity."""
    return _joined(f.signs, 7, 4) | f.s << 28


def _iq2_xxs(f: _Fields) -> list[Tensor]:
    return [_bytes(f.d, 2), _bytes(torch.stack([_joined(f.index, 8, 4), _signs_and_scale(f)], -1), 4)]


def _iq2_xs(f: _Fields) -> list[Tensor]:
    return [_bytes(f.d, 2), _bytes(f.index | f.signs << 9, 2), _bytes(_joined(f.s, 4, 2))]


def _iq2_s(f: _Fields) -> list[Tensor]:
    return [_bytes(f.d, 2), *map(_bytes, (f.index, f.signs, _joined(f.index >> 8, 2, 4), _joined(f.s, 4, 2)))]


def _iq3_xxs(f: _Fields) -> list[Tensor]:
    return [_bytes(f.d, 2), _bytes(f.index), _bytes(_signs_and_scale(f), 4)]


def _iq3_s(f: _Fields) -> list[Tensor]:
    return [_bytes(f.d, 2), *map(_bytes, (f.index, _joined(f.index >> 8, 1, 8), f.signs, _joined(f.s, 4, 2)))]


def _iq1_s(f: _Fields) -> list[Tensor]:
    return [_bytes(f.d, 2), _bytes(f.index), _bytes(_joined(f.index >> 8, 3, 4) | f.s << 12 | f.signs[:, ::4] << 15, 2)]


def _iq1_m(f: _Fields) -> list[Tensor]:
    scales = _joined(f.s, 3, 4) | f.d >> 4 * torch.arange(4) << 12
    return [_bytes(f.index), _bytes(_joined(f.index >> 8 | f.signs << 3, 4, 2)), _bytes(scales, 2)]


_IQ1 = {"top": 7, "unit": 1.0, "headroom": 0.65, "signed": False, "offset": _OFFSET}
_IQ2, _IQ3 = {"top": 15, "unit": 1 / 8, "headroom": 1.03}, {"top": 15, "group": 32, "headroom": 1.12}
#: Per type: what its `Codebook` has beside the codewords, and the parts of a block in order.
TYPES: dict[str, tuple[dict[str, Any], Callable[[_Fields], list[Tensor]]]] = {
    "IQ1_S": ({"group": 32, "offset_columns": 32, **_IQ1}, _iq1_s),
    "IQ1_M": ({"group": 16, "offset_columns": RUN, **_IQ1}, _iq1_m),
    "IQ2_XXS": ({"group": 32, "even": True, **_IQ2}, _iq2_xxs),
    "IQ2_XS": ({"group": 16, "even": True, **_IQ2}, _iq2_xs),
    "IQ2_S": ({"group": 16, **_IQ2}, _iq2_s),
    "IQ3_XXS": ({"unit": 1 / 4, "even": True, **_IQ3}, _iq3_xxs),
    "IQ3_S": ({"unit": 1.0, **_IQ3}, _iq3_s),
}


class GgmlCodebook(Codec):
    """Its one part is uint8 [..., rows, bytes per row]."""

    vector_dim = RUN

    def __init__(self, name: str) -> None:
        self.name, self.group, self._type = name, TYPES[name][0]["group"], getattr(quants, name)

    @cached_property
    def book(self) -> Codebook:
        self._type.init_grid()
        return Codebook(torch.tensor(self._type.grid[0, 0]), block=_BLOCK, **TYPES[self.name][0])

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return int(math.prod(shape) // _BLOCK * self._type.type_size)

    def search(
        self, W: Tensor, outer: Tensor, metric: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        return solve_vectors(W, metric, self.book, descents)

    @property
    def tuning(self) -> Tuning:
        return Tuning(_BLOCK)

    def tuned(self, rounded: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        assert rounded.outer is not None
        largest, unit = torch.finfo(torch.float16).max, self.book.unit
        outer = (rounded.outer * gains / unit).clamp(0, largest).half().float() * unit
        ratios = (outer * reciprocal(rounded.outer)).repeat_interleave(_BLOCK // self.group, -1)
        return replace(rounded, scales=rounded.scales * ratios, outer=outer)

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        book, (count, length) = self.book, self.book.words.shape
        assert rounded.outer is not None
        codes, units = rounded.codes.reshape(-1, _BLOCK), rounded.outer.reshape(-1, 1)
        levels = torch.tensor(book.levels)
        words, negative = (levels.abs(), levels < 0) if book.signed else (levels.round(), levels < levels.round())
        digits, negative = (
            own.byte().numpy()[codes.numpy()] for own in (torch.bucketize(words, book.values), negative)
        )
        powers = (len(book.values) ** torch.arange(length)).short()
        numbers = (torch.from_numpy(digits).view(len(codes), -1, length) * powers).sum(-1, dtype=torch.int32)
        places = torch.zeros(len(book.values) ** length, dtype=torch.long)
        places[book.numbers(book.words)] = torch.arange(count)
        signs = pack_bits(torch.from_numpy(negative), 1).long()
        fields = _Fields(
            d=(units / book.unit).half().view(torch.int16).long(),
            index=places[numbers],
            s=(rounded.scales.reshape(len(codes), -1) * reciprocal(units) / 2).long(),
            signs=signs if book.signed else signs & 1,
        )
        return {"blocks": torch.cat(TYPES[self.name][1](fields), 1).view(*rounded.codes.shape[:-1], -1)}
