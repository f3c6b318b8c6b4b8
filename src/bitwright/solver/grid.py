"""The scalar grids that GPTQ rounds to, and the quantized tensor that it returns."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.recipe import current_recipe

#: The multiples of this ratio, modulo 1, cover an interval evenly, however many are taken.
_GOLDEN = 0.6180339887498949
#: The multiples of this number's first two inverse powers cover a square in the same way.
_PLASTIC = 1.324717957244746


@dataclass(frozen=True)
class QuantizedTensor:
    """Weights ŵ = scale · level + bias, with one scale and one bias for each group of consecutive columns.

    A codec may subclass it. Every tensor must be [..., rows, any], so that rows can be split, reordered and joined.
    Work files keep the tensors under these fields' names.
    """

    #: [..., rows, columns / the length of a level], of any integer dtype.
    codes: Tensor
    #: [..., rows, groups] in float32, with values that the format stores exactly.
    scales: Tensor
    biases: Tensor
    #: The level of each code: a number, or a vector for consecutive columns. None where the level is the code itself.
    levels: tuple[float, ...] | tuple[tuple[float, ...], ...] | None = None
    #: The second level of scales, if any: those of super-blocks, or a global scale. `scales` include them already.
    outer: Tensor | None = None

    @staticmethod
    def join(pieces: Sequence["QuantizedTensor"]) -> "QuantizedTensor":
        """Concatenate pieces [matrices, rows, ...] along their rows."""
        if len(pieces) == 1:
            return pieces[0]
        return pieces[0]._replace_tensors(lambda name: torch.cat([getattr(piece, name) for piece in pieces], 1))

    def map(self, change: Callable[[Tensor], Tensor]) -> "QuantizedTensor":
        """Return a copy with `change` applied to each of the tensors."""
        return self._replace_tensors(lambda name: change(getattr(self, name)))

    def __getitem__(self, index: int | slice | tuple[slice, slice] | None) -> "QuantizedTensor":
        return self.map(lambda tensor: tensor[index])

    def decode(self) -> Tensor:
        """Return the dequantized weights, as float32 [..., rows, columns]."""
        if self.levels is None:
            values = self.codes.float()
        else:
            values = self.scales.new_tensor(self.levels).index_select(0, self.codes.flatten().int())
        groups = values.reshape(*self.codes.shape[:-1], self.scales.shape[-1], -1)
        return groups.mul_(self.scales[..., None]).add_(self.biases[..., None]).flatten(-2)

    def _replace_tensors(self, tensor_for: Callable[[str], Any]) -> "QuantizedTensor":
        names = [name for name, value in vars(self).items() if isinstance(value, Tensor)]
        return replace(self, **{name: tensor_for(name) for name in names})


class ScaleFormat(NamedTuple):
    """The values that a stored scale or bias can take."""

    #: A stored float is a multiple of `epsilon` times its leading power of two, and of `least`.
    epsilon: float
    least: float
    #: The range of a stored float or, under super-block scales, of the stored integer.
    lowest: float
    highest: float


@dataclass(frozen=True)
class Grid:
    """A family of grids ŵ = scale · level + bias, with codes from 0 to `maxq`. The kernel picks one for each group."""

    bits: int
    #: This many consecutive columns share a scale and a bias.
    group: int
    #: The dtype in which scales and biases are stored.
    dtype: torch.dtype
    #: The level of each code, ascending. None for evenly spaced levels, which are the codes themselves.
    levels: tuple[float, ...] | None = None
    #: The level that always stands for zero, so that bias = −zero_point · scale. None where the bias is free.
    zero_point: int | None = None
    #: Whether a scale may be negative.
    signed: bool = True
    #: The number of codes, if it is less than 2^bits.
    size: int | None = None

    @property
    def maxq(self) -> int:
        """The largest code."""
        return (self.size or 1 << self.bits) - 1

    @property
    def extreme_levels(self) -> list[float]:
        """The levels, counted from the zero point, on which a group's largest magnitude may be put.

        That is the highest level, and also the lowest if a negative scale gives a different grid.
        """
        levels = self.levels or range(self.maxq + 1)
        high = levels[-1] - (self.zero_point or 0)
        low = levels[0] - (self.zero_point or 0)
        if self.zero_point is not None and self.signed and high != -low:
            return [high, low]
        return [high]

    @property
    def float_spacing(self) -> tuple[float, float]:
        """The epsilon and the least positive value of the small float whose values are the levels, or else zeros.

        The kernel rounds to such levels by arithmetic, and to other uneven levels by a comparison with each.
        """
        levels = self.levels or (1.0,)
        mirrored = tuple(-level for level in reversed(levels))
        if 0 not in levels or levels != mirrored:
            return 0.0, 0.0
        upper = levels[levels.index(0) :]
        least = upper[1]
        epsilon = (upper[-1] - upper[-2]) / _binade(upper[-2])
        is_float = all(high - low == max(least, epsilon * _binade(low)) for low, high in pairwise(upper[1:]))
        return (epsilon, least) if is_float else (0.0, 0.0)

    @property
    def float_grid(self) -> "Grid | None":
        """For a type with super-block scales, the same levels with a float scale and bias for each group."""
        return None

    def super_scales(self, scales: Tensor, biases: Tensor) -> Tensor:
        """Return (d, d′) [matrices, rows, super-blocks, 2], given the scales and biases found on `float_grid`.

        Each group then stores integers i and j, for scale = i · d and bias = −j · d′.
        """
        raise NotImplementedError

    def scale_format(self) -> ScaleFormat:
        """Return the values that a stored scale or bias can take."""
        floats = torch.finfo(self.dtype)
        least = max(floats.tiny * floats.eps, 2.0**-126)  # The kernel's float32 must not be subnormal.
        lowest = -floats.max if self.signed else -0.0
        return ScaleFormat(floats.eps, least, lowest, floats.max)

    def nearest_scales(self, values: Tensor) -> Tensor:
        """Return the stored scales or biases that are nearest to these values, as float32."""
        largest = torch.finfo(self.dtype).max
        return values.clamp(-largest, largest).to(self.dtype).float()

    def starts(self) -> Tensor:
        """Return the grids from which the scale search starts, as a slope and an offset each [count, 2].

        A weight x goes to the level x · slope + offset, counted from the zero point or from the middle level. With a
        fixed zero point, x is in units of the group's extreme. Otherwise it is in steps from the min-max grid's middle.
        """
        recipe = current_recipe()
        if self.zero_point is not None:
            size = self.maxq + 1
            stretches = torch.linspace(1 - 1.2 / size, 1 + 4.5 / size, recipe.symmetric_starts)
            slopes = torch.cat([level * stretches for level in self.extreme_levels])
            return torch.stack([slopes, torch.zeros_like(slopes)], 1)

        clips = torch.tensor(recipe.clip_steps) * min(1.0, self.maxq / 5)  # A grid of few steps can spare less.
        below, above = torch.cartesian_prod(clips, clips).unbind(1)
        slopes = self.maxq / (self.maxq - below - above)
        return torch.stack([slopes, (above - below) / 2 * slopes], 1)

    def trials(self, count: int) -> Tensor:
        """Return about `count` trial grids [count, 2] around the one that the search finds, with that one first.

        Each is a factor for the scale, and a move of the grid's middle in steps.
        """
        recipe = current_recipe()
        if self.zero_point is not None:
            points = (0.5 + torch.arange(count) * _GOLDEN) % 1
            largest_change = min(0.3, 2 * recipe.symmetric_trial_reach / self.maxq)
            changes = (2 * points - 1) * largest_change
            return torch.stack([1 + changes, torch.zeros(count)], 1)

        points = (0.5 + torch.arange(count)[:, None] / torch.tensor([_PLASTIC, _PLASTIC**2])) % 1
        moves = (2 * points - 1) * recipe.trial_reach * min(1.0, self.maxq / 5)
        low_end, high_end = moves.unbind(1)
        return torch.stack([1 + (high_end - low_end) / self.maxq, (high_end + low_end) / 2], 1)


def reciprocal(scale: Tensor) -> Tensor:
    """Return 1 / scale, or 0 for a scale so small that its group is a constant."""
    return scale.reciprocal().nan_to_num_(0.0, 0.0, 0.0)


def _binade(x: float) -> float:
    """Return the greatest power of two that is not above x."""
    return math.ldexp(0.5, math.frexp(x)[1])
