"""Documents from the user's own file or Python objects, or from a Hub data set."""

import gzip
import json
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from bitwright.calibrate.rows import csv_rows, parquet_rows
from bitwright.errors import BitwrightError, UnreachableError
from bitwright.textfiles import decode_text, parse_json, read_bytes

RenderChat = Callable[[list[dict[str, Any]]], str]

_TEXT_KEYS = ("text", "content")
_CHAT_KEYS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("instruction", "output"))
_ROLES = ("user", "assistant", "system", "developer", "tool", "function", "ipython")
_SYNONYMS = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}
_DATA_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".json.gz", ".json", ".txt")
_COLUMNS = (*((key,) for key in (*_CHAT_KEYS, *_TEXT_KEYS)), *_PAIRS)


@dataclass(frozen=True)
class Pictured:
    """A conversation about images."""

    place: str
    messages: list[dict[str, Any]]
    images: list[Path]


def read_documents(path: Path, render_chat: RenderChat, pictured: list[Pictured] | None = None) -> list[str]:
    """Plain text is one document. In JSON Lines, JSON, CSV and Parquet each record is one: text, or a conversation.

    Records with images are also added to `pictured`.
    """
    name = path.name.lower().removesuffix(".gz")
    if name.endswith(".parquet"):
        records = parquet_rows(path)
    else:
        data = _unzipped(path)
        text = decode_text(data, str(path))
        if name.endswith((".csv", ".tsv")):
            records = csv_rows(text, path, _COLUMNS)
        elif name.endswith((".json", ".jsonl", ".ndjson")) or _starts_with_record(text):
            records = _json_records(text, path)
        else:
            return [text]
    return _documents(((f"{path}, {place}", record) for place, record in records), path.parent, render_chat, pictured)


def documents_in(records: Iterable[Any], render_chat: RenderChat, pictured: list[Pictured] | None = None) -> list[str]:
    """Strings, conversations or record dicts, read as the lines of a JSON Lines file in the current folder would be."""
    if isinstance(records, str | bytes | Mapping) or not isinstance(records, Iterable):
        raise BitwrightError(f"The text is a single {type(records).__name__}. Give a list of strings or conversations.")
    placed = ((f"The item at index {index}", record) for index, record in enumerate(records))
    return _documents(((place, _as_json(record, place)) for place, record in placed), Path(), render_chat, pictured)


def _as_json(record: Any, place: str) -> Any:
    def plain(value: Any) -> Any:
        if isinstance(value, Path | date):
            return str(value)
        if hasattr(value, "tolist"):  # a data frame holds a conversation as an array
            return value.tolist()
        if isinstance(value, Mapping):
            return dict(value)
        raise TypeError(f"it holds an object of type {type(value).__name__}")

    try:
        return json.loads(json.dumps(record, default=plain))
    except (TypeError, ValueError, RecursionError) as error:
        raise BitwrightError(f"{place} cannot be read: {error}. Give text as strings, and images as paths.") from error


def _documents(
    records: Iterable[tuple[str, Any]], folder: Path, render_chat: RenderChat, pictured: list[Pictured] | None
) -> list[str]:
    documents = []
    for place, record in records:
        found = _pictured(record, place, folder)
        if found and pictured is not None:
            pictured.append(found)
        documents.append(_document(found.messages if found else record, place, render_chat))
    return [document for document in documents if document.strip()]


def fetch_dataset(dataset: str, revision: str | None) -> Path:
    """Download the first data file of a Hub data set's training split."""
    from bitwright.store.hub import open_hub

    try:
        store = open_hub(dataset, revision, "dataset")
        files = [file for file in store.all_files() if file.endswith(_DATA_SUFFIXES) and "dataset_info" not in file]
        first = min(files, key=lambda file: ("train" not in file, file), default=None)
        if first:
            return store.on_disk([first]).folder / first
    except BitwrightError as error:
        raise UnreachableError(
            f"{dataset} is not a file, and no such data set can be reached on the Hub. "
            f"Give --calibration FILE with your own text. ({error})"
        ) from error
    raise BitwrightError(f"The data set {dataset} has no Parquet, JSON or text file. Give --calibration FILE.")


def _unzipped(path: Path) -> bytes:
    data = read_bytes(path)
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError) as error:
        raise BitwrightError(f"{path} is a damaged gzip file: {error}. Fetch it again.") from error


def _starts_with_record(text: str) -> bool:
    try:
        record = json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and any(key in record for key in (*_TEXT_KEYS, *_CHAT_KEYS))


def _json_records(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    try:
        whole = json.loads(text)
    except (ValueError, RecursionError):
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"line {number}", parse_json(line.encode(), f"Line {number} of {path}")
    else:
        records = whole if isinstance(whole, list) and not _is_chat(whole) else [whole]
        yield from ((f"record {number}", record) for number, record in enumerate(records, 1))


def _is_chat(value: Any) -> bool:
    turns = value if isinstance(value, list) else []
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _document(record: Any, place: str, render_chat: RenderChat) -> str:
    if isinstance(record, str):
        return record
    if _is_chat(record):
        return render_chat([_turn(turn, place) for turn in record])
    if isinstance(record, dict):
        for key in _CHAT_KEYS:
            turns = record.get(key)
            if isinstance(turns, str) and turns.lstrip().startswith("["):  # a table's cell holds them as JSON
                turns = parse_json(turns.encode(), place)
            if _is_chat(turns):
                return _document(turns, place, render_chat)
        for key in _TEXT_KEYS:
            if key in record and isinstance(record[key], str | None):
                return record[key] or ""
        for question, answer in _PAIRS:
            if isinstance(record.get(question), str) and isinstance(record.get(answer), str):
                asked = f"{record[question]}\n{record.get('input') or ''}".strip()
                return render_chat(_exchange(asked, record[answer]))
    raise BitwrightError(f'{place} has no text. Give each record a "text" string or a list of chat "messages".')


def _pictured(record: Any, place: str, folder: Path) -> Pictured | None:
    """Images are files, named by an `image` or `images` key or by the parts of a message."""
    fields = record if isinstance(record, dict) else {}
    turns = next((value for value in (record, *map(fields.get, _CHAT_KEYS)) if _is_chat(value)), None) or []
    named = fields.get("images", fields.get("image")) or []
    parts = [part for turn in turns if isinstance(turn.get("content"), list) for part in turn["content"]]
    named = [*(named if isinstance(named, list) else [named]), *(_image_of(part) for part in parts)]
    files = [folder / name for name in named if isinstance(name, str)]
    if not files:
        return None
    texts = [_turn(turn, place) for turn in turns] or _exchange("", str(fields.get("text") or ""))
    messages = [
        {"role": t["role"], "content": [{"type": "text", "text": t["content"].replace("<image>", "")}]} for t in texts
    ]
    asking = next((message for message in messages if message["role"] == "user"), messages[0])
    asking["content"] = [*({"type": "image"} for _ in files), *asking["content"]]
    return Pictured(place, messages, files)


def _image_of(part: Any) -> Any:
    is_image = isinstance(part, dict) and part.get("type") == "image"
    return part.get("image", part.get("path", part.get("url"))) if is_image else None


def _exchange(question: str, answer: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _turn(turn: dict[str, Any], place: str) -> dict[str, Any]:
    """Many templates silently drop a turn whose role they do not know."""
    written = str(turn.get("role", turn.get("from")))
    role = unicodedata.normalize("NFKC", written).strip().lower()
    if (role := _SYNONYMS.get(role, role)) not in _ROLES:
        raise BitwrightError(f"{place} has a message with the role {written!r}. Use one of {', '.join(_ROLES)}.")
    content = turn.get("content", turn.get("value")) or ""
    if isinstance(content, list):
        content = "".join(str(part.get("text") or "") if isinstance(part, dict) else str(part) for part in content)
    return {**turn, "role": role, "content": str(content)}
