"""Where tasks run: in this process, or on several workers that each own some of the model's layers."""

import io
import pickle
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from queue import SimpleQueue
from types import FunctionType
from typing import Any, TypeVar

import torch

from bitwright.backend.device import LEAST_FREE_SHARE, Backend, free_shares
from bitwright.backend.memory import release_memory
from bitwright.backend.resources import Capacity, Resources
from bitwright.backend.threads import Threading, overlapped
from bitwright.progress import Advance
from bitwright.store.files import Store

Result = TypeVar("Result")
#: Takes what all tasks share, and one task. It leaves anything large in the work folder.
Work = Callable[[Any, Any], Result]

_TASKS_AHEAD = 64  # so that a long task holds up no others


class Progress:
    """Lets a task report, wherever it runs."""

    def __init__(self, advance: Advance) -> None:
        self.advance = advance


class Workers:
    """This process alone."""

    count = 1
    #: Whether a task sees the very objects that it was given.
    local = True

    def __init__(self, resources: Resources | None = None) -> None:
        self._resources = resources or Resources()

    def capacity(self) -> Capacity:
        """That of the smallest."""
        return self._resources.capacity()

    def owner(self, layer: int | None, layers: int) -> int:
        return min(max(0, layer or 0), layers - 1) * self.count // layers

    def run(
        self, work: Work[None], context: Any, tasks: Sequence[tuple[int, Any]], done: Callable[[Any], None]
    ) -> None:
        """Tasks that do not depend on each other, each after its owner. `done` hears of each as it is finished."""
        with overlapped(work, ((context, task) for _, task in tasks), _TASKS_AHEAD) as results:
            for (_, task), _ in zip(tasks, results, strict=True):
                release_memory()
                done(task)

    def call(self, work: Work[Result], context: Any, task: Any, owner: int = 0) -> Result:
        """One task, with all the threads."""
        return work(context, task)


class WorkerLostError(Exception):
    """It has died, and no other could be started in its place."""


class Worker(ABC):
    @abstractmethod
    def capacity(self) -> Capacity: ...

    @abstractmethod
    def perform(self, work: Work[Result], context: Any, task: Any, threads: Threading) -> Result: ...


class WorkerPool(Workers):
    """A worker that has finished its own layers takes the last tasks of the one that has most left."""

    local = False

    def __init__(self, members: Sequence[Worker], last_words: Callable[[], Exception] = WorkerLostError) -> None:
        self.count, self._members, self._last_words = len(members), dict(enumerate(members)), last_words

    def capacity(self) -> Capacity:
        each = [member.capacity() for member in self._members.values()]
        least = min(each, key=lambda own: own.memory)
        return least._replace(free=min(own.free for own in each), bfloat16=all(own.bfloat16 for own in each))

    def run(
        self, work: Work[None], context: Any, tasks: Sequence[tuple[int, Any]], done: Callable[[Any], None]
    ) -> None:
        queues = [deque(task for owner, task in tasks if owner == own) for own in range(self.count)]
        threads = Threading.here(alone=False)
        while any(queues):
            self._drain(queues, lambda member, task: member.perform(work, context, task, threads), done)

    def call(self, work: Work[Result], context: Any, task: Any, owner: int = 0) -> Result:
        while self._members:
            number = min(self._members, key=lambda own: abs(own - owner))
            try:
                return self._members[number].perform(work, context, task, Threading.here(alone=True))
            except WorkerLostError:
                del self._members[number]
        raise self._last_words()

    def _drain(
        self, queues: list[deque[Any]], perform: Callable[[Worker, Any], None], done: Callable[[Any], None]
    ) -> None:
        """After a failure, the tasks under way are finished, and no others are begun."""
        if not self._members:
            raise self._last_words()
        lock, news, failures = threading.Lock(), SimpleQueue[Any](), list[BaseException]()

        def serve(number: int, member: Worker) -> None:
            try:
                while True:
                    with lock:
                        if failures or not any(queues):
                            return
                        task = queues[number].popleft() if queues[number] else max(queues, key=len).pop()
                    perform(member, task)
                    news.put(task)
            except WorkerLostError:
                with lock:
                    queues[number].appendleft(task)
                    del self._members[number]
            except BaseException as error:  # noqa: BLE001 - it is raised in the caller's thread
                failures.append(error)
            finally:
                news.put(None)

        members = list(self._members.items())
        for member in members:
            threading.Thread(target=serve, args=member, daemon=True).start()
        try:
            for _ in members:
                for task in iter(news.get, None):
                    done(task)
        except BaseException as error:
            failures.append(error)
            raise
        if failures:
            raise failures.pop()


def packed(value: Any, name: Callable[[Any], Any], pickler: Any = pickle.Pickler) -> bytes:
    """Pickled, but for the objects that have a `name`. A device always has one: its batches and dtype."""

    class Packer(pickler):  # type: ignore[misc]
        def persistent_id(self, own: Any) -> Any:
            if isinstance(own, Backend):
                return "backend", own.batches, own.precision.dtype
            return ("device",) if isinstance(own, torch.device) else name(own)

    Packer(file := io.BytesIO()).dump(value)
    return file.getvalue()


def unpacked(data: bytes, backend: Backend, find: Callable[..., Any]) -> Any:
    """Of what this program `packed` itself, for the device of `backend`."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, name: Any) -> Any:
            if name[0] == "backend":
                return replace(backend, batches=name[1]).at(name[2])
            return backend.device if name[0] == "device" else find(*name)

    return Unpacker(io.BytesIO(data)).load()


class GpuWorker(Worker):
    """One of this machine's GPUs, with its own copy of what tasks share."""

    def __init__(self, resources: Resources) -> None:
        self._resources, self._context = resources, (None, None)

    def capacity(self) -> Capacity:
        return self._resources.capacity()

    def perform(self, work: Work[Result], context: Any, task: Any, threads: Threading) -> Result:
        if context is not self._context[0]:
            shared: dict[int, Any] = {}

            def name(own: Any) -> Any:
                same = isinstance(own, Store | FunctionType | torch.Tensor)
                return ("shared", id(shared.setdefault(id(own), own))) if same else None

            self._context = context, unpacked(packed(context, name), self._resources.backend, lambda _, at: shared[at])
        return work(self._context[1], task)


def machine_workers(resources: Resources) -> Workers:
    """Return workers on every GPU that is at least half free, unless the user has named one."""
    backend = resources.backend
    is_named = backend.device.index is not None and not backend.auto_selected
    if is_named or backend.count() < 2:
        return Workers(resources)
    gpus = [gpu for gpu, share in free_shares(backend) if share >= LEAST_FREE_SHARE]
    if all(gpu.device.index == (backend.device.index or 0) for gpu in gpus):
        return Workers(resources)
    return WorkerPool([GpuWorker(resources.on(gpu)) for gpu in gpus])
