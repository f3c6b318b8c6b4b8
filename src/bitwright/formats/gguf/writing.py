"""GGUF files. Tensors are spooled as they come, and get their header once all are known."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from gguf import GGML_QUANT_VERSION, GGMLQuantizationType, GGUFWriter
from torch import Tensor

from bitwright.codecs.ggml import type_bytes
from bitwright.errors import BitwrightError
from bitwright.formats.format import Contents
from bitwright.formats.gguf.container import read_gguf
from bitwright.formats.gguf.labels import Sampling, file_type, general_keys, sampling_of
from bitwright.formats.gguf.modelfile import MODELFILE, modelfile
from bitwright.formats.gguf.special import Vocabulary
from bitwright.model.inventory import Inventory
from bitwright.store.files import LocalStore
from bitwright.store.tensors import raw_bytes

FILE = "model.gguf"
#: The name of the model's spool in the output folder.
SPOOL = "spool"

_ALIGNMENT = 32
_CHUNK = 1 << 24
#: At least what a part needs for its counts, its three `split` keys and its padding.
_PART_BYTES = 160

AddMetadata = Callable[[GGUFWriter], None]


class Listed(NamedTuple):
    """A tensor as the header lists it: with its ggml type, and its shape in PyTorch's order."""

    name: str
    kind: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return type_bytes(self.kind, math.prod(self.shape))


class Spool:
    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        with self._path.open("ab") as file:
            for pieces in tensors.values():
                file.writelines(raw_bytes(piece.contiguous()) for piece in pieces)
                file.write(bytes(-file.tell() % _ALIGNMENT))

    def finish(self) -> None:
        pass


def write_language_model(
    contents: Contents, inventory: Inventory, architecture: str, add_metadata: AddMetadata, tensors: Sequence[Listed]
) -> None:
    """Turn the output's spool into its model, with the labels that people see and a Modelfile."""
    folder, labels, kinds = contents.folder, contents.labels, Counter[str]()
    for tensor in tensors:
        kinds[tensor.kind] += math.prod(tensor.shape)
    sampling = sampling_of(folder)

    def add_all(writer: GGUFWriter) -> None:
        add_metadata(writer)
        writer.kv_data[0] |= general_keys(labels, inventory, sampling)
        writer.add_file_type(file_type(inventory, labels.preset, kinds, sum(tensor.nbytes for tensor in tensors)))
        writer.add_quantization_version(GGML_QUANT_VERSION)

    files = write_gguf(folder / f"{labels.stem}.gguf", architecture, add_all, tensors, folder / SPOOL, labels.split)
    if labels.split and (large := [file.name for file in files if file.stat().st_size > labels.split]):
        contents.notices.append(f"{large[0]} is larger than --split, since a tensor or the header cannot be divided.")
    if len(files) > 1:
        contents.notices.append("Ollama reads no split GGUF. For it, join the parts with llama-gguf-split --merge.")
    if labels.name:  # not of a trial
        _write_modelfile(contents, files[0], sampling)


def _write_modelfile(contents: Contents, model: Path, sampling: Mapping[Sampling, float]) -> None:
    vocabulary, stops = Vocabulary(read_gguf(LocalStore(model.parent), model.name).fields), []
    with suppress(BitwrightError):  # with --metadata-from, the source needs no tokenizer
        stops = [vocabulary.tokens[index] for index in contents.tokenizer().stops if index < len(vocabulary.tokens)]
    text, notices = modelfile(vocabulary, contents.labels, stops, sampling)
    (contents.folder / MODELFILE).write_text(text, encoding="utf-8", newline="\n")
    contents.notices.extend(notices)


def write_gguf(
    path: Path,
    architecture: str,
    add_metadata: AddMetadata,
    tensors: Sequence[Listed],
    spool: Path,
    split: int | None = None,
) -> list[Path]:
    """Put a header before the spooled tensors, which `tensors` lists in the same order. The spool is used up.

    Returns the file or, where it would have more than `split` bytes, its parts.
    """
    metadata = GGUFWriter(path, architecture)
    add_metadata(metadata)
    parts = [list(tensors)]
    if split:
        _write_headers(path, metadata, [[]])
        parts = _divide(tensors, path.stat().st_size, split)
        path.unlink()
    files = _write_headers(path, metadata, parts)
    # From the end, so that the spool gives up as much disk as the files take.
    with spool.open("r+b") as data:
        end = data.seek(0, os.SEEK_END)
        for part_path, part in zip(files[::-1], parts[::-1], strict=True):
            with part_path.open("r+b") as file:
                start, nbytes = _aligned(file.seek(0, os.SEEK_END)), sum(_aligned(tensor.nbytes) for tensor in part)
                file.truncate(start)
                end -= nbytes
                for offset in reversed(range(0, nbytes, _CHUNK)):
                    data.seek(end + offset)
                    file.seek(start + offset)
                    file.write(data.read())
                    data.truncate(end + offset)
    spool.unlink()
    return files


def _write_headers(path: Path, metadata: GGUFWriter, parts: Sequence[Sequence[Listed]]) -> list[Path]:
    writer = GGUFWriter(path, metadata.arch)
    writer.kv_data, writer.tensors = [dict(metadata.kv_data[0])], []
    for part in parts:
        writer.tensors.append({})
        for tensor in part:
            kind = GGMLQuantizationType[tensor.kind]
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("f4"), tensor.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return list(writer.format_shard_names(path))


def _divide(tensors: Sequence[Listed], metadata: int, most: int) -> list[list[Listed]]:
    """gguf's own division counts no header, so its parts come out larger than asked."""
    parts, size = [list[Listed]()], metadata + _PART_BYTES
    for tensor in tensors:
        needed = _aligned(tensor.nbytes) + len(tensor.name.encode()) + 24 + 8 * len(tensor.shape)
        if size + needed > most:
            parts.append([])
            size = _PART_BYTES
        parts[-1].append(tensor)
        size += needed
    return parts


def _aligned(nbytes: int) -> int:
    return nbytes + -nbytes % _ALIGNMENT
