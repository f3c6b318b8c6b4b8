"""Where, and within how much memory, a job runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from bitwright.backend.matmul import bound_kernel_caches, fast_matmul
from bitwright.backend.memory import managed_heap, total_memory
from bitwright.backend.threads import HELPERS, overlapping
from bitwright.errors import BitwrightError
from bitwright.sizes import as_bytes, format_size

_RETAINED_BYTES = 2_000_000_000  # up to this size, the process keeps freed pages for reuse
_FRAGMENTATION_BYTES = 3_000_000_000  # what keeping them may add to its peak


@dataclass(frozen=True)
class Resources:
    device: torch.device
    max_memory: int | None = None

    @classmethod
    def of(cls, device: str | None, max_memory: int | str | None) -> "Resources":
        bound_kernel_caches()
        return cls(_device(device or "auto"), as_bytes(max_memory))

    @property
    def memory(self) -> int:
        """What a whole model may take up on the device."""
        available = (
            torch.cuda.get_device_properties(self.device).total_memory if self.device.type == "cuda" else total_memory()
        )
        return min(available, self.max_memory or available)

    @contextmanager
    def claimed(self, needed: int, remedy: str) -> Iterator[None]:
        """Refuse a job that needs more than its limit. One that is close to it trades speed for a tight heap."""
        if self.max_memory is not None and needed > self.max_memory:
            raise BitwrightError(
                f"This job needs about {format_size(needed)} of memory, and --max-memory is "
                f"{format_size(self.max_memory)}. Raise the limit{remedy}."
            )
        room = (self.max_memory or total_memory()) - _FRAGMENTATION_BYTES
        retained = _RETAINED_BYTES if max(needed, _RETAINED_BYTES) <= room else 0
        overlaps = self.device.type == "cpu" and bool(retained) and (1 + HELPERS) * needed <= room
        with fast_matmul(), managed_heap(retained), overlapping(overlaps):
            try:
                yield
            except RuntimeError as error:
                if not isinstance(error, torch.OutOfMemoryError) and "MPS backend out of memory" not in str(error):
                    raise
                raise BitwrightError(f"{self.device} ran out of memory. Use --device cpu{remedy}.") from error


def _device(name: str) -> torch.device:
    cards = torch.cuda.device_count() if torch.cuda.is_available() else 0  # it also counts those with too old a driver
    available = {"cuda": cards, "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if name == "auto":
        return torch.device(next(kind for kind, count in available.items() if count))
    kind, _, index = name.partition(":")
    if not (index or "0").isdecimal() or int(index or 0) >= available.get(kind, 0):
        usable = ", ".join(kind for kind, count in available.items() if count)
        raise BitwrightError(f"There is no device {name!r} here. Use --device with one of: auto, {usable}.")
    return torch.device(name if index and kind == "cuda" else kind)
