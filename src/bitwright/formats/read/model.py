"""Open a model in any readable format, as the float tensors that it stands for.

`open_model` returns an `Artifact` for safetensors, Cactus and GGUF alike. `open_source` does the same for a model that
a command works from: it also merges a LoRA adapter, and finds what the model is for.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.scheme import FLOAT, FP8, FP8_BLOCK, MXFP4, MXFP8
from bitwright.errors import BitwrightError
from bitwright.formats.cactus.manifest import CONVERSION_MANIFEST
from bitwright.formats.cactus.reading import cactus_checkpoint, cactus_entries
from bitwright.formats.gguf.container import GgufModel, open_either
from bitwright.formats.gguf.origin import Origin
from bitwright.formats.jang.hadamard import with_rotation
from bitwright.formats.jang.schema import JANG_CONFIG
from bitwright.formats.mlx.names import config_from_mlx, from_mlx
from bitwright.formats.read.decode import decode_entries, read_cache_scales
from bitwright.formats.read.layout import read_stored_layout
from bitwright.formats.read.lazy import LazyTensors
from bitwright.formats.read.merging import UNTIED, Merged, merge_adapter
from bitwright.model.graph.meta_model import architecture_of
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.store.adapter_files import (
    ADAPTER_CONFIG,
    MLX_WEIGHTS,
    PEFT_WEIGHTS,
    adapter_weights_file,
    is_adapter_weights,
)
from bitwright.store.files import Store, joined
from bitwright.store.header import TensorInfo
from bitwright.store.layout import Checkpoint, read_checkpoint_in
from bitwright.store.locate import Location, open_store
from bitwright.store.purpose import (
    EMBEDDER,
    ENCODER,
    MERGE_FIRST,
    RERANKER,
    Purpose,
    read_source_checkpoint,
    require_generative_adapter,
)
from bitwright.store.readout import readout_of, with_readout
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import parse_json_object

#: The quantized types that makers release models in.
_RELEASED = (FP8, FP8_BLOCK, MXFP4, MXFP8)
_RANK_POOLING = 4  # This is llama.cpp's number for a reranker's pooling.


class Artifact:
    """A stored model: its config, its tensors decoded on demand, its tokenizer's files and its size.

    It is opened from its headers, which may be remote. Call `on_disk` before loading much of it.
    """

    #: The header of a GGUF, for what only that format has. None for any other model.
    gguf: GgufModel | None = None

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, (self.checkpoint,)

    @property
    def checkpoint(self) -> Checkpoint:
        """The files as they are stored, with the config and the tokenizer among them."""
        return self._checkpoint

    @property
    def weight_files(self) -> Checkpoint:
        """The files that hold the weights. For any model but a GGUF, they are the `checkpoint`."""
        return self.checkpoint

    @property
    def origin(self) -> Origin | None:
        """What a GGUF output keeps of a GGUF. None for any other model."""
        return None

    @property
    def projector(self) -> GgufModel | None:
        """The file of a GGUF's towers. None for any other model."""
        return None

    @property
    def short_name(self) -> str:
        """What outputs are named after."""
        return (self.checkpoint.adapter or self.store).public_name

    @property
    def store(self) -> Store:
        """The place where the weights lie."""
        return self.checkpoint.store

    @property
    def nbytes(self) -> int:
        """The size of the stored tensors."""
        return self.weight_files.nbytes

    @property
    def entries(self) -> LazyTensors:
        """The float tensors that the files stand for, with any adapter merged in."""
        return self._merged.entries

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """The dtype and shape of each of the `entries`."""
        return {name: entry.info for name, entry in self.entries.items()}

    @property
    def config(self) -> dict[str, Any]:
        """The config under which Transformers would run the `entries`."""
        return self._merged.config

    @property
    def notices(self) -> tuple[str, ...]:
        """What the user should know about the merging of the adapter."""
        return self._merged.notices

    @property
    def title(self) -> str:
        """The name of the model that these tensors are, which is not the base's once an adapter is merged in."""
        name = self.checkpoint.store.public_name
        adapter = self.checkpoint.adapter
        if not adapter:
            return name
        which = "its adapter" if adapter.public_name == name else f"the adapter {adapter.public_name}"
        return f"{name} with {which} merged in"

    @property
    def is_original(self) -> bool:
        """Whether the model is in float, or in one of the float formats that models are released in: FP8 and MXFP4."""
        is_mlx_quantized = "quantization" in self.checkpoint.config
        released = () if is_mlx_quantized else _RELEASED
        for entry in self._stored.values():
            allowed = (FLOAT, None) if entry.rounded is None else released
            if entry.scheme not in allowed:
                return False
        return bool(self.checkpoint.shards)

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        """Return a tensor's values, or a slice of its first axis."""
        return self.entries[name].load(part)

    def upload(self, device: torch.device, name: str, part: slice) -> Tensor:
        """Return what `load` does, on a device. It is decoded there if its type allows that."""
        entry = self.entries[name]
        return entry.upload(part, device) if entry.upload else entry.load(part).to(device)

    def prefetch(self, names: Sequence[str], *, idle: bool) -> None:
        """Begin to read the bytes of these tensors. `idle` says that the host's processor has time to spare."""
        if self.weight_files.shards:
            infos = (self.weight_files.tensors[origin] for name in names for origin in self.entries[name].origins)
            ranges = {(info.file, info.start, info.nbytes) for info in infos}
            self.store.prefetch(joined(ranges), idle=idle)

    def cache_scales(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return the scales of keys and of values, by the stored name of each attention module with an FP8 cache."""
        return read_cache_scales(read_stored_layout(self.checkpoint)) if self.checkpoint.shards else {}

    def vocabulary(self, inventory: Inventory) -> dict[int, str]:
        """Return the tokenizer's tokens by id, or none if the model has no tokenizer."""
        if not self.checkpoint.has_tokenizer:
            return {}
        return Tokenizer(self.checkpoint.on_disk(weights=False), inventory).vocabulary

    def on_disk(self) -> "Artifact":
        """Return the same model in a local folder, downloading what is not there yet."""
        local = self.checkpoint.on_disk()
        return self if local.store is self.store else Artifact(local)

    def through(self, store: Store) -> "Artifact":
        """Return the same model, with its files read from another store."""
        return Artifact(replace(self.checkpoint, store=store))

    def local_path(self) -> Path:
        """Return the path that a runtime is given, once the model is downloaded."""
        return Path(self.on_disk().store.locate("")).absolute()

    def beside(
        self, source: Weights, llama_cpp: str | None = None, *, towers: bool = False, is_ours: bool = False
    ) -> "Artifact":
        """Return the model ready to be compared with `source`. Only a GGUF needs the arguments: see `read_beside`.

        It takes the source's readout, since other tools may leave out the files that give that.
        """
        local = self.on_disk()
        config = with_readout(local.checkpoint.config, source.inventory.readout)
        return local if config == local.checkpoint.config else Artifact(replace(local.checkpoint, config=config))

    def close(self) -> None:
        """Remove any temporary files that reading the model needed."""

    @cached_property
    def _merged(self) -> Merged:
        entries = self._stored
        config = config_from_mlx(self.checkpoint.config, self.checkpoint.tensors)
        # A quantized head beside a tied embedding is what runs, and may have been rounded otherwise.
        has_quantized_head = any(name.endswith("lm_head.weight") and entry.rounded for name, entry in entries.items())
        if has_quantized_head and any(name.endswith("embed_tokens.weight") for name in entries):
            config = config | UNTIED
        adapter = self.checkpoint.adapter
        return merge_adapter(entries, config, adapter) if adapter else Merged(entries, config)

    @cached_property
    def _stored(self) -> LazyTensors:
        """The decoded tensors under Transformers' names, before any adapter."""
        checkpoint = self.checkpoint
        if not checkpoint.shards:
            return cactus_entries(checkpoint)
        entries = with_rotation(decode_entries(read_stored_layout(checkpoint)), checkpoint)
        return from_mlx(entries, architecture_of(checkpoint.config), jang=checkpoint.store.exists(JANG_CONFIG))


def open_model(location: Location) -> Artifact:
    """Open a safetensors checkpoint, a Cactus bundle or a GGUF from its headers."""
    found = open_either(location)
    if isinstance(found, GgufModel):
        return _gguf_artifact(found, None)
    if _is_cactus(found):
        return Artifact(cactus_checkpoint(found))
    return Artifact(read_checkpoint_in(found).require_complete())


def open_source(location: Location, adapter: Location | None, *, llama_cpp: str | None = None) -> Artifact:
    """Open a model to work from, with its adapter: the one named, or one that lies at `location`.

    A GGUF takes no adapter, and may need the converter of the llama.cpp checkout `llama_cpp`.
    """
    store = open_either(location)
    if isinstance(store, GgufModel):
        require_generative_gguf(store)
        if adapter:
            raise BitwrightError(
                f"{location} is a GGUF model, into which no adapter is merged. Name the checkpoint that it was made "
                "from, or decode it with `bitwright convert --to float`."
            )
        return _gguf_artifact(store, llama_cpp)
    if adapter or store.exists(ADAPTER_CONFIG) or store.exists(PEFT_WEIGHTS):
        return _open_with_adapter(store, location, adapter)
    if _is_cactus(store):
        return Artifact(cactus_checkpoint(store))
    return Artifact(read_source_checkpoint(store).require_complete())


def _gguf_artifact(gguf: GgufModel, llama_cpp: str | None) -> Artifact:
    from bitwright.formats.read.gguf import GgufArtifact  # That module subclasses `Artifact`, so it imports this one.

    return GgufArtifact(gguf, llama_cpp)


def _is_cactus(store: Store) -> bool:
    return store.exists(CONVERSION_MANIFEST) and store.exists("config.txt")


def _open_with_adapter(store: Store, location: Location, adapter: Location | None) -> Artifact:
    """Open a base model with an adapter. `store` may hold the base, the adapter, or both."""
    adapter_store = store if adapter is None else open_store(adapter)
    require_generative_adapter(adapter_store)
    _require_adapter_files(adapter_store)
    if adapter_store.locate("") != store.locate("") and store.exists(ADAPTER_CONFIG):
        raise BitwrightError(f"{store.name} has an adapter of its own. Name its base model, or drop --adapter.")
    files = store.listing() or ()
    has_only_adapter_weights = all(is_adapter_weights(file) for file in files if file.endswith(".safetensors"))
    if ADAPTER_CONFIG in files and has_only_adapter_weights:
        store = _open_base(adapter_store, location)
    elif adapter is None and adapter_weights_file(store) == MLX_WEIGHTS:
        # Transformers applies an adapter that lies beside the weights, and mlx-lm does not.
        raise BitwrightError(
            f"{store.name} has an MLX adapter beside its weights, which may or may not have it fused in. To merge it, "
            f"give --adapter {location}. If it is fused already, move {ADAPTER_CONFIG} out of the folder."
        )
    checkpoint = read_source_checkpoint(store).require_complete()
    if readout_of(checkpoint.config):
        raise BitwrightError(f"{store.name} does not generate text. {MERGE_FIRST}.")
    needed = [ADAPTER_CONFIG, adapter_weights_file(adapter_store)]
    needed += Checkpoint.of_side_files(adapter_store).side_files()
    return Artifact(replace(checkpoint, adapter=adapter_store.on_disk(needed)))


def _require_adapter_files(store: Store) -> None:
    if not store.exists(ADAPTER_CONFIG):
        raise BitwrightError(
            f"The adapter {store.name} has no {ADAPTER_CONFIG}. Name the folder in which PEFT or mlx_lm.lora saved it."
        )
    if not store.exists(adapter_weights_file(store)):
        raise BitwrightError(
            f"The adapter {store.name} has no {PEFT_WEIGHTS}, and no {MLX_WEIGHTS} either. Save it as safetensors, "
            "with PEFT or mlx_lm.lora."
        )


def _open_base(adapter: Store, location: Location) -> Store:
    """Open the model that an adapter's config names as the one it was trained on."""
    settings = parse_json_object(adapter.read(ADAPTER_CONFIG) or b"", adapter.locate(ADAPTER_CONFIG))
    named = settings.get("base_model_name_or_path") or settings.get("model")
    remedy = f"Name the base model, and give --adapter {location}."
    if not isinstance(named, str) or not named.isprintable() or not named.strip():
        raise BitwrightError(f"{adapter.name} is a LoRA adapter, and its config names no base model. {remedy}")
    try:
        return open_store(named)
    except (BitwrightError, RuntimeError) as error:  # pathlib raises the latter for the home of an unknown user.
        raise BitwrightError(
            f"{adapter.name} is a LoRA adapter, and its base model, {named}, cannot be found. {remedy}"
        ) from error


def require_generative_gguf(file: GgufModel) -> None:
    """Refuse a GGUF whose keys show that it pools its hidden states, or attends to later tokens."""
    remedy = "Of such a model, only a checkpoint is a source. Name the one that it was made from"
    if pooling := file.get(".pooling_type"):
        purpose = Purpose(RERANKER if pooling == _RANK_POOLING else EMBEDDER, "it has a pooling_type")
        raise purpose.refusal(next(iter(file.parts)), remedy)
    if file.get(".attention.causal") is False:
        raise Purpose(ENCODER, "its attention is not causal").refusal(next(iter(file.parts)), remedy)
