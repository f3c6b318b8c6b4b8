"""Work on two things at once, each with half of torch's threads.

Torch spreads large matmuls well, but much else runs on one thread or waits for a disk. Results are taken in order, so
no sum depends on which thread was first.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import starmap
from typing import Any, NamedTuple, TypeVar

import torch

Result = TypeVar("Result")

HELPERS = 2

_allowed = ContextVar("allowed", default=False)


@contextmanager
def overlapping(allowed: bool) -> Iterator[None]:
    """Allow `overlapped` to use helpers, which take more memory. Their own calls never do."""
    token = _allowed.set(allowed and torch.get_num_threads() % HELPERS == 0)
    try:
        yield
    finally:
        _allowed.reset(token)


def threads_per_item() -> int:
    return torch.get_num_threads() // (HELPERS if _allowed.get() else 1)


class Threading(NamedTuple):
    """How a task's work is shared among threads. That decides the order of sums, so workers follow their caller."""

    threads: int
    overlaps: bool

    @classmethod
    def here(cls, *, alone: bool) -> "Threading":
        return cls(torch.get_num_threads(), _allowed.get()) if alone else cls(threads_per_item(), False)

    def applied(self, on_cpu: bool) -> AbstractContextManager[None]:
        torch.set_num_threads(self.threads)
        return overlapping(self.overlaps and on_cpu)


@contextmanager
def overlapped(
    work: Callable[..., Result], items: Iterable[Iterable[Any]], ahead: int = HELPERS
) -> Iterator[Iterator[Result]]:
    """Like `starmap`, but `work` may run `ahead` of the result being taken. On leaving, nothing runs any more."""
    if not _allowed.get() or (isinstance(items, Sized) and len(items) == 1):  # a lone item gets all the threads
        yield starmap(work, items)
        return
    threads, share = torch.get_num_threads(), threads_per_item()
    pool = ThreadPoolExecutor(HELPERS, initializer=_prepare, initargs=(share, torch.is_grad_enabled()))

    def results() -> Iterator[Result]:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(work, *item))
            if len(pending) > ahead:
                yield pending.popleft().result()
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
    """Take steps that do not depend on each other."""
    with overlapped(lambda step: step(), zip(steps), ahead=len(steps)) as results:
        deque(results, maxlen=0)


def _prepare(threads: int, gradients: bool) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(gradients)
