"""Long jobs tell their caller what they are doing through a `Reporter`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

Advance = Callable[[float], None]

_log = logging.getLogger("bitwright")


class Step(NamedTuple):
    """A stage that a job expects to run, under the title that it will have."""

    title: str
    seconds: float
    #: Whether the work folder seems to hold its result already.
    is_likely_saved: bool = False


class Forecast(NamedTuple):
    """What a job is expected to cost, before any weight is read."""

    #: For each output: its bytes and its bits per weight, and a guess at its KL if there is one.
    sizes: tuple[tuple[int, float], ...]
    losses: tuple[float | None, ...]
    #: For the outputs and the work folder together.
    disk_bytes: int
    download_bytes: int
    memory_bytes: int
    device: str
    steps: tuple[Step, ...]
    #: The time of the same job at quick effort, unless that is its effort.
    quick_seconds: float | None


class Reporter:
    """A reporter receives progress and notices. This one logs them; subclass it to show them another way."""

    #: A forecast takes a second or two to make, so only a reporter that sets this gets one.
    wants_forecast = False

    def forecast(self, forecast: Forecast) -> None:
        """Take note of what a job of `quantize` is about to cost."""

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        """Open a stage of `total` units of work. The function yielded reports units just finished."""
        _log.info(title)
        yield lambda _done: None

    def notice(self, message: str) -> None:
        """Say something that the user should know but that does not stop the job."""
        _log.warning(message)


class Quiet(Reporter):
    """This reporter hides work that the user did not ask for. Its notices go to the debug log."""

    @contextmanager
    def stage(self, title: str, total: float) -> Iterator[Advance]:
        yield lambda _done: None

    def notice(self, message: str) -> None:
        _log.debug(message)
