"""GGUF files. Tensors are spooled as they come, and get their header once all are known."""

import math
import os
import shutil
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from gguf import (
    GGML_QUANT_VERSION,
    GGMLQuantizationType,
    GGUFValue,
    GGUFValueType,
    GGUFWriter,
    LlamaFileType,
    model_weight_count_rounded_notation,
)
from torch import Tensor

from bitwright.codecs.ggml import type_bytes
from bitwright.errors import BitwrightError
from bitwright.formats.base import Contents, Writer
from bitwright.formats.gguf.container import read_gguf
from bitwright.formats.gguf.convert.layout import Layout, Place, Stored
from bitwright.formats.gguf.drafter import DRAFTER_PREFIX, SHARED, without_drafter
from bitwright.formats.gguf.ollama.modelfile import MODELFILE, Loading, modelfile
from bitwright.formats.gguf.ollama.releases import sampling_parameters
from bitwright.formats.gguf.presets import FLOATS, PRESETS, nearest_preset
from bitwright.formats.gguf.tokenizer.special import Vocabulary
from bitwright.formats.labels import Labels
from bitwright.model.graph.roles import TOWERS
from bitwright.model.weights.inventory import Inventory
from bitwright.store.files import LocalStore
from bitwright.store.side_files import GENERATION_CONFIG, side_settings
from bitwright.store.tensors import raw_bytes

_PIECE_BYTES = 1 << 24


class Arrivals:
    """Tells when a tensor is whole, from the keys of its parts."""

    def __init__(self, layout: Layout) -> None:
        self.places = {p.key: p for own in layout.places.values() for p in own if len(p.stored.parts) > 1}
        self._waiting = set(self.places)

    def completes(self, key: str) -> str | None:
        """The name of the tensor that needed only this part."""
        if key not in self.places:
            return key
        self._waiting.remove(key)
        stored = self.places[key].stored
        return None if any(Place(stored, i).key in self._waiting for i in range(len(stored.parts))) else stored.name


class Joining:
    """Parts wait in files until the last has come."""

    def __init__(self, writer: Writer, layout: Layout, stacks: set[str], folder: Path) -> None:
        self._writer, self._stacks, self._folder, self._arrivals = writer, stacks, folder, Arrivals(layout)

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        for key, pieces in tensors.items():
            if place := self._arrivals.places.get(key):
                with (self._folder / key).open("wb") as file:
                    file.writelines(raw_bytes(piece.contiguous()) for piece in pieces)
            if name := self._arrivals.completes(key):
                self._writer.add({name: self._joined(place.stored) if place else pieces})

    def finish(self) -> None:
        self._writer.finish()

    def _joined(self, stored: Stored) -> Iterator[Tensor]:
        """In a stack, each expert has its rows of every part."""
        paths = [self._folder / Place(stored, number).key for number in range(len(stored.parts))]
        experts = stored.shape[0] if stored.parts[0].weight in self._stacks else 1
        with ExitStack() as stack:
            files = [(stack.enter_context(path.open("rb")), path.stat().st_size // experts) for path in paths]
            for file, size in files * experts:
                for start in range(0, size, _PIECE_BYTES):
                    yield torch.frombuffer(bytearray(file.read(min(_PIECE_BYTES, size - start))), dtype=torch.uint8)
        for path in paths:
            path.unlink()


_HUB = "https://huggingface.co"
#: The gguf package lacks Q2_0.
_FILE_TYPES = {kind.name.partition("_")[2]: kind.value for kind in LlamaFileType} | {"Q2_0": 41}
_LICENCE_KEYS = {"license": "license", "license_name": "license.name", "license_link": "license.link"}
#: Each key of generation_config.json, and its name under `general.sampling`.
_SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_SAMPLING["repetition_penalty"] = "penalty_repeat"


def sampling_of(folder: Path) -> dict[str, float]:
    """What the model's makers recommend. Only top_k is a whole number."""
    stated = side_settings(folder, GENERATION_CONFIG)
    return {
        name: int(value) if key == "top_k" else float(value)
        for key, name in _SAMPLING.items()
        if type(value := stated.get(key)) in (int, float) and value is not None and 0 <= value < 2**31
    }


def file_type(inventory: Inventory, preset: str | None, kinds: Counter[str], nbytes: int) -> int:
    """`kinds` has the parameters of each ggml type. A file that is nearly all of one type is named for that."""
    commonest, parameters = kinds.most_common(1)[0]
    if kinds.keys() <= set(FLOATS):
        return _FILE_TYPES[commonest]
    if not preset and PRESETS.get(commonest) == commonest and parameters >= 0.95 * kinds.total():
        return _FILE_TYPES[commonest]
    return _FILE_TYPES[preset or nearest_preset(inventory, nbytes)]


def general_keys(labels: Labels, inventory: Inventory, sampling: Mapping[str, float]) -> dict[str, GGUFValue]:
    values: dict[str, str | float | None] = {"type": "model", "name": labels.name, "size_label": _size_label(inventory)}
    for key, value in labels.terms.items():
        values[_LICENCE_KEYS[key]] = value if isinstance(value, str) else ",".join(value)
    if labels.base_model:
        owner, name = labels.base_model.split("/")
        base = {"name": name, "organization": owner, "repo_url": f"{_HUB}/{labels.base_model}"}
        values |= {f"base_model.0.{key}": value for key, value in base.items()}
    values |= {f"sampling.{name}": value for name, value in sampling.items()}
    keys = {
        f"general.{key}": GGUFValue(value, GGUFValueType.get_type(value))
        for key, value in values.items()
        if value not in (None, "")
    }
    return keys | ({"general.base_model.count": GGUFValue(1, GGUFValueType.UINT32)} if labels.base_model else {})


def _size_label(inventory: Inventory) -> str:
    """Such as 135M or, with the parameters that a token meets, 30B-A3.3B."""
    weights = [weight for weight in inventory.weights.values() if weight.role not in TOWERS]
    total = sum(weight.parameters for weight in weights)
    idle = sum(math.ceil(w.parameters * (1 - inventory.top_k / w.matrices)) for w in weights if w.stacked)
    return "-A".join(model_weight_count_rounded_notation(count) for count in dict.fromkeys((total, total - idle)))


FILE = "model.gguf"
#: The name of the model's spool in the output folder.
SPOOL = "spool"

_DRAFTER_SPOOL = "drafter-spool"
#: Ollama's usual context, for a file that states none.
_OLLAMA_CONTEXT = 4096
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


class DraftingSpools:
    """Sends the tensors of a drafter to a spool of their own, and those that it shares with the model to both."""

    def __init__(self, folder: Path, drafting: Collection[str]) -> None:
        self._folder, self._drafting = folder, drafting

    def add(self, tensors: Mapping[str, Iterable[Tensor]]) -> None:
        model, drafter = self._folder / SPOOL, self._folder / _DRAFTER_SPOOL
        for name, pieces in tensors.items():
            start = model.stat().st_size if model.exists() else 0
            Spool(drafter if name in self._drafting else model).add({name: pieces})
            if name in SHARED:
                with model.open("rb") as written, drafter.open("ab") as copy:
                    written.seek(start)
                    shutil.copyfileobj(written, copy)

    def finish(self) -> None:
        pass


def write_language_model(
    contents: Contents,
    inventory: Inventory,
    architecture: str,
    add_metadata: AddMetadata,
    tensors: Sequence[Listed],
    drafting: Collection[str] = (),
) -> list[Path]:
    """Turn the output's spool into its model, with the labels that people see, and return its file or its parts.

    The tensors named in `drafting` were spooled by `DraftingSpools`, and get a file of their own.
    """
    folder, labels, kinds = contents.folder, contents.labels, Counter[str]()
    for tensor in tensors:
        kinds[tensor.kind] += math.prod(tensor.shape)

    def add_all(writer: GGUFWriter, listed: Sequence[Listed]) -> None:
        add_metadata(writer)
        if labels.terms:  # the source's licence takes the place of a float GGUF's
            writer.kv_data[0] = {k: v for k, v in writer.kv_data[0].items() if not k.startswith("general.license")}
        writer.kv_data[0] |= general_keys(labels, inventory, sampling_of(folder))
        writer.add_file_type(file_type(inventory, labels.preset, kinds, sum(tensor.nbytes for tensor in tensors)))
        writer.add_quantization_version(GGML_QUANT_VERSION)
        _forbid_fp4_activations(writer, listed)

    def add_for_model(writer: GGUFWriter) -> None:
        add_all(writer, in_model)
        if drafting:
            fields = writer.kv_data[0]
            kept = without_drafter(architecture, {key: field.value for key, field in fields.items()})
            writer.kv_data[0] = {key: replace(fields[key], value=value) for key, value in kept.items()}

    in_model = [tensor for tensor in tensors if tensor.name not in drafting]
    files = write_gguf(
        folder / f"{labels.stem}.gguf", architecture, add_for_model, in_model, folder / SPOOL, labels.split
    )
    written = list(files)
    if drafting:
        in_drafter = [tensor for tensor in tensors if tensor.name in drafting or tensor.name in SHARED]
        path, spool = folder / f"{DRAFTER_PREFIX}{labels.stem}.gguf", folder / _DRAFTER_SPOOL
        written += write_gguf(path, architecture, partial(add_all, listed=in_drafter), in_drafter, spool, labels.split)
    if labels.split and (large := [file.name for file in written if file.stat().st_size > labels.split]):
        contents.notices.append(f"{large[0]} is larger than --split, since a tensor or the header cannot be divided.")
    return files


def _forbid_fp4_activations(writer: GGUFWriter, tensors: Sequence[Listed]) -> None:
    """On Blackwell, llama.cpp would round the inputs of FP4 matrices to 4 bits too, a loss that is never measured."""
    if names := [tensor.name for tensor in tensors if tensor.kind in ("MXFP4", "NVFP4")]:
        writer.add_array("general.tensor_extra.name", names)
        writer.add_array("general.tensor_extra.prec_a4", [False] * len(names))


def write_modelfile(contents: Contents, loading: Loading) -> None:
    """Write the Modelfile beside the model's files, which give it their vocabulary and chat template."""
    model = read_gguf(LocalStore(contents.folder), loading.files[0])
    vocabulary, stops = Vocabulary(model.fields), []
    with suppress(BitwrightError):  # with --metadata-from, the source needs no tokenizer
        stops = [vocabulary.tokens[index] for index in contents.tokenizer().stops if index < len(vocabulary.tokens)]
    context = loading.context or model.get(".context_length") or _OLLAMA_CONTEXT
    sampling = sampling_parameters(side_settings(contents.folder, GENERATION_CONFIG), context)
    text, notices = modelfile(vocabulary, contents.labels, stops, sampling, loading)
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
