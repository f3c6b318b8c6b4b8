"""A model's tensors with an adapter merged in, each as it is read."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.formats.mlx.adapter import MlxAdapter
from bitwright.formats.read.lazy import LazyTensor, LazyTensors
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory, LeftOut
from bitwright.model.weights.lora import Adapter, Update, open_tensors
from bitwright.model.weights.peft import PeftAdapter
from bitwright.store.adapter_files import ADAPTER_CONFIG, MLX_WEIGHTS, adapter_weights_file
from bitwright.store.files import Store
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.textfiles import parse_json_object

UNTIED = {"tie_word_embeddings": False}

_COMPARED_ELEMENTS = 1 << 22
_UNTRAINED_DORA = 2**-6  # Its magnitudes are the base's row norms, to within their rounding to bfloat16.


class Merged(NamedTuple):
    """A model's tensors and config once its adapter is merged in, and what the user should know about that."""

    entries: LazyTensors
    config: dict[str, Any]
    notices: tuple[str, ...] = ()


def merge_adapter(entries: LazyTensors, config: dict[str, Any], store: Store) -> Merged:
    """Return the base's tensors with the adapter in `store` added to them: W + scale · B A.

    An adapter may change a tied embedding and its use as the head differently. The merged model is then untied.
    """
    settings = parse_json_object(store.read(ADAPTER_CONFIG) or b"", store.locate(ADAPTER_CONFIG))
    is_mlx = adapter_weights_file(store) == MLX_WEIGHTS
    base = _inventory(entries, config)
    embedding = base.filling[base.graph.embedding][0].sources[0]
    copies = [name for name, reason in base.left_out.items() if reason is LeftOut.TIED]
    # MLX's factors for a tied embedding act on its use as the head too, and PEFT's do not.
    stays_tied = is_mlx and not any("lm_head." in key for key in open_tensors(store).tensors)
    untied = Merged(entries, config)
    if base.tied and not stays_tied:
        tensors = {name: entry for name, entry in entries.items() if name not in copies}
        tensors[base.graph.head] = entries[embedding]
        nested = {"text_config": config["text_config"] | UNTIED} if config.get("text_config") else {}
        untied = Merged(tensors, config | UNTIED | nested)
    adapter_class = MlxAdapter if is_mlx else PeftAdapter
    adapter = adapter_class(store, settings, _inventory(untied.entries, untied.config))
    updates = dict(adapter.updates)
    if updates.keys() & {embedding, base.graph.head}:
        entries = untied.entries
        config = untied.config
    if stays_tied and embedding in updates:
        updates |= dict.fromkeys(copies, updates[embedding])
    _require_change(adapter, entries)
    merged = {
        name: LazyTensor(entries[name].info, entries[name].origins, partial(_updated, entries[name], changes))
        for name, changes in updates.items()
    }
    return Merged(entries | merged, config, tuple(adapter.notices))


def _inventory(entries: LazyTensors, config: dict[str, Any]) -> Inventory:
    return take_inventory(config, {name: entry.info for name, entry in entries.items()})


def _updated(entry: LazyTensor, updates: list[Update], part: slice) -> Tensor:
    values = entry.load(part).to(torch.float32, copy=True)
    for update in updates:
        update(values, part)
    return values.to(TORCH_DTYPES[entry.info.dtype])


def _require_change(adapter: Adapter, entries: LazyTensors) -> None:
    """Refuse an adapter that changes no weight.

    The base is read only if no factors add anything, and then only as far as the first value that changes.
    """
    if adapter.adds_anything:
        return
    has_magnitudes = any(key.endswith(".m") or "magnitude_vector" in key for key in adapter.saved.tensors)
    weights = adapter.base.weights.values()
    single_experts = {name for weight in weights if len(weight.sources) > 1 for name in weight.sources}
    for name, updates in adapter.updates.items():
        entry = entries[name]
        for part in _runs(entry.info.shape, is_expert=name in single_experts):
            before = entry.load(part).to(TORCH_DTYPES[entry.info.dtype]).float()
            after = _updated(entry, updates, part).float()
            if not torch.allclose(after, before, rtol=_UNTRAINED_DORA if has_magnitudes else 0, atol=0):
                return
    raise adapter.refusal(
        "changes no weight: its factors or its scale are zero, as before training",
        "Save it again after training, or quantize the base model without it.",
    )


def _runs(shape: tuple[int, ...], *, is_expert: bool) -> list[slice]:
    """Cut a tensor's first axis into slices. One expert's matrix stays whole, since its updates need that."""
    if not shape or is_expert:
        return [slice(None)]
    step = max(1, _COMPARED_ELEMENTS // torch.Size(shape[1:]).numel())
    return [slice(first, min(first + step, shape[0])) for first in range(0, shape[0], step)]
