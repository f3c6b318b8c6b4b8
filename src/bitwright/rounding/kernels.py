"""Compiled loops, and the threads that run them."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import Any, TypeVar, cast

import numba
import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

_THREAD_ELEMENTS = 1 << 17  # below this, starting a thread costs more than it saves
_OPTIONS = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract", "nsz"}}


def kernel(function: Function) -> Function:
    """Compile a loop. Sums may be reordered so that they vectorize; infinities and NaN keep their meaning."""
    return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))


def inlined(function: Function) -> Function:
    """A part of a kernel. As a kernel of its own, it would sum in one order when compiled and another when cached."""
    return cast(Function, numba.njit(inline="always", **_OPTIONS)(function))


def over_rows(loop: Callable[..., None], rows: int, columns: int, *arguments: object) -> None:
    """Call `loop(first, last, *arguments)` on runs of independent rows, in as many threads as torch uses."""
    arrays = [argument.numpy() if isinstance(argument, Tensor) else argument for argument in arguments]
    threads = max(1, min(torch.get_num_threads(), rows * columns // _THREAD_ELEMENTS))
    if threads == 1:
        loop(0, rows, *arrays)
        return
    with ThreadPoolExecutor(threads) as pool:
        runs = pairwise(rows * thread // threads for thread in range(threads + 1))
        for result in [pool.submit(loop, first, last, *arrays) for first, last in runs]:
            result.result()
