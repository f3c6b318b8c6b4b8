"""Read and write text and JSON. Input may have a byte-order mark, be in UTF-16, and have any line ending."""

import io
import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from bitwright.errors import BitwrightError

Model = TypeVar("Model", bound=BaseModel)

MAX_NESTING = 100
CHUNK = 2**20  # This many characters are read at a time.

_COMPRESSED = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<bz2>BZh\d1AY)")
_LONE_SURROGATE = re.compile("[\ud800-\udfff]")
_NUMBERS = re.compile(r"\[\n([-+.,\deE\s]+)\]")  # This cannot match in a string, which has no raw line break.


class InvalidFileError(BitwrightError):
    """A file is well-formed JSON, but breaks its schema."""


def read_bytes(path: Path) -> bytes:
    """Return a file's content, or raise an error that tells the user why it cannot be read."""
    try:
        return path.read_bytes()
    except OSError as error:
        raise BitwrightError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def marked_encoding(data: bytes) -> str | None:
    """Return the encoding that a byte-order mark names, or None without a mark."""
    found = json.detect_encoding(data)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


def decode_text(data: bytes, name: str) -> str:
    """Decode a file's content, and turn every line ending into a line feed. `name` is for messages."""
    try:
        text = data.decode(marked_encoding(data) or "utf-8")
    except UnicodeDecodeError as error:
        raise BitwrightError(f"{name} is not UTF-8 text (see byte {error.start}). Save it as UTF-8.") from error
    _refuse_binary(text, name)
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _refuse_binary(text: str, name: str) -> None:
    if "\0" in text:
        raise BitwrightError(f"{name} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")


def read_chunks(path: Path) -> Iterator[str]:
    """Yield the text of a file a chunk at a time, decoded as by `read_text`. The file may be compressed."""
    try:
        with path.open("rb") as file:
            stream = file
            if compressed := _COMPRESSED.match(file.peek()):
                import pyarrow

                stream = io.BufferedReader(pyarrow.CompressedInputStream(file, compressed.lastgroup))
            with io.TextIOWrapper(stream, marked_encoding(stream.peek()) or "utf-8") as text:
                while chunk := text.read(CHUNK):
                    _refuse_binary(chunk, str(path))
                    yield chunk
    except UnicodeDecodeError as error:
        near = error.object[max(0, error.start - 20) : error.end]
        raise BitwrightError(f"{path} is not UTF-8 text (see {str(near)[1:]}). Save it as UTF-8.") from error
    except OSError as error:
        remedy = "Check the path" if error.strerror else "Fetch it again"
        raise BitwrightError(f"Cannot read {path}: {error.strerror or error}. {remedy}.") from error


def well_formed(text: str) -> str:
    """Replace lone surrogates with U+FFFD. JSON and command lines can hold them, but no tokenizer takes them."""
    return text if text.isascii() else _LONE_SURROGATE.sub("\ufffd", text)


def read_text(path: Path) -> str:
    """Return the text of a file in UTF-8, or in the encoding that its byte-order mark names."""
    return decode_text(read_bytes(path), str(path))


def parse_json(data: bytes, name: str) -> Any:
    """Parse a file's content as JSON of at most MAX_NESTING levels. `name` is for messages."""
    try:
        value = json.loads(decode_text(data, name))
        if _depth(value) <= MAX_NESTING:
            return value
    except ValueError as error:
        raise BitwrightError(f"{name} is not valid JSON: {error}. Repair it or fetch it again.") from error
    except RecursionError:
        pass
    raise BitwrightError(f"{name} is nested too deeply to be genuine: over {MAX_NESTING} levels. Fetch it again.")


def _depth(value: Any) -> int:
    """Return the number of levels of lists and objects in a JSON value, without recursion."""
    depth = 0
    level = [value]
    while True:
        containers = [item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)]
        if not containers:
            return depth
        depth += 1
        level = list(chain.from_iterable(containers))


def parse_json_object(data: bytes, name: str) -> dict[str, Any]:
    """Parse a file's content as JSON, and refuse anything but an object."""
    value = parse_json(data, name)
    if not isinstance(value, dict):
        raise BitwrightError(f"{name} must hold a JSON object, not a {type(value).__name__}. Check the file.")
    return value


def validate(model: type[Model], value: Any, name: str) -> Model:
    """Build a pydantic model, turning its first complaint into one message."""
    try:
        return model.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "its top level"
        raise InvalidFileError(f"{name} is not valid at {where}: {first['msg']}. Correct that field.") from error


def json_text(value: Any) -> str:
    """Return a value or a pydantic model as indented JSON, with each list of numbers on one line."""
    text = json.dumps(value.model_dump(mode="json") if isinstance(value, BaseModel) else value, indent=2)
    return _NUMBERS.sub(lambda found: f"[{' '.join(found[1].split())}]", text) + "\n"


def write_json(path: Path, value: Any) -> None:
    """Write a value to a UTF-8 file, formatted by `json_text`."""
    path.write_text(json_text(value), encoding="utf-8")
