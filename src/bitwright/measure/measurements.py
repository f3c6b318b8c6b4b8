"""The statistics of every site, on disk.

Where a stack's Hessians would be far larger than the activations that they come from, the activations are kept
instead, and each job rebuilds the Hessians of its own experts.
"""

from collections.abc import Sequence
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


def keeps_hessians(inventory: Inventory, layer: int) -> bool:
    """Experts with a norm of their own cannot be run without the rest of their block."""
    normed = layer in inventory.graph.experts and inventory.graph.experts[layer].normed
    return normed or hessian_bytes(inventory, layer, experts=True) <= KEPT_HESSIAN_BYTES


def lacking_stages(inventory: Inventory, folder: Path) -> set[int]:
    """The stages of which some statistics are not in the folder."""
    stages = set()
    for site, (weight, *_) in inventory.sites().items():
        stage = ENTRY if weight.layer is None else weight.layer
        rebuilt = weight.stacked and not keeps_hessians(inventory, stage)
        names = [site.rpartition(".")[0]] * weight.writes if rebuilt else [site]  # the experts' activations, once
        names += [f"{site}.rows{index}" for index in range(len(row_tiles(weight)))]
        names += [f"{site}.pooled"] if weight.stacked and not weight.writes else []
        if not all((folder / f"{name}.safetensors").exists() for name in names):
            stages.add(stage)
    return stages


class Measurements:
    def __init__(
        self, folder: Path, model: BlockModel, journal: Journal | None = None, *, shrink_more: bool = False
    ) -> None:
        #: Whether the text may be of one kind alone, so that the Hessians are shrunk more.
        self.shrink_more = shrink_more
        self.folder, self._model, self._save = folder, model, journal.save if journal else save_atomically
        self._activations = lru_cache(maxsize=1)(lambda path: Saved(path).load_all(model.device))
        #: All the runs of a stack share them.
        self.row_metrics = lru_cache(maxsize=HELPERS)(self._row_metrics)

    def save(self, site: str, matrices: Sequence[dict[str, Tensor]]) -> None:
        self._save(stacked(site, matrices), self._path(site))

    def save_directions(self, site: str, directions: Directions) -> None:
        for index, tile in enumerate(directions.tiles):
            self.save(f"{site}.rows{index}", [tile.finish(tile.tokens)])

    def save_activations(self, experts: str, route: Route, gradient: Tensor) -> None:
        self._save({**route._asdict(), "gradient": gradient}, self._path(experts))

    def load(self, site: str, part: slice = slice(None)) -> Statistics:
        if self._path(site).exists():
            saved = Saved(self._path(site))
            tensors = {key: saved.load(key, part) for key in saved.tensors}
        else:
            tensors = stacked(site, self._rebuild(site, part))
        device = self._model.device
        return Statistics(symmetric(tensors["hessian"].to(device)), tensors["shares"].to(device), tensors["tokens"])

    def pooled(self, site: str) -> Tensor:
        """The sum of a stack's Hessians."""
        return self.load(f"{site}.pooled").H[0]

    def directions(self, weight: Weight) -> list[Statistics]:
        """G for each of a weight's tiles. A stack's experts share theirs."""
        return [self.load(f"{weight.site}.rows{index}") for index in range(len(row_tiles(weight)))]

    def _row_metrics(self, weight: Weight) -> tuple[RowMetric, ...]:
        return tuple(row_metric(tile.H, tile.tokens, shrink_more=self.shrink_more) for tile in self.directions(weight))

    @torch.no_grad()
    def _rebuild(self, site: str, part: slice) -> list[dict[str, Tensor]]:
        layer = self._model.inventory.sites()[site][0].layer or 0
        experts = self._model.experts[layer]
        saved = self._activations(self._path(experts.name))
        route = Route(*(saved[field] for field in Route._fields))
        return expert_sums(experts, route, saved["gradient"], part, [site])[site]

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.safetensors"
