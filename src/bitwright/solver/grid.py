"""What the solver needs from a grid, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rounded:
    """w = scale · level + bias, with one scale and bias per group of consecutive columns."""

    codes: Tensor  # uint8 [..., rows, columns]
    scales: Tensor  # float32 [..., rows, groups], exactly representable in the stored dtype
    biases: Tensor  # likewise
    #: The level of each code. None where it is the code itself.
    levels: tuple[float, ...] | None = None
    #: Of a nested grid: the floats of which scales and biases are whole multiples, [..., rows, blocks, 2].
    outer: Tensor | None = None

    @classmethod
    def join(cls, pieces: Sequence["Rounded"], dim: int) -> "Rounded":
        fields = zip(*((piece.codes, piece.scales, piece.biases) for piece in pieces), strict=True)
        codes, scales, biases = (torch.cat(field, dim) if len(field) > 1 else field[0] for field in fields)
        outers = [piece.outer for piece in pieces if piece.outer is not None]
        return cls(codes, scales, biases, pieces[0].levels, torch.cat(outers, dim) if outers else None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Rounded":
        outer = None if self.outer is None else change(self.outer)
        return Rounded(change(self.codes), change(self.scales), change(self.biases), self.levels, outer)

    def __getitem__(self, index: int | slice | None) -> "Rounded":
        return self.map(lambda field: field[index])

    def values(self, columns: slice = slice(None)) -> Tensor:
        """The levels, before scale and bias."""
        codes = self.codes[..., columns]
        if self.levels is None:
            return codes.float()
        return self.scales.new_tensor(self.levels).index_select(0, codes.flatten().int()).view(codes.shape)

    def decode(self) -> Tensor:
        groups: Tensor = self.values().unflatten(-1, (self.scales.shape[-1], -1))
        return groups.mul_(self.scales[..., None]).add_(self.biases[..., None]).flatten(-2)


class Storage(NamedTuple):
    """A stored scale or bias is a multiple of `epsilon` times its leading power of two, and of `least`."""

    epsilon: float
    least: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Grid(ABC):
    """Codes 0 to `top`, with the scales and biases that a format can store."""

    bits: int
    group: int
    dtype: torch.dtype
    #: Ascending. None for evenly spaced levels, which are the codes themselves.
    levels: tuple[float, ...] | None = None

    @property
    def top(self) -> int:
        return (len(self.levels) if self.levels else 1 << self.bits) - 1

    @property
    def anchor(self) -> int | None:
        """The level whose value is always zero. None where the bias is free."""
        return None

    @property
    def mirrors(self) -> bool:
        """Whether a negative scale gives another grid, and may be searched for."""
        return False

    def storage(self) -> Storage:
        floats = torch.finfo(self.dtype)
        return Storage(floats.eps, max(floats.tiny * floats.eps, 2.0**-126), -floats.max, floats.max)

    @abstractmethod
    def starts(self) -> Tensor:
        """Where the search starts: slopes and offsets [count, 2] that take a group to its levels, less their centre.

        With a free bias, the group is given in steps from the middle of its range. Otherwise its extreme is 1.
        """

    @abstractmethod
    def trials(self, count: int) -> Tensor:
        """About `count` grids around a searched one, itself first: a stretch, and a move in steps [count, 2]."""

    @abstractmethod
    def holds(self, rounded: Rounded) -> bool:
        """Whether these very codes, scales and biases can be stored."""

    def has_codes(self, rounded: Rounded) -> bool:
        same_groups = rounded.codes.shape[-1] == self.group * rounded.scales.shape[-1]
        return same_groups and rounded.levels == self.levels and int(rounded.codes.max()) <= self.top

    def store(self, values: Tensor) -> Tensor:
        """The nearest values that the stored dtype holds."""
        largest = torch.finfo(self.dtype).max
        return values.clamp(-largest, largest).to(self.dtype).float()


def reciprocal(scale: Tensor) -> Tensor:
    """1 / scale, and 0 for a scale so small that its group is a constant."""
    return scale.reciprocal().nan_to_num_(0.0, 0.0, 0.0)
