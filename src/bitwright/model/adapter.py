"""A LoRA adapter as PEFT saves it, merged into each tensor as that is read."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.model.inventory import Inventory
from bitwright.model.names import Names
from bitwright.model.weight import Weight
from bitwright.store.files import Store
from bitwright.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from bitwright.store.scratch import Saved
from bitwright.textfiles import parse_json_object

#: Takes a run of a stored tensor's first axis, in float32, and changes it in place.
Update = Callable[[Tensor, slice], object]

_REMEDY = "Merge it with PEFT's merge_and_unload, and quantize the result."
_KEY = re.compile(r"(?:base_model\.model\.)?(?P<module>.+?)(?:\.lora_(?P<part>\w+?)(?:\.weight)?)?")
_MERGED_OTHERWISE = ("alora_invocation_tokens", "layer_replication", "use_qalora", "arrow_config", "use_bdlora")


class Adapter:
    def __init__(self, store: Store, base: Inventory) -> None:
        self._name, self._base, self._names = store.name, base, Names(base.graph)
        self._settings = settings = parse_json_object(store.read(ADAPTER_CONFIG) or b"", store.locate(ADAPTER_CONFIG))
        start = str(settings.get("init_lora_weights"))
        if str(settings.get("peft_type")).upper() != "LORA" or any(settings.get(key) for key in _MERGED_OTHERWISE):
            raise self._refusal("is not a plain LoRA or DoRA")
        if start.startswith(("pissa", "olora", "corda", "loftq", "lora_ga")):
            raise self._refusal(f"was trained on a base that {start} had changed")
        self._saved = Saved(store.on_disk([ADAPTER_WEIGHTS]).folder / ADAPTER_WEIGHTS)
        #: For each stored tensor of the base that it changes. Whole tensors are replaced before anything is added.
        self.updates: dict[str, list[Update]] = defaultdict(list)
        modules: dict[str, dict[str | None, str]] = defaultdict(dict)
        for key in self._saved.tensors:
            found = _KEY.fullmatch(key)
            assert found
            modules[found["module"]][found["part"]] = key
        for module, parts in sorted(modules.items(), key=lambda pair: None not in pair[1]):
            self._add(module.replace(".base_layer", ""), parts)

    def _add(self, module: str, parts: dict[str | None, str]) -> None:
        if whole := parts.get(None):
            for weight, first in self._weights(module, self._saved.tensors[whole].shape):
                self.updates[weight.sources[0]].append(partial(self._replace, whole, first))
            return
        keys = [parts.get(side) or parts.get(f"embedding_{side}") for side in "AB"]
        if not keys[0] or not keys[1] or len(parts) > 2 + ("magnitude_vector" in parts):
            raise self._refusal(f"has other tensors than A and B for {module}")
        A, B = (self._saved.load(key).float() for key in keys if key)
        A, B = (B.T, A.T) if "embedding_A" in parts else (A, B)
        if A.dim() != 2 or B.dim() != 2 or len(A) != B.shape[1]:
            raise self._refusal(f"has an A and a B for {module} that are not factors of a matrix")
        if stacks := self._stacks(module, len(B), A.shape[1]):
            count, first = stacks[0].matrices, 0
            A, B = A.unflatten(0, (count, -1)), B.unflatten(1, (-1, count)).permute(2, 0, 1)
            alternate = self._base.graph.experts[stacks[0].layer or 0].interleaved and len(stacks) > 1
            for index, weight in enumerate(stacks):
                rows = B[:, index::2] if alternate else B.chunk(len(stacks), 1)[index]
                for expert, source in enumerate(weight.sources):
                    own = expert if len(weight.sources) > 1 else None
                    self.updates[source].append(partial(_add_to_stack, weight, own, A, rows, self._scale(module, A)))
            return
        magnitudes = self._saved.load(parts["magnitude_vector"]).float() if "magnitude_vector" in parts else None
        if magnitudes is not None and "embedding_A" in parts:
            raise self._refusal(f"has DoRA on the table {module}")
        for weight, first in self._weights(f"{module}.weight", (len(B), A.shape[1])):
            norms = None if magnitudes is None else magnitudes[first:]
            self.updates[weight.sources[0]].append(partial(_add_to_rows, A, B[first:], self._scale(module, A), norms))

    def _scale(self, module: str, A: Tensor) -> float:
        patterns = self._settings.get("alpha_pattern") or {}
        own = (alpha for pattern, alpha in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module))
        alpha, rank = next(own, self._settings.get("lora_alpha", 8)), A.shape[-2]
        return float(alpha / (rank**0.5 if self._settings.get("use_rslora") else rank))

    def _weights(self, name: str, shape: tuple[int, ...]) -> list[tuple[Weight, int]]:
        """The weights that hold a parameter's rows, each with the first of its own."""
        target = self._names.target(name)
        weights, first = self._base.filling.get(target.parameter, []) if target else [], 0
        if stack := next((w for w in weights if w.stacked and name in w.sources), None):  # one expert's matrix
            weights = [replace(stack, shape=stack.shape[1:], sources=(name,), published=None)]
        weights = [w for w in weights if target and target.converter and w.published == target.spelling] or weights
        joined = (sum(w.shape[0] for w in weights), *weights[0].shape[1:]) if weights else None
        if joined != shape:
            found = f"which has shape {list(joined)} and not {list(shape)}" if joined else "which the model lacks"
            raise BitwrightError(
                f"The adapter {self._name} changes {name}, {found}. Name the model that it was trained on. {_REMEDY}"
            )
        return [(weight, (first := first + weight.shape[0]) - weight.shape[0]) for weight in weights]

    def _stacks(self, module: str, rows: int, columns: int) -> list[Weight]:
        """PEFT names the factors of a layer's experts for their module, so the shape says which they are."""
        target, filling = self._names.target(f"{module}.down_proj"), self._base.filling
        own = [e for e in self._base.graph.experts.values() if target and e.down == target.parameter]
        stacks = [filling[name] for experts in own for name in (experts.up, experts.down)]
        fits = [s for s in stacks if (len(s) * s[0].shape[1], s[0].shape[2]) == (rows, columns)]
        if own and len(fits) != 1 and not module[-1].isdecimal():
            raise self._refusal(f"has factors for {module} in a layout that is not known")
        return fits[0] if fits else []

    def _replace(self, key: str, first: int, values: Tensor, part: slice) -> None:
        start = first + (part.start or 0)
        values.copy_(self._saved.load(key, slice(start, start + len(values))))

    def _refusal(self, reason: str) -> BitwrightError:
        return BitwrightError(f"The adapter {self._name} {reason}. {_REMEDY}")


def _add_to_rows(A: Tensor, B: Tensor, scale: float, norms: Tensor | None, values: Tensor, part: slice) -> None:
    rows = slice(part.start or 0, (part.start or 0) + len(values))
    values.add_(B[rows] @ A * scale)
    if norms is not None:
        values.mul_((norms[rows] / torch.linalg.vector_norm(values, dim=1))[:, None])


def _add_to_stack(
    weight: Weight, expert: int | None, A: Tensor, B: Tensor, scale: float, values: Tensor, part: slice
) -> None:
    """`values` are a run of experts, or all of one."""
    own = part if expert is None else expert
    rows = (values.mT if weight.transposed else values)[..., weight.first_row :: weight.row_step, :]
    rows[..., : weight.shape[1], :].add_(B[own] @ A[own] * scale)
