"""Choose a job's device, fit the job into its memory limit, and recover when memory runs out."""

import gc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar, get_args

import torch

from bitwright.backend.device import CPU, Backend, BatchSizes, find_backend, is_out_of_memory
from bitwright.backend.matmul import bound_kernel_caches
from bitwright.backend.memory import managed_heap, total_memory
from bitwright.backend.precision import PrecisionName
from bitwright.backend.threads import HELPERS, overlapping
from bitwright.errors import BitwrightError
from bitwright.progress import Reporter
from bitwright.sizes import as_bytes, format_size

Result = TypeVar("Result")

#: Python, torch, Transformers and the compiled kernels take this much before any tensor is loaded.
PROCESS_BYTES = 750_000_000

# The process keeps freed pages for reuse up to the size that the job needs. A small job may keep this multiple of
# that, up to this size.
_RETAINED_BYTES = 2_000_000_000
_RETAINED_SHARE = 1.25
# Keeping freed pages may add this much to the peak.
_FRAGMENTATION_BYTES = 3_000_000_000
# A fully loaded model may take this share of the device's memory, and this share of `--max-memory`.
_SPARE_SHARE = 0.7
_SPARE_OF_LIMIT = 0.9


class Capacity(NamedTuple):
    """A capacity is what one device offers, here or on another machine. Memory is in bytes."""

    device: str
    #: The device's memory, capped by `--max-memory`. Unlike `free`, it is the same on every run.
    memory: int
    free: int
    #: The part of the device's memory that a fully loaded model may take.
    spare: int
    #: The same for the host's memory, or 0 if the device has no separate memory.
    host_spare: int
    #: Whether the device multiplies faster in bfloat16 than in float32.
    bfloat16: bool
    #: Whether it saves time by multiplying in 8-bit integers.
    integers: bool
    batches: BatchSizes


@dataclass(frozen=True)
class Resources:
    """Resources are a job's device, and the user's limits on its memory, disk and precision."""

    backend: Backend = field(default_factory=Backend)
    max_memory: int | None = None
    max_disk: int | None = None
    precision: PrecisionName = "auto"
    #: The device as the user named it.
    asked: str = "auto"

    @classmethod
    def of(
        cls,
        device: str | None,
        max_memory: int | str | None,
        max_disk: int | str | None = None,
        precision: PrecisionName | None = None,
        *,
        cluster: bool = False,
    ) -> "Resources":
        """Check the user's options and find the device. With a `cluster`, only its nodes need to have CUDA."""
        bound_kernel_caches()
        precision = precision or "auto"
        if precision not in get_args(PrecisionName):
            raise BitwrightError(f"{precision!r} is not a precision. Use one of: {', '.join(get_args(PrecisionName))}.")
        asked = device or "auto"
        backend = find_backend("auto" if cluster and asked == "cuda" else asked)
        return cls(backend, as_bytes(max_memory), as_bytes(max_disk), precision, asked).on(backend)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def memory(self) -> int:
        """Return the device's memory, capped by `--max-memory`."""
        return self._limited(self.backend.total_memory())

    def capacity(self) -> Capacity:
        """Measure what the device offers within the limits."""
        backend = self.backend
        return Capacity(
            device=str(self.device),
            memory=self.memory,
            free=backend.free_memory(),
            spare=self._spare(backend.total_memory()),
            host_spare=self._spare(total_memory()) if backend.discrete else 0,
            bfloat16=backend.has_bfloat16(),
            integers=backend.has_integers(),
            batches=backend.batches,
        )

    def on(self, backend: Backend) -> "Resources":
        """Return the same limits on another device, with the largest batches that it takes."""
        batches = backend.largest_batches(self._limited(backend.total_memory()))
        return replace(self, backend=replace(backend, batches=batches))

    def fit(self, needed: Callable[[BatchSizes], int], capacity: Capacity, remedy: str) -> int:
        """Set the largest batch sizes with which a job fits `capacity`, and return the bytes that it then needs.

        A job that cannot fit is refused, and `remedy` continues the message's advice. A limit that the user gave stands
        in for the free memory, since an estimate errs on the safe side.
        """
        room = self.max_memory or capacity.free
        batches = self.backend.batches
        vars(batches).update(vars(capacity.batches))  # Every stage holds this object, so it is changed in place.
        if capacity.device != "cpu":
            while needed(batches) > min(room, capacity.memory):
                if not batches.halve():
                    break
        least = needed(batches)
        if least <= room:
            return least
        need = f"This job needs about {format_size(least, up=True)} of memory"
        if self.max_memory:
            raise BitwrightError(f"{need}, and --max-memory is {format_size(room)}. Raise the limit{remedy}.")
        other = "" if capacity.device == "cpu" else ", use --device cpu"
        raise BitwrightError(
            f"{need}, and {capacity.device} has {format_size(room)} free. Free some{other}{remedy}. "
            "To try all the same, give a --max-memory above the need."
        )

    @contextmanager
    def claimed(self, needed: int, remedy: str) -> Iterator[None]:
        """Set the process up for a job. One that is close to its limit trades speed for a tight heap."""
        with self.backend.computing(), managed_heap(self._retained(needed)), overlapping(self._overlaps(needed)):
            try:
                yield
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                raise BitwrightError(f"The device ran out of memory. Use --device cpu{remedy}.") from error

    def claim(self, needed: int) -> int:
        """Return the peak memory of a job that needs `needed` bytes. With room, it does two tasks at once."""
        if self._overlaps(needed) and torch.get_num_threads() % HELPERS == 0:
            return PROCESS_BYTES + HELPERS * (needed - PROCESS_BYTES)
        return needed

    def retry_on_oom(self, step: Callable[[], Result], reporter: Reporter) -> Result:
        """Take a step that continues from its saved work, with half the batches each time that memory runs out."""
        for attempt in self.attempts(reporter):
            with attempt:
                return step()
        raise AssertionError("The attempts never end.")

    def attempts(self, reporter: Reporter) -> Iterator[AbstractContextManager[None]]:
        """Yield a context for each attempt at a step, without end. The caller leaves the loop once one succeeds.

        A context swallows an out-of-memory error if the batches can still be halved, and halves them.
        """
        while True:
            yield self._halving_batches_on_oom()
            gc.collect()  # The traceback held the step's tensors.
            self.backend.release()
            reporter.notice("The device ran out of memory, so the job goes on with batches of half the size.")

    @contextmanager
    def _halving_batches_on_oom(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error) or not self.backend.batches.halve():
                raise

    def _spare(self, total: int) -> int:
        """Return how much of a memory of `total` bytes a fully loaded model may take."""
        limit = self.max_memory or total
        return int(min(_SPARE_SHARE * total, _SPARE_OF_LIMIT * limit))

    @property
    def _host_room(self) -> int:
        """Return the host's memory that is left if the heap is allowed to fragment."""
        return (self.max_memory or total_memory()) - _FRAGMENTATION_BYTES

    def _retained(self, needed: int) -> int:
        """Return the size up to which the process keeps freed pages, or 0 for a tight heap."""
        has_room = max(needed, _RETAINED_BYTES) <= self._host_room
        return max(needed, min(_RETAINED_BYTES, int(_RETAINED_SHARE * needed))) if has_room else 0

    def _overlaps(self, needed: int) -> bool:
        """Return whether a CPU job has the memory to do two tasks at once."""
        return self.device == CPU and bool(self._retained(needed)) and (1 + HELPERS) * needed <= self._host_room

    def _limited(self, memory: int) -> int:
        return min(memory, self.max_memory or memory)
