"""Find the memory limit of this process, and control when its heap gives freed pages back."""

import ctypes
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path, PurePosixPath

import psutil

# These are options of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_TOP_PAD = -2
_M_MMAP_THRESHOLD = -3
_M_MMAP_MAX = -4

# Each dictionary below is one configuration of the heap.
# Other threads have heaps of 64 MiB, which are unmapped when empty unless the padding is as large.
_RETAINING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: 2**31 - 1, _M_TOP_PAD: 1 << 26}
# 32 MiB is the most that glibc takes from its heap by itself. Batches are sized to stay below it.
_TIGHT = {_M_MMAP_MAX: 65_536, _M_MMAP_THRESHOLD: 1 << 25, _M_TRIM_THRESHOLD: 1 << 28, _M_TOP_PAD: 1 << 17}
_USUAL = _TIGHT | {_M_TRIM_THRESHOLD: 1 << 26}
#: Unless a job sets another size, `release_memory` leaves a process alone that is smaller than this.
_SLACK_BYTES = 1_000_000_000

_retained = ContextVar("retained", default=_SLACK_BYTES)


@cache
def _glibc() -> ctypes.CDLL | None:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    return library if hasattr(library, "malloc_trim") else None


@contextmanager
def managed_heap(retained: int) -> Iterator[None]:
    """Reuse freed pages while the process is smaller than `retained`; with 0, give large blocks back at once.

    Left alone, glibc maps each large tensor anew, and the page faults take a third of the time.
    """
    _configure(_RETAINING if retained else _TIGHT)
    token = _retained.set(retained or _SLACK_BYTES)
    try:
        yield
    finally:
        _retained.reset(token)
        _configure(_USUAL)
        release_memory(0)


@contextmanager
def collection_paused() -> Iterator[None]:
    """Pause the garbage collector.

    Importing torch, or reading large headers, makes a million objects that the collector would visit many times.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _configure(options: dict[int, int]) -> None:
    if library := _glibc():
        for option, value in options.items():
            library.mallopt(option, value)


def release_memory(above: int | None = None) -> None:
    """Give freed pages back if the process is larger than `above` bytes, or than the size that `managed_heap` set.

    Experts' batches differ in size, and would otherwise fragment the heap without bound.
    """
    library = _glibc()
    threshold = _retained.get() if above is None else above
    if library and _resident_bytes() > threshold:
        library.malloc_trim(0)


def _resident_bytes() -> int:
    statm = Path("/proc/self/statm")
    if not statm.exists():
        return sys.maxsize
    pages = int(statm.read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE")


def total_memory() -> int:
    """Return the machine's memory, or the limit of this process's container, Slurm job or systemd unit.

    Unlike free memory, this is the same on every run.
    """
    total: int = psutil.virtual_memory().total
    for file in _cgroup_limit_files():
        with suppress(OSError, ValueError):  # Most groups have no such file, or "max" in it.
            total = min(total, int(file.read_text()))
    return total


def _cgroup_limit_files() -> Iterator[Path]:
    """Yield the files that may limit this process's cgroup or one above it, in both versions of cgroups."""
    groups = {"": "/", "memory": "/"}  # The keys are controllers, and version 2 names none.
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text(errors="surrogateescape").splitlines():
            _, controllers, path = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), path))
    for controller, filename in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = PurePosixPath(groups[controller].lstrip("/"))
        for folder in (group, *group.parents):
            yield Path("/sys/fs/cgroup", controller, folder, filename)
