"""What the solver needs from a grid, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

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


class Moments(NamedTuple):
    """Inner products, under some metric, of a group's codes q, a vector of ones, and a target t."""

    qq: Tensor
    q1: Tensor
    ones: Tensor
    qt: Tensor
    t1: Tensor

    def slope(self, zero: int | None) -> Tensor:
        """The least-squares change of scale about the level `zero` or, with None, when the bias is free to follow."""
        centre = self.q1 / self.ones if zero is None else zero
        spread = self.qq - centre * (2 * self.q1 - centre * self.ones)
        return torch.where(spread > 1e-5 * self.qq, (self.qt - centre * self.t1) / spread, 0.0)

    def shift(self, slope: Tensor) -> Tensor:
        """The least-squares change of bias, given the change of scale."""
        return (self.t1 - slope * self.q1) / self.ones

    def gain(self, scale: Tensor, bias: Tensor) -> Tensor:
        """How much closer scale · q + bias is to t than zero is."""
        fit = scale * self.qt + bias * self.t1
        return 2 * fit - scale * (scale * self.qq + 2 * bias * self.q1) - bias * bias * self.ones


@dataclass(frozen=True)
class Grid(ABC):
    """Codes 0 to `top`, with the scales and biases that a format can store."""

    bits: int
    group: int
    dtype: torch.dtype
    #: Ascending. None for evenly spaced levels, which are the codes themselves.
    levels: tuple[float, ...] | None = None

    #: Whether each group's scale and bias can be chosen without regard to its neighbours'.
    independent: ClassVar[bool] = True

    @property
    def top(self) -> int:
        return (len(self.levels) if self.levels else 1 << self.bits) - 1

    @abstractmethod
    def search(self, W: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Storable scales and biases for W [matrices, rows, columns] under column weights [matrices, columns]."""

    @abstractmethod
    def improve(self, scale: Tensor, bias: Tensor, moments: Moments, group: int) -> tuple[Tensor, Tensor]:
        """A group's storable scale and bias that best take up an error, which is the target of `moments`."""

    @abstractmethod
    def holds(self, rounded: Rounded) -> bool:
        """Whether these very codes, scales and biases can be stored."""

    def variations(self, W: Tensor, scale: Tensor, bias: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The searched grid of one group W [matrices, rows, group], and about `count` others, along the last axis."""
        return scale, bias

    def bind(self, W: Tensor, weights: Tensor) -> "Grid":
        """The grid for these very matrices. It differs where several groups share a float."""
        return self

    def finished(self, rounded: Rounded) -> Rounded:
        """With whatever else must be stored."""
        return rounded

    def has_codes(self, rounded: Rounded) -> bool:
        same_groups = rounded.codes.shape[-1] == self.group * rounded.scales.shape[-1]
        return same_groups and rounded.levels == self.levels and int(rounded.codes.max()) <= self.top

    def grouped(self, W: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """W as [all rows, groups, group], and column weights that sum to 1 in each group."""
        weights = weights.reshape(len(W), -1, self.group)
        groups = W.contiguous().view(len(W) * W.shape[1], -1, self.group)
        return groups, (weights / weights.sum(-1, keepdim=True)).contiguous()

    def store(self, values: Tensor) -> Tensor:
        """The nearest values that the stored dtype holds."""
        largest = torch.finfo(self.dtype).max
        return values.clamp(-largest, largest).to(self.dtype).float()

    def nearest(self, values: Tensor, inverse_scale: Tensor, bias: Tensor) -> Tensor:
        """The codes, as floats, of the levels nearest to `values`."""
        scaled = (values - bias).mul_(inverse_scale)
        if self.levels is None:
            return scaled.clamp_(0, self.top).round_()
        levels = scaled.new_tensor(self.levels)
        return torch.bucketize(scaled, (levels[1:] + levels[:-1]) / 2, out_int32=True).float()


def reciprocal(scale: Tensor) -> Tensor:
    """1 / scale, and 0 for a scale so small that its group is a constant."""
    return scale.reciprocal().nan_to_num_(0.0, 0.0, 0.0)
