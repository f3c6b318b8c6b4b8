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
from bitwright.measure.statistics import Directions, Statistics, row_tiles, stacked, symmetric
from bitwright.model.blocks import BlockModel
from bitwright.model.experts import Route
from bitwright.model.inventory import Inventory
from bitwright.model.tape import ENTRY
from bitwright.model.weight import Weight
from bitwright.solver.rows import RowMetric, row_metric
from bitwright.store.scratch import Journal, Saved, save_atomically

#: One layer's expert Hessians are kept up to this size.
KEPT_HESSIAN_BYTES = 400_000_000


def hessian_bytes(inventory: Inventory, layer: int | None, *, experts: bool) -> int:
    sites = (site[0] for site in inventory.sites().values())
    own = [weight for weight in sites if weight.layer == layer]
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
    for site, (weight, *_) in inventory.sites().items():
        stage = ENTRY if weight.layer is None else weight.layer
        activations = weight.stacked and (folder / f"{(weight.writer or site).rpartition('.')[0]}.safetensors").exists()
        names = [] if activations else [site]
        names += [f"{site}.rows{index}" for index in range(len(row_tiles(weight)))]
        names += [f"{site}.pooled"] if weight.stacked and not weight.writes else []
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
        frugal: bool = False,
    ) -> None:
        """A `frugal` one keeps the experts' activations wherever those are smaller than their Hessians."""
        #: Whether the text may be of one kind alone, so that the Hessians are shrunk more.
        self.shrink_more, self._frugal = shrink_more, frugal
        self.folder, self._model, self._save = folder, model, journal.save if journal else save_atomically
        self._activations = lru_cache(maxsize=1)(lambda path: Saved(path).load_all(model.device))
        #: All the runs of a stack share them.
        self.row_metrics = lru_cache(maxsize=HELPERS)(self._row_metrics)

    def keeps_hessians(self, layer: int, tokens: int) -> bool:
        inventory, dtype = self._model.inventory, self._model.backend.precision.dtype
        instead = activation_bytes(inventory, layer, tokens, dtype) if self._frugal else None
        return keeps_hessians(inventory, layer, instead)

    def has(self, site: str) -> bool:
        return self._path(site).exists()

    def save(self, site: str, matrices: Sequence[dict[str, Tensor]]) -> None:
        self._save(stacked(site, matrices), self._path(site))

    def save_directions(self, site: str, directions: Directions) -> None:
        for index, tile in enumerate(directions.tiles):
            self.save(f"{site}.rows{index}", [tile.finish(tile.tokens)])

    def save_activations(self, experts: str, route: Route, gradient: Tensor) -> None:
        dtype = self._model.backend.precision.dtype
        self._save(route._asdict() | {"x": route.x.to(dtype), "gradient": gradient.to(dtype)}, self._path(experts))

    def load(self, site: str, part: slice = slice(None)) -> Statistics:
        return next(self.load_each([site], part))

    def load_each(self, sites: Sequence[str], part: slice) -> Iterator[Statistics]:
        """The two sites of the same experts are rebuilt in one run through them."""
        lacking, device = [site for site in sites if not self._path(site).exists()], self._model.device
        rebuilt = self._rebuild(lacking, part) if lacking else {}
        for site in sites:
            if site in rebuilt:
                tensors = stacked(site, rebuilt.pop(site))
            else:
                saved = Saved(self._path(site))
                tensors = {key: saved.load(key, part, device if key == "hessian" else None) for key in saved.tensors}
            yield Statistics(
                symmetric(tensors.pop("hessian").to(device)), tensors["shares"].to(device), tensors["tokens"]
            )

    def pooled(self, site: str) -> Tensor:
        """The sum of a stack's Hessians."""
        return self.load(f"{site}.pooled").H[0]

    def directions(self, weight: Weight) -> list[Statistics]:
        """G for each of a weight's tiles. A stack's experts share theirs."""
        return [self.load(f"{weight.site}.rows{index}") for index in range(len(row_tiles(weight)))]

    def _row_metrics(self, weight: Weight) -> tuple[RowMetric, ...]:
        return tuple(row_metric(tile.H, tile.tokens, shrink_more=self.shrink_more) for tile in self.directions(weight))

    @torch.no_grad()
    def _rebuild(self, sites: list[str], part: slice) -> dict[str, list[dict[str, Tensor]]]:
        layer = self._model.inventory.sites()[sites[0]][0].layer or 0
        experts = self._model.experts[layer]
        saved = self._activations(self._path(experts.name))
        route = Route(*(saved[field] for field in Route._fields))
        return expert_sums(experts, route, saved["gradient"], part, sites)

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
