"""A model in any readable format, as the float tensors that it stands for."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from bitwright.codecs.scheme import FLOAT, MXFP4
from bitwright.errors import BitwrightError
from bitwright.formats.cactus.manifest import CONVERSION_MANIFEST
from bitwright.formats.cactus.reading import cactus_checkpoint, cactus_entries
from bitwright.formats.declaration import mapping
from bitwright.formats.decoding import decode_entries
from bitwright.formats.entry import Entries
from bitwright.formats.gguf.container import GgufModel, open_either
from bitwright.formats.jang.config import JANG_CONFIG
from bitwright.formats.jang.rotation import with_rotation
from bitwright.formats.mlx.layout import from_mlx
from bitwright.formats.survey import take_survey
from bitwright.model.skeleton import architecture_of
from bitwright.store.header import TensorInfo
from bitwright.store.layout import Checkpoint, read_checkpoint_in
from bitwright.store.locate import Location


@dataclass(frozen=True)
class Artifact:
    """Its headers may be remote; loading needs `on_disk`."""

    checkpoint: Checkpoint

    @cached_property
    def entries(self) -> Entries:
        checkpoint = self.checkpoint
        if not checkpoint.shards:
            return cactus_entries(checkpoint)
        entries = with_rotation(decode_entries(take_survey(checkpoint)), checkpoint)
        return from_mlx(entries, architecture_of(checkpoint.config), jang=checkpoint.store.exists(JANG_CONFIG))

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        return {name: entry.info for name, entry in self.entries.items()}

    @cached_property
    def config(self) -> dict[str, Any]:
        """A quantized head beside a tied table is what runs, and may have been rounded otherwise."""
        own_head = any(name.endswith("lm_head.weight") and e.rounded for name, e in self.entries.items())
        has_table = any(name.endswith("embed_tokens.weight") for name in self.entries)
        return self.checkpoint.config | ({"tie_word_embeddings": False} if own_head and has_table else {})

    @property
    def is_original(self) -> bool:
        """In float, or in one of the float formats that models are released in: FP8 and MXFP4."""
        released = mapping(self.checkpoint.config.get("quantization_config")).get("quant_method")
        kinds = {(entry.scheme, entry.rounded is None) for entry in self.entries.values()}
        return bool(self.checkpoint.shards) and kinds <= {
            (FLOAT, True),
            (None, True),
            (MXFP4 if released == "mxfp4" else FLOAT, False),
        }

    def load(self, name: str, part: slice = slice(None)) -> Tensor:
        return self.entries[name].load(part)

    def on_disk(self) -> "Artifact":
        local = self.checkpoint.on_disk()
        return self if local.store is self.checkpoint.store else replace(self, checkpoint=local)

    def __reduce__(self) -> tuple[Any, ...]:
        return Artifact, (self.checkpoint,)


def open_any(location: Location) -> Artifact | GgufModel:
    found = open_either(location)
    if isinstance(found, GgufModel):
        return found
    is_cactus = found.exists(CONVERSION_MANIFEST) and found.exists("config.txt")
    return Artifact(cactus_checkpoint(found) if is_cactus else read_checkpoint_in(found).require_complete())


def open_artifact(location: Location) -> Artifact:
    found = open_any(location)
    if isinstance(found, GgufModel):
        raise BitwrightError(
            f"{location} is a GGUF model, which can be compared, inspected and audited here, and is run by llama.cpp. "
            "For anything else, name the checkpoint that it was made from."
        )
    return found
