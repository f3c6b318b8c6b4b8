"""A model in any readable format, for the commands that only decode it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory

from bitwright.backend.resources import Resources
from bitwright.formats.gguf.container import GgufModel, open_either
from bitwright.formats.gguf.read import on_disk
from bitwright.formats.gguf.standalone import read_alone, write_tokenizer
from bitwright.formats.read.model import require_generative_gguf
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.store.files import LocalStore
from bitwright.store.layout import CONFIG, Checkpoint
from bitwright.store.locate import Location
from bitwright.store.side_files import copy_side_files
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import write_json


class GgufSource:
    """Its tokenizer is the one beside it, or else the one in it. `folder` holds the files of that."""

    def __init__(self, file: GgufModel, resources: Resources, llama_cpp: str | None, folder: Path) -> None:
        self.name, self.resources, local = next(iter(file.parts)), resources, on_disk(file)
        weights = Weights(read_alone(local, llama_cpp), backend=resources.backend)
        self.inventory, self.model, self._file, self._folder = weights.inventory, BlockModel(weights), file, folder

    @cached_property
    def side_files(self) -> Checkpoint:
        beside, config = Checkpoint.of_side_files(self._file.store), self.inventory.config
        write_json(self._folder / CONFIG, config)
        own = Checkpoint(LocalStore(self._folder, self.name), config, None, {}, [], {}, {})
        if beside.has_tokenizer:
            copy_side_files(beside, self._folder)
            tokens, kinds = (self._file.get(f"tokenizer.ggml.{key}") or () for key in ("tokens", "token_type"))
            normal = {index: token for index, (token, kind) in enumerate(zip(tokens, kinds, strict=False)) if kind == 1}
            if Tokenizer(own, self.inventory).agrees_with(normal):
                return own
            for file in own.side_files():  # they are another model's
                (self._folder / file).unlink()
        write_tokenizer(self._file, self._folder)
        return own

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.side_files, self.inventory)


@contextmanager
def open_decoded(
    location: Location, reporter: Reporter, resources: Resources, no_mtp: str | None, llama_cpp: Location | None
) -> Iterator[Source | GgufSource]:
    found = open_either(location)
    if isinstance(found, GgufModel):
        require_generative_gguf(found)
        with TemporaryDirectory(prefix="bitwright-") as folder:
            yield GgufSource(found, resources, None if llama_cpp is None else str(llama_cpp), Path(folder))
    else:
        yield Source(location, reporter, resources, no_mtp)
