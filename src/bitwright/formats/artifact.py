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
from bitwright.formats.decoding import decode_entries
from bitwright.formats.entry import Entries, Entry
from bitwright.formats.gguf.container import GgufModel, open_either
from bitwright.formats.inputs import read_cache_scales
from bitwright.formats.jang.config import JANG_CONFIG
from bitwright.formats.jang.rotation import with_rotation
from bitwright.formats.mlx.layout import from_mlx
from bitwright.formats.survey import take_survey
from bitwright.model.adapter import Adapter, Update
from bitwright.model.binding import take_inventory
from bitwright.model.inventory import Inventory, LeftOut
from bitwright.model.rotation import Turn
from bitwright.model.skeleton import architecture_of
from bitwright.store.files import Store, joined
from bitwright.store.header import TensorInfo
from bitwright.store.layout import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Checkpoint, read_checkpoint_in
from bitwright.store.locate import Location, open_store
from bitwright.store.tensors import TORCH_DTYPES
from bitwright.textfiles import parse_json_object

_RELEASED = (FP8, FP8_BLOCK, MXFP4, MXFP8)
_UNTIED = {"tie_word_embeddings": False}


@dataclass(frozen=True)
class Artifact:
    """Its headers may be remote; loading needs `on_disk`."""

    checkpoint: Checkpoint
    #: By name: what a rotation of the residual stream does to its tensors.
    turns: Mapping[str, Turn] = field(default_factory=dict)

    @cached_property
    def entries(self) -> Entries:
        plain = self._merged[0]
        return plain | _turned(plain, self.turns) if self.turns else plain

    @property
    def config(self) -> dict[str, Any]:
        return self._merged[1]

    @cached_property
    def _merged(self) -> tuple[Entries, dict[str, Any]]:
        """A quantized head beside a tied table is what runs, and may have been rounded otherwise."""
        entries, config, store = self._stored, self.checkpoint.config, self.checkpoint.adapter
        own_head = any(name.endswith("lm_head.weight") and entry.rounded for name, entry in entries.items())
        config = config | _UNTIED if own_head and any(n.endswith("embed_tokens.weight") for n in entries) else config
        return _with_adapter(entries, config, store) if store else (entries, config)

    @cached_property
    def _stored(self) -> Entries:
        checkpoint = self.checkpoint
        if not checkpoint.shards:
            return cactus_entries(checkpoint)
        entries = with_rotation(decode_entries(take_survey(checkpoint)), checkpoint)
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
        return read_cache_scales(take_survey(self.checkpoint)) if self.checkpoint.shards else {}

    def on_disk(self) -> "Artifact":
        local = self.checkpoint.on_disk()
        return self if local.store is self.checkpoint.store else replace(self, checkpoint=local)

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, (self.checkpoint, self.turns)


def _with_adapter(entries: Entries, config: dict[str, Any], store: Store) -> tuple[Entries, dict[str, Any]]:
    """An adapter may change a tied table's two uses differently. Then the model has two tables."""

    def bound(own: Entries, settings: dict[str, Any]) -> Inventory:
        return take_inventory(settings, {name: entry.info for name, entry in own.items()})

    base = bound(entries, config)
    table, head = base.filling[base.graph.embedding][0].sources[0], base.graph.head
    untied, apart = entries, config
    if base.tied:
        untied = {name: e for name, e in entries.items() if base.left_out.get(name) is not LeftOut.TIED}
        untied[head], apart = entries[table], config | _UNTIED
        apart |= {"text_config": config["text_config"] | _UNTIED} if config.get("text_config") else {}
    updates = Adapter(store, bound(untied, apart)).updates
    entries, config = (untied, apart) if updates.keys() & {table, head} else (entries, config)
    merged = {name: partial(_updated, entries[name], own) for name, own in updates.items()}
    return entries | {name: Entry(entries[name].info, entries[name].origins, merged[name]) for name in merged}, config


def _updated(entry: Entry, updates: list[Update], part: slice) -> Tensor:
    values = entry.load(part).to(torch.float32, copy=True)
    for update in updates:
        update(values, part)
    return values.to(TORCH_DTYPES[entry.info.dtype])


def _turned(entries: Entries, turns: Mapping[str, Turn]) -> Entries:
    """A matrix whose rows are mixed is turned whole, and kept for the next run of its rows."""

    def turn(name: str, part: slice = slice(None)) -> Tensor:
        return turns[name].applied(entries[name].load(part), lambda norm: entries[norm].load(slice(None)))

    def load(name: str, part: slice) -> Tensor:
        mixed = -len(entries[name].info.shape) in (turns[name].axis, (turns[name].heads or (None,))[0])
        return whole(name)[part].clone() if mixed else turn(name, part)

    whole = lru_cache(maxsize=1)(turn)
    return {name: Entry(entries[name].info, entries[name].origins, partial(load, name)) for name in turns}


def open_source(location: Location, adapter: Location | None) -> Artifact:
    """A model with its adapter: the one named, or one at `location`, beside the weights or naming its base."""
    store = open_either(location)
    if isinstance(store, GgufModel) or not (adapter or store.exists(ADAPTER_CONFIG) or store.exists(ADAPTER_WEIGHTS)):
        return _checkpoint_only(_open(store), location)
    own = store if adapter is None else open_store(adapter)
    if missing := [file for file in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if not own.exists(file)]:
        raise BitwrightError(f"The adapter {own.name} has no {missing[0]}. Save it with PEFT, as safetensors.")
    if own.locate("") != store.locate("") and store.exists(ADAPTER_CONFIG):
        raise BitwrightError(f"{store.name} has an adapter of its own. Name its base model, or drop --adapter.")
    files = store.listing() or ()
    if ADAPTER_CONFIG in files and not any(file.endswith(".safetensors") and file != ADAPTER_WEIGHTS for file in files):
        named = parse_json_object(own.read(ADAPTER_CONFIG) or b"", ADAPTER_CONFIG).get("base_model_name_or_path")
        try:
            store = open_store(str(named))
        except BitwrightError as error:
            raise BitwrightError(
                f"{own.name} is a LoRA adapter, and its base model, {named}, cannot be found. "
                f"Name the base model, and give --adapter {location}."
            ) from error
    checkpoint, side = read_checkpoint_in(store).require_complete(), Checkpoint.of_side_files(own).side_files()
    return Artifact(replace(checkpoint, adapter=own.on_disk([ADAPTER_CONFIG, ADAPTER_WEIGHTS, *side])))


def open_any(location: Location) -> Artifact | GgufModel:
    return _open(open_either(location))


def _open(found: Store | GgufModel) -> Artifact | GgufModel:
    if isinstance(found, GgufModel):
        return found
    is_cactus = found.exists(CONVERSION_MANIFEST) and found.exists("config.txt")
    return Artifact(cactus_checkpoint(found) if is_cactus else read_checkpoint_in(found).require_complete())


def open_artifact(location: Location) -> Artifact:
    return _checkpoint_only(open_any(location), location)


def _checkpoint_only(found: Artifact | GgufModel, location: Location) -> Artifact:
    if isinstance(found, GgufModel):
        raise BitwrightError(
            f"{location} is a GGUF model, which is neither rounded again nor repacked. Name the checkpoint that it was "
            "made from, or decode it with `bitwright convert --to float`."
        )
    return found
