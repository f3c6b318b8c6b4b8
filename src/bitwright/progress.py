"""Long jobs tell their caller what they are doing through a `Reporter`."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[float], None]

_log = logging.getLogger("bitwright")


class Reporter:
    """A reporter receives progress and notices. This one logs them; subclass it to show them another way."""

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
