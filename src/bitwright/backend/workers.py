"""Run tasks in this process, or on several workers that each own some of the model's layers."""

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
#: A work function takes the context that all tasks share, and one task. It leaves anything large in the work folder.
Work = Callable[[Any, Any], Result]

#: This many tasks may start ahead of the oldest unfinished one, so that a long task holds up no others.
_TASKS_AHEAD = 64


class Progress:
    """A task reports through this wrapper, which a cluster recognizes and connects to the caller's reporter."""

    def __init__(self, advance: Advance) -> None:
        self.advance = advance


class Workers:
    """Workers run a job's tasks. This base class runs them all in this process."""

    count = 1
    #: Whether a task gets the caller's objects themselves, and not copies of them.
    local = True

    def __init__(self, resources: Resources | None = None) -> None:
        self._resources = resources or Resources()

    def capacity(self) -> Capacity:
        """Return the capacity that every worker has, which is that of the smallest."""
        return self._resources.capacity()

    def owner(self, layer: int | None, layers: int) -> int:
        """Return the number of the worker that owns a layer. Each worker owns one range of the model's `layers`."""
        clamped = min(max(0, layer or 0), layers - 1)
        return clamped * self.count // layers

    def run(
        self, work: Work[None], context: Any, tasks: Sequence[tuple[int, Any]], done: Callable[[Any], None]
    ) -> None:
        """Run independent tasks, given as pairs (owner, task), and call `done` with each task that finishes."""
        with overlapped(work, ((context, task) for _, task in tasks), _TASKS_AHEAD) as results:
            for (_, task), _ in zip(tasks, results, strict=True):
                release_memory()
                done(task)

    def call(self, work: Work[Result], context: Any, task: Any, owner: int = 0) -> Result:
        """Run one task with all of a worker's threads, and return its result."""
        return work(context, task)


class WorkerLostError(Exception):
    """A worker has died, and no other could be started in its place."""


class Worker(ABC):
    """A worker is one member of a pool, and runs one task at a time on its device."""

    @abstractmethod
    def capacity(self) -> Capacity:
        """Return what the worker's device offers."""

    @abstractmethod
    def perform(self, work: Work[Result], context: Any, task: Any, threads: Threading) -> Result:
        """Return `work(context, task)`, computed on the worker's device, or raise `WorkerLostError`."""


class WorkerPool(Workers):
    """A pool runs tasks on several workers, and carries on without those that are lost.

    A worker that has finished its own layers takes the last tasks of the worker that has most left.
    """

    local = False

    def __init__(self, members: Sequence[Worker], all_lost_error: Callable[[], Exception] = WorkerLostError) -> None:
        self.count = len(members)
        self._members = dict(enumerate(members))
        self._all_lost_error = all_lost_error

    def capacity(self) -> Capacity:
        capacities = [member.capacity() for member in self._members.values()]
        smallest = min(capacities, key=lambda capacity: capacity.memory)
        return smallest._replace(
            free=min(capacity.free for capacity in capacities),
            bfloat16=all(capacity.bfloat16 for capacity in capacities),
            integers=all(capacity.integers for capacity in capacities),
        )

    def run(
        self, work: Work[None], context: Any, tasks: Sequence[tuple[int, Any]], done: Callable[[Any], None]
    ) -> None:
        queues = [deque(task for owner, task in tasks if owner == number) for number in range(self.count)]
        threads = Threading.here(alone=False)
        while any(queues):
            self._drain(queues, lambda member, task: member.perform(work, context, task, threads), done)

    def call(self, work: Work[Result], context: Any, task: Any, owner: int = 0) -> Result:
        while self._members:
            number = min(self._members, key=lambda candidate: abs(candidate - owner))
            try:
                return self._members[number].perform(work, context, task, Threading.here(alone=True))
            except WorkerLostError:
                del self._members[number]
        raise self._all_lost_error()

    def _drain(
        self, queues: list[deque[Any]], perform: Callable[[Worker, Any], None], done: Callable[[Any], None]
    ) -> None:
        """Work through the queues with one thread for each worker, and call `done` in the caller's thread.

        A lost worker's task goes back into its queue. After any other failure, the tasks under way are finished, and no
        others are begun.
        """
        if not self._members:
            raise self._all_lost_error()
        lock = threading.Lock()
        finished: SimpleQueue[Any] = SimpleQueue()  # Each thread puts its finished tasks here, and then None.
        failures: list[BaseException] = []

        def serve(number: int, member: Worker) -> None:
            try:
                while True:
                    with lock:
                        if failures or not any(queues):
                            return
                        task = _next_task(queues, number)
                    perform(member, task)
                    finished.put(task)
            except WorkerLostError:
                with lock:
                    queues[number].appendleft(task)
                    del self._members[number]
            except BaseException as error:  # noqa: BLE001 - it is raised in the caller's thread
                failures.append(error)
            finally:
                finished.put(None)

        members = list(self._members.items())
        for member in members:
            threading.Thread(target=serve, args=member, daemon=True).start()
        try:
            for _ in members:
                for task in iter(finished.get, None):
                    done(task)
        except BaseException as error:
            failures.append(error)
            raise
        if failures:
            raise failures.pop()


def _next_task(queues: list[deque[Any]], number: int) -> Any:
    """Take the first task of this worker's queue, or else the last task of the longest queue."""
    if queues[number]:
        return queues[number].popleft()
    return max(queues, key=len).pop()


def pickle_for_worker(value: Any, reference_to: Callable[[Any], Any], pickler: Any = pickle.Pickler) -> bytes:
    """Pickle a value, with references in place of the objects that must not be copied.

    `reference_to` returns a tuple for such an object, and None for any other. Backends and devices always become
    references, so that the worker can put its own device in their place.
    """

    class ReferencingPickler(pickler):  # type: ignore[misc]
        def persistent_id(self, item: Any) -> Any:
            if isinstance(item, Backend):
                return "backend", item.batches, item.precision.dtype, item.precision.integers
            if isinstance(item, torch.device):
                return ("device",)
            return reference_to(item)

    file = io.BytesIO()
    ReferencingPickler(file).dump(value)
    return file.getvalue()


def unpickle_on_worker(data: bytes, backend: Backend, resolve: Callable[..., Any]) -> Any:
    """Load what `pickle_for_worker` made, for the device of `backend`. `resolve` turns a reference into its object."""

    class ResolvingUnpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            kind, *arguments = reference
            if kind == "backend":
                batches, dtype, integers = arguments
                return replace(backend, batches=batches).at(dtype, integers=integers)
            if kind == "device":
                return backend.device
            return resolve(kind, *arguments)

    return ResolvingUnpickler(io.BytesIO(data)).load()


class GpuWorker(Worker):
    """This worker is one of this machine's GPUs. It has a copy of the tasks' context that refers to its device."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._callers_context: Any = None
        self._context: Any = None

    def capacity(self) -> Capacity:
        return self._resources.capacity()

    def perform(self, work: Work[Result], context: Any, task: Any, threads: Threading) -> Result:
        if context is not self._callers_context:
            self._context = self._copy_for_device(context)
            self._callers_context = context
        return work(self._context, task)

    def _copy_for_device(self, context: Any) -> Any:
        """Copy a context with this GPU as its device. The copy shares the stores, functions and tensors."""
        shared: dict[int, Any] = {}

        def reference_to(item: Any) -> Any:
            if not isinstance(item, Store | FunctionType | torch.Tensor):
                return None
            shared[id(item)] = item
            return "shared", id(item)

        data = pickle_for_worker(context, reference_to)
        return unpickle_on_worker(data, self._resources.backend, lambda _kind, key: shared[key])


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
