"""The measured sums of every input group, in the work folder.

Where a stack's Hessians would be far larger than the activations that they come from, the activations are kept
instead, and each task rebuilds the Hessians of its experts.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from bitwright.backend.threads import HELPERS
from bitwright.calibrate.windows import LONG_WINDOW
from bitwright.errors import BitwrightError
from bitwright.measure.experts import Rest, expert_sums, for_runs, rest_sums
from bitwright.measure.held_out import PREFIX, HeldOut, ValidationShape, kind_of
from bitwright.measure.hessians import (
    Hessians,
    OutputHessian,
    Shrinkage,
    Statistics,
    Sums,
    has_pooled_hessian,
    regularized_hessians,
    regularized_output_ldl,
    row_tiles,
)
from bitwright.measure.sample import gradient_tokens, validation_shape
from bitwright.measure.triangles import add_gram, pack_triangle, stacked, unpack_triangles
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.experts import Expert, Route
from bitwright.model.run.tape import ENTRY
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.rotation import Rotation
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe
from bitwright.solver.hessian import OutputLDL
from bitwright.store.scratch import Journal, Saved, save_atomically

#: One layer's expert Hessians are kept up to this size.
KEPT_HESSIAN_BYTES = 400_000_000

#: The sums that every matrix has.
_SUMS = "hessian", "shares", "tokens", "input_losses"


class Measurements:
    """A folder of measured sums, with a file for each input group, each tile of G and each pooled Hessian."""

    def __init__(
        self,
        folder: Path,
        model: BlockModel,
        journal: Journal | None = None,
        *,
        shrinkage: Mapping[str, Shrinkage] | None = None,
        low_disk: bool = False,
    ) -> None:
        """Open a folder.

        `shrinkage` is what validation chose for each kind of input group. With `low_disk`, the experts'
        activations are kept wherever they are smaller than their Hessians.
        """
        self.folder = folder
        self._model = model
        self._save = journal.save if journal else save_atomically
        self._shrinkage = shrinkage or {}
        self._low_disk = low_disk
        self._activations = lru_cache(maxsize=1)(lambda path: Saved(path).load_all(model.device))
        # All the ranges of a stack's experts share one G, so its factors are cached.
        self._output_ldls = lru_cache(maxsize=HELPERS)(self._factor_output_hessians)

    def keeps_hessians(self, layer: int, tokens: int) -> bool:
        """Return whether a layer's expert Hessians are saved, rather than the activations of so many tokens."""
        inventory = self._model.inventory
        dtype = self._model.backend.precision.dtype
        instead = activation_bytes(inventory, layer, tokens, dtype) if self._low_disk else None
        return keeps_hessians(inventory, layer, instead)

    def has(self, input_group: str) -> bool:
        """Return whether an input group's sums are saved."""
        return _path(self.folder, input_group).exists()

    def save(self, input_group: str, matrices: Sequence[Sums]) -> None:
        """Save the sums of an input group's one matrix, or of all its experts."""
        tensors = _stacked(input_group, matrices)
        for index, sums in enumerate(matrices):
            tensors |= {f"{index}:{key}": tensor for key, tensor in sums.items() if key.startswith(PREFIX)}
        self._save(tensors, _path(self.folder, input_group))

    def save_output_hessian(self, input_group: str, G: OutputHessian) -> None:
        """Save each tile of an input group's G."""
        for index, tile in enumerate(G.tiles):
            self.save(f"{input_group}.rows{index}", [tile.finish(tile.tokens)])

    def save_activations(self, experts: str, route: Route, gradient: Tensor, holds_out: ValidationShape) -> None:
        """Save what a layer's expert Hessians can be rebuilt from, in the dtype of the passes.

        The route is that of all the tokens, and the gradient that of the sampled ones, which come first.
        """
        dtype = self._model.backend.precision.dtype
        tensors = route._asdict() | {"x": route.x.to(dtype), "gradient": gradient.to(dtype)}
        tensors["holds_out"] = torch.tensor(holds_out)
        self._save(tensors, _path(self.folder, experts))

    def load(self, input_group: str, part: slice = slice(None)) -> Statistics:
        """Return an input group's measured sums, for the range `part` of its experts."""
        return next(self.load_each([input_group], part))

    def load_each(self, input_groups: Sequence[str], part: slice) -> Iterator[Statistics]:
        """Yield the sums of several input groups. Those of the same experts are rebuilt in one run through them."""
        lacking = [input_group for input_group in input_groups if not self.has(input_group)]
        rebuilt = self._rebuild(lacking, part) if lacking else {}
        for input_group in input_groups:
            # The sums get no name here, so that this generator does not keep them alive.
            yield self._whole(*self._read(input_group, part, rebuilt.pop(input_group, None)))

    def load_apart(self, name: str, matrix: int = 0) -> tuple[Statistics, HeldOut | None]:
        """Return one matrix's sums without the tokens that it holds out, and those tokens."""
        part = slice(matrix, matrix + 1)
        tensors, (held,) = self._read(name, part, None if self.has(name) else self._rebuild([name], part)[name])
        if held:
            tensors["tokens"] = tensors["tokens"] - len(held.x)
        return self._statistics(tensors), held

    def _read(self, name: str, part: slice, rebuilt: list[Sums] | None) -> tuple[Sums, list[HeldOut | None]]:
        """Return the stacked sums of a range of matrices, and what each of them holds out."""
        if rebuilt is not None:
            return _stacked(name, rebuilt), [HeldOut.among(sums) for sums in rebuilt]
        device = self._model.device
        saved = Saved(_path(self.folder, name))
        tensors = {key: saved.load(key, part, device if key == "hessian" else None) for key in _SUMS}
        held_out = []
        for index in range(saved.tensors["tokens"].shape[0])[part]:
            keys = [key for key in saved.tensors if key.startswith(f"{index}:")]
            held_out.append(HeldOut.among({key.partition(":")[2]: saved.load(key, device=device) for key in keys}))
        return tensors, held_out

    def _whole(self, tensors: Sums, held_out: list[HeldOut | None]) -> Statistics:
        """Return the statistics of all the tokens, with those that were held out added to H."""
        for index, held in enumerate(held_out):
            if held:
                lower = held.weights.new_zeros(held.x.shape[1], held.x.shape[1])
                add_gram(lower, held.x * held.weights.sqrt()[:, None], self._model.backend)
                tensors["hessian"][index] += pack_triangle(lower)
                del lower
        return self._statistics(tensors)

    def _statistics(self, tensors: Sums) -> Statistics:
        device = self._model.device
        H = unpack_triangles(tensors.pop("hessian").to(device))
        return Statistics(H, tensors["shares"].to(device), tensors["tokens"], tensors["input_losses"])

    def regularized(self, input_group: list[Weight], statistics: Statistics, rotation: Rotation) -> Hessians:
        """Return an input group's regularized Hessians, with its pooled H and its G where it has those."""
        first = input_group[0]
        tiles = self._output_ldls(first)
        strength = self._shrinkage_of(first).H
        # The pooled H has no name here, so that it is freed once a rotation has copied it.
        return regularized_hessians(input_group, statistics, self._pooled(first), tiles, rotation, strength)

    def _shrinkage_of(self, weight: Weight) -> Shrinkage:
        is_validated = weight.quantizable and weight.layer is not None
        return self._shrinkage.get(kind_of(weight.input_group), Shrinkage()) if is_validated else Shrinkage()

    def _pooled(self, weight: Weight) -> Tensor | None:
        """Return the H of all a layer's experts together, if this weight has one."""
        return self.load(f"{weight.input_group}.pooled").H[0] if has_pooled_hessian(weight) else None

    def output_hessians(self, weight: Weight) -> list[Statistics]:
        """Return the measured G of each of a weight's tiles. A stack's experts share theirs."""
        return [self.load(f"{weight.input_group}.rows{index}") for index in range(len(row_tiles(weight)))]

    def _factor_output_hessians(self, weight: Weight) -> tuple[OutputLDL, ...]:
        strength = self._shrinkage_of(weight).G
        if strength is None or not current_recipe().row_feedback:
            return ()
        return tuple(regularized_output_ldl(G, strength) for G in self.output_hessians(weight))

    @torch.no_grad()
    def _rebuild(self, input_groups: list[str], part: slice) -> dict[str, list[Sums]]:
        """Run a range of a layer's experts on the saved activations, and return their sums."""
        layer = self._model.inventory.input_groups()[input_groups[0]][0].layer or 0
        experts = self._model.experts[layer]
        saved = self._activations(_path(self.folder, experts.name))
        route = Route(*(saved[field] for field in Route._fields))
        sampled = len(saved["gradient"])
        of_rest = route.of(slice(sampled, None))
        assignments = experts.assignments(of_rest.chosen)

        def sums(expert: Expert) -> dict[str, Sums]:
            runs = assignments[expert.number]
            return rest_sums(experts, for_runs(experts, expert, runs, down=False), of_rest, runs, input_groups)

        rest = Rest(len(route.x) / sampled, sums) if len(of_rest.x) else Rest()
        holds_out = ValidationShape(*saved["holds_out"].tolist())
        return expert_sums(experts, route.of(slice(sampled)), saved["gradient"], part, input_groups, rest, holds_out)


def hessian_bytes(inventory: Inventory, layer: int | None, *, experts: bool) -> int:
    """Return the bytes on disk of a layer's Hessians: either those of its routed experts, or all others with each G."""
    weights = [first for first, *_ in inventory.input_groups().values() if first.layer == layer]
    input_bytes = sum(
        2 * weight.matrices * (weight.shape[-1] + 1) ** 2 for weight in weights if weight.stacked == experts
    )
    if experts:
        return input_bytes
    return input_bytes + output_hessian_bytes(inventory, layer)


def output_hessian_bytes(inventory: Inventory, layer: int | None) -> int:
    """Return the bytes on disk of each G of a layer."""
    weights = (first for first, *_ in inventory.input_groups().values() if first.layer == layer)
    return sum(2 * size**2 for weight in weights for size in row_tiles(weight))


def activation_bytes(inventory: Inventory, layer: int, tokens: int, dtype: torch.dtype) -> int:
    """Return the bytes of the activations from which a layer's expert Hessians can be rebuilt."""
    routed = inventory.graph.experts[layer]
    with_gradients = gradient_tokens(inventory, tokens) + LONG_WINDOW  # The sample is a whole number of windows.
    tokens += validation_shape(tokens).tokens
    vectors = tokens + min(tokens, with_gradients)
    return vectors * dtype.itemsize * routed.hidden + 12 * tokens * routed.top_k


def keeps_hessians(inventory: Inventory, layer: int, instead: int | None = None) -> bool:
    """Return whether a layer's expert Hessians are saved, rather than rebuilt. Either way, they come out the same.

    To save disk, give the bytes of the activations that would be kept `instead`.
    """
    # Experts that normalize their output cannot be run without the rest of their block.
    if layer in inventory.graph.experts and inventory.graph.experts[layer].normed:
        return True
    return hessian_bytes(inventory, layer, experts=True) <= min(KEPT_HESSIAN_BYTES, instead or sys.maxsize)


def lacking_stages(inventory: Inventory, folder: Path) -> set[int]:
    """Return the stages of which some sums are not in the folder."""
    stages = set()
    for input_group, (weight, *_) in inventory.input_groups().items():
        experts = (weight.writer or input_group).rpartition(".")[0]
        can_be_rebuilt = weight.stacked and _path(folder, experts).exists()
        names = [f"{input_group}.rows{index}" for index in range(len(row_tiles(weight)))]
        if not can_be_rebuilt:
            names.append(input_group)
        if has_pooled_hessian(weight):
            names.append(f"{input_group}.pooled")
        if not all(_path(folder, name).exists() for name in names):
            stages.add(ENTRY if weight.layer is None else weight.layer)
    return stages


def _stacked(input_group: str, matrices: Sequence[Sums]) -> Sums:
    """Stack the sums of several matrices as they are saved, and refuse any that are not finite."""
    tensors = {key: stacked([sums[key] for sums in matrices]) for key in _SUMS}
    H = tensors["hessian"]
    if H.numel() and not (H.amax() - H.amin()).isfinite():
        raise BitwrightError(
            f"The activations or gradients at {input_group} overflow float32. Check that the model runs."
        )
    return tensors


def _path(folder: Path, name: str) -> Path:
    return folder / f"{name}.safetensors"
