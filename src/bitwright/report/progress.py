"""Show a job's cost, its notices and its progress on stderr."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta

from rich.console import RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table

from bitwright.progress import Advance, Forecast, Reporter, Step
from bitwright.report.terminal import console_for, plain, print_prose, say
from bitwright.sizes import format_size

#: The seconds between progress lines, where there is no terminal to draw a bar on.
_LOG_SECONDS = 30.0
#: The forecast counts as much as having watched this share of the job, or of a stage, run as it said.
_TRUST = 0.15
_TITLE_WIDTH = 26
_BAR_WIDTH = 18


@dataclass
class _Stage:
    title: str
    total: float
    started: float
    #: The seconds that the forecast gave it, which is zero for a stage that it does not name.
    expected: float = 0.0
    done: float = 0.0

    @property
    def share(self) -> float:
        return min(1.0, self.done / self.total) if self.total else 0.0


class Timekeeper:
    """Estimates the time that is left in a whole job, from its forecast and from how its stages have run so far."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self.started = clock()
        self._coming: list[Step] = []
        self._open: list[_Stage] = []
        #: The forecast and the real seconds of the finished stages. Both start from the forecast's own weight.
        self._expected = 0.0
        self._taken = 0.0

    def expect(self, steps: Sequence[Step]) -> None:
        """Take the stages that are to come, in order."""
        self._coming = list(steps)
        self._expected = self._taken = _TRUST * seconds_of(steps)

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        """Time a stage. Those that were expected before it are taken to be done already."""
        stage = _Stage(title, total, self._clock())
        titles = [step.title for step in self._coming]
        if title in titles and not self._open:
            stage.expected = self._coming[titles.index(title)].seconds
            self._coming = self._coming[titles.index(title) + 1 :]

        def advance(done: float) -> None:
            stage.done += done

        self._open.append(stage)
        try:
            yield advance
        finally:
            self._open.remove(stage)
        if stage.expected:
            self._expected += stage.expected
            self._taken += self._clock() - stage.started

    @property
    def title(self) -> str:
        """The title of the innermost open stage, or nothing between stages."""
        return next((stage.title for stage in self._open[-1:]), "")

    @property
    def elapsed(self) -> float:
        return self._clock() - self.started

    def left(self) -> float | None:
        """Return the seconds until the job ends, or None while nothing is known of that."""
        if not self._open:
            return self._taken / self._expected * seconds_of(self._coming) if self._expected else None
        stage = self._open[0]
        running = self._clock() - stage.started
        if not self._expected:
            return running * (1 / stage.share - 1) if stage.share else None
        usual_pace = self._taken / self._expected
        # A stage's own pace counts for more, the more of it has run.
        own_seconds = (running + _TRUST * usual_pace * stage.expected) / (stage.share + _TRUST)
        pace = (self._taken + running * bool(stage.expected)) / (self._expected + stage.share * stage.expected)
        return own_seconds * (1 - stage.share) + pace * seconds_of(self._coming)


def seconds_of(steps: Sequence[Step]) -> float:
    """Return the time of the steps that are likely to run."""
    return sum(step.seconds for step in steps if not step.is_likely_saved)


def _clock_time(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def spoken_time(seconds: float) -> str:
    """Write a duration no more exactly than an estimate deserves."""
    if seconds < 100:
        return f"{max(10, round(seconds, -1)):.0f} seconds"
    if seconds < 100 * 60:
        return f"{seconds / 60:.0f} minutes"
    return f"{seconds / 3600:.2g} hours" if seconds < 48 * 3600 else f"{seconds / 86400:.0f} days"


def forecast_lines(forecast: Forecast) -> list[str]:
    """Return what is said of a job's cost before it starts."""
    lines = []
    for (nbytes, bpw), loss in zip(forecast.sizes, forecast.losses, strict=True):
        expected = f"; expect a KL near {loss:.1g}" if loss else ""
        lines.append(f"Output  {format_size(nbytes)}, {bpw:.2f} bits per weight{expected}")
    download = f"; {format_size(forecast.download_bytes)} to download" if forecast.download_bytes else ""
    needs = f"{format_size(forecast.disk_bytes)} of disk and {format_size(forecast.memory_bytes)} of memory"
    lines.append(f"Needs   up to {needs}{download}")
    quick = f"; --effort quick: {spoken_time(forecast.quick_seconds)}" if forecast.quick_seconds else ""
    lines.append(f"Time    about {spoken_time(seconds_of(forecast.steps))} on this {forecast.device}{quick}")
    return lines


class TerminalReporter(Reporter):
    """On a terminal, this reporter keeps one line of progress up to date. Elsewhere it prints a line now and then."""

    wants_forecast = True

    def __init__(self) -> None:
        self._console = console_for(stderr=True)
        self._time = Timekeeper()
        self._live: Live | None = None

    def notice(self, message: str) -> None:
        print_prose(self._console, f"Note: {message}")

    def forecast(self, forecast: Forecast) -> None:
        for line in forecast_lines(forecast):
            print_prose(self._console, line)
        self._time.expect(forecast.steps)

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        with self._time.stage(title, total) as advance:
            if self._console.is_terminal:
                self._start_drawing()
                yield advance
            else:
                with self._logging(title, total, advance) as logged:
                    yield logged

    def close(self) -> None:
        """Remove the line of progress, so that a result or an error takes its place."""
        if self._live:
            self._live.stop()
            self._live = None

    def _start_drawing(self) -> None:
        if not self._live:
            # A result on stdout must stay there, even while the line is drawn.
            self._live = Live(
                console=self._console,
                get_renderable=self._line,
                refresh_per_second=2,
                transient=True,
                redirect_stdout=False,
            )
            self._live.start(refresh=True)

    def _line(self) -> RenderableType:
        elapsed = self._time.elapsed
        left = self._time.left()
        bar = ProgressBar(total=None if left is None else elapsed + left, completed=elapsed, width=_BAR_WIDTH)
        times = f"{_clock_time(elapsed)} gone" + ("" if left is None else f", {_clock_time(left)} left")
        line = Table.grid(padding=(0, 1))
        line.add_column(width=_TITLE_WIDTH, no_wrap=True)
        line.add_row(plain(self._time.title), bar, times)
        return line

    @contextmanager
    def _logging(self, title: str, total: float, advance: Advance) -> Iterator[Advance]:
        start = last = time.monotonic()
        finished = 0.0

        def logged(done: float) -> None:
            nonlocal finished, last
            advance(done)
            finished += done
            now = time.monotonic()
            if now - last >= _LOG_SECONDS and 0 < finished < total:
                last = now
                say(f"{title}: {finished / total:.0%}, {_clock_time(self._time.left() or 0)} left in all")

        yield logged
        say(f"{title}: done in {_clock_time(time.monotonic() - start)}")


class LoggedNotices(logging.Handler):
    """This handler shows the notices of code that has no reporter at hand, such as a request that waits."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(logging.WARNING)
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        self._reporter.notice(record.getMessage())
