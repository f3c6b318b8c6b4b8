"""Print results to stdout, and progress and messages to stderr. Names never become markup or escapes."""

import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from bitwright.progress import Advance, Reporter
from bitwright.report.text import printable

_LOG_SECONDS = 30.0  # between progress lines where there is no terminal to draw a bar on
_LOG_WIDTH = 120


def plain(value: object) -> Text:
    """Return a value as text that the terminal shows as it is."""
    return Text(printable(value))


def _console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not console.is_terminal:
        console.width = _LOG_WIDTH
    return console


def say(message: str) -> None:
    """Print a message to stderr."""
    _console(stderr=True).print(plain(message), soft_wrap=True)


def show(line: str = "") -> None:
    """Print a line of the result to stdout."""
    _console().print(plain(line), soft_wrap=True)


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
    _console().print(table)
    show()


class LoggedNotices(logging.Handler):
    """This handler shows the notices of code that has no reporter at hand, such as a request that waits."""

    def emit(self, record: logging.LogRecord) -> None:
        say(f"Note: {record.getMessage()}")


class TerminalReporter(Reporter):
    """This reporter draws a bar for each stage on a terminal, and prints a line now and then elsewhere."""

    def __init__(self) -> None:
        self._console = _console(stderr=True)

    def notice(self, message: str) -> None:
        self._console.print(plain(f"Note: {message}"), soft_wrap=True)

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        with (self._bar if self._console.is_terminal else self._lines)(title, total) as advance:
            yield advance

    @contextmanager
    def _bar(self, title: str, total: float) -> Iterator[Advance]:
        columns = TextColumn(f"{title:<24}"), BarColumn(), TaskProgressColumn(), TimeElapsedColumn()
        left = TimeRemainingColumn(), TextColumn("left")
        with Progress(*columns, *left, console=self._console, speed_estimate_period=3600, refresh_per_second=2) as bar:
            task = bar.add_task(title, total=total)
            yield lambda done: bar.advance(task, done)
            bar.update(task, completed=total)

    @contextmanager
    def _lines(self, title: str, total: float) -> Iterator[Advance]:
        start = last = time.monotonic()
        finished = 0.0

        def advance(done: float) -> None:
            nonlocal finished, last
            finished += done
            now = time.monotonic()
            if now - last >= _LOG_SECONDS and 0 < finished < total:
                last = now
                left = timedelta(seconds=round((now - start) * (total / finished - 1)))
                say(f"{title}: {finished / total:.0%}, {left} left")

        yield advance
        say(f"{title}: done in {timedelta(seconds=round(time.monotonic() - start))}")
