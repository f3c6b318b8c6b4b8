"""Compile the kernels with Numba, and run them in as many threads as torch uses."""

import hashlib
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from threading import Lock
from typing import Any

import numba
import torch

from bitwright.solver.kernels.codebook import CodebookArgs
from bitwright.solver.kernels.codebook import quantize_block as quantize_codebook_block
from bitwright.solver.kernels.lanes import with_addresses
from bitwright.solver.kernels.scalar import ScalarArgs, quantize_block

# On macOS, Numba's OpenMP can crash beside torch's.
if sys.platform == "darwin" and "NUMBA_THREADING_LAYER" not in os.environ:
    numba.config.THREADING_LAYER = "workqueue"

#: Numba's own thread pool, which it uses without OpenMP or TBB, aborts when two threads enter it.
_workqueue_lock = Lock()


def _hash_sources() -> int:
    """Return a hash of this package's source files that fits in an int64."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()
    return int.from_bytes(digest[:7])


def _define_kernels(source_hash: int) -> dict[type, Any]:
    """Return the kernel for each type of arguments. Numba compiles each on its first call, and caches it on disk.

    That cache notices changes only to this file and to a function's closure, so each closure holds the hash.
    """

    def run_scalar(args: ScalarArgs, programs: int, start: int, stop: int) -> int:
        for program in numba.prange(programs):
            quantize_block(args, numba.int64(program), start, stop)
        return source_hash

    def run_codebook(args: CodebookArgs, programs: int, start: int, stop: int) -> int:
        for program in numba.prange(programs):
            quantize_codebook_block(args, numba.int64(program), start, stop)
        return source_hash

    jit = numba.njit(cache=True, nogil=True, parallel=True, error_model="numpy")
    return {ScalarArgs: jit(run_scalar), CodebookArgs: jit(run_codebook)}


_KERNELS = _define_kernels(_hash_sources())


def launcher(args: ScalarArgs | CodebookArgs, programs: int) -> Callable[[int, int], None]:
    """Return a function `launch(start, stop)` that runs `programs` over those columns. `args` must outlive it."""
    kernel = _KERNELS[type(args)]
    addresses = with_addresses(args)

    threads = torch.get_num_threads()
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # As it starts, Numba resizes the OpenMP pool that it shares with torch.
        torch.set_num_threads(threads)

    def launch(start: int, stop: int) -> None:
        with _workqueue_lock if numba.threading_layer() == "workqueue" else nullcontext():
            kernel(addresses, programs, start, stop)

    return launch
