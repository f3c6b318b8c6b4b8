"""Which rows of which weights each GGUF tensor holds, so that packed rows can be moved into place."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitwright.formats.gguf.container import GgufTensor
from bitwright.formats.gguf.convert.lazy import ComputedError, Indices, Join, Leaf, Node, locate, weights_of
from bitwright.model.weights.weight import Weight

_SAMPLES = 1024


@dataclass(frozen=True)
class Rows:
    """Some rows of a matrix, or the same ones of each expert."""

    weight: str
    rows: range | Indices
    #: The weight's column at each place, unless they are in order.
    columns: Indices | None = None
    factor: float = 1.0
    #: How many rows of zeros follow.
    padding: int = 0

    @property
    def count(self) -> int:
        return len(self.rows) + self.padding

    @property
    def index(self) -> slice | Tensor:
        return slice(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else torch.from_numpy(self.rows)

    def take(self, matrix: Tensor) -> Tensor:
        """From [..., rows, any]. In every ggml type, zero bytes stand for zeros."""
        taken = matrix[..., self.index, :]
        return torch.nn.functional.pad(taken, (0, 0, 0, self.padding)) if self.padding else taken


@dataclass(frozen=True)
class Stored:
    name: str
    shape: tuple[int, ...]
    node: Node
    #: The ggml type that llama.cpp needs it in, if it needs one.
    kind: str | None = None
    #: One after the other, where it is whole rows of quantizable weights. Otherwise it is computed in float.
    parts: tuple[Rows, ...] = ()

    @classmethod
    def of(cls, name: str, node: Node, kind: str | None, weights: Mapping[str, Weight]) -> "Stored":
        read = [weights[own] for own in weights_of(node)]
        try:
            by_rows = read and len(node.shape) > 1 and all(weight.quantizable or weight.drafts for weight in read)
            return cls(name, node.shape, node, kind, _padded(_parts(node, read)) if by_rows else ())
        except ComputedError:
            return cls(name, node.shape, node, kind)

    def fitted(self, theirs: GgufTensor | None) -> "Stored | None":
        """As a file has it. Converters cut off the rows of a table that no token has."""
        if theirs is None or theirs.shape == self.shape:
            return theirs and self
        table = len(self.parts) == 1 and len(self.shape) == 2 and self.name.startswith(("token_embd", "output."))
        if not table or theirs.shape[1:] != self.shape[1:] or not self.shape[0] // 2 < theirs.shape[0] < self.shape[0]:
            return None
        return replace(
            self, shape=theirs.shape, parts=(replace(self.parts[0], rows=range(theirs.shape[0]), padding=0),)
        )


class Place(NamedTuple):
    """Where some of a weight's rows go."""

    stored: Stored
    number: int

    @property
    def part(self) -> Rows:
        return self.stored.parts[self.number]

    @property
    def first(self) -> int:
        return sum(part.count for part in self.stored.parts[: self.number])

    @property
    def key(self) -> str:
        """The tensor's name, and for one of several parts its number."""
        return self.stored.name if len(self.stored.parts) == 1 else f"{self.stored.name}#{self.number}"


@dataclass(frozen=True)
class Layout:
    architecture: str
    tensors: dict[str, Stored]

    @cached_property
    def places(self) -> dict[str, list[Place]]:
        """By weight."""
        found = defaultdict(list)
        for stored in self.tensors.values():
            for number, part in enumerate(stored.parts):
                found[part.weight].append(Place(stored, number))
        return dict(found)

    @cached_property
    def computed(self) -> dict[str, list[Stored]]:
        """The other tensors, under each weight that they read."""
        found = defaultdict(list)
        for stored in self.tensors.values():
            for name in () if stored.parts else weights_of(stored.node):
                found[name].append(stored)
        return dict(found)

    def holds(self, weight: str) -> bool:
        return weight in self.places or weight in self.computed

    def fitted(self, theirs: Mapping[str, GgufTensor]) -> "Layout":
        """The part of it that a file has."""
        own = (stored.fitted(theirs.get(name)) for name, stored in self.tensors.items())
        return Layout(self.architecture, {stored.name: stored for stored in own if stored})


def _parts(node: Node, weights: list[Weight]) -> Iterator[Rows]:
    """Zeros have an empty name. A table may have too many rows to follow one by one."""
    stacked = any(weight.stacked for weight in weights)
    if any(weight.shape[-1] != node.shape[-1] for weight in weights) or (stacked and len(node.shape) != 3):
        raise ComputedError
    if stacked and any(not weight.stacked or weight.shape[0] != node.shape[0] for weight in weights):
        raise ComputedError
    if isinstance(node, Leaf):
        yield Rows(node.weight, range(node.shape[-2]))
    elif isinstance(node, Join) and node.axis == stacked:
        for part in node.parts:
            yield from _parts(part, weights)
    else:
        yield from _followed(node, weights, node.shape[0] if stacked else 1)


def _followed(node: Node, weights: list[Weight], experts: int) -> Iterator[Rows]:
    """Follow one column and one row back, and check on a sample that all other elements go with them."""
    names, width, random = [weight.name for weight in weights], node.shape[-1], np.random.default_rng(0)
    height = math.prod(node.shape) // width // experts
    starts = locate(node, np.arange(height) * width, names)
    for first, last in pairwise([0, *(np.flatnonzero(np.diff(starts.weights)) + 1).tolist(), height]):
        number, rows, factor = starts.weights[first], starts.indices[first:last] // width, starts.factors[first]
        columns = locate(node, first * width + np.arange(width), names).indices % width
        expert, row, column = (random.integers(count, size=_SAMPLES) for count in (experts, last - first, width))
        found = locate(node, (expert * height + first + row) * width + column, names)
        if (found.weights != number).any():
            raise ComputedError
        if number < 0:
            yield Rows("", range(last - first))
            continue
        expected = (expert * weights[number].shape[-2] + rows[row]) * width + columns[column]
        if (found.indices != expected).any() or (found.factors != factor).any() or len(set(columns)) < width:
            raise ComputedError
        in_order = (np.diff(rows) == 1).all()
        own = range(rows[0], rows[-1] + 1) if in_order else rows
        yield Rows(names[number], own, None if (np.diff(columns) == 1).all() else columns, float(factor))


def _padded(parts: Iterable[Rows]) -> tuple[Rows, ...]:
    """Zeros go with the rows before them, and neighbours from one weight are joined."""
    found: list[Rows] = []
    for part in parts:
        if not part.weight and not found:
            raise ComputedError
        if not part.weight:
            found[-1] = replace(found[-1], padding=found[-1].padding + part.count)
        elif found and found[-1].weight == part.weight and not found[-1].padding and alike(found[-1], part):
            found[-1] = replace(part, rows=np.concatenate([found[-1].rows, part.rows]))
        else:
            found.append(part)
    return tuple(found)


def alike(one: Rows, other: Rows) -> bool:
    """Whether both have the same columns and factor."""
    return one.factor == other.factor and np.array_equal(one.columns, other.columns)  # type: ignore[arg-type]
