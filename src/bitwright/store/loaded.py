"""A model that is loaded in Transformers or PEFT, saved as a checkpoint without changing it."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import Tensor, nn

from bitwright.errors import BitwrightError
from bitwright.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, Checkpoint
from bitwright.store.locate import Location, open_store
from bitwright.store.scratch import save_atomically
from bitwright.store.side_files import copy_side_files
from bitwright.store.staging import OURS, check_space
from bitwright.store.writer import ShardWriter


@contextmanager
def as_location(model: Location | nn.Module, tokenizer: Any, near: Path | None) -> Iterator[Location]:
    """A loaded model is saved in a temporary folder, on the disk of `near`."""
    if not isinstance(model, nn.Module):
        if tokenizer is not None:
            raise BitwrightError("A folder or a Hub model brings its own tokenizer. Drop the argument `tokenizer`.")
        yield model
        return
    parent = next((folder for folder in (near, *near.absolute().parents) if folder.is_dir()), None) if near else None
    with TemporaryDirectory(prefix=OURS, dir=parent) as temporary:
        yield _save(model, tokenizer, Path(temporary))


def _save(model: Any, tokenizer: Any, root: Path) -> Path:
    base = model.get_base_model() if hasattr(model, "get_base_model") else getattr(model, "_orig_mod", model)
    if not hasattr(base, "save_pretrained"):
        raise BitwrightError(f"{type(model).__name__} is not a Transformers or PEFT model. Give one, or its folder.")
    if getattr(base, "hf_quantizer", None) or any(tensor.is_meta for tensor in base.parameters()):
        raise BitwrightError(
            "The model was loaded quantized or offloaded, so its weights are not all in memory in float. "
            "Name its folder, and that of any adapter with `adapter`."
        )
    folder = root / (Path(base.name_or_path).name.strip(".") or base.config.model_type)
    folder.mkdir()
    weights, lora = _split(model, base, folder)
    check_space({folder: sum(tensor.nbytes for tensor in weights.values())})
    writer = ShardWriter(folder, {"format": "pt"})
    for name, tensor in weights.items():
        writer.add({name: [tensor]})
    writer.finish()
    if lora:
        save_atomically(lora, folder / ADAPTER_WEIGHTS)
    with suppress(BitwrightError):  # without a tokenizer, the step that needs one says so
        if base.name_or_path:
            copy_side_files(Checkpoint.of_side_files(open_store(base.name_or_path)), folder)
    for own in (tokenizer, getattr(base, "generation_config", None)):
        with suppress(ValueError):  # Transformers refuses to save sampling settings that it finds inconsistent
            own and own.save_pretrained(folder)
    config = json.loads(base.config.to_json_string()) | {"architectures": [type(base).__name__]}
    (folder / CONFIG).write_text(json.dumps(config | {"dtype": str(base.dtype).removeprefix("torch.")}, indent=2))
    return folder


def _split(model: Any, base: Any, folder: Path) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The base's tensors, tied ones once, and those of the active adapter unless it is merged. Saves its config."""
    configs = getattr(model, "peft_config", None) or {}
    layers = [module for module in base.modules() if hasattr(module, "merged_adapters")]
    active = {name for layer in layers if not layer.disable_adapters for name in layer.active_adapters}
    if len(active) > 1 or any(config.peft_type != "LORA" for config in configs.values()):
        raise BitwrightError("The model has several active adapters, or one that is no LoRA. Call merge_and_unload.")
    name, weights, lora, seen = re.escape(next(iter(active), "")), {}, {}, set()
    for key, tensor in base.state_dict().items():
        key = key.replace(".original_module.", ".")
        if re.search(r"\.(lora_\w+|modules_to_save|trainable_tokens_\w+)\.", key):
            own, found = re.subn(
                rf"(\.lora_\w+|\.trainable_tokens_\w+)\.{name}(?=\.|$)|\.modules_to_save\.{name}(?=\.)", r"\1", key
            )
            if found and (".lora_" not in own or not any(layer.merged_adapters for layer in layers)):
                lora[own] = tensor
        elif (tensor.data_ptr(), tensor.shape) not in seen:
            seen.add((tensor.data_ptr(), tensor.shape))
            weights[key.replace(".base_layer", "")] = tensor
    if lora:
        (folder / ADAPTER_CONFIG).write_text(json.dumps(configs[active.pop()].to_dict(), default=list))
    return weights, lora
