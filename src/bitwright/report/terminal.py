"""Print results to stdout, and messages to stderr. Names never become markup or escapes."""

import textwrap
from collections.abc import Iterable, Sequence
from functools import partial

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from bitwright.report.text import printable

_LOG_WIDTH = 120


def plain(value: object) -> Text:
    """Return a value as text that the terminal shows as it is."""
    return Text(printable(value))


def console_for(*, stderr: bool = False) -> Console:
    """Return a console for stdout or stderr, on which text is never taken for markup."""
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def print_prose(console: Console, text: str) -> None:
    """Print text that a terminal would break within words. A path stays whole, and so does an indented command."""
    lines = printable(text).split("\n")
    if console.is_terminal:
        fill = partial(textwrap.fill, width=console.width, break_long_words=False, break_on_hyphens=False)
        lines = [line if line.startswith(" ") else fill(line) for line in lines]
    console.print(Text("\n".join(lines)), soft_wrap=True)


def say(message: str) -> None:
    """Print a message to stderr."""
    print_prose(console_for(stderr=True), message)


def show(line: str = "") -> None:
    """Print a line of the result to stdout."""
    print_prose(console_for(), line)


def show_piece(text: str) -> None:
    """Print a piece of generated text at once, without ending the line."""
    print(plain(text).plain, end="", flush=True)


def show_table(headings: Sequence[str], rows: Iterable[Sequence[object]], *, left: Sequence[int] = (0,)) -> None:
    """Print a table. Its columns are aligned to the right, except those in `left`."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(plain(heading), justify="left" if index in left else "right", overflow="fold")
    for row in rows:
        table.add_row(*map(plain, row))
    console_for().print(table)
    show()
