"""The validation tokens that a matrix keeps apart from its sums, so that validation.py can judge H and G on them.

They are the first tokens of the passes. Most matrices add them to their sums like any other. A few of each kind save
them beside their sums instead, and those tokens are added whenever the whole H is loaded.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.calibrate.library import VALIDATION_WINDOWS
from bitwright.calibrate.passages import spread
from bitwright.model.run.examples import token_count
from bitwright.model.weights.inventory import Inventory
from bitwright.recipe import current_recipe

#: The names of the saved tensors of `HeldOut` start with this.
PREFIX = "held_out."


class ValidationShape(NamedTuple):
    """The count and the length of the validation windows. Examples are taken in runs of so many tokens."""

    windows: int = 0
    length: int = 0
    #: The tokens that the last run of examples lacks.
    lacking: int = 0

    @property
    def tokens(self) -> int:
        return self.windows * self.length - self.lacking

    @classmethod
    def of(cls, validation: Tensor) -> "ValidationShape":
        """Return the shape for these windows or examples."""
        tokens = token_count(validation)
        windows = min(len(validation), VALIDATION_WINDOWS)
        length = -(-tokens // windows)
        return cls(windows, length, windows * length - tokens)


NO_VALIDATION = ValidationShape()


class HeldOut(NamedTuple):
    """The validation tokens of one matrix."""

    #: [tokens, columns]: the inputs, in bfloat16.
    x: Tensor
    #: [tokens, rows]: the output gradients in bfloat16, scaled so that Σ (g E x)² is the KL per token of an error E.
    g: Tensor
    #: [tokens]: the factor of each x xᵀ in the whole H.
    weights: Tensor
    #: [tokens]: the number of each token's window.
    windows: Tensor

    def as_tensors(self) -> dict[str, Tensor]:
        """Return the fields under the names that they have among a matrix's sums."""
        return {PREFIX + name: tensor for name, tensor in self._asdict().items()}

    @classmethod
    def among(cls, sums: dict[str, Tensor]) -> "HeldOut | None":
        """Return the held-out tokens that are among a matrix's sums, if there are any."""
        return cls(*(sums[PREFIX + name] for name in cls._fields)) if PREFIX + "x" in sums else None


class Holder:
    """Takes the validation tokens out of the batches that one matrix sums."""

    def __init__(self, shape: ValidationShape) -> None:
        self._shape = shape
        self._batches: list[HeldOut] = []

    def take(self, x: Tensor, g: Tensor, weights: Tensor, places: Tensor) -> Tensor:
        """Keep those of these tokens whose `places` [tokens] in the passes are validation's, and return their mask."""
        is_held = places < self._shape.tokens
        if is_held.any():
            scaled = g[is_held] * (2 * self._shape.tokens) ** -0.5
            windows = places[is_held] // self._shape.length
            self._batches.append(HeldOut(x[is_held].bfloat16(), scaled.bfloat16(), weights[is_held], windows))
        return is_held

    def finish(self, divisor: float) -> dict[str, Tensor]:
        """Return the tensors to save with an H that was divided by `divisor`. Without tokens there are none."""
        if not self._batches:
            return {}
        held = HeldOut(*map(torch.cat, zip(*self._batches, strict=True)))
        return held._replace(weights=held.weights / divisor).as_tensors()


def kind_of(input_group: str) -> str:
    """Return the name that an input group shares with its like in other layers, such as `mlp.down_proj`."""
    return re.sub(r"^.*?\.\d+\.", "", input_group, count=1)


def validated_groups(inventory: Inventory) -> list[str]:
    """Return the input groups that hold tokens out: a few of each kind, from evenly spread layers."""
    by_kind = defaultdict(list)
    for name, (weight, *_) in inventory.input_groups().items():
        if weight.layer is not None and not weight.is_table:
            by_kind[kind_of(name)].append((weight.layer, name))
    chosen = []
    for of_kind in by_kind.values():
        of_kind.sort()
        count = min(len(of_kind), current_recipe().validated_layers)
        chosen += [of_kind[index][1] for index in spread(len(of_kind), count)]
    return chosen


def validated_matrices(matrices: int) -> list[int]:
    """Return which of a validated weight's matrices hold tokens out: its only one, or a few of its experts."""
    return spread(matrices, min(matrices, current_recipe().validated_experts))
