"""A worker's side of a Ray cluster. A task runs in a thread, and each call returns the next thing that it says."""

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
from bitwright.backend.workers import Progress, unpacked
from bitwright.store.mirror import Mirror


class FileRequest(NamedTuple):
    subject: str
    arguments: tuple[Any, ...]


class Failure(NamedTuple):
    error: Exception


class ClusterNode:
    def __init__(self, device: str, max_memory: int | None, max_disk: int | None, token: str) -> None:
        self._resources, self._mirror = Resources.of(device, max_memory), Mirror(self._ask, max_disk, token)
        self._said, self._answers = SimpleQueue[Any](), SimpleQueue[Any]()
        self._runner, self._asking = ThreadPoolExecutor(1), threading.Lock()
        self._context: Any = None

    def describe(self) -> tuple[str, Capacity]:
        return version("bitwright"), self._resources.capacity()

    def begin(self, task: bytes, context: bytes | None, threads: Threading) -> Any:
        """Returns a request, a failure or the result."""
        self._runner.submit(self._perform, task, context, threads)
        return self._said.get()

    def resume(self, answer: Any) -> Any:
        self._answers.put(answer)
        return self._said.get()

    def close(self) -> None:
        self._mirror.close()

    def _perform(self, task: bytes, context: bytes | None, threads: Threading) -> None:
        backend = self._resources.backend
        try:
            with backend.computing(), threads.applied(backend.device.type == "cpu"), self._mirror.step():
                if context is not None:
                    self._context = None
                    backend.release()
                    self._context = unpacked(context, backend, self._find)
                work, own = unpacked(task, backend, self._find)
                result = work(self._context, own)
        except Exception as error:  # noqa: BLE001 - the caller raises it
            error.add_note(f"On a Ray worker:\n{traceback.format_exc()}")
            result = Failure(error.with_traceback(None))
        release_memory(0)
        self._said.put(result)

    def _find(self, kind: str, *name: Any) -> Any:
        return Progress(partial(self._ask, "advance", *name)) if kind == "progress" else self._mirror.find(kind, *name)

    def _ask(self, subject: str, *arguments: Any) -> Any:
        with self._asking:
            self._said.put(FileRequest(subject, arguments))
            return self._answers.get()
