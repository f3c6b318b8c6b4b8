"""The rows of a CSV or Parquet file, each with its place for messages."""

import csv
import io
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from bitwright.errors import BitwrightError

MAX_PARQUET_ROWS = 200_000

_DELIMITERS = ",;\t|"
_TITLE_LINES = 20  # how many may stand above the header


def csv_rows(text: str, path: Path, wanted: Sequence[Sequence[str]]) -> Iterator[tuple[str, Any]]:
    """The header is the first line that names one of the `wanted` sets of columns, and it shows the delimiter."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = io.StringIO(text)
    for number, line in enumerate(islice(lines, _TITLE_LINES), 1):
        for delimiter in _DELIMITERS:
            names = [name.strip().lower() for name in next(csv.reader([line], delimiter=delimiter), [])]
            if any(set(columns) <= set(names) for columns in wanted):
                return _rows(csv.reader(lines, delimiter=delimiter, strict=True), names, number, path)
    raise BitwrightError(f'{path} has no header that names its text. Call the column "text", or "messages".')


def _rows(reader: Any, names: list[str], header_line: int, path: Path) -> Iterator[tuple[str, Any]]:
    remedy = "Put text that holds a delimiter or a quote in double quotes, as a spreadsheet does."
    try:
        for cells in reader:
            place = f"line {header_line + reader.line_num}"
            if any(cell.strip() for cell in cells[len(names) :]):
                raise BitwrightError(f"{path}, {place}, has more cells than its header. {remedy}")
            record = {name: cell for name, cell in zip(names, cells + [""] * len(names), strict=False) if name}
            if any(map(str.strip, cells)) and [cell.strip().lower() for cell in cells] != names:
                yield place, {name: cell.strip() for name, cell in record.items()}
    except csv.Error as error:
        raise BitwrightError(f"{path}, line {header_line + reader.line_num}, is not CSV: {error}. {remedy}") from error


def parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        rows = (row for batch in ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        yield from ((f"row {number}", row) for number, row in enumerate(islice(rows, MAX_PARQUET_ROWS), 1))
    except (pyarrow.ArrowException, OSError) as error:
        raise BitwrightError(f"{path} is not a readable Parquet file: {error}. Fetch it again.") from error
