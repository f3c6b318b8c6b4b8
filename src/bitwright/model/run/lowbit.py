"""Matrices that are held otherwise than as float32 parameters, and a way to run a model's own code on them."""

import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bitwright.backend.matmul import LARGEST_PACKED_CODE, ZERO_CODE, PackedCodes
from bitwright.backend.precision import Precision
from bitwright.model.graph.provenance import leaves, mapped
from bitwright.solver.basis import hadamard

GROUP = 32

_PIECE_ELEMENTS = 1 << 20  # So many are decoded at a time on a CPU, so that they stay in its cache.
_CACHED_ELEMENTS = 1 << 17
#: Fewer tokens do not repay the rounding of a matrix to integers.
_LEAST_INTEGER_TOKENS = 2048
_TALL = 1 << 14
_NESTED = {list, tuple}
_PADDING = 8  # Tokens are padded to a multiple of this, since oneDNN compiles a kernel for every number of them.

_last_inputs = threading.local()


class LowBitMatrix(ABC):
    """A matrix W [rows, columns] that is held in some form of its own."""

    shape: tuple[int, ...]

    @abstractmethod
    def rows(self, which: slice | Tensor) -> Tensor:
        """Return some rows in float32, on the device."""

    def linear(self, x: Tensor) -> Tensor:
        """Return x Wᵀ for x [..., columns], decoding W a piece at a time."""
        step = max(1, _PIECE_ELEMENTS * (1 if x.is_cpu else 64) // self.shape[1])
        flat = x.flatten(0, -2)
        products = [flat @ self.rows(slice(first, first + step)).T for first in range(0, self.shape[0], step)]
        product = torch.cat(products, -1) if len(products) > 1 else products[0]
        return product.view(*x.shape[:-1], self.shape[0])

    def each(self, x: Tensor) -> Tensor:
        """Return `linear` for x [matrices, tokens, columns], where W is so many matrices one above the other."""
        return x @ self.rows(slice(None)).view(len(x), -1, x.shape[-1]).mT


class Floats(LowBitMatrix):
    """A float matrix that is multiplied in a given precision."""

    def __init__(self, matrix: Tensor, precision: Precision) -> None:
        self.shape = matrix.shape
        self._matrix = matrix
        self._precision = precision

    def rows(self, which: slice | Tensor) -> Tensor:
        return self._matrix[which].float()

    def linear(self, x: Tensor) -> Tensor:
        """Return x Wᵀ. On a CPU, a matrix as tall as a head is multiplied faster in pieces."""
        tall = x.is_cpu and self._precision.exact and self.shape[0] > _TALL
        return super().linear(x) if tall else self._precision.linear(x, self._matrix)

    def each(self, x: Tensor) -> Tensor:
        return self._precision.matmul(x, self._matrix.unflatten(0, (len(x), -1)).mT)


class Codes(LowBitMatrix):
    """A matrix rounded to nearest at 8 or 4 bits in groups, kept at `place`, and decoded on `device` for each use."""

    def __init__(self, pieces: Iterable[Tensor], bits: int, place: torch.device, device: torch.device) -> None:
        self._bits = bits
        self._device = device
        #: The codes, the scales and the biases, each [rows, groups, ...].
        self._stored = [torch.cat(field).to(place) for field in zip(*map(self._encode, pieces), strict=True)]
        rows, groups = self._stored[0].shape[:2]
        self.shape = rows, GROUP * groups

    def rows(self, which: slice | Tensor) -> Tensor:
        if not isinstance(which, slice):
            which = which.to(self._stored[0].device)
        codes, scales, biases = (field[which].to(self._device) for field in self._stored)
        if self._bits != 8:
            codes = torch.cat([codes & 15, codes >> 4], -1)
        return codes.float().mul_(scales.float()).add_(biases.float()).flatten(-2)

    def _encode(self, piece: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        groups = piece.float().unflatten(1, (-1, GROUP))
        maxq = (1 << self._bits) - 1
        biases = groups.amin(-1, keepdim=True).bfloat16()
        scales = ((groups.amax(-1, keepdim=True) - biases) / maxq).bfloat16()
        codes = (groups - biases).div_(scales.float().clamp_min(1e-30)).round_().clamp_(0, maxq).to(torch.uint8)
        if self._bits != 8:
            codes = codes[..., : GROUP // 2] | codes[..., GROUP // 2 :] << 4
        return codes, scales, biases


class Integers(LowBitMatrix):
    """A matrix for oneDNN's integer matmul, which an x86 processor runs at two to four times the rate of float32.

    Weights have 7 bits and a scale for each row. Inputs have 8 and a scale for each token. A few channels would set
    that scale, so both are first rotated in groups.
    """

    def __init__(self, pieces: Iterable[Tensor], lookups: LowBitMatrix | None = None) -> None:
        codes, scales = (torch.cat(field) for field in zip(*map(self._encode, pieces), strict=True))
        self.shape = codes.shape
        self._lookups = lookups
        self._packed = PackedCodes(codes, scales)

    def rows(self, which: slice | Tensor) -> Tensor:
        return self._lookups.rows(which) if self._lookups else _rotated(self._packed.rows(which))

    def linear(self, x: Tensor) -> Tensor:
        codes, steps = _rounded_inputs(x)
        return self._product(codes, 0, len(steps)).mul_(steps).view(*x.shape[:-1], -1)

    @staticmethod
    def grouped(matrices: Sequence["Integers"], x: Tensor, counts: Sequence[int]) -> Tensor:
        """Return `linear` for x [tokens, columns], of which each matrix in turn takes its count of tokens."""
        codes, steps = _rounded_inputs(x)
        firsts = accumulate(counts, initial=0)
        each = zip(matrices, firsts, counts, strict=False)
        return torch.cat([matrix._product(codes, first, count) for matrix, first, count in each if count]).mul_(steps)

    def _product(self, codes: Tensor, first: int, count: int) -> Tensor:
        """Multiply so many rows of `codes`, which goes on for at least `_PADDING` rows beyond them."""
        padded = codes[first : first + -(-count // _PADDING) * _PADDING]
        return self._packed.linear(padded)[:count]

    @staticmethod
    def _encode(piece: Tensor) -> tuple[Tensor, Tensor]:
        rotated = _rotated(piece.float())
        scales = rotated.abs().amax(1).clamp_min_(1e-30) / LARGEST_PACKED_CODE
        return rotated.div_(scales[:, None]).round_().to(torch.int8), scales


def _rounded_inputs(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x [..., columns] rotated and rounded: uint8 codes around 128 for padded tokens, and each token's step.

    Queries, keys and values read the same tensor one after another, so the last result is kept while x is unchanged.
    """
    source, version, rounded = getattr(_last_inputs, "kept", (lambda: None, 0, None))
    if rounded and source() is x and version == x._version:
        return rounded  # type: ignore[no-any-return]
    flat = x.flatten(0, -2)
    codes = flat.new_empty(len(flat) + _PADDING, flat.shape[1], dtype=torch.uint8)
    steps = flat.new_empty(len(flat), 1)
    step = max(1, _CACHED_ELEMENTS * torch.get_num_threads() // flat.shape[1])
    for first in range(0, len(flat), step):
        rows = slice(first, min(len(flat), first + step))
        rotated = _rotated(flat[rows])
        steps[rows] = rotated.abs().amax(1, keepdim=True).clamp_min_(1e-30).div_(127)
        # Torch converts floats to int32 in vectors, but to bytes one at a time.
        codes[rows] = rotated.div_(steps[rows]).add_(ZERO_CODE + 0.5).int()
    _last_inputs.kept = weakref.ref(x), x._version, (codes, steps)
    return codes, steps


def for_many_tokens(matrix: Tensor, precision: Precision, tokens: int) -> LowBitMatrix:
    """Return a matrix in the form that multiplies so many tokens fastest, of those that the precision allows."""
    if precision.integers and tokens >= _LEAST_INTEGER_TOKENS and matrix.dim() == 2 and matrix.shape[1] % GROUP == 0:
        return Integers(matrix.split(max(1, _CACHED_ELEMENTS // matrix.shape[1])))
    return Floats(matrix, precision)


def _rotated(x: Tensor) -> Tensor:
    return (x.reshape(-1, GROUP) @ hadamard(GROUP)).view(x.shape)


@dataclass
class Offloaded(LowBitMatrix):
    """A matrix for which there is no room, and which is read from the source for each use."""

    shape: tuple[int, ...]
    #: Reads all the rows, some at a time.
    pieces: Callable[[], Iterable[Tensor]]
    #: Reads one row.
    row: Callable[[int], Tensor]

    def rows(self, which: slice | Tensor) -> Tensor:
        if isinstance(which, slice):
            return torch.cat(list(self.pieces()))[which].float()
        return torch.stack([self.row(row) for row in which.flatten().tolist()]).float().view(*which.shape, -1)

    def linear(self, x: Tensor) -> Tensor:
        return torch.cat([x @ piece.float().T for piece in self.pieces()], -1)


class Substitution(TorchFunctionMode):
    """Puts a `LowBitMatrix` in the place of each of some parameters, given by `id`, in this thread."""

    def __init__(self, held: Mapping[int, LowBitMatrix]) -> None:
        super().__init__()
        self._held = held

    def __torch_function__(self, func: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        held = self._held
        if func is nn.functional.linear and len(args) > 1 and (matrix := held.get(id(args[1]))):
            bias = args[2] if len(args) > 2 else kwargs.get("bias")
            return matrix.linear(args[0]) if bias is None else matrix.linear(args[0]) + bias
        if func is nn.functional.embedding and (matrix := held.get(id(args[1]))):
            return matrix.rows(args[0])
        given = (*args, *kwargs.values())
        if held.keys().isdisjoint(map(id, leaves(given) if _NESTED.intersection(map(type, given)) else given)):
            return func(*args, **kwargs)
        if func.__name__ in ("__get__", "size", "dim"):  # A shape or a dtype is no reason to decode the matrix.
            found = func(*args, **kwargs)
            if not isinstance(found, Tensor):
                return found

        def decoded(tensor: Tensor) -> Tensor:
            return held[id(tensor)].rows(slice(None)) if id(tensor) in held else tensor

        args, kwargs = mapped(decoded, (args, kwargs))
        return func(*args, **kwargs)
