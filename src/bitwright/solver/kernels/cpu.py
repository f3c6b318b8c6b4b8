"""Run the kernel in as many threads as torch uses."""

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

from bitwright.solver.kernels.panel import settle_panel
from bitwright.solver.kernels.vectors import VectorWork, settle_vectors
from bitwright.solver.kernels.work import Work, addressed

if sys.platform == "darwin" and "NUMBA_THREADING_LAYER" not in os.environ:  # its OpenMP can crash beside torch's
    numba.config.THREADING_LAYER = "workqueue"
_one_at_a_time = Lock()  # Numba's own thread pool, which it uses without OpenMP or TBB, aborts when entered twice


def _compiled(sources: int) -> dict[type, Any]:
    """Numba's cache notices changes to this file and to the closure, so the closure holds a hash of the others."""

    def run(work: Work, programs: int, start: int, stop: int) -> int:
        for program in numba.prange(programs):
            settle_panel(work, numba.int64(program), start, stop)
        return sources

    def run_vectors(work: VectorWork, programs: int, start: int, stop: int) -> int:
        for program in numba.prange(programs):
            settle_vectors(work, numba.int64(program), start, stop)
        return sources

    compiled = numba.njit(cache=True, nogil=True, parallel=True, error_model="numpy")
    return {Work: compiled(run), VectorWork: compiled(run_vectors)}


_digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py"))))
_kernels = _compiled(int.from_bytes(_digest.digest()[:7]))


def launcher(work: Work | VectorWork, programs: int) -> Callable[[int, int], None]:
    """A function that runs `programs` over the columns from a start to a stop. `work` must outlive it."""
    threads, run, plain = torch.get_num_threads(), _kernels[type(work)], addressed(work)
    numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
    if torch.get_num_threads() != threads:  # as it starts, Numba resizes the OpenMP pool that it shares with torch
        torch.set_num_threads(threads)

    def launch(start: int, stop: int) -> None:
        with _one_at_a_time if numba.threading_layer() == "workqueue" else nullcontext():
            run(plain, programs, start, stop)

    return launch
