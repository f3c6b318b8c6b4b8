"""A GGUF file behind the interface of every other model."""

import hashlib
import shutil
import tempfile
import weakref
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import yaml
from torch import Tensor

from bitwright.codecs.scheme import FLOAT
from bitwright.formats.gguf.config import CONFIG_KEY
from bitwright.formats.gguf.container import GgufModel, as_checkpoint
from bitwright.formats.gguf.hadamard_keys import is_declared
from bitwright.formats.gguf.origin import (
    ORIGINAL_TYPES,
    Origin,
    find_projector,
    front_matter,
    has_folder_to_itself,
    model_name,
)
from bitwright.formats.gguf.read import GgufTensors, on_disk, read_beside
from bitwright.formats.gguf.standalone import read_alone, write_tokenizer
from bitwright.formats.labels import front_matter_of
from bitwright.formats.read.lazy import LazyTensor
from bitwright.formats.read.merging import Merged
from bitwright.formats.read.model import Artifact
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.store.files import LocalStore, Store
from bitwright.store.known_files import CARD_FILE, is_licence
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.side_files import copy_side_files
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import write_json

_NORMAL_TOKEN = 1  # This is llama.cpp's number for a token that is neither added nor unused.


class GgufArtifact(Artifact):
    """A GGUF model. Opening it reads only its header, and its config and tensors are worked out on first use.

    They come from the file alone, unless `beside` has read it with the help of the model that it was made from.
    """

    gguf: GgufModel

    def __init__(self, gguf: GgufModel, llama_cpp: str | None = None, tensors: GgufTensors | None = None) -> None:
        self.gguf = gguf
        self._llama_cpp = llama_cpp
        self._given_tensors = tensors
        #: The model as it was opened, which has the files that lie beside it. A local copy or a stream has not.
        self._opened = self
        self._remove_folder: weakref.finalize[..., GgufArtifact] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return GgufArtifact, (self.gguf, self._llama_cpp, self._decoded)

    @property
    def store(self) -> Store:
        """The place where the file lies."""
        return self.gguf.store

    @cached_property
    def weight_files(self) -> Checkpoint:
        """The file, or the parts of a split one."""
        return as_checkpoint(self.gguf)

    @property
    def origin(self) -> Origin:
        """The header and the layout, which a GGUF output keeps."""
        return Origin(self.gguf.fields, self.gguf.tensors, self._decoded.layout)

    @cached_property
    def projector(self) -> GgufModel | None:
        """The mmproj file beside the model, if it has one."""
        return find_projector(self.gguf) if self._opened is self else self._opened.projector

    @property
    def short_name(self) -> str:
        """The name of the model, without the type of its file."""
        return model_name(min(self.gguf.parts)) or str(self.gguf.get("general.name") or self.store.public_name)

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """A temporary folder with the config, the tokenizer and a card, as Transformers reads them, and no weights."""
        if self._opened is not self:
            return self._opened.checkpoint
        config = self.config
        folder = Path(tempfile.mkdtemp(prefix="bitwright-"))
        self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        write_json(folder / CONFIG, config)
        stored = (folder / CONFIG).read_bytes()
        receipts = {CONFIG: (len(stored), hashlib.sha256(stored).hexdigest())}
        file = min(self.gguf.parts)
        name = f"{self.store.public_name}/{file}" if self.store.revision else Path(file).name
        checkpoint = Checkpoint(LocalStore(folder, name, self.store.revision), config, None, {}, [], {}, receipts)
        self._add_tokenizer(checkpoint, folder)
        self._add_terms(folder)
        return checkpoint

    def _add_tokenizer(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Take the tokenizer beside the file if it has the file's tokens and template, and otherwise the file's."""
        beside = Checkpoint.of_side_files(self.store)
        if beside.has_tokenizer:
            copy_side_files(beside, folder)
            inventory = take_inventory(self.config, self.tensors)
            tokenizer = Tokenizer(checkpoint, inventory)
            is_same_template = self.gguf.get("tokenizer.chat_template") in (None, tokenizer.template)
            if is_same_template and tokenizer.agrees_with(self.vocabulary(inventory)):
                return
            for file in checkpoint.side_files():  # They are another model's.
                (folder / file).unlink()
        write_tokenizer(self.gguf, folder)

    def _add_terms(self, folder: Path) -> None:
        """Add the licence and the base models: those of the folder if it is the model's, or else those in the file."""
        beside = Checkpoint.of_side_files(self.store).store
        front = front_matter(self.gguf, is_ours=bool(self.gguf.get(CONFIG_KEY)))
        if has_folder_to_itself(self.gguf):
            stated = front_matter_of(beside)
            if "base_model" in stated:
                front.pop("base_model_relation", None)
            front |= stated
            for file in filter(is_licence, beside.listing() or ()):
                (folder / file).write_bytes(beside.read(file) or b"")
        (folder / CARD_FILE).write_text(f"---\n{yaml.safe_dump(front)}---\n", encoding="utf-8")

    @property
    def is_original(self) -> bool:
        """Whether the file can be quantized: it is in float or in Q8_0, and has no Hadamard transform."""
        kinds = {tensor.kind for tensor in self.gguf.tensors.values()}
        return kinds <= set(ORIGINAL_TYPES) and not is_declared(self.gguf.fields)

    def vocabulary(self, inventory: Inventory) -> dict[int, str]:
        """Return the file's normal tokens by id. Converters respell added and unused tokens, so those are left out."""
        tokens = self.gguf.get("tokenizer.ggml.tokens") or ()
        kinds = self.gguf.get("tokenizer.ggml.token_type") or ()
        if self.gguf.get("tokenizer.ggml.model") == "bert":  # llama.cpp marks a word's first piece, and not the others.
            tokens = [token[1:] if token.startswith("▁") else f"##{token}" for token in tokens]
        typed = zip(tokens, kinds, strict=False)
        return {index: token for index, (token, kind) in enumerate(typed) if kind == _NORMAL_TOKEN}

    def beside(
        self, source: Weights, llama_cpp: str | None = None, *, towers: bool = False, is_ours: bool = False
    ) -> Artifact:
        """Return the file under its source's config and names, checked against the source and completed from it."""
        tensors = read_beside(self.gguf, source, llama_cpp, towers=towers, is_ours=is_ours)
        return GgufArtifact(on_disk(self.gguf), llama_cpp, tensors)

    def on_disk(self) -> Artifact:
        """Return the same model in a local folder, downloading what is not there yet."""
        return self.through(on_disk(self.gguf).store)

    def through(self, store: Store) -> Artifact:
        """Return the same model, with its file read from another store."""
        if store is self.store:
            return self
        gguf = replace(self.gguf, store=store)
        moved = GgufArtifact(gguf, self._llama_cpp, self._decoded.reading(gguf))
        moved._opened = self._opened
        return moved

    def local_path(self) -> Path:
        """Return the path of the file, or of its first part, once it is downloaded."""
        return Path(on_disk(self.gguf).store.locate(min(self.gguf.parts))).absolute()

    def cache_scales(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return no scales, since those that a GGUF may hold are not read."""
        return {}

    def close(self) -> None:
        """Remove the temporary folder of `checkpoint`."""
        if self._remove_folder:
            self._remove_folder()

    @cached_property
    def _decoded(self) -> GgufTensors:
        return self._given_tensors or read_alone(self.gguf, self._llama_cpp)

    @cached_property
    def _merged(self) -> Merged:
        decoded = self._decoded
        entries = {
            name: LazyTensor(info, decoded.origins(name), partial(decoded.load, name), scheme=FLOAT)
            for name, info in decoded.tensors.items()
        }
        return Merged(entries, decoded.config)
