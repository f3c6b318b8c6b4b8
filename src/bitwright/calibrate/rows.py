"""The records of a file, one at a time, each with its place for messages.

The readers of `datasets` do not serve. They stop at the first odd line without naming it, take a spreadsheet's title
for the header, and hold a JSON array whole, as they do a Parquet file's group of up to a million rows.
"""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

from bitwright.calibrate.layouts import OddRecordError, header_rank, is_turn
from bitwright.calibrate.quoting import quotes_are_text
from bitwright.errors import BitwrightError
from bitwright.textfiles import CHUNK, read_chunks

#: In place of a record that cannot be read stands an OddRecordError.
Rows = Iterator[tuple[str, Any]]

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # how many may stand above the header
_BATCH = 64
_TOO_LONG = "is too long to read in this memory"
_BETWEEN = re.compile(r"[\s,]*")
#: A list of records, bare or as the `data` of an object.
_ARRAY = re.compile(
    r'\s*(\{(?:\s*"\w+"\s*:\s*(?:"[^"]*"|[\w.]+)\s*,)*\s*"(?:data|instances|records|examples|rows)"\s*:\s*)?\['
)


def json_rows(head: str, rest: Iterator[str], path: Path, longest: int) -> Rows:
    """JSON Lines or one JSON document, whatever the file is called: `head`, the start of the text, tells."""
    lines = [line.strip() for line in head.split("\n", 100)[:100] if line.strip()]
    whole = sum(line[0] + line[-1] in ("{}", "[]", '""') for line in lines)
    if 2 * whole < len(lines) > 1 or (len(lines) == 1 and _ARRAY.match(head)):
        yield from _Document(head, rest, path, longest).rows()
        return
    for number, line in enumerate(_lines(chain([head], rest), longest), 1):
        try:
            if line is None or line.strip():
                yield f"line {number}", OddRecordError(_TOO_LONG) if line is None else json.loads(line)
        except (ValueError, RecursionError) as error:
            yield f"line {number}", OddRecordError(f"is not valid JSON ({getattr(error, 'msg', 'too deep')})")


def _lines(chunks: Iterator[str], longest: int) -> Iterator[str | None]:
    """Each with its line break. None stands for one of more than `longest` characters."""
    held, size = list[str](), 0
    for chunk in chain(chunks, ["\n"]):
        *ends, start = chunk.split("\n")
        for end in ends:
            yield "".join([*held, end, "\n"]) if size + len(end) <= longest else None
            held, size = [], 0
        size += len(start)
        held = [*held, start] if size <= longest else []


class _Document:
    """JSON values in an array or one after another, of which only one is held at a time."""

    def __init__(self, head: str, rest: Iterator[str], path: Path, longest: int) -> None:
        self._text, self._rest, self._path, self._longest = head, rest, path, longest
        self._at, self._line = 0, 1

    def rows(self) -> Rows:
        array = _ARRAY.match(self._text)
        if array and not array[1] and self._opens_with_turn(array.end()):
            array = None  # one conversation
        self._advance(array.end() if array else 0)
        for number in count(1):
            if (first := self._next_character()) == ("]" if array else ""):
                break
            if not first:
                raise BitwrightError(f"{self._path} is cut short: its list never ends. Fetch it again.")
            place = f"record {number} at line {self._line}"
            value, end = self._value()
            self._advance(end)
            yield place, value
        self._advance(self._at + 1)
        if array and not array[1] and self._next_character():
            raise BitwrightError(f"{self._path} goes on after its list, at line {self._line}. Split it into files.")

    def _opens_with_turn(self, start: int) -> bool:
        try:
            return is_turn(json.JSONDecoder().raw_decode(self._text[start:].lstrip())[0])
        except (ValueError, RecursionError):
            return False

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        """As much again as is held, so that a long record is not parsed many times."""
        held = self._text[self._at :]
        more = "".join(islice(self._rest, 1 + len(held) // CHUNK))
        self._text, self._at = held + more, 0
        return bool(more)

    def _next_character(self) -> str:
        while True:
            self._advance(_BETWEEN.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _value(self) -> tuple[Any, int]:
        while True:
            try:
                return json.JSONDecoder().raw_decode(self._text, self._at)
            except RecursionError as error:
                raise BitwrightError(f"{self._path} is nested too deeply at line {self._line}. Check it.") from error
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._at, error.pos)
                # No string spans lines, so a fault before a line break is not for want of more text.
                damaged, full = "\n" in self._text[error.pos :], len(self._text) - self._at > self._longest
                if damaged or full or not self._read_more():
                    fault = f"has a record that is damaged or {_TOO_LONG[3:]}" if full else "is not valid JSON"
                    raise BitwrightError(
                        f"{self._path} {fault} at line {line}: {error.msg}. Repair it, or save it as JSON Lines."
                    ) from error


def csv_rows(chunks: Iterator[str], path: Path, longest: int) -> Rows:
    """The header is the first line that names fields of text, and it shows the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), min(longest, 2**31 - 1)))
    lines = _whole_lines(chunks, path, longest)
    top = list(islice(lines, _TITLE_LINES))
    headers = [
        (number, delimiter, [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter))])
        for number, line in enumerate(top, 1)
        for delimiter in _DELIMITERS
    ]
    header = max(headers, key=lambda header: header_rank(header[2]), default=None)
    if not header or not header_rank(header[2]):
        raise BitwrightError(f'{path} has no header that names its text. Call the column "text", or "messages".')
    number, delimiter, names = header
    if len(names) == 1 and ".tsv" in map(str.lower, path.suffixes):
        delimiter = "\t"
    # A writer that quotes its header quotes its cells. A pipe cannot be read twice to find out.
    may_be_unquoted = delimiter == "\t" and '"' not in top[number - 1] and path.is_file()
    first_pass = islice(_whole_lines(read_chunks(path), path, longest), number, None)
    quoting: Any = csv.QUOTE_NONE if may_be_unquoted and quotes_are_text(first_pass) else csv.QUOTE_MINIMAL
    reader = csv.reader(chain(top[number:], lines), delimiter=delimiter, quoting=quoting, strict=True)
    return _cells(reader, names, number, path)


def _whole_lines(chunks: Iterator[str], path: Path, longest: int) -> Iterator[str]:
    for number, line in enumerate(_lines(chunks, longest), 1):
        if line is None:
            raise BitwrightError(f"{path}, line {number}, {_TOO_LONG}. Give its text as a plain text file.")
        yield line


def _cells(reader: Any, names: list[str], header_line: int, path: Path) -> Rows:
    remedy = "Put text that holds a delimiter or a quote in double quotes, as a spreadsheet does."
    try:
        for cells in reader:
            place = f"line {header_line + reader.line_num}"
            if len(names) == 1:  # a header of one column shows no delimiter
                cells = [reader.dialect.delimiter.join(cells)]
            if any(cell.strip() for cell in cells[len(names) :]):
                yield place, OddRecordError("has more cells than its header, as if a delimiter were not in quotes")
            elif any(map(str.strip, cells)) and [cell.strip().lower() for cell in cells] != names:
                yield (
                    place,
                    {name: cell.strip() for name, cell in zip(names, cells + [""] * len(names), strict=False) if name},
                )
    except csv.Error as error:
        raise BitwrightError(f"{path}, line {header_line + reader.line_num}, is not CSV: {error}. {remedy}") from error


def table_rows(path: Path) -> Rows:
    """Of a Parquet or Arrow file. Images stay encoded."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with pyarrow.OSFile(str(path)) as file:  # a memory map would count against --max-memory
            if path.suffix.lower() != ".arrow":
                batches = ParquetFile(file, buffer_size=CHUNK, pre_buffer=False).iter_batches(_BATCH, use_threads=False)
            else:
                batches = pyarrow.ipc.open_stream(file)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BitwrightError(
            f"{path} is not a readable Parquet file or Arrow stream: {error}. Check the path, or fetch it again."
        ) from error
