"""Where, and within what limits, a job runs."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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

#: Python, torch, Transformers and the compiled kernels.
PROCESS_BYTES = 750_000_000

# The process keeps freed pages for reuse up to this size, and up to this multiple of what the job needs.
_RETAINED_BYTES, _RETAINED_SHARE = 2_000_000_000, 1.25
_FRAGMENTATION_BYTES = 3_000_000_000  # what keeping them may add to its peak
_SPARE_SHARE, _SPARE_OF_LIMIT = 0.7, 0.9


class Capacity(NamedTuple):
    """What a device offers, here or on another machine."""

    device: str
    #: Within `--max-memory`. Unlike what is free, it is the same on every run.
    memory: int
    free: int
    #: What a copy of the whole model may take of it, and of the host's memory where that is another.
    spare: int
    host_spare: int
    bfloat16: bool
    batches: BatchSizes


@dataclass(frozen=True)
class Resources:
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
        """With a `cluster`, `cuda` is asked of its nodes, and need not be here."""
        bound_kernel_caches()
        if (precision := precision or "auto") not in get_args(PrecisionName):
            raise BitwrightError(f"{precision!r} is not a precision. Use one of: {', '.join(get_args(PrecisionName))}.")
        asked = device or "auto"
        backend = find_backend("auto" if cluster and asked == "cuda" else asked)
        return cls(backend, as_bytes(max_memory), as_bytes(max_disk), precision, asked).on(backend)

    @property
    def device(self) -> torch.device:
        return self.backend.device

    @property
    def memory(self) -> int:
        return self._limited(self.backend.total_memory())

    def capacity(self) -> Capacity:
        backend = self.backend
        spare, host = (
            int(min(_SPARE_SHARE * total, _SPARE_OF_LIMIT * (self.max_memory or total)))
            for total in (backend.total_memory(), total_memory() * backend.discrete)
        )
        free = backend.free_memory()
        return Capacity(str(self.device), self.memory, free, spare, host, backend.has_bfloat16(), backend.batches)

    def on(self, backend: Backend) -> "Resources":
        """The same limits on another device, with the largest batches that it takes."""
        batches = backend.largest_batches(self._limited(backend.total_memory()))
        return replace(self, backend=replace(backend, batches=batches))

    def fit(self, needed: Callable[[BatchSizes], int], capacity: Capacity, remedy: str) -> int:
        """Take the largest batches with which a job fits that device, or refuse it. Returns what it then needs.

        A limit that the user gave stands in for the free memory, since an estimate errs on the safe side.
        """
        room, batches = self.max_memory or capacity.free, self.backend.batches
        vars(batches).update(vars(capacity.batches))
        while capacity.device != "cpu" and needed(batches) > min(room, capacity.memory) and batches.halve():
            pass
        if (least := needed(batches)) <= room:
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
        """Return what a job takes that needs so much. With room to spare, it works on two things at once."""
        if self._overlaps(needed) and torch.get_num_threads() % HELPERS == 0:
            return PROCESS_BYTES + HELPERS * (needed - PROCESS_BYTES)
        return needed

    def retry_on_oom(self, step: Callable[[], Result], reporter: Reporter) -> Result:
        """Take a step that continues from its saved work, with half the batches each time that memory runs out."""
        while True:
            try:
                return step()
            except RuntimeError as error:
                if not is_out_of_memory(error) or not self.backend.batches.halve():
                    raise
            gc.collect()  # the traceback held the step's tensors
            self.backend.release()
            reporter.notice("The device ran out of memory, so the job goes on with batches of half the size.")

    @property
    def _host_room(self) -> int:
        """The host's memory that is left if the heap is allowed to fragment."""
        return (self.max_memory or total_memory()) - _FRAGMENTATION_BYTES

    def _retained(self, needed: int) -> int:
        """Return the size up to which the process keeps freed pages, or 0 for a tight heap."""
        has_room = max(needed, _RETAINED_BYTES) <= self._host_room
        return min(_RETAINED_BYTES, int(_RETAINED_SHARE * needed)) if has_room else 0

    def _overlaps(self, needed: int) -> bool:
        return self.device == CPU and bool(self._retained(needed)) and (1 + HELPERS) * needed <= self._host_room

    def _limited(self, memory: int) -> int:
        return min(memory, self.max_memory or memory)
