"""Save a model that is loaded in Transformers or PEFT as a checkpoint, without changing the model."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from bitwright.errors import BitwrightError, SourceChangedError
from bitwright.store.adapter_files import ADAPTER_CONFIG, PEFT_WEIGHTS
from bitwright.store.files import Store
from bitwright.store.known_files import CARD_FILE
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.loaded_adapters import adapter_in_effect, base_tensors
from bitwright.store.locate import Location, open_store
from bitwright.store.purpose import (
    EMBEDDER,
    MERGE_FIRST,
    RERANKER,
    find_readout,
    purpose_of_class,
    purpose_of_peft_task,
)
from bitwright.store.scratch import save_atomically
from bitwright.store.side_files import copy_side_files
from bitwright.store.staging import OURS, check_space
from bitwright.store.writer import ShardWriter


@contextmanager
def as_location(model: Location | nn.Module, tokenizer: Any, near: Path | None) -> Iterator[Location]:
    """Yield a model's location. A loaded model is first saved in a temporary folder, on the disk of `near`."""
    if not isinstance(model, nn.Module):
        if tokenizer is not None:
            raise BitwrightError("A folder or a Hub model brings its own tokenizer. Drop the argument `tokenizer`.")
        yield model
        return
    candidates = (near, *near.absolute().parents) if near else ()
    parent = next((folder for folder in candidates if folder.is_dir()), None)
    with TemporaryDirectory(prefix=OURS, dir=parent) as temporary:
        yield _save(model, tokenizer, Path(temporary))


def _save(model: Any, tokenizer: Any, root: Path) -> Path:
    """Save a model's weights, adapter, side files and config in a new folder under `root`, and return it."""
    model = getattr(model, "_orig_mod", model)  # `torch.compile` wraps the model.
    base = model.get_base_model() if hasattr(model, "get_base_model") else model
    origin = _origin(base)
    _check_purpose(model, base, origin)
    if getattr(base, "hf_quantizer", None) or any(tensor.is_meta for tensor in base.parameters()):
        raise BitwrightError(
            "The model was loaded quantized or offloaded, so its weights are not all in memory in float. "
            "Name its folder, and that of any adapter with `adapter`."
        )
    folder = root / (Path(base.name_or_path).name.strip(".") or base.config.model_type)
    folder.mkdir()
    adapter = adapter_in_effect(model, base)
    weights = base_tensors(base)
    check_space({folder: sum(tensor.nbytes for tensor in weights.values())})
    writer = ShardWriter(folder, {"format": "pt"})
    for name, tensor in weights.items():
        writer.add({name: [tensor]})
    writer.finish()
    if adapter:
        save_atomically(adapter.tensors, folder / PEFT_WEIGHTS)
        (folder / ADAPTER_CONFIG).write_text(json.dumps(adapter.settings, default=list))
    if origin:
        with _if_readable():  # Without a tokenizer, the step that needs one says so.
            copy_side_files(Checkpoint.of_side_files(origin), folder)
        with _if_readable():  # The output's licence comes from this card, as it does for a folder.
            if card := origin.read(CARD_FILE):
                (folder / CARD_FILE).write_bytes(card)
    for part in (tokenizer, getattr(base, "generation_config", None)):
        with suppress(ValueError):  # Transformers refuses to save sampling settings that it finds inconsistent.
            if part:
                part.save_pretrained(folder)
    (folder / CONFIG).write_text(json.dumps(_config(base), indent=2))
    return folder


@contextmanager
def _if_readable() -> Iterator[None]:
    """Pass over files that cannot be read, but not over files that change while they are read."""
    try:
        yield
    except SourceChangedError:
        raise
    except BitwrightError:
        pass


def _origin(base: Any) -> Store | None:
    """Return the folder or Hub model from which a model was loaded, or None if it is no longer there."""
    with suppress(BitwrightError):
        if name := getattr(base, "name_or_path", None):
            return open_store(name)
    return None


def _config(base: Any) -> dict[str, Any]:
    config: dict[str, Any] = json.loads(base.config.to_json_string())
    return config | {"architectures": [type(base).__name__], "dtype": str(base.dtype).removeprefix("torch.")}


def _check_purpose(model: Any, base: Any, origin: Store | None) -> None:
    """Refuse anything but a Transformers model of a purpose that is taken, before its weights are copied."""
    name = f"The loaded {type(base).__name__}"
    if purpose := purpose_of_class(type(base)):
        is_taken = purpose.kind in (EMBEDDER, RERANKER)
        raise purpose.refusal(name, "Save it with its `save`, and name that folder" if is_taken else None)
    if not isinstance(base, PreTrainedModel):
        raise BitwrightError(f"{type(model).__name__} is not a Transformers or PEFT model. Give one, or its folder.")
    find_readout(name, origin, _config(base), base_tensors(base))
    for config in getattr(model, "peft_config", {}).values():
        task = getattr(config.task_type, "value", str(config.task_type))
        if purpose := purpose_of_peft_task(task):
            raise purpose.refusal(name, MERGE_FIRST)
