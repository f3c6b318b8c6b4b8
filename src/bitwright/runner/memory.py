"""How much memory there is, and giving it back."""

import ctypes
import os
import sys
from functools import cache
from pathlib import Path
from typing import Any


@cache
def _malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_memory() -> None:
    """Return freed pages to the system. Ragged expert batches fragment glibc's heap, which otherwise only grows."""
    if trim := _malloc_trim():
        trim(0)


def total_memory() -> int:
    """The machine's memory, or its container's limit. Unlike free memory, this is the same on every run."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")):
        if file.is_file() and (limit := file.read_text().strip()).isdecimal():
            total = min(total, int(limit))
    return total
