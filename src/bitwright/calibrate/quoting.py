"""Decide whether the quotation marks of a TSV file wrap its cells or belong to its text.

Excel and pandas quote TSV as they do CSV. Google Sheets, databases and most scripts quote nothing, so a cell of theirs
may begin with a quotation. One cell often fits both ways, so the whole file decides.
"""

import csv
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import Enum, auto


class _Cell(Enum):
    #: The cell is malformed as CSV, or holds a quotation mark that a CSV writer would have doubled.
    LITERAL = auto()
    #: The cell is in quotes that it needs, for a tab, a line break or a quotation mark.
    ESCAPED = auto()
    #: The cell is in quotes, and has a comma or a semicolon, for which Excel adds them.
    WRAPPED_FOR_COMMA = auto()
    WRAPPED = auto()
    BARE_WITH_COMMA = auto()
    BARE = auto()


def quotes_are_text(lines: Iterable[str]) -> bool:
    """Return whether a file with these lines below its header was written without quoting."""
    cells = Counter(_cells(lines))
    if cells[_Cell.LITERAL] or cells[_Cell.ESCAPED]:
        return cells[_Cell.LITERAL] > cells[_Cell.ESCAPED]
    if not cells[_Cell.BARE] and not cells[_Cell.BARE_WITH_COMMA]:
        return False  # The writer quotes all text.
    return bool(cells[_Cell.WRAPPED] or cells[_Cell.BARE_WITH_COMMA])


def _cells(lines: Iterable[str]) -> Iterator[_Cell]:
    """Yield what each cell shows when it is read as CSV. Numbers and empty cells show nothing."""
    record: list[str] = []

    def noting() -> Iterator[str]:
        for line in lines:
            record.append(line)
            yield line

    reader = csv.reader(noting(), delimiter="\t", strict=True)
    while True:
        record.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error:
            yield _Cell.LITERAL
            continue
        written = "".join(record).removesuffix("\n").split("\t")
        for cell in cells:
            kind = _classify(cell, was_quoted=cell not in written)
            if kind:
                yield kind


def _classify(cell: str, *, was_quoted: bool) -> _Cell | None:
    if not cell:
        return None
    has_comma = "," in cell or ";" in cell
    if was_quoted:
        if any(character in cell for character in '"\t\n'):
            return _Cell.ESCAPED
        return _Cell.WRAPPED_FOR_COMMA if has_comma else _Cell.WRAPPED
    if '"' in cell:
        return _Cell.LITERAL
    if any(character.isalpha() for character in cell):
        return _Cell.BARE_WITH_COMMA if has_comma else _Cell.BARE
    return None
