"""What the solver needs from a grid, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rounded:
    """w = scale · code + bias, with one scale and bias per group of consecutive columns."""

    codes: Tensor  # uint8 [..., rows, columns]
    scales: Tensor  # float32 [..., rows, groups], exactly representable in the stored dtype
    biases: Tensor  # likewise

    @classmethod
    def join(cls, pieces: Sequence["Rounded"], dim: int) -> "Rounded":
        fields = zip(*((piece.codes, piece.scales, piece.biases) for piece in pieces), strict=True)
        return pieces[0] if len(pieces) == 1 else cls(*(torch.cat(field, dim) for field in fields))

    def __getitem__(self, index: int | tuple[slice, slice]) -> "Rounded":
        """One matrix of a batch, or runs of its matrices and rows."""
        return Rounded(self.codes[index], self.scales[index], self.biases[index])

    def decode(self) -> Tensor:
        codes: Tensor = self.codes.unflatten(-1, (self.scales.shape[-1], -1)).float()
        return codes.mul_(self.scales[..., None]).add_(self.biases[..., None]).flatten(-2)


class Moments(NamedTuple):
    """Inner products, under some metric, of a group's codes q, a vector of ones, and a target t."""

    qq: Tensor
    q1: Tensor
    ones: Tensor
    qt: Tensor
    t1: Tensor

    def gain(self, scale: Tensor, bias: Tensor) -> Tensor:
        """How much closer scale · q + bias is to t than zero is."""
        fit = scale * self.qt + bias * self.t1
        return 2 * fit - scale * (scale * self.qq + 2 * bias * self.q1) - bias * bias * self.ones


@dataclass(frozen=True)
class Grid(ABC):
    """Evenly spaced levels 0 to `top`, with the scales and biases that a format can store."""

    bits: int
    group: int
    dtype: torch.dtype

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    @abstractmethod
    def search(self, W: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Storable scales and biases for W [matrices, rows, columns] under column weights [matrices, columns]."""

    @abstractmethod
    def improve(self, scale: Tensor, bias: Tensor, moments: Moments) -> tuple[Tensor, Tensor]:
        """The storable scale and bias that best take up an error, which is the target of `moments`."""

    def store(self, values: Tensor) -> Tensor:
        """The nearest values that the stored dtype holds."""
        largest = torch.finfo(self.dtype).max
        return values.clamp(-largest, largest).to(self.dtype).float()

    def nearest(self, values: Tensor, inverse_scale: Tensor, bias: Tensor) -> Tensor:
        """The codes, as floats, of the levels nearest to `values`."""
        return (values - bias).mul_(inverse_scale).clamp_(0, self.top).round_()


def reciprocal(scale: Tensor) -> Tensor:
    """1 / scale, and 0 for a scale so small that its group is a constant."""
    return scale.reciprocal().nan_to_num_(0.0, 0.0, 0.0)
