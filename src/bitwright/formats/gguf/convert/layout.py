"""A layout says which rows of which weights each GGUF tensor holds, so that packed rows can be moved into place.

Every ggml type packs each row on its own. Where the converter only reorders, splits or joins rows, a weight can
therefore be quantized as the source has it, and its bytes moved afterwards. A fused projection, for example, is

    Stored("blk.0.attn_qkv.weight", parts=(Rows(q_proj, ...), Rows(k_proj, ...), Rows(v_proj, ...)))

and `Layout.places[k_proj]` points to its second part. A permutation of the columns or a constant factor cannot be
applied to packed bytes, so `Rows` records them, and they are applied before quantizing. Any other tensor has no parts,
and is computed in float from its expression.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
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

#: The number of random elements on which each range of rows is checked.
_SAMPLES = 1024
#: Rows of zeros stand under this name until they become the padding of the rows before them.
_ZEROS = ""


@dataclass(frozen=True)
class Rows:
    """One part of a GGUF tensor is `factor * weight[..., rows, :][..., columns]`, followed by rows of zeros.

    In a stack of experts, the same rows are taken from each expert.
    """

    weight: str
    rows: range | Indices
    #: For each column of the tensor, the weight's column that it holds. None means that they are in order.
    columns: Indices | None = None
    factor: float = 1.0
    #: The number of rows of zeros that follow.
    padding: int = 0

    @property
    def count(self) -> int:
        """The part takes this many rows of the tensor, or of each expert in it."""
        return len(self.rows) + self.padding

    @property
    def index(self) -> slice | Tensor:
        """This selects the part's rows from the weight, without a copy where they are consecutive."""
        return slice(self.rows.start, self.rows.stop) if isinstance(self.rows, range) else torch.from_numpy(self.rows)

    def take(self, matrix: Tensor) -> Tensor:
        """Select and pad the rows of floats or packed bytes: [..., rows, width] becomes [..., count, width].

        In every ggml type, zero bytes decode to zeros. The columns and the factor are left to the caller.
        """
        taken = matrix[..., self.index, :]
        return torch.nn.functional.pad(taken, (0, 0, 0, self.padding)) if self.padding else taken


@dataclass(frozen=True)
class Stored:
    """One tensor of a GGUF has a name, a shape, and the expression that makes it from the source's weights."""

    name: str
    shape: tuple[int, ...]
    node: Node
    #: The ggml type that llama.cpp needs it in, if it needs one.
    kind: str | None = None
    #: Its rows in order, if they are whole rows of quantizable weights. A tensor without parts is computed in float.
    parts: tuple[Rows, ...] = ()

    @classmethod
    def of(cls, name: str, node: Node, kind: str | None, weights: Mapping[str, Weight]) -> "Stored":
        """Describe the tensor that an expression makes, with its parts if it only moves rows."""
        inputs = [weights[weight_name] for weight_name in weights_of(node)]
        packable = all(weight.quantizable or weight.drafts for weight in inputs)
        parts: tuple[Rows, ...] = ()
        if inputs and packable and len(node.shape) > 1:
            with suppress(ComputedError):
                parts = _merge_parts(_find_parts(node, inputs))
        return cls(name, node.shape, node, kind, parts)

    def fitted(self, in_file: GgufTensor | None) -> "Stored | None":
        """Return this tensor with the shape that it has in a file, or None if the file's tensor cannot be this one.

        The shapes may differ only for an embedding or a head, from which converters cut the rows that no token has.
        """
        if in_file is None:
            return None
        if self.shape in (in_file.shape, (1, *in_file.shape)):  # llama-quantize drops an axis of one row.
            return self
        row_per_token = self.name.startswith(("token_embd", "output.")) and len(self.shape) == 2
        if not row_per_token or len(self.parts) != 1 or in_file.shape[1:] != self.shape[1:]:
            return None
        tokens = in_file.shape[0]
        if not self.shape[0] // 2 < tokens < self.shape[0]:
            return None
        part = replace(self.parts[0], rows=range(tokens), padding=0)
        return replace(self, shape=in_file.shape, parts=(part,))


class Place(NamedTuple):
    """Some of a weight's rows go to the part with this `number` of the tensor `stored`."""

    stored: Stored
    number: int

    @property
    def part(self) -> Rows:
        """These are the weight's rows that go there."""
        return self.stored.parts[self.number]

    @property
    def first(self) -> int:
        """The part starts at this row of the tensor, or of each expert in it."""
        return sum(part.count for part in self.stored.parts[: self.number])

    @property
    def key(self) -> str:
        """The part's bytes are saved under this key: the tensor's name, with the part's number if it has several."""
        return self.stored.name if len(self.stored.parts) == 1 else f"{self.stored.name}#{self.number}"


@dataclass(frozen=True)
class Layout:
    """A layout holds all the tensors of a GGUF by name, and finds those that a weight goes to."""

    architecture: str
    tensors: dict[str, Stored]

    @cached_property
    def places(self) -> dict[str, list[Place]]:
        """This maps each weight whose rows are moved to the places that they go to."""
        found = defaultdict(list)
        for stored in self.tensors.values():
            for number, part in enumerate(stored.parts):
                found[part.weight].append(Place(stored, number))
        return dict(found)

    @cached_property
    def computed(self) -> dict[str, list[Stored]]:
        """This maps each weight to the tensors that are computed from it in float."""
        found = defaultdict(list)
        for stored in self.tensors.values():
            if not stored.parts:
                for name in weights_of(stored.node):
                    found[name].append(stored)
        return dict(found)

    def holds(self, weight: str) -> bool:
        """Tell whether any tensor is made from a weight."""
        return weight in self.places or weight in self.computed

    def fitted(self, in_file: Mapping[str, GgufTensor]) -> "Layout":
        """Return the layout of only those tensors that a file has, in the shapes that it gives them."""
        tensors = (stored.fitted(in_file.get(name)) for name, stored in self.tensors.items())
        return Layout(self.architecture, {stored.name: stored for stored in tensors if stored})


def _find_parts(node: Node, weights: list[Weight]) -> Iterator[Rows]:
    """Yield the rows that make up an expression, in order, or raise `ComputedError` if it does more than move rows."""
    if any(weight.shape[-1] != node.shape[-1] for weight in weights):
        raise ComputedError
    stacked = any(weight.stacked for weight in weights)
    if stacked:
        if len(node.shape) != 3:
            raise ComputedError
        if not all(weight.stacked and weight.shape[0] == node.shape[0] for weight in weights):
            raise ComputedError

    # Leaves and joins are read off directly, since an embedding may have too many rows to follow one by one.
    row_axis = 1 if stacked else 0
    if isinstance(node, Leaf):
        yield Rows(node.weight, range(node.shape[-2]))
    elif isinstance(node, Join) and node.axis == row_axis:
        for part in node.parts:
            yield from _find_parts(part, weights)
    else:
        yield from _follow_rows(node, weights, experts=node.shape[0] if stacked else 1)


def _follow_rows(node: Node, weights: list[Weight], experts: int) -> Iterator[Rows]:
    """Yield a part for each range of rows that come from one weight, in an expression of [experts, height, width].

    The first column tells which row of which weight each row is, and a range's first row gives the order of its
    columns. A random sample then checks that all other elements, in all experts, move with those.
    """
    names = [weight.name for weight in weights]
    width = node.shape[-1]
    height = math.prod(node.shape) // width // experts
    random = np.random.default_rng(0)

    first_column = locate(node, np.arange(height) * width, names)
    weight_changes = np.flatnonzero(np.diff(first_column.weights)) + 1
    for start, stop in pairwise([0, *weight_changes.tolist(), height]):
        weight_number = first_column.weights[start]
        factor = first_column.factors[start]
        rows = first_column.indices[start:stop] // width
        columns = locate(node, start * width + np.arange(width), names).indices % width

        expert = random.integers(experts, size=_SAMPLES)
        row = random.integers(stop - start, size=_SAMPLES)
        column = random.integers(width, size=_SAMPLES)
        sample = locate(node, (expert * height + start + row) * width + column, names)
        if (sample.weights != weight_number).any():
            raise ComputedError
        if weight_number < 0:
            yield Rows(_ZEROS, range(stop - start))
            continue

        weight = weights[weight_number]
        expected = (expert * weight.shape[-2] + rows[row]) * width + columns[column]
        repeats_a_column = len(set(columns)) < width
        if (sample.indices != expected).any() or (sample.factors != factor).any() or repeats_a_column:
            raise ComputedError
        yield Rows(
            weight.name,
            rows=range(rows[0], rows[-1] + 1) if _is_consecutive(rows) else rows,
            columns=None if _is_consecutive(columns) else columns,
            factor=float(factor),
        )


def _is_consecutive(indices: Indices) -> bool:
    return bool((np.diff(indices) == 1).all())


def _merge_parts(parts: Iterable[Rows]) -> tuple[Rows, ...]:
    """Turn zeros into the padding of the rows before them, and join neighbours that come from one weight."""
    merged: list[Rows] = []
    for part in parts:
        previous = merged[-1] if merged else None
        if part.weight == _ZEROS:
            if previous is None:
                raise ComputedError
            merged[-1] = replace(previous, padding=previous.padding + part.count)
        elif previous and previous.weight == part.weight and not previous.padding and alike(previous, part):
            merged[-1] = replace(part, rows=np.concatenate([previous.rows, part.rows]))
        else:
            merged.append(part)
    return tuple(merged)


def alike(one: Rows, other: Rows) -> bool:
    """Tell whether two parts have the same columns and factor, so that one quantization of a weight serves both."""
    return one.factor == other.factor and np.array_equal(one.columns, other.columns)  # type: ignore[arg-type]
