"""Which backend runs the kernel."""

import os
import shutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from bitwright.kernels.work import Work


@cache
def kernel_device(device: torch.device) -> torch.device:
    """The device itself where Triton can compile for it, which takes a C compiler. Otherwise the CPU."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return device if device.type == "cuda" and compiler and find_spec("triton") else torch.device("cpu")


def launcher(work: Work, programs: int) -> Callable[[int, int], None]:
    """A function that runs `programs` over the columns from a start to a stop. `work` must outlive it."""
    launch: Callable[[int, int], None] = import_module(f"{__package__}.{work.W.device.type}").launcher(work, programs)
    return launch
