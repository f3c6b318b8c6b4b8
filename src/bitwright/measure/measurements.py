"""The statistics of every site, on disk.

Where a stack's Hessians would be far larger than the activations that they come from, the activations are kept
instead, and each job rebuilds the Hessians of its own experts.
"""

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from bitwright.backend.threads import HELPERS
from bitwright.measure.experts import expert_sums
from bitwright.measure.statistics import OutputHessian, Statistics, row_tiles, stacked, symmetric
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.experts import Route
from bitwright.model.run.tape import ENTRY
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.solver.rows import OutputLDL, row_metric
from bitwright.store.scratch import Journal, Saved, save_atomically

#: One layer's expert Hessians are kept up to this size.
KEPT_HESSIAN_BYTES = 400_000_000


def hessian_bytes(inventory: Inventory, layer: int | None, *, experts: bool) -> int:
    input_groups = (input_group[0] for input_group in inventory.input_groups().values())
    own = [weight for weight in input_groups if weight.layer == layer]
    inputs = sum(2 * w.matrices * (w.shape[-1] + 1) ** 2 for w in own if w.stacked == experts)
    return inputs if experts else inputs + sum(2 * size**2 for weight in own for size in row_tiles(weight))


def activation_bytes(inventory: Inventory, layer: int, tokens: int, dtype: torch.dtype) -> int:
    """Of what a layer's expert Hessians can be rebuilt from."""
    routed = inventory.graph.experts[layer]
    return tokens * (2 * dtype.itemsize * routed.hidden + 12 * routed.top_k)


def keeps_hessians(inventory: Inventory, layer: int, instead: int | None = None) -> bool:
    """To save disk, give the bytes that would be kept `instead`. Either way, the same Hessians come out.

    Experts with a norm of their own cannot be run without the rest of their block.
    """
    normed = layer in inventory.graph.experts and inventory.graph.experts[layer].normed
    return normed or hessian_bytes(inventory, layer, experts=True) <= min(KEPT_HESSIAN_BYTES, instead or sys.maxsize)


def lacking_stages(inventory: Inventory, folder: Path) -> set[int]:
    """The stages of which some statistics are not in the folder."""
    stages = set()
    for input_group, (weight, *_) in inventory.input_groups().items():
        stage = ENTRY if weight.layer is None else weight.layer
        activations = (
            weight.stacked and (folder / f"{(weight.writer or input_group).rpartition('.')[0]}.safetensors").exists()
        )
        names = [] if activations else [input_group]
        names += [f"{input_group}.rows{index}" for index in range(len(row_tiles(weight)))]
        names += [f"{input_group}.pooled"] if weight.stacked and not weight.writes_residual else []
        if not all((folder / f"{name}.safetensors").exists() for name in names):
            stages.add(stage)
    return stages


class Measurements:
    def __init__(
        self,
        folder: Path,
        model: BlockModel,
        journal: Journal | None = None,
        *,
        shrink_more: bool = False,
        low_disk: bool = False,
    ) -> None:
        """A `low_disk` one keeps the experts' activations wherever those are smaller than their Hessians."""
        #: Whether the text may be of one kind alone, so that the Hessians are shrunk more.
        self.shrink_more, self._low_disk = shrink_more, low_disk
        self.folder, self._model, self._save = folder, model, journal.save if journal else save_atomically
        self._activations = lru_cache(maxsize=1)(lambda path: Saved(path).load_all(model.device))
        #: All the runs of a stack share them.
        self.row_metrics = lru_cache(maxsize=HELPERS)(self._row_metrics)

    def keeps_hessians(self, layer: int, tokens: int) -> bool:
        inventory, dtype = self._model.inventory, self._model.backend.precision.dtype
        instead = activation_bytes(inventory, layer, tokens, dtype) if self._low_disk else None
        return keeps_hessians(inventory, layer, instead)

    def has(self, input_group: str) -> bool:
        return self._path(input_group).exists()

    def save(self, input_group: str, matrices: Sequence[dict[str, Tensor]]) -> None:
        self._save(stacked(input_group, matrices), self._path(input_group))

    def save_directions(self, input_group: str, directions: OutputHessian) -> None:
        for index, tile in enumerate(directions.tiles):
            self.save(f"{input_group}.rows{index}", [tile.finish(tile.tokens)])

    def save_activations(self, experts: str, route: Route, gradient: Tensor) -> None:
        dtype = self._model.backend.precision.dtype
        self._save(route._asdict() | {"x": route.x.to(dtype), "gradient": gradient.to(dtype)}, self._path(experts))

    def load(self, input_group: str, part: slice = slice(None)) -> Statistics:
        return next(self.load_each([input_group], part))

    def load_each(self, input_groups: Sequence[str], part: slice) -> Iterator[Statistics]:
        """The two sites of the same experts are rebuilt in one run through them."""
        lacking, device = (
            [input_group for input_group in input_groups if not self._path(input_group).exists()],
            self._model.device,
        )
        rebuilt = self._rebuild(lacking, part) if lacking else {}
        for input_group in input_groups:
            if input_group in rebuilt:
                tensors = stacked(input_group, rebuilt.pop(input_group))
            else:
                saved = Saved(self._path(input_group))
                tensors = {key: saved.load(key, part, device if key == "hessian" else None) for key in saved.tensors}
            yield Statistics(
                symmetric(tensors.pop("hessian").to(device)), tensors["shares"].to(device), tensors["tokens"]
            )

    def pooled(self, input_group: str) -> Tensor:
        """The sum of a stack's Hessians."""
        return self.load(f"{input_group}.pooled").H[0]

    def directions(self, weight: Weight) -> list[Statistics]:
        """G for each of a weight's tiles. A stack's experts share theirs."""
        return [self.load(f"{weight.input_group}.rows{index}") for index in range(len(row_tiles(weight)))]

    def _row_metrics(self, weight: Weight) -> tuple[OutputLDL, ...]:
        return tuple(row_metric(tile.H, tile.tokens, shrink_more=self.shrink_more) for tile in self.directions(weight))

    @torch.no_grad()
    def _rebuild(self, input_groups: list[str], part: slice) -> dict[str, list[dict[str, Tensor]]]:
        layer = self._model.inventory.input_groups()[input_groups[0]][0].layer or 0
        experts = self._model.experts[layer]
        saved = self._activations(self._path(experts.name))
        route = Route(*(saved[field] for field in Route._fields))
        return expert_sums(experts, route, saved["gradient"], part, input_groups)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
