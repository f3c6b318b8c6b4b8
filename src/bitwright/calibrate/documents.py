"""The text of the user's file, folder or Python objects, or of a Hub data set, as a stream."""

import glob
import json
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import date
from itertools import chain
from pathlib import Path
from typing import Any

from bitwright.calibrate.layouts import TEXT_FIELDS, OddRecordError, read_record
from bitwright.calibrate.rows import Rows, csv_rows, json_rows, table_rows
from bitwright.errors import BitwrightError, UnreachableError
from bitwright.progress import Reporter
from bitwright.text.chat import Chat, ChatError, Conversation
from bitwright.text.tokenizer import Tokenizer
from bitwright.textfiles import read_chunks, well_formed

_DATA_SUFFIXES = (".parquet", ".jsonl", ".jsonl.gz", ".json.gz", ".json", ".txt")
_RARER_SUFFIXES = (".csv", ".tsv", ".csv.gz", ".arrow", ".ndjson", ".jsonl.zst", ".txt.gz")
_NOT_DATA = re.compile(
    r"(^|/)(\.|__MACOSX/)|(^|/)(readme\.md|dataset_(infos?|dict)\.json|state\.json|desktop\.ini|thumbs\.db)$"
    r"|\.(png|jpe?g|gif|webp|bmp|tiff?)$",
    re.IGNORECASE,
)
_TRAINING, _TESTING = (
    re.compile(rf"(^|[-_./ ])({names})[-_./ \d]", re.IGNORECASE)
    for names in ("train|training", "test|testing|val|valid|validation|dev|eval")
)
_BYTES_PER_CHARACTER = 64  # of a record, as it is parsed, copied and rendered
_NAMED = 3


@dataclass(frozen=True)
class Pictured:
    """A conversation about images, whose names lead from `folder`."""

    place: str
    conversation: Conversation
    images: list[Any]
    folder: Path


class Reader:
    """Reads one source of text. What it passes over, it reports."""

    def __init__(
        self, tokenizer: Tokenizer, reporter: Reporter, memory: int, *, trim: bool = False, pictures: int = 0
    ) -> None:
        """`trim` drops the blank ends of documents, in which editors differ."""
        self._chat, self._reporter, self._longest = Chat(tokenizer.backend), reporter, memory // _BYTES_PER_CHARACTER
        self._trim, self._pictures = trim, pictures
        self._unread = Counter[str]()
        #: The first records with images, up to `pictures` of them.
        self.pictured: list[Pictured] = []

    def read(self, source: Path | Iterable[Any]) -> Iterator[str]:
        """The text in pieces, with an empty line between documents. Plain text is one document, and so is a record."""
        if isinstance(source, Path):
            name, documents = str(source), self._folder(source) if source.is_dir() else self._file(source)
        elif isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
            raise BitwrightError(
                f"The text is a single {type(source).__name__}. Give a list of strings or conversations."
            )
        else:
            items = ((f"the item at index {index}", item) for index, item in enumerate(source))
            name, documents = "the list", self._records(items, "the list", Path(), plain=True)
        for index, document in enumerate(documents):
            yield "\n\n" if index else ""
            yield from _trimmed(document) if self._trim else document
        if self._unread:
            fields = ", ".join(f"{key} ({count:,})" for key, count in self._unread.most_common(8))
            self._reporter.notice(f"Records of {name} have text in fields that are not read: {fields}.")
        if self._chat.moved:
            kinds = ", ".join(f"{kind} ({count:,})" for kind, count in self._chat.moved.items())
            self._reporter.notice(
                f"The chat template has no place for some of {name}, which went into ordinary messages: {kinds}."
            )

    def _folder(self, folder: Path) -> Iterator[Iterable[str]]:
        found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 - Path.rglob skips linked folders
        names = sorted(Path(name).as_posix() for name in found if (folder / name).is_file())
        names = [name for name in names if not _NOT_DATA.search(name)]
        tests = [name for name in names if _TESTING.search(name) and not _TRAINING.search(name)]
        if tests and any(map(_TRAINING.search, names)):
            self._reporter.notice(f"{folder} has a training split, so these are not read: {_some(tests, len(tests))}.")
            names = sorted(set(names) - set(tests))
        failures = []
        for name in names:
            try:
                yield from self._file(folder / name)
            except BitwrightError as error:
                failures.append(str(error))
        if len(failures) == len(names):
            raise BitwrightError(f"{folder} has no file of text. {failures[0] if failures else 'Check the path.'}")
        if failures:
            self._reporter.notice(f"Skipped {len(failures):,} of {len(names):,} files in {folder}. {failures[0]}")

    def _file(self, path: Path) -> Iterator[Iterable[str]]:
        name = re.sub(r"\.(gz|bz2|zst)$", "", path.name.lower())
        if name.endswith((".parquet", ".arrow")):
            return self._records(table_rows(path), str(path), path.parent, plain=True)
        chunks = read_chunks(path)
        head = next(chunks, "")
        if name.endswith((".csv", ".tsv")):
            return self._records(csv_rows(chain([head], chunks), path, self._longest), str(path), path.parent)
        if name.endswith((".json", ".jsonl", ".ndjson")) or _starts_with_record(head):
            return self._records(json_rows(head, chunks, path, self._longest), str(path), path.parent)
        return iter([chain([head], chunks)] if head else [])

    def _records(self, rows: Rows, name: str, folder: Path, *, plain: bool = False) -> Iterator[Iterable[str]]:
        used, skipped, first = 0, 0, list[str]()
        for place, record in rows:
            try:
                text = self._document(_plain(record) if plain else record, f"{name}, {place}", folder)
            except (OddRecordError, RecursionError) as error:
                skipped += 1
                first = [*first, f"{place} {error if isinstance(error, OddRecordError) else 'is nested too deeply'}"][
                    :_NAMED
                ]
                continue
            if text.strip():
                used += 1
                yield [text]
        counted = f"{skipped:,} of {skipped + used:,} records of {name}"
        if skipped > used:
            raise BitwrightError(
                f"{counted} cannot be used: {first[0]}. "
                'Give each record a "text" string, or chat "messages" that the model\'s template takes.'
            )
        if skipped:
            self._reporter.notice(f"Skipped {counted}: {_some(first, skipped)}.")

    def _document(self, record: Any, place: str, folder: Path) -> str:
        if isinstance(record, OddRecordError):
            raise record
        example = read_record(record)
        if isinstance(example.content, str):
            text = example.content
        else:
            try:
                text = self._chat.render(example.content)
            except ChatError as error:
                raise OddRecordError(f"is a conversation, and the chat template {error}") from error
            if example.images and len(self.pictured) < self._pictures:
                self.pictured.append(Pictured(place, example.content, example.images, folder))
        self._unread.update(key for key, prose in example.unread.items() if any(p.strip() not in text for p in prose))
        return well_formed(text)


def _some(items: list[str], count: int) -> str:
    return "; ".join(items[:_NAMED]) + (f"; and {count - _NAMED:,} more" if count > _NAMED else "")


def _plain(value: Any) -> Any:
    """As JSON would hold it. A table fills the fields that a row lacks with nulls, and a data frame with NaN."""
    if isinstance(value, Path | date):
        return str(value)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, Mapping):
        fields = {key: plain for key, item in value.items() if (plain := _plain(item)) is not None}
        return fields or dict.fromkeys(value)
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def _starts_with_record(text: str) -> bool:
    try:
        record = json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and not TEXT_FIELDS.isdisjoint(record)


def _trimmed(pieces: Iterable[str]) -> Iterator[str]:
    blank, started = "", False
    for piece in pieces:
        text = blank + piece if started else re.sub(r"\A\s*\n", "", blank + piece)
        body = text.rstrip()
        blank, started = text[len(body) :], started or bool(body)
        yield body


def fetch_dataset(dataset: str, revision: str | None, reporter: Reporter) -> Path:
    """Download the first data file of a Hub data set's training split, since the whole may be terabytes."""
    from bitwright.store.hub import open_hub

    try:
        store = open_hub(dataset, revision, "dataset")
        files = [file for file in store.all_files() if file.endswith(_DATA_SUFFIXES + _RARER_SUFFIXES)]
        files = [file for file in files if not _NOT_DATA.search(file)]
        first = min(files, key=lambda file: ("train" not in file, file.endswith(_RARER_SUFFIXES), file), default=None)
        if len(files) > 1:
            reporter.notice(
                f"Of the {len(files):,} data files of {dataset}, only {first} is read. For others, name a folder "
                f"as {dataset}/FOLDER, or download them."
            )
        if first:
            return store.on_disk([first]).folder / first
    except BitwrightError as error:
        raise UnreachableError(
            f"{dataset} is not a file, and no such data set can be reached on the Hub. "
            f"Give --calibration FILE with your own text. ({error})"
        ) from error
    raise BitwrightError(f"The data set {dataset} has no Parquet, JSON, CSV or text file. Give --calibration FILE.")
