"""The header of a GGUF file, or of each part of a split one, read by range and without trusting it.

gguf's own reader needs a whole local file, and takes 12 s against 0.7 for a vocabulary of 150,000 tokens and merges.
"""

import hashlib
import math
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from gguf.constants import GGML_QUANT_SIZES

from bitwright.errors import BitwrightError
from bitwright.formats.gguf.drafter import drafter_files
from bitwright.store.files import Store, is_inside
from bitwright.store.header import MAX_HEADER_BYTES
from bitwright.store.layout import MAX_SHARDS, MAX_TENSORS, Shard
from bitwright.store.locate import Location, is_url, open_file, open_store

SUFFIX = ".gguf"

_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
#: By number: each type's name, and the weights and bytes of its blocks. The gguf package lacks the newest.
_TYPES = {41: ("Q1_0", 128, 18), 42: ("Q2_0", 64, 18), 43: ("F8_E4M3", 1, 1)}
_TYPES |= {int(kind): (kind.name, block, size) for kind, (block, size) in GGML_QUANT_SIZES.items()}
_FIRST_READ = 1 << 20
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_HUB_FILE = re.compile(r"([\w.-]+/[\w.-]+(?:@[^/]+)?)/(.+)")


class GgufTensor(NamedTuple):
    kind: str
    shape: tuple[int, ...]
    file: str
    start: int
    nbytes: int


class Field(NamedTuple):
    kind: int
    value: Any
    item_kind: int | None = None


@dataclass(frozen=True)
class GgufModel:
    store: Store
    fields: dict[str, Field]
    tensors: dict[str, GgufTensor]
    parts: dict[str, Shard]
    missing: list[str]

    @property
    def architecture(self) -> str:
        return str(self.get("general.architecture"))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors.values())

    @property
    def truncated(self) -> list[str]:
        return [file for file, part in self.parts.items() if part.truncated]

    def get(self, key: str) -> Any:
        """A key that starts with a dot is the architecture's own."""
        field = self.fields.get(f"{self.architecture}{key}" if key.startswith(".") else key)
        return field.value if field else None


def open_either(location: Location) -> GgufModel | Store:
    """A GGUF model, or the store of whatever else is there. A file is a path, a URL, or owner/name/file on the Hub."""
    text = os.fspath(location)
    local = Path(text).expanduser()
    if text.lower().endswith(SUFFIX) and not os.path.isdir(local):  # noqa: PTH112
        on_hub = None if is_url(text) or os.path.isdir(local.parent) else _HUB_FILE.fullmatch(text)  # noqa: PTH112
        return read_gguf(open_store(on_hub[1]), on_hub[2]) if on_hub else read_gguf(*open_file(text))
    store = open_store(location)
    files = store.listing() or ()
    apart = {*drafter_files(files), *(file for file in files if "mmproj" in file)}
    models = {_PART.sub(r"\1", file): file for file in files if file.endswith(SUFFIX) and file not in apart}
    if not models or any(file.endswith(".safetensors") for file in files):
        return store
    first = min(models.values())
    if len(models) > 1:
        raise BitwrightError(f"{store.name} holds {len(models)} GGUF models. Name one, such as .../{first}.")
    return read_gguf(store, first)


def read_gguf(store: Store, file: str) -> GgufModel:
    split = _PART.fullmatch(file)
    count = min(int(split[2]), MAX_SHARDS) if split else 1
    files = [f"{split[1]}-{n:05d}-of-{split[2]}.gguf" for n in range(1, count + 1)] if split else [file]
    model = GgufModel(store, {}, {}, {}, [])
    for name in files:
        first = store.read_range(name, 0, _FIRST_READ) if is_inside(name) else None
        if first is None:
            model.missing.append(name)
        else:
            _Parser(model, name, first.data, first.file_size).parse()
    if not model.parts:
        raise BitwrightError(f"There is no {store.locate(file)}. Check the name.")
    return model


class _Parser:
    def __init__(self, model: GgufModel, file: str, data: bytes, size: int) -> None:
        self._model, self._file, self._data, self._size, self._position = model, file, bytearray(data), size, 0

    def parse(self) -> None:
        if self._take(4) != b"GGUF" or self._number("I") not in (2, 3):
            raise self._damaged("it does not start as a little-endian GGUF of version 2 or 3")
        tensors, keys = self._count(MAX_TENSORS), self._count(MAX_TENSORS)
        fields = {self._string(): self._field() for _ in range(keys)}
        listed = [self._tensor() for _ in range(tensors)]
        alignment = fields.get("general.alignment", Field(4, 32)).value
        if type(alignment) is not int or alignment < 1:
            raise self._damaged("its alignment is not a positive number")
        end = start = -(-self._position // alignment) * alignment
        for name, tensor in sorted(listed, key=lambda pair: pair[1].start):
            if start + tensor.start < end or name in self._model.tensors:
                raise self._damaged(f"{name!r} overlaps another tensor, or appears twice")
            self._model.tensors[name] = tensor._replace(start=start + tensor.start)
            end = start + tensor.start + tensor.nbytes
        self._model.fields.update(fields | self._model.fields)
        digest = hashlib.sha256(self._data[: self._position]).hexdigest()
        self._model.parts[self._file] = Shard(self._size, end if listed else 0, self._position, digest)

    def _tensor(self) -> tuple[str, GgufTensor]:
        name, rank = self._string(), self._number("I")
        shape = tuple(reversed([self._number("Q") for _ in range(min(rank, 4))]))
        (kind, block, size), offset = _TYPES.get(self._number("I"), ("", 0, 0)), self._number("Q")
        if not 1 <= rank <= 4 or not block or shape[-1] % block:
            raise self._damaged(f"{name!r} has an unknown type, or a shape that does not fit it")
        return name, GgufTensor(kind, shape, self._file, offset, math.prod(shape) // block * size)

    def _field(self) -> Field:
        kind = self._number("I")
        if kind != _ARRAY:
            return Field(kind, self._values(kind, 1)[0])
        item = self._number("I")
        return Field(kind, self._values(item, self._count(MAX_HEADER_BYTES // 8)), item)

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
        start, self._position = self._position, self._position + count
        if self._position > len(self._data):
            if self._position > min(self._size, MAX_HEADER_BYTES):
                raise self._damaged(f"it runs past the end of the file, or past {MAX_HEADER_BYTES:,} bytes")
            more = self._model.store.read_range(
                self._file, len(self._data), self._position - len(self._data) + _FIRST_READ
            )
            self._data += more.data if more else b""
        return self._data[start : self._position]

    def _damaged(self, fault: str) -> BitwrightError:
        return BitwrightError(f"{self._file} has a damaged GGUF header: {fault}. Fetch or export the file again.")
