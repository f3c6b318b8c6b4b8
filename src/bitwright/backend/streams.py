"""Several tasks on one GPU at once.

The kernel walks along its columns, so a launch with few rows takes as long as one that fills the device. Meanwhile
other tasks can round, read, factor and pack.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from threading import Lock
from typing import Any, TypeVar

import torch

from bitwright.backend.memory import release_memory
from bitwright.backend.threads import prepare_thread

Task = TypeVar("Task")

# Torch keeps freed memory for each stream, so no more of them are made than are in use at once.
_idle, _lock = defaultdict[torch.device, list[Any]](list), Lock()


def side_by_side(
    work: Callable[[Task], None], tasks: Sequence[tuple[Task, float]], most: int, done: Callable[[Task], None]
) -> None:
    """Each task comes with its share of the memory. They are begun in order, as soon as it is free or nothing runs."""
    threads, running = torch.get_num_threads(), dict[Future[None], tuple[Task, float]]()

    def make_room(share: float) -> None:
        while running and (len(running) == most or share + sum(own for _, own in running.values()) > 1):
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                future.result()
                done(running.pop(future)[0])
            release_memory()

    settings = max(1, threads // most), torch.is_grad_enabled()
    try:
        with ThreadPoolExecutor(most, initializer=prepare_thread, initargs=settings) as pool:
            for task, share in tasks:
                make_room(share)
                running[pool.submit(work, task)] = task, share
            make_room(torch.inf)
    finally:
        torch.set_num_threads(threads)


@contextmanager
def own_stream(device: torch.device) -> Iterator[None]:
    """Work that other threads' need not wait for. It sees all that came before, and is finished on leaving.

    What it returns must reach the host before it is freed, since its memory then goes back to that stream.
    """
    if device.type != "cuda":
        yield
        return
    with _lock:
        stream = _idle[device].pop() if _idle[device] else torch.cuda.Stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        stream.synchronize()
        _idle[device].append(stream)
