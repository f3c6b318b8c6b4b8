"""Read the header of a GGUF file, or of each part of a split one, by range and without trusting it.

A file holds the magic "GGUF", a version, the counts of its tensors and keys, the keys with their values, an entry for
each tensor, padding, and then the tensors' data. The gguf package's own reader needs a whole local file, and takes
12 s against 0.7 for a vocabulary of 150,000 tokens and merges.
"""

import hashlib
import math
import os
import re
import struct
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from bitwright.codecs.ggml_types import GGML_TYPES
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.drafter import drafter_files
from bitwright.store.files import Store, is_inside
from bitwright.store.header import FLOAT_DTYPES, MAX_HEADER_BYTES, TensorInfo
from bitwright.store.layout import MAX_SHARDS, MAX_TENSORS, Checkpoint, Shard
from bitwright.store.locate import Location, file_name, open_file, open_store

SUFFIX = ".gguf"
#: The importance matrix that `--save-imatrix` puts beside a model.
IMATRIX_FILE = "imatrix.gguf"

#: GGUF's number for each type of scalar, and its code in `struct`.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING = 8
_ARRAY = 9
_DEFAULT_ALIGNMENT = 32
_MAX_RANK = 4
#: By number: each type's name, and the weights and bytes of its blocks.
_TYPES = {number: (name, weights, nbytes) for name, (number, weights, nbytes) in GGML_TYPES.items()}
#: Each read takes this many bytes more than are needed so far.
_READ_AHEAD = 1 << 20
#: This matches the name of one part of a split model, and gives its stem and the number of parts.
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")

#: Transformers' model types for the mixtures of experts whose routing the audit knows.
_MODEL_TYPES = {
    "deepseek2": "deepseek_v3",
    "glm4moe": "glm4_moe",
    "glm-dsa": "glm_moe_dsa",
    "lfm2moe": "lfm2_moe",
    "gpt-oss": "gpt_oss",
    "minimax-m2": "minimax_m2",
    "ernie4_5-moe": "ernie4_5_moe",
}
#: Each setting of a router in a config, and its key in the metadata.
_ROUTING_SETTINGS = {
    "n_routed_experts": ".expert_count",
    "num_experts_per_tok": ".expert_used_count",
    "n_group": ".expert_group_count",
    "topk_group": ".expert_group_used_count",
}


class GgufTensor(NamedTuple):
    """A tensor has a ggml type, a shape in PyTorch's order, and a range of bytes in one of the model's files."""

    kind: str
    shape: tuple[int, ...]
    file: str
    start: int
    nbytes: int


class Field(NamedTuple):
    """A value of the metadata has GGUF's number for its type and, if it is an array, for the type of its items."""

    kind: int
    value: Any
    item_kind: int | None = None


@dataclass(frozen=True)
class GgufModel:
    """This holds the headers of all of a model's files. Its tensors' data stays in the store."""

    store: Store
    fields: dict[str, Field]
    tensors: dict[str, GgufTensor]
    #: The files that were read, by name, and those of a split model that were not found.
    parts: dict[str, Shard]
    missing: list[str]

    @property
    def architecture(self) -> str:
        """llama.cpp knows the model's family by this name."""
        return str(self.get("general.architecture"))

    @property
    def nbytes(self) -> int:
        """The tensors take this many bytes, without headers and padding."""
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def truncated(self) -> list[str]:
        """These files are shorter than their headers say."""
        return [file for file, part in self.parts.items() if part.truncated]

    def get(self, key: str) -> Any:
        """Return a value of the metadata, or None. A key that starts with a dot is under the architecture's name."""
        field = self.fields.get(f"{self.architecture}{key}" if key.startswith(".") else key)
        return field.value if field else None


def open_either(location: Location) -> GgufModel | Store:
    """Open the GGUF model at a location, or else return the store of whatever is there.

    A location is a folder, a repository, or one file: a path, a URL, or owner/name/file on the Hub.
    """
    text = os.fspath(location)
    if file_name(text).lower().endswith(SUFFIX) and not os.path.isdir(Path(text).expanduser()):  # noqa: PTH112
        return read_gguf(*open_file(text))

    store = open_store(location)
    files = store.listing() or ()
    # The parts of a split model count as one.
    models = {_PART.sub(r"\1", file): file for file in model_files(files)}
    if not models or any(file.endswith(".safetensors") for file in files):
        return store
    first = min(models.values())
    if len(models) > 1:
        raise BitwrightError(f"{store.name} holds {len(models)} GGUF models. Name one, such as .../{first}.")
    return read_gguf(store, first)


def model_files(files: Collection[str]) -> list[str]:
    """Return the GGUF files among these that hold a model, and not its towers, its drafter or an importance matrix."""
    companions = {*drafter_files(files), *(file for file in files if "mmproj" in file or IMATRIX_FILE in file)}
    return [file for file in files if file.endswith(SUFFIX) and file not in companions]


def read_gguf(store: Store, file: str) -> GgufModel:
    """Read the header of a file or, if it is one part of a split model, the headers of all the parts."""
    model = GgufModel(store, fields={}, tensors={}, parts={}, missing=[])
    for name in _part_names(file):
        first = store.read_range(name, 0, _READ_AHEAD) if is_inside(name) else None
        if first is None:
            model.missing.append(name)
        else:
            _Parser(model, name, first.data, first.file_size).parse()
    if not model.parts:
        raise BitwrightError(f"There is no {store.locate(file)}. Check the name.")
    return model


def _part_names(file: str) -> list[str]:
    split = _PART.fullmatch(file)
    if not split:
        return [file]
    stem, total = split.groups()
    count = min(int(total), MAX_SHARDS)
    return [f"{stem}-{number:05d}-of-{total}.gguf" for number in range(1, count + 1)]


def as_checkpoint(model: GgufModel) -> Checkpoint:
    """Present a model's files as a checkpoint. A tensor that is not in float appears as a vector of bytes."""
    config: dict[str, Any] = {setting: model.get(key) for setting, key in _ROUTING_SETTINGS.items()}
    config["model_type"] = _MODEL_TYPES.get(model.architecture, model.architecture)
    tensors = {}
    for name, tensor in model.tensors.items():
        if tensor.kind in FLOAT_DTYPES:
            tensors[name] = TensorInfo(tensor.kind, tensor.shape, tensor.file, tensor.start)
        else:
            tensors[name] = TensorInfo("U8", (tensor.nbytes,), tensor.file, tensor.start)
    shards = {
        file: part._replace(tensors={name: info for name, info in tensors.items() if info.file == file})
        for file, part in model.parts.items()
    }
    return Checkpoint(model.store, config, None, shards, model.missing, tensors, {})


class _Parser:
    """This reads one file's header into a model. It starts with the file's first bytes, and fetches more as needed."""

    def __init__(self, model: GgufModel, file: str, data: bytes, size: int) -> None:
        self._model = model
        self._file = file
        self._data = bytearray(data)
        self._size = size
        self._position = 0

    def parse(self) -> None:
        if self._take(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise self._damaged("it does not start as a little-endian GGUF of version 2 or 3")
        tensor_count = self._count(MAX_TENSORS)
        key_count = self._count(MAX_TENSORS)
        fields = {self._string(): self._field() for _ in range(key_count)}
        entries = [self._tensor() for _ in range(tensor_count)]

        alignment = fields["general.alignment"].value if "general.alignment" in fields else _DEFAULT_ALIGNMENT
        if type(alignment) is not int or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        data_start = self._position + -self._position % alignment
        end = data_start
        for name, tensor in sorted(entries, key=lambda entry: entry[1].start):
            start = data_start + tensor.start
            if start < end or name in self._model.tensors:
                raise self._damaged(f"{name!r} overlaps another tensor, or appears twice")
            self._model.tensors[name] = tensor._replace(start=start)
            end = start + tensor.nbytes

        # Where several parts have a key, the first one's value stands.
        for key, field in fields.items():
            self._model.fields.setdefault(key, field)
        digest = hashlib.sha256(self._data[: self._position]).hexdigest()
        self._model.parts[self._file] = Shard(self._size, end if entries else 0, self._position, digest, header_start=0)

    def _tensor(self) -> tuple[str, GgufTensor]:
        """Read a tensor's entry, whose start counts from the beginning of the data."""
        name = self._string()
        rank = self._number("I")
        dimensions = [self._number("Q") for _ in range(min(rank, _MAX_RANK))]
        shape = tuple(reversed(dimensions))
        kind, block_weights, block_bytes = _TYPES.get(self._number("I"), ("", 0, 0))
        offset = self._number("Q")
        if not 1 <= rank <= _MAX_RANK or not block_weights or shape[-1] % block_weights:
            raise self._damaged(f"{name!r} has an unknown type, or a shape that does not fit it")
        nbytes = math.prod(shape) // block_weights * block_bytes
        return name, GgufTensor(kind, shape, self._file, offset, nbytes)

    def _field(self) -> Field:
        kind = self._number("I")
        if kind != _ARRAY:
            return Field(kind, self._values(kind, 1)[0])
        item_kind = self._number("I")
        count = self._count(MAX_HEADER_BYTES // 8)
        return Field(kind, self._values(item_kind, count), item_kind)

    def _values(self, kind: int, count: int) -> list[Any]:
        if kind == _STRING:
            return [self._string() for _ in range(count)]
        if kind not in _SCALARS:
            raise self._damaged("a value has an unknown type")
        layout = struct.Struct(f"<{count}{_SCALARS[kind]}")
        return list(layout.unpack(self._take(layout.size)))

    def _string(self) -> str:
        return self._take(self._number("Q")).decode(errors="replace")

    def _count(self, limit: int) -> int:
        count = self._number("Q")
        if count > limit:
            raise self._damaged(f"it claims {count:,} entries")
        return count

    def _number(self, code: str) -> int:
        return int.from_bytes(self._take(struct.calcsize(f"<{code}")), "little")

    def _take(self, count: int) -> bytearray:
        start = self._position
        self._position += count
        if self._position > len(self._data):
            if self._position > min(self._size, MAX_HEADER_BYTES):
                raise self._damaged(f"it runs past the end of the file, or past {MAX_HEADER_BYTES:,} bytes")
            lacking = self._position - len(self._data)
            more = self._model.store.read_range(self._file, len(self._data), lacking + _READ_AHEAD)
            if more:
                self._data += more.data
        return self._data[start : self._position]

    def _damaged(self, fault: str) -> BitwrightError:
        return BitwrightError(f"{self._file} has a damaged GGUF header: {fault}. Fetch or export the file again.")
