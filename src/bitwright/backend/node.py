"""Run tasks on a worker of a Ray cluster.

A task runs in a background thread. `begin` and `resume` each return the task's next message: a request that the caller
answers through `resume`, or at last the result or a failure.
"""

import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from queue import SimpleQueue
from typing import Any, NamedTuple

from bitwright.backend.memory import release_memory
from bitwright.backend.resources import Capacity, Resources
from bitwright.backend.threads import Threading
from bitwright.backend.workers import Progress, unpickle_on_worker
from bitwright.store.mirror import Mirror


class FileRequest(NamedTuple):
    """A task asks its caller to run a method of `store.mirror.Host`, or to `advance` the progress bar."""

    subject: str
    arguments: tuple[Any, ...]


class Failure(NamedTuple):
    """A task raised this error. It travels as a value, so that it is not mistaken for the death of the worker."""

    error: Exception


class ClusterNode:
    """This Ray actor owns one device, and a mirror of the caller's files."""

    def __init__(self, device: str, max_memory: int | None, max_disk: int | None, token: str) -> None:
        self._resources = Resources.of(device, max_memory)
        self._mirror = Mirror(self._ask, max_disk, token)
        self._messages: SimpleQueue[Any] = SimpleQueue()
        self._answers: SimpleQueue[Any] = SimpleQueue()
        self._runner = ThreadPoolExecutor(1)
        self._asking = threading.Lock()
        self._context: Any = None

    def describe(self) -> tuple[str, Capacity]:
        """Return the version of Bitwright on this node, and what its device offers."""
        return version("bitwright"), self._resources.capacity()

    def begin(self, task: bytes, context: bytes | None, threads: Threading) -> Any:
        """Start a pickled task and return its first message. Without a `context`, the last one is used again."""
        self._runner.submit(self._perform, task, context, threads)
        return self._messages.get()

    def resume(self, answer: Any) -> Any:
        """Give the task the answer to its request, and return its next message."""
        self._answers.put(answer)
        return self._messages.get()

    def close(self) -> None:
        """Remove the node's copies of the caller's files."""
        self._mirror.close()

    def _perform(self, task: bytes, context: bytes | None, threads: Threading) -> None:
        backend = self._resources.backend
        try:
            with backend.computing(), threads.applied(backend.device.type == "cpu"), self._mirror.step():
                if context is not None:
                    self._context = None  # The old context's memory is freed before the new one is loaded.
                    backend.release()
                    self._context = unpickle_on_worker(context, backend, self._find)
                work, argument = unpickle_on_worker(task, backend, self._find)
                result = work(self._context, argument)
        except Exception as error:  # noqa: BLE001 - the caller raises it
            error.add_note(f"On a Ray worker:\n{traceback.format_exc()}")
            result = Failure(error.with_traceback(None))
        release_memory(0)
        self._messages.put(result)

    def _find(self, kind: str, *name: Any) -> Any:
        """Return the stand-in for an object that stayed with the caller."""
        if kind == "progress":
            return Progress(partial(self._ask, "advance", *name))
        return self._mirror.find(kind, *name)

    def _ask(self, subject: str, *arguments: Any) -> Any:
        """Send the caller a request, and wait for its answer. Only one request is open at a time."""
        with self._asking:
            self._messages.put(FileRequest(subject, arguments))
            return self._answers.get()
