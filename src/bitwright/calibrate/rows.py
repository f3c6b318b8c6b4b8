"""Read the records of a JSON, CSV, Parquet or Arrow file one at a time, each with its place for messages.

The readers of `datasets` do not serve. They stop at the first odd line without naming it, take a spreadsheet's title
for the header, and hold a JSON array whole, as they do a Parquet file's group of up to a million rows. Nor does
`ijson`: it gives no line for a record or a fault, and refuses the NaN that Python writes."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, count, islice, zip_longest
from pathlib import Path
from typing import Any

from bitwright.calibrate.layouts import OddRecordError, header_rank, is_turn
from bitwright.calibrate.quoting import quotes_are_text
from bitwright.errors import BitwrightError
from bitwright.textfiles import CHUNK, read_chunks

#: Each row is a place, such as "line 3", and a record. An OddRecordError stands in for a record that cannot be read.
Rows = Iterator[tuple[str, Any]]

_DELIMITERS = ",;\t|"
#: The header must be among this many lines, since a title may stand above it.
_TITLE_LINES = 20
_BATCH_ROWS = 64
_TOO_LONG = "is too long to read in this memory"
_BETWEEN = re.compile(r"[\s,]*")
#: This matches the start of a list of records, bare or as the `data` of an object.
_ARRAY = re.compile(
    r'\s*(\{(?:\s*"\w+"\s*:\s*(?:"[^"]*"|[\w.]+)\s*,)*\s*"(?:data|instances|records|examples|rows)"\s*:\s*)?\['
)


def json_rows(head: str, rest: Iterator[str], path: Path, longest: int) -> Rows:
    """Yield the records of JSON Lines or of one JSON document. The text's first chunk, `head`, shows which it is."""
    if _is_one_document(head):
        yield from _Document(head, rest, path, longest).rows()
        return
    for number, line in enumerate(_lines(chain([head], rest), longest), 1):
        if line is None:
            yield f"line {number}", OddRecordError(_TOO_LONG)
        elif line.strip():
            yield f"line {number}", _parse_line(line)


def _is_one_document(head: str) -> bool:
    """Return whether most of the first lines are not whole values, or the only line is a list."""
    lines = [line.strip() for line in head.split("\n", 100)[:100] if line.strip()]
    if len(lines) == 1:
        return bool(_ARRAY.match(head))
    whole_values = sum(line[0] + line[-1] in ("{}", "[]", '""') for line in lines)
    return 2 * whole_values < len(lines)


def _parse_line(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return OddRecordError(f"is not valid JSON ({getattr(error, 'msg', 'too deep')})")


def _lines(chunks: Iterator[str], longest: int) -> Iterator[str | None]:
    """Yield each line with its line break, or None for a line of more than `longest` characters."""
    pending: list[str] = []
    size = 0
    for chunk in chain(chunks, ["\n"]):
        *line_ends, next_start = chunk.split("\n")
        for end in line_ends:
            yield "".join([*pending, end, "\n"]) if size + len(end) <= longest else None
            pending = []
            size = 0
        size += len(next_start)
        pending = [*pending, next_start] if size <= longest else []


class _Document:
    """This parser reads JSON values in an array, or one after another, and holds only one at a time."""

    def __init__(self, head: str, rest: Iterator[str], path: Path, longest: int) -> None:
        self._text = head
        self._rest = rest
        self._path = path
        self._longest = longest
        self._position = 0
        self._line = 1

    def rows(self) -> Rows:
        array = _ARRAY.match(self._text)
        is_wrapped = bool(array and array[1])
        if array and not is_wrapped and self._opens_with_turn(array.end()):
            array = None  # The list is one conversation, and so one record.
        self._advance(array.end() if array else 0)
        closing = "]" if array else ""
        for number in count(1):
            first = self._next_character()
            if first == closing:
                break
            if not first:
                raise BitwrightError(f"{self._path} is cut short: its list never ends. Fetch it again.")
            place = f"record {number} at line {self._line}"
            value, end = self._value()
            self._advance(end)
            yield place, value
        self._advance(self._position + 1)
        if array and not is_wrapped and self._next_character():
            raise BitwrightError(f"{self._path} goes on after its list, at line {self._line}. Split it into files.")

    def _opens_with_turn(self, start: int) -> bool:
        try:
            return is_turn(json.JSONDecoder().raw_decode(self._text[start:].lstrip())[0])
        except (ValueError, RecursionError):
            return False

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._position, to)
        self._position = to

    def _read_more(self) -> bool:
        """Double the unparsed text, so that a long record is not parsed many times. Return whether it grew."""
        unparsed = self._text[self._position :]
        more = "".join(islice(self._rest, 1 + len(unparsed) // CHUNK))
        self._text = unparsed + more
        self._position = 0
        return bool(more)

    def _next_character(self) -> str:
        """Skip white space and commas, and return the next character, or "" at the end of the file."""
        while True:
            self._advance(_BETWEEN.match(self._text, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._text) or not self._read_more():
                return self._text[self._position : self._position + 1]

    def _value(self) -> tuple[Any, int]:
        """Parse the next value, reading on until it is whole, and return it with the position of its end."""
        while True:
            try:
                return json.JSONDecoder().raw_decode(self._text, self._position)
            except RecursionError as error:
                raise BitwrightError(f"{self._path} is nested too deeply at line {self._line}. Check it.") from error
            except json.JSONDecodeError as error:
                line = self._line + self._text.count("\n", self._position, error.pos)
                # No string spans lines, so a fault before a line break is not for want of more text.
                damaged = "\n" in self._text[error.pos :]
                full = len(self._text) - self._position > self._longest
                if damaged or full or not self._read_more():
                    fault = (
                        f"has a record that is damaged or {_TOO_LONG.removeprefix('is ')}"
                        if full
                        else "is not valid JSON"
                    )
                    raise BitwrightError(
                        f"{self._path} {fault} at line {line}: {error.msg}. Repair it, or save it as JSON Lines."
                    ) from error


def csv_rows(chunks: Iterator[str], path: Path, longest: int) -> Rows:
    """Return the rows of a CSV or TSV file. The line that best names fields of text is its header."""
    csv.field_size_limit(max(csv.field_size_limit(), min(longest, 2**31 - 1)))
    lines = _whole_lines(chunks, path, longest)
    top = list(islice(lines, _TITLE_LINES))
    number, delimiter, names = _find_header(top, path)
    if len(names) == 1 and ".tsv" in map(str.lower, path.suffixes):
        delimiter = "\t"
    # A writer that quotes its header quotes its cells. A pipe cannot be read twice to find out.
    may_be_unquoted = delimiter == "\t" and '"' not in top[number - 1] and path.is_file()
    first_pass = islice(_whole_lines(read_chunks(path), path, longest), number, None)
    quoting: Any = csv.QUOTE_NONE if may_be_unquoted and quotes_are_text(first_pass) else csv.QUOTE_MINIMAL
    reader = csv.reader(chain(top[number:], lines), delimiter=delimiter, quoting=quoting, strict=True)
    return _cells(reader, names, number, path)


def _find_header(lines: list[str], path: Path) -> tuple[int, str, list[str]]:
    """Try each delimiter on each line, and return the first best header's line number, delimiter and names."""
    best = None
    best_rank = 0
    for number, line in enumerate(lines, 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter))
            names = [cell.strip().lower() for cell in cells]
            rank = header_rank(names)
            if rank > best_rank:
                best = (number, delimiter, names)
                best_rank = rank
    if best is None:
        raise BitwrightError(f'{path} has no header that names its text. Call the column "text", or "messages".')
    return best


def _whole_lines(chunks: Iterator[str], path: Path, longest: int) -> Iterator[str]:
    """Yield each line, and refuse a file with a line of more than `longest` characters."""
    for number, line in enumerate(_lines(chunks, longest), 1):
        if line is None:
            raise BitwrightError(f"{path}, line {number}, {_TOO_LONG}. Give its text as a plain text file.")
        yield line


def _cells(reader: Any, names: list[str], header_line: int, path: Path) -> Rows:
    """Yield each row as a record under the header's `names`. Empty rows and repeats of the header are skipped."""
    remedy = "Put text that holds a delimiter or a quote in double quotes, as a spreadsheet does."
    try:
        for cells in reader:
            place = f"line {header_line + reader.line_num}"
            if len(names) == 1:  # A header of one column shows no delimiter, so the row is one cell.
                cells = [reader.dialect.delimiter.join(cells)]
            if any(cell.strip() for cell in cells[len(names) :]):
                yield place, OddRecordError("has more cells than its header, as if a delimiter were not in quotes")
            elif any(map(str.strip, cells)) and [cell.strip().lower() for cell in cells] != names:
                columns = zip_longest(names, cells, fillvalue="")
                yield place, {name: cell.strip() for name, cell in columns if name}
    except csv.Error as error:
        raise BitwrightError(f"{path}, line {header_line + reader.line_num}, is not CSV: {error}. {remedy}") from error


def table_rows(path: Path) -> Rows:
    """Yield the rows of a Parquet or Arrow file. Images stay encoded."""
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with pyarrow.OSFile(str(path)) as file:  # A memory map would count against --max-memory.
            if path.suffix.lower() != ".arrow":
                batches = ParquetFile(file, buffer_size=CHUNK, pre_buffer=False).iter_batches(
                    _BATCH_ROWS, use_threads=False
                )
            else:
                batches = pyarrow.ipc.open_stream(file)
            rows = (row for batch in batches for row in batch.to_pylist())
            yield from ((f"row {number}", row) for number, row in enumerate(rows, 1))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise BitwrightError(
            f"{path} is not a readable Parquet file or Arrow stream: {error}. Check the path, or fetch it again."
        ) from error
