"""A model in any readable format, as the float tensors that it stands for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from bitwright.codecs.scheme import FLOAT, FP8, FP8_BLOCK, MXFP4, MXFP8
from bitwright.errors import BitwrightError
from bitwright.formats.cactus.manifest import CONVERSION_MANIFEST
from bitwright.formats.cactus.reading import cactus_checkpoint, cactus_entries
from bitwright.formats.gguf.container import GgufModel, open_either
from bitwright.formats.jang.hadamard import with_rotation
from bitwright.formats.jang.schema import JANG_CONFIG
from bitwright.formats.mlx.names import config_from_mlx, from_mlx
from bitwright.formats.read.decode import decode_entries, read_cache_scales
from bitwright.formats.read.layout import read_stored_layout
from bitwright.formats.read.lazy import LazyTensor, LazyTensors
from bitwright.formats.read.merging import UNTIED, Merged, merge_adapter
from bitwright.model.graph.meta_model import architecture_of
from bitwright.model.weights.rotation import Rotation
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
    RERANKER,
    Purpose,
    read_generative_checkpoint,
    require_generative_adapter,
)
from bitwright.textfiles import parse_json_object

_RELEASED = (FP8, FP8_BLOCK, MXFP4, MXFP8)
_RANK_POOLING = 4  # llama.cpp's number for a reranker's


@dataclass(frozen=True)
class Artifact:
    """Its headers may be remote; loading needs `on_disk`."""

    checkpoint: Checkpoint
    #: By name: what a rotation of the residual stream does to its tensors.
    turns: Mapping[str, Rotation] = field(default_factory=dict)

    @cached_property
    def entries(self) -> LazyTensors:
        plain = self._merged.entries
        return plain | _turned(plain, self.turns) if self.turns else plain

    @property
    def config(self) -> dict[str, Any]:
        return self._merged.config

    @property
    def notices(self) -> tuple[str, ...]:
        """What the user should know about the merging of its adapter."""
        return self._merged.notices

    @property
    def title(self) -> str:
        """The name of the model that these tensors are, which is not the base's once an adapter is merged in."""
        name, adapter = self.checkpoint.store.public_name, self.checkpoint.adapter
        if not adapter:
            return name
        which = "its adapter" if adapter.public_name == name else f"the adapter {adapter.public_name}"
        return f"{name} with {which} merged in"

    @cached_property
    def _merged(self) -> Merged:
        """A quantized head beside a tied table is what runs, and may have been rounded otherwise."""
        entries, store = self._stored, self.checkpoint.adapter
        config = config_from_mlx(self.checkpoint.config, self.checkpoint.tensors)
        own_head = any(name.endswith("lm_head.weight") and entry.rounded for name, entry in entries.items())
        config = config | UNTIED if own_head and any(n.endswith("embed_tokens.weight") for n in entries) else config
        return merge_adapter(entries, config, store) if store else Merged(entries, config)

    @cached_property
    def _stored(self) -> LazyTensors:
        checkpoint = self.checkpoint
        if not checkpoint.shards:
            return cactus_entries(checkpoint)
        entries = with_rotation(decode_entries(read_stored_layout(checkpoint)), checkpoint)
        return from_mlx(entries, architecture_of(checkpoint.config), jang=checkpoint.store.exists(JANG_CONFIG))

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: entry.info for name, entry in self.entries.items()}

    @property
    def is_original(self) -> bool:
        """In float, or in one of the float formats that models are released in: FP8 and MXFP4."""
        config = self.checkpoint.config
        kinds = {(entry.scheme, entry.rounded is None) for entry in self._stored.values()}
        released = {(FLOAT, True), (None, True), *([] if "quantization" in config else [(s, False) for s in _RELEASED])}
        return bool(self.checkpoint.shards) and kinds <= released

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        return self.entries[name].load(part)

    def upload(self, device: torch.device, name: str, part: slice) -> Tensor:
        entry = self.entries[name]
        return entry.upload(part, device) if entry.upload else entry.load(part).to(device)

    def prefetch(self, names: Sequence[str], *, idle: bool) -> None:
        if self.checkpoint.shards:
            infos = (self.checkpoint.tensors[origin] for name in names for origin in self.entries[name].origins)
            self.checkpoint.store.prefetch(joined({(i.file, i.start, i.nbytes) for i in infos}), idle=idle)

    def cache_scales(self) -> dict[str, tuple[Tensor, Tensor]]:
        """By the stored name of each attention module whose cache is in FP8: the scales of its keys and its values."""
        return read_cache_scales(read_stored_layout(self.checkpoint)) if self.checkpoint.shards else {}

    def on_disk(self) -> "Artifact":
        local = self.checkpoint.on_disk()
        return self if local.store is self.checkpoint.store else replace(self, checkpoint=local)

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, (self.checkpoint, self.turns)


def _turned(entries: LazyTensors, turns: Mapping[str, Rotation]) -> LazyTensors:
    """A matrix whose rows are mixed is turned whole, and kept for the next run of its rows."""

    def turn(name: str, part: slice = slice(None)) -> Tensor:
        return turns[name].applied(entries[name].load(part), lambda norm: entries[norm].load(slice(None)))

    def load(name: str, part: slice) -> Tensor:
        mixed = -len(entries[name].info.shape) in (turns[name].axis, (turns[name].heads or (None,))[0])
        return whole(name)[part].clone() if mixed else turn(name, part)

    whole = lru_cache(maxsize=1)(turn)
    return {name: LazyTensor(entries[name].info, entries[name].origins, partial(load, name)) for name in turns}


def open_source(location: Location, adapter: Location | None) -> Artifact:
    """A model that generates text, with its adapter: the one named, or one that lies at `location`."""
    store = open_either(location)
    if isinstance(store, GgufModel):
        require_generative_gguf(store)
        return _checkpoint_only(store, location)
    if not (adapter or store.exists(ADAPTER_CONFIG) or store.exists(PEFT_WEIGHTS)):
        if _is_cactus(store):
            return Artifact(cactus_checkpoint(store))
        return Artifact(read_generative_checkpoint(store).require_complete())
    tuned = store if adapter is None else open_store(adapter)
    require_generative_adapter(tuned)
    _require_adapter_files(tuned)
    if tuned.locate("") != store.locate("") and store.exists(ADAPTER_CONFIG):
        raise BitwrightError(f"{store.name} has an adapter of its own. Name its base model, or drop --adapter.")
    files = store.listing() or ()
    if ADAPTER_CONFIG in files and all(is_adapter_weights(file) for file in files if file.endswith(".safetensors")):
        store = _open_base(tuned, location)
    elif adapter is None and adapter_weights_file(store) == MLX_WEIGHTS:
        # Transformers applies an adapter that lies beside the weights, and mlx-lm does not.
        raise BitwrightError(
            f"{store.name} has an MLX adapter beside its weights, which may or may not have it fused in. To merge it, "
            f"give --adapter {location}. If it is fused already, move {ADAPTER_CONFIG} out of the folder."
        )
    checkpoint = read_generative_checkpoint(store).require_complete()
    needed = [ADAPTER_CONFIG, adapter_weights_file(tuned), *Checkpoint.of_side_files(tuned).side_files()]
    return Artifact(replace(checkpoint, adapter=tuned.on_disk(needed)))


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
    """The model that an adapter's config names as the one it was trained on."""
    settings = parse_json_object(adapter.read(ADAPTER_CONFIG) or b"", adapter.locate(ADAPTER_CONFIG))
    named = settings.get("base_model_name_or_path") or settings.get("model")
    remedy = f"Name the base model, and give --adapter {location}."
    if not isinstance(named, str) or not named.isprintable() or not named.strip():
        raise BitwrightError(f"{adapter.name} is a LoRA adapter, and its config names no base model. {remedy}")
    try:
        return open_store(named)
    except (BitwrightError, RuntimeError) as error:  # pathlib raises the latter for the home of an unknown user
        raise BitwrightError(
            f"{adapter.name} is a LoRA adapter, and its base model, {named}, cannot be found. {remedy}"
        ) from error


def require_generative_gguf(file: GgufModel) -> None:
    """Refuse a GGUF whose keys show that it pools its hidden states, or attends to later tokens."""
    if pooling := file.get(".pooling_type"):
        purpose = Purpose(RERANKER if pooling == _RANK_POOLING else EMBEDDER, "it has a pooling_type")
        raise purpose.refusal(next(iter(file.parts)))
    if file.get(".attention.causal") is False:
        raise Purpose(ENCODER, "its attention is not causal").refusal(next(iter(file.parts)))


def open_any(location: Location) -> Artifact | GgufModel:
    return _open(open_either(location))


def _open(found: Store | GgufModel) -> Artifact | GgufModel:
    if isinstance(found, GgufModel):
        return found
    return Artifact(cactus_checkpoint(found) if _is_cactus(found) else read_checkpoint_in(found).require_complete())


def _is_cactus(store: Store) -> bool:
    return store.exists(CONVERSION_MANIFEST) and store.exists("config.txt")


def open_artifact(location: Location) -> Artifact:
    return _checkpoint_only(open_any(location), location)


def _checkpoint_only(found: Artifact | GgufModel, location: Location) -> Artifact:
    if isinstance(found, GgufModel):
        raise BitwrightError(
            f"{location} is a GGUF model, which is neither rounded again nor repacked. Name the checkpoint that it was "
            "made from, or decode it with `bitwright convert --to float`."
        )
    return found
