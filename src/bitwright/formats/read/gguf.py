"""A GGUF file behind the interface of every other model."""

import shutil
import tempfile
import weakref
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path

from torch import Tensor

from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.read import GgufTensors, on_disk, read_beside
from bitwright.formats.gguf.standalone import read_alone, write_tokenizer
from bitwright.formats.read.lazy import LazyTensor
from bitwright.formats.read.merging import Merged
from bitwright.formats.read.model import Artifact
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.store.files import LocalStore, Store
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
        self._read_beside = tensors
        self._remove_folder: weakref.finalize[..., GgufArtifact] | None = None

    @property
    def store(self) -> Store:
        """The place where the file lies."""
        return self.gguf.store

    @property
    def nbytes(self) -> int:
        """The size of the stored tensors."""
        return self.gguf.nbytes

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """A temporary folder with the config and the tokenizer as Transformers reads them, and no weights.

        The tokenizer is the one beside the file if it has the file's tokens, and otherwise the one in the file.
        """
        config = self.config
        folder = Path(tempfile.mkdtemp(prefix="bitwright-"))
        self._remove_folder = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        write_json(folder / CONFIG, config)
        checkpoint = Checkpoint(LocalStore(folder, next(iter(self.gguf.parts))), config, None, {}, [], {}, {})
        beside = Checkpoint.of_side_files(self.store)
        if beside.has_tokenizer:
            copy_side_files(beside, folder)
            inventory = take_inventory(config, self.tensors)
            if Tokenizer(checkpoint, inventory).agrees_with(self.vocabulary(inventory)):
                return checkpoint
            for file in checkpoint.side_files():  # They are another model's.
                (folder / file).unlink()
        write_tokenizer(self.gguf, folder)
        return checkpoint

    @property
    def is_original(self) -> bool:
        """A GGUF is never a source for rounding."""
        return False

    def vocabulary(self, inventory: Inventory) -> dict[int, str]:
        """Return the file's normal tokens by id. Converters respell added and unused tokens, so those are left out."""
        tokens = self.gguf.get("tokenizer.ggml.tokens") or ()
        kinds = self.gguf.get("tokenizer.ggml.token_type") or ()
        typed = zip(tokens, kinds, strict=False)
        return {index: token for index, (token, kind) in enumerate(typed) if kind == _NORMAL_TOKEN}

    def beside(
        self, source: Weights, llama_cpp: str | None = None, *, towers: bool = False, is_ours: bool = False
    ) -> Artifact:
        """Return the file under its source's config and names, checked against the source and completed from it."""
        tensors = read_beside(self.gguf, source, llama_cpp, towers=towers, is_ours=is_ours)
        return GgufArtifact(self.gguf, llama_cpp, tensors)

    def on_disk(self) -> Artifact:
        """Return this model, which fetches its file when its tensors are first used."""
        return self

    def local_path(self) -> Path:
        """Return the path of the file, or of its first part, once it is downloaded."""
        return Path(on_disk(self.gguf).store.locate(min(self.gguf.parts))).absolute()

    def prefetch(self, names: Sequence[str], *, idle: bool) -> None:
        """Do nothing, since a GGUF is not read ahead."""

    def cache_scales(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Return no scales, since those that a GGUF may hold are not read."""
        return {}

    def close(self) -> None:
        """Remove the temporary folder of `checkpoint`."""
        if self._remove_folder:
            self._remove_folder()

    @cached_property
    def _merged(self) -> Merged:
        decoded = self._read_beside or read_alone(on_disk(self.gguf), self._llama_cpp)
        entries = {
            name: LazyTensor(info, (name,), partial(decoded.load, name), scheme=None)
            for name, info in decoded.tensors.items()
        }
        return Merged(entries, decoded.config)
