"""Text and JSON as editors save them: with byte-order marks, in UTF-16, with any line ending."""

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
CHUNK = 2**20  # characters

_COMPRESSED = re.compile(rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<bz2>BZh\d1AY)")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_NUMBERS = re.compile(r"\[\n([-+.,\deE\s]+)\]")  # a string cannot hold a raw line break


class InvalidFileError(BitwrightError):
    """Well-formed JSON that breaks its schema."""


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise BitwrightError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def marked_encoding(data: bytes) -> str | None:
    """The encoding that a byte-order mark names. Without a mark it would be a guess."""
    found = json.detect_encoding(data)
    return found if found in ("utf-8-sig", "utf-16", "utf-32") else None


def decode_text(data: bytes, name: str) -> str:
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
    """What `read_text` gives, a part at a time, and from a compressed file too."""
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
    """JSON and a command line can hold half a character, which no tokenizer takes."""
    return text if text.isascii() else _HALF_CHARACTER.sub("\ufffd", text)


def read_text(path: Path) -> str:
    return decode_text(read_bytes(path), str(path))


def parse_json(data: bytes, name: str) -> Any:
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
    depth, level = 0, [value]
    while level := [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]:
        depth, level = depth + 1, list(chain.from_iterable(level))
    return depth


def parse_json_object(data: bytes, name: str) -> dict[str, Any]:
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
    """Indented JSON, with each list of numbers on one line."""
    text = json.dumps(value.model_dump(mode="json") if isinstance(value, BaseModel) else value, indent=2)
    return _NUMBERS.sub(lambda found: f"[{' '.join(found[1].split())}]", text) + "\n"


def write_json(path: Path, value: Any) -> None:
    path.write_text(json_text(value), encoding="utf-8")
