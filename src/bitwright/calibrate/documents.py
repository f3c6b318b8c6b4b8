"""Stream the text of the user's file, folder or Python objects, or of a data set on the Hub."""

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
_TRAINING = re.compile(r"(^|[-_./ ])(train|training)[-_./ \d]", re.IGNORECASE)
_TESTING = re.compile(r"(^|[-_./ ])(test|testing|val|valid|validation|dev|eval)[-_./ \d]", re.IGNORECASE)
#: Each character of a record takes this much memory while the record is parsed, copied and rendered.
_BYTES_PER_CHARACTER = 64
#: A notice names this many files or records, and counts the rest.
_NAMED = 3


@dataclass(frozen=True)
class Pictured:
    """This record is a conversation about images. File names among its `images` are relative to `folder`."""

    place: str
    conversation: Conversation
    images: list[Any]
    folder: Path


class Reader:
    """A reader streams one source of text, and reports what it skips.

    `memory` bounds the length of a record. `trim` drops the blank ends of documents, in which editors differ. The
    reader keeps up to `pictures` records that have images.
    """

    def __init__(
        self, tokenizer: Tokenizer, reporter: Reporter, memory: int, *, trim: bool = False, pictures: int = 0
    ) -> None:
        self._chat = Chat(tokenizer.backend)
        self._reporter = reporter
        self._longest = memory // _BYTES_PER_CHARACTER
        self._trim = trim
        self._pictures = pictures
        #: For each field, the number of records whose prose in that field was not read.
        self._unread = Counter[str]()
        #: The first records with images, up to `pictures` of them.
        self.pictured: list[Pictured] = []

    def read(self, source: Path | Iterable[Any]) -> Iterator[str]:
        """Yield the text in pieces, with an empty line between documents. A text file or a record is a document."""
        if isinstance(source, Path):
            name = str(source)
            documents = self._folder(source) if source.is_dir() else self._file(source)
        elif isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
            raise BitwrightError(
                f"The text is a single {type(source).__name__}. Give a list of strings or conversations."
            )
        else:
            items = ((f"the item at index {index}", item) for index, item in enumerate(source))
            name = "the list"
            documents = self._records(items, name, Path(), convert=True)
        for index, document in enumerate(documents):
            yield "\n\n" if index else ""
            yield from _trimmed(document) if self._trim else document
        self._report_unread(name)

    def _report_unread(self, name: str) -> None:
        """Tell the user which text was left out, and which the chat template had no place for."""
        if self._unread:
            fields = ", ".join(f"{key} ({count:,})" for key, count in self._unread.most_common(8))
            self._reporter.notice(f"Records of {name} have text in fields that are not read: {fields}.")
        if self._chat.moved:
            kinds = ", ".join(f"{kind} ({count:,})" for kind, count in self._chat.moved.items())
            self._reporter.notice(
                f"The chat template has no place for some of {name}, which went into ordinary messages: {kinds}."
            )

    def _folder(self, folder: Path) -> Iterator[Iterable[str]]:
        """Yield the documents of a folder's files. Test splits are skipped if there is a training split."""
        found = glob.glob("**", root_dir=folder, recursive=True)  # noqa: PTH207 - Path.rglob skips linked folders
        names = sorted(Path(name).as_posix() for name in found if (folder / name).is_file())
        names = [name for name in names if not _NOT_DATA.search(name)]
        tests = [name for name in names if _TESTING.search(name) and not _TRAINING.search(name)]
        if tests and any(map(_TRAINING.search, names)):
            self._reporter.notice(
                f"{folder} has a training split, so these are not read: {_name_some(tests, len(tests))}."
            )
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
        """Return the documents of a file, whose format shows in its name or its first line."""
        name = re.sub(r"\.(gz|bz2|zst)$", "", path.name.lower())
        if name.endswith((".parquet", ".arrow")):
            return self._records(table_rows(path), str(path), path.parent, convert=True)
        chunks = read_chunks(path)
        head = next(chunks, "")
        if name.endswith((".csv", ".tsv")):
            return self._records(csv_rows(chain([head], chunks), path, self._longest), str(path), path.parent)
        if name.endswith((".json", ".jsonl", ".ndjson")) or _starts_with_record(head):
            return self._records(json_rows(head, chunks, path, self._longest), str(path), path.parent)
        return iter([chain([head], chunks)] if head else [])

    def _records(self, rows: Rows, name: str, folder: Path, *, convert: bool = False) -> Iterator[Iterable[str]]:
        """Yield each usable record as a document. The source is refused if most of its records are unusable."""
        used = 0
        skipped = 0
        first_faults: list[str] = []
        for place, record in rows:
            try:
                text = self._document(_as_json(record) if convert else record, f"{name}, {place}", folder)
            except (OddRecordError, RecursionError) as error:
                skipped += 1
                if len(first_faults) < _NAMED:
                    fault = error if isinstance(error, OddRecordError) else "is nested too deeply"
                    first_faults.append(f"{place} {fault}")
                continue
            if text.strip():
                used += 1
                yield [text]
        counted = f"{skipped:,} of {skipped + used:,} records of {name}"
        if skipped > used:
            raise BitwrightError(
                f"{counted} cannot be used: {first_faults[0]}. "
                'Give each record a "text" string, or chat "messages" that the model\'s template takes.'
            )
        if skipped:
            self._reporter.notice(f"Skipped {counted}: {_name_some(first_faults, skipped)}.")

    def _document(self, record: Any, place: str, folder: Path) -> str:
        """Return the text of one record, with a conversation rendered in the model's chat template."""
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
        for key, passages in example.unread.items():
            if any(passage.strip() not in text for passage in passages):
                self._unread[key] += 1
        return well_formed(text)


def _name_some(items: list[str], count: int) -> str:
    """Name the first few of `count` items, and say how many more there are."""
    return "; ".join(items[:_NAMED]) + (f"; and {count - _NAMED:,} more" if count > _NAMED else "")


def _as_json(value: Any) -> Any:
    """Convert a row of a table, or a Python object, to what JSON would hold.

    A table fills the fields that a row lacks with nulls, and a data frame with NaN. Such fields are dropped, unless
    the row has no others.
    """
    if isinstance(value, Path | date):
        return str(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        fields = {key: _as_json(item) for key, item in value.items()}
        present = {key: item for key, item in fields.items() if item is not None}
        return present or fields
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if isinstance(value, float) and math.isnan(value):
        return None
    return value


def _starts_with_record(text: str) -> bool:
    """Return whether the first line of a text is a JSON object with a field of text."""
    try:
        record = json.loads(text.lstrip().partition("\n")[0])
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and not TEXT_FIELDS.isdisjoint(record)


def _trimmed(pieces: Iterable[str]) -> Iterator[str]:
    """Yield a document without its leading blank lines and its trailing white space."""
    pending_space = ""  # White space is held back until more text follows it.
    started = False
    for piece in pieces:
        text = pending_space + piece
        if not started:
            text = re.sub(r"\A\s*\n", "", text)
        body = text.rstrip()
        pending_space = text[len(body) :]
        started = started or bool(body)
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
