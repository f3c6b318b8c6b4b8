"""Work on two things at once, each with half of torch's threads.

Torch spreads large matmuls well, but much else runs on one thread or waits for a disk. Results are taken in order, so
no sum depends on which thread was first.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

import torch

Result = TypeVar("Result")

#: This many helper threads work at once, and share torch's threads equally.
HELPERS = 2

_allowed = ContextVar("allowed", default=False)


@contextmanager
def overlapping(allowed: bool) -> Iterator[None]:
    """Allow or forbid `overlapped` to use helper threads, which take more memory. Helpers never start others."""
    token = _allowed.set(allowed and torch.get_num_threads() % HELPERS == 0)
    try:
        yield
    finally:
        _allowed.reset(token)


def threads_per_item() -> int:
    """Return the number of torch's threads that each item of `overlapped` gets."""
    return torch.get_num_threads() // (HELPERS if _allowed.get() else 1)


class Threading(NamedTuple):
    """Workers copy these thread settings from their caller, because the settings decide the order of sums."""

    threads: int
    overlaps: bool

    @classmethod
    def here(cls, *, alone: bool) -> "Threading":
        """Return the settings that a task would have in this process, either `alone` or as one of many."""
        if alone:
            return cls(torch.get_num_threads(), overlaps=_allowed.get())
        return cls(threads_per_item(), overlaps=False)

    def applied(self, on_cpu: bool) -> AbstractContextManager[None]:
        """Set torch's thread count now, and return a context in which work overlaps as it does for the caller."""
        torch.set_num_threads(self.threads)
        return overlapping(self.overlaps and on_cpu)


@contextmanager
def overlapped(
    work: Callable[..., Result], items: Iterable[Iterable[Any]], ahead: int = HELPERS
) -> Iterator[Iterator[Result]]:
    """Yield an iterator of `work(*item)` for each item, in order.

    Where `overlapping` allows it, helper threads run up to `ahead` items beyond the result that is being taken. The
    last results come once all the work is done, so that the caller has all the threads for them. No work is still
    running once the context has ended.
    """
    if not _allowed.get() or (isinstance(items, Sized) and len(items) == 1):  # A lone item gets all the threads.
        yield starmap(work, items)
        return
    threads = torch.get_num_threads()
    share = threads_per_item()
    pool = ThreadPoolExecutor(HELPERS, initializer=_start_helper, initargs=(share, torch.is_grad_enabled()))

    def results() -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, *item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        wait(pending)
        torch.set_num_threads(threads)
        while pending:
            yield pending.popleft().result()

    try:
        torch.set_num_threads(share)
        with overlapping(allowed=False):
            yield results()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def together(*steps: Callable[[], None]) -> None:
    """Run steps that do not depend on each other, two at once where that is allowed, and wait for them all."""
    items = ((step,) for step in steps)
    with overlapped(lambda step: step(), items, ahead=len(steps)) as results:
        for _ in results:
            pass


def _start_helper(threads: int, gradients: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(gradients)
