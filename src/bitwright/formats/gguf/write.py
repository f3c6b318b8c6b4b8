"""Write a GGUF file, one tensor at a time.

The header lists every tensor's type and offset, so it can be written only at the end:

1. `Joining` holds back the parts of a tensor that is made of several weights, until the last has come.
2. `Spool` appends each whole tensor's bytes to a temporary file.
3. `write_gguf` writes the header, and moves the spool's bytes behind it. `write_language_model` calls it for the model
   and for its drafter.
"""

import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import torch
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter
from torch import Tensor

from bitwright.codecs.ggml import type_bytes
from bitwright.codecs.ggml_types import GGML_TYPES
from bitwright.errors import BitwrightError
from bitwright.formats.base import Contents, Writer
from bitwright.formats.gguf.container import read_gguf
from bitwright.formats.gguf.convert.layout import Layout, Place, Stored
from bitwright.formats.gguf.drafter import DRAFTER_PREFIX, SHARED, without_drafter
from bitwright.formats.gguf.hadamard_keys import PREFIX
from bitwright.formats.gguf.labels import file_type, general_keys, sampling_of
from bitwright.formats.gguf.ollama.modelfile import MODELFILE, Loading, modelfile
from bitwright.formats.gguf.ollama.releases import sampling_parameters
from bitwright.formats.gguf.tokenizer.special import Vocabulary
from bitwright.model.weights.inventory import Inventory
from bitwright.store.files import LocalStore
from bitwright.store.side_files import GENERATION_CONFIG, side_settings
from bitwright.store.tensors import raw_bytes

#: The name of a model's file, unless its labels give another.
FILE = "model.gguf"
#: The name of the model's spool in the output folder.
SPOOL = "spool"

_DRAFTER_SPOOL = "drafter-spool"
#: Every tensor starts at a multiple of this many bytes.
_ALIGNMENT = 32
#: Bytes are moved between files in chunks of this size.
_CHUNK_BYTES = 1 << 24
#: This is at least what one file of a split model needs for its counts, its three `split` keys and its padding.
_SPLIT_OVERHEAD_BYTES = 160
#: Ollama's usual context, for a file that states none.
_OLLAMA_CONTEXT = 4096

AddMetadata = Callable[[GGUFWriter], None]


class Listed(NamedTuple):
    """The header lists a tensor with its ggml type and its shape, which is in PyTorch's order here."""

    name: str
    kind: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        """The tensor's data takes this many bytes, without padding."""
        return type_bytes(self.kind, math.prod(self.shape))


class Arrivals:
    """This tells when a tensor is whole, from the keys of its parts as they arrive."""

    def __init__(self, layout: Layout) -> None:
        #: The parts of the tensors that have several, by key.
        self.places = {
            place.key: place for places in layout.places.values() for place in places if len(place.stored.parts) > 1
        }
        self._awaited = set(self.places)

    def completes(self, key: str) -> str | None:
        """Note that a part has arrived. Return its tensor's name if that is now whole, and otherwise None."""
        if key not in self.places:
            return key
        self._awaited.remove(key)
        stored = self.places[key].stored
        return stored.name if self._awaited.isdisjoint(_part_keys(stored)) else None


class Joining:
    """This writer passes whole tensors on to another. The parts of a tensor wait in files until the last has come.

    `stacks` names the weights that are stacks of experts.
    """

    def __init__(self, writer: Writer, layout: Layout, stacks: set[str], folder: Path) -> None:
        self._writer = writer
        self._stacks = stacks
        self._folder = folder
        self._arrivals = Arrivals(layout)

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        """Take tensors or parts by their keys, each as consecutive pieces."""
        for key, pieces in tensors.items():
            place = self._arrivals.places.get(key)
            if place is None:
                self._writer.add({key: pieces})
                continue
            with (self._folder / key).open("wb") as file:
                file.writelines(raw_bytes(piece.contiguous()) for piece in pieces)
            if name := self._arrivals.completes(key):
                self._writer.add({name: self._join(place.stored)})

    def finish(self) -> None:
        """Finish the writer that the tensors were passed to."""
        self._writer.finish()

    def _join(self, stored: Stored) -> Iterator[Tensor]:
        """Yield a tensor's bytes from the files of its parts, and then remove those.

        In a stack, the first expert's rows of every part come first, then the second expert's, and so on.
        """
        paths = [self._folder / key for key in _part_keys(stored)]
        experts = stored.shape[0] if stored.parts[0].weight in self._stacks else 1
        bytes_per_expert = [path.stat().st_size // experts for path in paths]
        with ExitStack() as stack:
            files = [stack.enter_context(path.open("rb")) for path in paths]
            for _ in range(experts):
                for file, nbytes in zip(files, bytes_per_expert, strict=True):
                    for start in range(0, nbytes, _CHUNK_BYTES):
                        length = min(_CHUNK_BYTES, nbytes - start)
                        yield torch.frombuffer(bytearray(file.read(length)), dtype=torch.uint8)
        for path in paths:
            path.unlink()


def _part_keys(stored: Stored) -> list[str]:
    return [Place(stored, number).key for number in range(len(stored.parts))]


class Spool:
    """A spool is a temporary file with a GGUF's tensor data, in the order in which it comes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        """Append each tensor's pieces, and pad them to GGUF's alignment."""
        with self._path.open("ab") as file:
            for pieces in tensors.values():
                file.writelines(raw_bytes(piece.contiguous()) for piece in pieces)
                file.write(bytes(-file.tell() % _ALIGNMENT))

    def finish(self) -> None:
        """Do nothing, since the file is closed after every `add`."""


class DraftingSpools:
    """This sends the tensors of a drafter to a spool of their own, and those that it shares with the model to both."""

    def __init__(self, folder: Path, drafting: Collection[str]) -> None:
        self._model = folder / SPOOL
        self._drafter = folder / _DRAFTER_SPOOL
        self._drafting = drafting

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        """Spool each tensor. A shared one is copied from the model's spool, since its pieces can be read only once."""
        for name, pieces in tensors.items():
            start = self._model.stat().st_size if self._model.exists() else 0
            Spool(self._drafter if name in self._drafting else self._model).add({name: pieces})
            if name in SHARED:
                with self._model.open("rb") as written, self._drafter.open("ab") as copy:
                    written.seek(start)
                    shutil.copyfileobj(written, copy)

    def finish(self) -> None:
        """Do nothing, since the files are closed after every `add`."""


def write_language_model(
    contents: Contents,
    inventory: Inventory,
    architecture: str,
    add_metadata: AddMetadata,
    tensors: Sequence[Listed],
    drafting: Collection[str] = (),
) -> tuple[list[Path], list[str]]:
    """Turn the output's spool into its model, with the labels that people see. Return its file or parts, and notices.

    The tensors named in `drafting` were spooled by `DraftingSpools`, and get a file of their own.
    """
    folder = contents.folder
    labels = contents.labels
    in_model = [tensor for tensor in tensors if tensor.name not in drafting]
    in_drafter = [tensor for tensor in tensors if tensor.name in drafting or tensor.name in SHARED]

    def add_for_model(writer: GGUFWriter) -> None:
        add_metadata(writer)
        _add_labels(writer, contents, inventory, tensors)
        _forbid_fp4_activations(writer, in_model)
        if drafting:
            fields = writer.kv_data[0]
            kept = without_drafter(architecture, {key: field.value for key, field in fields.items()})
            writer.kv_data[0] = {key: replace(fields[key], value=value) for key, value in kept.items()}

    def add_for_drafter(writer: GGUFWriter) -> None:
        add_metadata(writer)
        _add_labels(writer, contents, inventory, tensors)
        _forbid_fp4_activations(writer, in_drafter)
        # None of the drafter's tensors is rotated.
        writer.kv_data[0] = {key: field for key, field in writer.kv_data[0].items() if not key.startswith(PREFIX)}

    path = folder / f"{labels.stem}.gguf"
    model_files = write_gguf(path, architecture, add_for_model, in_model, folder / SPOOL, labels.split)
    all_files = list(model_files)
    if drafting:
        path = folder / f"{DRAFTER_PREFIX}{labels.stem}.gguf"
        all_files += write_gguf(path, architecture, add_for_drafter, in_drafter, folder / _DRAFTER_SPOOL, labels.split)
    notices = []
    if labels.split:
        large = [file.name for file in all_files if file.stat().st_size > labels.split]
        if large:
            notices.append(f"{large[0]} is larger than --split, since a tensor or the header cannot be divided.")
    return model_files, notices


def _add_labels(writer: GGUFWriter, contents: Contents, inventory: Inventory, tensors: Sequence[Listed]) -> None:
    labels = contents.labels
    if labels.terms:
        # The source's licence takes the place of a float GGUF's.
        fields = writer.kv_data[0]
        writer.kv_data[0] = {key: field for key, field in fields.items() if not key.startswith("general.license")}
    if labels.lineage.models:
        fields = writer.kv_data[0]
        writer.kv_data[0] = {key: field for key, field in fields.items() if not key.startswith("general.base_model.")}
    writer.kv_data[0] |= general_keys(labels, inventory, sampling_of(contents.folder))

    parameters_by_type: Counter[str] = Counter()
    for tensor in tensors:
        parameters_by_type[tensor.kind] += math.prod(tensor.shape)
    nbytes = sum(tensor.nbytes for tensor in tensors)
    writer.add_file_type(file_type(inventory, labels.preset, parameters_by_type, nbytes))
    writer.add_quantization_version(GGML_QUANT_VERSION)


def _forbid_fp4_activations(writer: GGUFWriter, tensors: Sequence[Listed]) -> None:
    """Stop llama.cpp on Blackwell from rounding the inputs of FP4 matrices to 4 bits, a loss that is never measured."""
    names = [tensor.name for tensor in tensors if tensor.kind in ("MXFP4", "NVFP4")]
    if names:
        writer.add_array("general.tensor_extra.name", names)
        writer.add_array("general.tensor_extra.prec_a4", [False] * len(names))


def write_gguf(
    path: Path,
    architecture: str,
    add_metadata: AddMetadata,
    tensors: Sequence[Listed],
    spool: Path,
    split: int | None = None,
) -> list[Path]:
    """Put a header before the spooled tensors, which `tensors` lists in the same order. The spool is used up.

    Return the file or, where it would have more than `split` bytes, its parts.
    """
    metadata = GGUFWriter(path, architecture)
    add_metadata(metadata)
    parts = [list(tensors)]
    if split:
        # A header without tensors is written only to measure the metadata.
        _write_headers(path, metadata, [[]])
        parts = _divide(tensors, path.stat().st_size, split)
        path.unlink()
    files = _write_headers(path, metadata, parts)
    _move_data(spool, files, parts)
    return files


def _divide(tensors: Sequence[Listed], metadata_bytes: int, limit: int) -> list[list[Listed]]:
    """Divide tensors among files of at most `limit` bytes. The gguf package's own division counts no headers."""
    parts: list[list[Listed]] = [[]]
    size = metadata_bytes + _SPLIT_OVERHEAD_BYTES
    for tensor in tensors:
        # An entry has 24 bytes for the name's length, the rank, the type and the offset.
        entry_bytes = len(tensor.name.encode()) + 24 + 8 * len(tensor.shape)
        needed = entry_bytes + _aligned(tensor.nbytes)
        if size + needed > limit:
            parts.append([])
            size = _SPLIT_OVERHEAD_BYTES
        parts[-1].append(tensor)
        size += needed
    return parts


def _write_headers(path: Path, metadata: GGUFWriter, parts: Sequence[Sequence[Listed]]) -> list[Path]:
    """Write a file with only a header for each part, and return their paths. The first has the metadata."""
    writer = GGUFWriter(path, metadata.arch)
    writer.kv_data = [dict(metadata.kv_data[0])]
    writer.tensors = []
    for part in parts:
        writer.tensors.append({})
        for tensor in part:
            kind = cast(GGMLQuantizationType, GGML_TYPES[tensor.kind].number)
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return list(writer.format_shard_names(path))


def _move_data(spool: Path, files: Sequence[Path], parts: Sequence[Sequence[Listed]]) -> None:
    """Move each part's bytes from the spool to behind its header, and remove the spool.

    The last chunk goes first and is cut off the spool, so that the model is never on the disk twice.
    """
    with spool.open("r+b") as data:
        start_in_spool = data.seek(0, os.SEEK_END)
        for path, part in zip(reversed(files), reversed(parts), strict=True):
            nbytes = sum(_aligned(tensor.nbytes) for tensor in part)
            start_in_spool -= nbytes
            with path.open("r+b") as file:
                start_in_file = _aligned(file.seek(0, os.SEEK_END))
                file.truncate(start_in_file)  # This pads the header with zeros.
                for offset in reversed(range(0, nbytes, _CHUNK_BYTES)):
                    data.seek(start_in_spool + offset)
                    file.seek(start_in_file + offset)
                    file.write(data.read())
                    data.truncate(start_in_spool + offset)
    spool.unlink()


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT


def write_modelfile(contents: Contents, loading: Loading, name: str = MODELFILE) -> list[str]:
    """Write the Modelfile from the vocabulary and chat template in the model's files, and return notices on it."""
    model = read_gguf(LocalStore(contents.folder), loading.files[0])
    vocabulary = Vocabulary(model.fields)
    stops = []
    with suppress(BitwrightError):  # With --metadata-from, the source needs no tokenizer.
        stops = [vocabulary.tokens[index] for index in contents.tokenizer().stops if index < len(vocabulary.tokens)]
    context = loading.context or model.get(".context_length") or _OLLAMA_CONTEXT
    sampling = sampling_parameters(side_settings(contents.folder, GENERATION_CONFIG), context)
    text, notices = modelfile(vocabulary, contents.labels, stops, sampling, loading)
    (contents.folder / name).write_text(text, encoding="utf-8", newline="\n")
    return notices
