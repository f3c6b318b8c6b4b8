"""What the solver needs from a grid, and what it returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

#: How far each end of a group's range is pulled in, in steps of the grid that spans it all.
INSETS = (-0.25, 0.1, 0.45, 0.8, 1.2)
#: How far a trial moves each end of a grid with a free bias, and of one with an anchor, in mean steps.
REACH, ANCHORED_REACH = 0.6, 0.8

_ANCHORED_STARTS = 10
_GOLDEN = 0.6180339887498949  # its multiples cover an interval evenly, however many are taken
_PLASTIC = 1.324717957244746  # those of its inverse powers cover a square


@dataclass(frozen=True)
class QuantizedTensor:
    """w = scale · level + bias, with one scale and bias per group of consecutive columns.

    A codec may subclass it. Every tensor must be [..., rows, any], so that rows can be split, reordered and joined.
    """

    codes: Tensor  # any integer dtype [..., rows, columns / the length of a level]
    scales: Tensor  # float32 [..., rows, groups], exactly representable as stored
    biases: Tensor  # likewise
    #: The level of each code: a number, or a vector for consecutive columns. None where it is the code itself.
    levels: tuple[float, ...] | tuple[tuple[float, ...], ...] | None = None
    #: The scales of the scales, where they have any.
    outer: Tensor | None = None

    @staticmethod
    def join(pieces: Sequence["QuantizedTensor"]) -> "QuantizedTensor":
        """Runs of rows, one above the other."""
        if len(pieces) == 1:
            return pieces[0]
        return pieces[0]._with(lambda name: torch.cat([getattr(piece, name) for piece in pieces], 1))

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        return self._with(lambda name: change(getattr(self, name)))

    def _with(self, field: Callable[[str], Any]) -> "QuantizedTensor":
        return replace(self, **{name: field(name) for name, own in vars(self).items() if isinstance(own, Tensor)})

    def __getitem__(self, index: int | slice | tuple[slice, slice] | None) -> "QuantizedTensor":
        return self.map(lambda field: field[index])

    def decode(self) -> Tensor:
        if self.levels is None:
            values = self.codes.float()
        else:
            values = self.scales.new_tensor(self.levels).index_select(0, self.codes.flatten().int())
        groups = values.reshape(*self.codes.shape[:-1], self.scales.shape[-1], -1)
        return groups.mul_(self.scales[..., None]).add_(self.biases[..., None]).flatten(-2)


class Storage(NamedTuple):
    """A stored scale or bias is a multiple of `epsilon` times its leading power of two, and of `least`."""

    epsilon: float
    least: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Grid:
    """What the kernel searches: codes 0 to `top`, with the scales and biases that can be stored."""

    bits: int
    group: int
    dtype: torch.dtype
    #: Ascending. None for evenly spaced levels, which are the codes themselves.
    levels: tuple[float, ...] | None = None
    #: The level whose value is always zero, so that bias = −zero_point · scale. None where the bias is free.
    zero_point: int | None = None
    #: Whether a scale may be negative.
    signed: bool = True
    #: How many codes there are, where some go unused.
    size: int | None = None
    anchor: int | None = field(default=None, kw_only=True, compare=False)  # SHIM

    def __post_init__(self) -> None:  # SHIM
        if self.anchor is not None:  # SHIM
            object.__setattr__(self, "zero_point", self.anchor)  # SHIM

    @property
    def top(self) -> int:
        return (self.size or 1 << self.bits) - 1

    @property
    def ends(self) -> list[float]:
        """The outermost levels, from the anchor. Two only where a negative scale gives another grid."""
        levels = self.levels or range(self.top + 1)
        high, low = (level - (self.zero_point or 0) for level in (levels[-1], levels[0]))
        return [high, low] if self.zero_point is not None and self.signed and high != -low else [high]

    @property
    def spacing(self) -> tuple[float, float]:
        """Where the levels are all the values of a small float: its epsilon and its least. Otherwise zeros."""
        levels = self.levels or (1.0,)
        if 0 not in levels or levels != tuple(-level for level in reversed(levels)):
            return 0.0, 0.0
        upper = levels[levels.index(0) :]
        epsilon = (upper[-1] - upper[-2]) / _binade(upper[-2])
        regular = all(b - a == max(upper[1], epsilon * _binade(a)) for a, b in pairwise(upper[1:]))
        return (epsilon, upper[1]) if regular else (0.0, 0.0)

    @property
    def unnested(self) -> "Grid | None":
        """Where scales and biases are whole multiples of `units`: the same levels with a float for each."""
        return None

    def units(self, scales: Tensor, biases: Tensor) -> Tensor:
        """Those units [matrices, rows, blocks, 2], given the scales and biases of the unnested grid."""
        raise NotImplementedError

    def storage(self) -> Storage:
        floats = torch.finfo(self.dtype)
        return Storage(floats.eps, max(floats.tiny * floats.eps, 2.0**-126), -floats.max * self.signed, floats.max)

    def starts(self) -> Tensor:
        """Where the search starts: slopes and offsets [count, 2] that take a group to its levels, less their centre.

        With a free bias, the group is given in steps from the middle of its range. Otherwise its extreme is 1.
        """
        if self.zero_point is not None:
            places = torch.linspace(1 - 1.2 / (self.top + 1), 1 + 4.5 / (self.top + 1), _ANCHORED_STARTS)
            slopes = torch.cat([end * places for end in self.ends])
            return torch.stack([slopes, torch.zeros_like(slopes)], 1)
        insets = torch.tensor(INSETS) * min(1.0, self.top / 5)
        below, above = torch.cartesian_prod(insets, insets).unbind(1)
        slope = self.top / (self.top - below - above)
        return torch.stack([slope, (above - below) / 2 * slope], 1)

    def trials(self, count: int) -> Tensor:
        """About `count` grids around a searched one, itself first: a stretch, and a move in steps [count, 2]."""
        if self.zero_point is not None:
            changes = (2 * ((0.5 + torch.arange(count) * _GOLDEN) % 1) - 1) * min(0.3, 2 * ANCHORED_REACH / self.top)
            return torch.stack([1 + changes, torch.zeros(count)], 1)
        points = (0.5 + torch.arange(count)[:, None] / torch.tensor([_PLASTIC, _PLASTIC**2])) % 1
        low, high = ((2 * points - 1) * REACH * min(1.0, self.top / 5)).unbind(1)
        return torch.stack([1 + (high - low) / self.top, (high + low) / 2], 1)

    def store(self, values: Tensor) -> Tensor:
        """The nearest values that the stored dtype holds."""
        largest = torch.finfo(self.dtype).max
        return values.clamp(-largest, largest).to(self.dtype).float()


def _binade(x: float) -> float:
    return math.ldexp(0.5, math.frexp(x)[1])


def reciprocal(scale: Tensor) -> Tensor:
    """1 / scale, and 0 for a scale so small that its group is a constant."""
    return scale.reciprocal().nan_to_num_(0.0, 0.0, 0.0)
