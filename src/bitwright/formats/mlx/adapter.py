"""An adapter as `mlx_lm.lora` saves it: LoRA or DoRA factors, or the whole tensors of a `full` fine-tune."""

from collections import defaultdict
from functools import partial
from typing import Any, Literal

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from bitwright.formats.mlx.names import is_shifted_norm, mlx_name, to_mlx
from bitwright.model.weights.binding import bare_name
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.lora import SAVE_AGAIN, Adapter, rows_of_stack
from bitwright.model.weights.peft import Alpha
from bitwright.model.weights.weight import Weight
from bitwright.store.adapter_files import ADAPTER_CONFIG
from bitwright.store.files import Store
from bitwright.textfiles import validate

_FACTORS = ("lora_a", "lora_b", "m")


class _LoraParameters(BaseModel):
    model_config = ConfigDict(strict=True)

    #: The multiple of the factors' product that is added. Unlike PEFT's alpha, it is not divided by the rank.
    scale: Alpha
    #: The modules to adapt, by their names within a block or within the model. By default, every linear of a block.
    keys: list[str] | None = None


class _MlxConfig(BaseModel):
    """The fields of adapter_config.json that merging reads."""

    model_config = ConfigDict(strict=True)

    fine_tune_type: Literal["lora", "dora", "full"] = "lora"
    #: How many of the last blocks were trained. Zero or less means all.
    num_layers: int | None = None
    lora_parameters: _LoraParameters | None = None


class MlxAdapter(Adapter):
    """Merges an mlx-lm adapter into its base model, whose tensors it finds by MLX's names for them."""

    remedy = "Merge it with mlx_lm.fuse, and quantize the result."
    _other_base = "Name the model that it was trained on, or merge it with mlx_lm.fuse and quantize the result."

    def __init__(self, store: Store, settings: dict[str, Any], base: Inventory) -> None:
        super().__init__(store, base)
        self._config = validate(_MlxConfig, settings, store.locate(ADAPTER_CONFIG))
        if self._config.fine_tune_type != "full" and not self._config.lora_parameters:
            raise self.refusal(
                "has no lora_parameters in its config, so its scale is unknown",
                "Restore the adapter_config.json that mlx_lm.lora saved with it.",
            )
        #: The base's weights, by MLX's names for them less the prefixes in which mlx-lm and mlx-vlm differ.
        self._weights = {bare_name(mlx_name(base.graph, weight)): weight for weight in base.weights.values()}
        factors: dict[str, dict[str, str]] = defaultdict(dict)
        whole = {}
        for key in self.saved.tensors:
            module, _, leaf = key.rpartition(".")
            if leaf in _FACTORS:
                factors[module][leaf] = key
            else:
                whole[bare_name(key)] = key
        self._replace_tensors(whole)
        for module, parts in factors.items():
            self._add_factors(module, parts)
        self._check_targets({bare_name(module) for module in factors})

    def _add_factors(self, module: str, parts: dict[str, str]) -> None:
        """Check one module's LoRA or DoRA tensors, whose keys `parts` gives, and register their update."""
        parameters = self._config.lora_parameters
        expected = _FACTORS if self._config.fine_tune_type == "dora" else _FACTORS[:2]
        if not parameters or parts.keys() != set(expected):
            raise self.refusal(
                f"has {' and '.join(parts)} for {module}, which is not what a {self._config.fine_tune_type} "
                "fine-tune saves",
                SAVE_AGAIN,
            )
        a = self.load(parts["lora_a"])
        b = self.load(parts["lora_b"])
        pieces = self._pieces(bare_name(module))
        if not pieces:
            raise self.refusal(f"changes {module}, for which no place in the model is known", self._other_base)
        weight = pieces[0][0]
        A, B = self._oriented(module, weight, a, b)
        if A.shape[:-1] != (*B.shape[:-2], B.shape[-1]) or (weight.stacked and "m" in parts):
            raise self.refusal(f"has tensors for {module} that are not factors of a matrix")
        heights = [len(rows) for _, rows in pieces]
        stored = (*weight.shape[:-2], sum(heights), weight.shape[-1])
        adapted = (*B.shape[:-1], A.shape[-1])
        if adapted != stored:
            raise self.misfit(module, stored, adapted)
        magnitudes = self.load(parts["m"]) if "m" in parts else None
        if magnitudes is not None and magnitudes.shape != (len(B),):
            raise self.misfit(parts["m"], (len(B),), tuple(magnitudes.shape))
        for index, (piece, rows) in enumerate(pieces):
            piece_of_B = B.split(heights, -2)[index]
            if piece.stacked:
                self.add_to_stack(piece, A, piece_of_B, parameters.scale)
            else:
                norms = None if magnitudes is None else magnitudes.split(heights)[index]
                self.add_to_rows(piece, A, piece_of_B, parameters.scale, norms, rows.start)

    def _oriented(self, module: str, weight: Weight, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return mlx-lm's factors as A [..., rank, columns] and B [..., rows, rank], so that the update is B A."""
        if weight.stacked and a.dim() == 2 and not len(a) % weight.matrices:
            a = a.unflatten(0, (weight.matrices, -1))  # Older releases of mlx-lm keep it flat.
        if a.dim() != len(weight.shape) or b.dim() != a.dim():
            raise self.refusal(f"has factors for {module} that do not fit its shape, {list(weight.shape)}")
        # A linear's factors are [columns, rank] and [rank, rows], a table's the reverse, and experts' as PEFT's are.
        if weight.stacked:
            return a, b
        if weight.is_table:
            return b, a
        return a.T, b.T

    def _pieces(self, module: str) -> list[tuple[Weight, range]]:
        """List the weights and rows that make up a module of MLX. Gate and up may be joined on either side."""

        def matrix(name: str) -> Weight | None:
            weight = self._weights.get(f"{name}.weight")
            return weight if weight and (weight.stacked or len(weight.shape) == 2) else None

        parent, _, leaf = module.rpartition(".")
        if weight := matrix(module):
            return [(weight, range(weight.shape[-2]))]
        gate = matrix(f"{parent}.gate_proj")
        up = matrix(f"{parent}.up_proj")
        if leaf == "gate_up_proj" and gate and up:
            return [(half, range(half.shape[-2])) for half in (gate, up)]
        if leaf in ("gate_proj", "up_proj") and (joined := matrix(f"{parent}.gate_up_proj")):
            height = joined.shape[0] // 2
            return [(joined, range(height) if leaf == "gate_proj" else range(height, 2 * height))]
        return []

    def _replace_tensors(self, keys: dict[str, str]) -> None:
        """Register the tensors that were saved whole. `keys` maps their bare names to their keys in the file."""
        if not keys:
            return
        unplaced = dict(keys)
        for weight in self.base.weights.values():
            layout = to_mlx(self.base, weight, torch.empty(weight.shape, device="meta"))
            shapes = {bare_name(name): tuple(view.shape) for name, view in layout.items()}
            found = [unplaced.pop(name) for name in shapes if name in unplaced]
            if not found:
                continue
            if len(found) < len(shapes):
                raise self.refusal(f"has only a part of {weight.name}", SAVE_AGAIN)
            for key, shape in zip(found, shapes.values(), strict=True):
                if self.saved.tensors[key].shape != shape:
                    raise self.misfit(key, shape, self.saved.tensors[key].shape)
            if weight.stacked:
                for index, source in enumerate(weight.sources):
                    expert = index if len(weight.sources) > 1 else None
                    self.updates[source].append(partial(self._replace_experts, weight, found[0], expert))
            elif len(weight.shape) == 2 and len(found) == 1:
                self.replace_rows(weight, found[0])
            else:
                self.updates[weight.sources[0]].append(partial(self._replace_rearranged, weight, found))
        if unplaced:
            key = next(iter(unplaced.values()))
            raise self.refusal(f"has {key}, for which no place in the model is known", self._other_base)

    def _replace_experts(self, weight: Weight, key: str, expert: int | None, values: Tensor, part: slice) -> None:
        """Overwrite `values`, which are a part of a stored stack or of one `expert`, with the tuned ones."""
        tuned = self.saved.load(key, part) if expert is None else self.saved.load(key, slice(expert, expert + 1))[0]
        rows_of_stack(weight, values).copy_(tuned)

    def _replace_rearranged(self, weight: Weight, keys: list[str], values: Tensor, part: slice) -> None:
        """Overwrite `values` with tuned ones that MLX stores in another layout.

        MLX's tensors are views of the source's, so filling those views undoes MLX's layout.
        """
        tuned = torch.empty(weight.shape)
        for key, view in zip(keys, to_mlx(self.base, weight, tuned).values(), strict=True):
            view.copy_(self.saved.load(key))
        if is_shifted_norm(self.base.graph.model_type, mlx_name(self.base.graph, weight)):
            tuned -= 1
        values.copy_(tuned[part] if tuned.dim() else tuned)

    def _check_targets(self, adapted: set[str]) -> None:
        """Check that the file has factors for all the modules that the config says were adapted.

        Where the config lists no keys, releases of mlx-lm differ in what they adapt, so the file's own are taken.
        """
        if not self._config.lora_parameters or self._config.num_layers is None:
            return
        keys = self._config.lora_parameters.keys
        kinds = {module.rpartition(".")[2] for module in adapted}
        first_layer = self.base.layers - self._config.num_layers if self._config.num_layers > 0 else 0
        targeted = []
        for name, weight in self._weights.items():
            if weight.quantizable and weight.layer is not None and weight.layer >= first_layer:
                module = name.removesuffix(".weight")
                within_block = module.partition(f".{weight.layer}.")[2]
                is_targeted = weight.part in kinds if keys is None else within_block in map(bare_name, keys)
                if is_targeted:
                    targeted.append(module)
        self.check_complete(targeted, adapted)
