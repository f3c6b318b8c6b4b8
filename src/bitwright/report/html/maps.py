"""Lay out heat maps: a figure by layer and role, and tokens by layer and expert."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from bitwright.inspecting.summary import Item
from bitwright.model.graph.roles import QUANTIZABLE, Role, layer_of

SHADES = 9
_MAX_ROWS, _MAX_COLUMNS = 512, 40  # far above any real model; a stranger's names can't swell the page past them
_ABBREVIATED = re.compile(r"_proj|\.weight$|^attn_|^ffn_|_exps")

Place = tuple[int | None, str]  # layer, column


@dataclass(frozen=True)
class LayerMap:
    """A layer map has a row for each layer, and a column for each role or projection."""

    title: str
    columns: Sequence[str]
    #: Per layer its name, and per column a text and a shade, or None.
    rows: Sequence[tuple[str, Sequence[tuple[str, int] | None]]]
    #: Likewise for what belongs to no layer.
    outside: Sequence[tuple[str, tuple[str, int]]]
    kind = "layers"


@dataclass(frozen=True)
class ExpertMap:
    """An expert map shows how many calibration tokens reached each expert of each layer."""

    tokens: Mapping[int, Sequence[int]]
    kind = "experts"

    @property
    def experts(self) -> int:
        return max(map(len, self.tokens.values()))

    def shades(self, layer: int) -> list[int | None]:
        """Shade each expert from 1/16 of the layer's mean to 16 times it. One that saw no token gets None."""
        counts = self.tokens[layer]
        mean = sum(counts) / len(counts)
        return [_shade(0.5 + math.log2(count / mean) / 8) if count else None for count in counts]


def place_of(name: str, role: str) -> Place:
    """Return a tensor's layer and column. Each projection has a column, and other tensors have their role's."""
    layer = None if role in (Role.VISION, Role.AUDIO, Role.MTP) else layer_of(name)
    if role not in QUANTIZABLE or layer is None:
        return layer, role
    part = name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    return layer, f"{role} {_ABBREVIATED.sub('', part)}"


def bits_map(title: str, items: Iterable[Item]) -> LayerMap | None:
    """Return the map of bits per weight, or None if no tensor has a known size."""
    nbytes: dict[Place, float] = defaultdict(float)
    parameters: dict[Place, int] = defaultdict(int)
    for item in items:
        if item.parameters and item.nbytes is not None:
            place = place_of(item.name, item.role)
            nbytes[place] += item.nbytes
            parameters[place] += item.parameters
    bits = {place: 8 * nbytes[place] / count for place, count in parameters.items()}
    return _layer_map(title, bits, lambda b: (f"{b:.1f}" if b < 10 else f"{b:.0f}", _shade((b - 2) / 7)))


def loss_map(title: str, losses: Mapping[Place, float]) -> LayerMap | None:
    """Return the map of each place's share of the loss, in percent."""
    positive = {place: loss for place, loss in losses.items() if loss > 0}
    total, most = sum(positive.values()), max(positive.values(), default=0)
    return _layer_map(title, positive, lambda x: (f"{100 * x / total:.2f}", _shade(1 + math.log10(x / most) / 2)))


def _shade(share: float) -> int:
    return min(SHADES - 1, max(0, int(share * SHADES)))


def _layer_map(title: str, values: Mapping[Place, float], cell: Callable[[float], tuple[str, int]]) -> LayerMap | None:
    layers = sorted({layer for layer, _ in values if layer is not None})[:_MAX_ROWS]
    columns = sorted({column for layer, column in values if layer is not None})[:_MAX_COLUMNS]
    rows = [(str(n), [cell(values[n, c]) if (n, c) in values else None for c in columns]) for n in layers]
    outside = [(column, cell(value)) for (layer, column), value in values.items() if layer is None]
    return LayerMap(title, columns, rows, outside) if values else None
