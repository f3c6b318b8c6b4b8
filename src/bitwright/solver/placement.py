"""Where the solver runs."""

from functools import cache

import torch

from bitwright.backend.device import BACKENDS, CPU, is_out_of_memory
from bitwright.solver.grid import Grid
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.kernels.vectors import RUN
from bitwright.solver.solver import solve
from bitwright.solver.vectors import Codebook, solve_vectors

_TOLERANCE = 0.05


def solver_device(device: torch.device) -> torch.device:
    """Return the device if the kernels run on it, and otherwise the CPU.

    A lack of memory in trying them is raised, so that the step is taken again with smaller batches.
    """
    return device if device != CPU and BACKENDS[device.type].has_kernel and not _try_kernels(device) else CPU


def cuda_failure(device: torch.device) -> str | None:
    """Return why the kernels cannot be used on this GPU. A lack of memory may pass, and so is no reason."""
    try:
        return _try_kernels(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        return None


@cache
def _try_kernels(device: torch.device) -> str | None:
    """Return why the kernels fail to compile, or to round a small matrix as the CPU does. Raise a lack of memory."""
    W, x = torch.randn(2, 1, 256, 160, generator=torch.Generator().manual_seed(0))
    book = Codebook(torch.cartesian_prod(*[torch.tensor([1.0, 3.0])] * 4), 32, 32, top=15, unit=1.0, headroom=1.0)

    def loss(place: torch.device) -> torch.Tensor:
        on_grid = solve(W, BlockLDL.of(x.mT @ x, 32, place), Grid(4, 32, torch.bfloat16), descents=1, trials=4)
        in_book = solve_vectors(W, BlockLDL.of(x.mT @ x, 32, place, RUN), book, descents=2)
        return torch.stack([((W - rounded.decode()) @ x.mT).square().sum() for rounded, _ in (on_grid, in_book)])

    try:
        found = loss(device)
    except Exception as error:  # Triton may be missing, or lack a C compiler or Python's headers
        if is_out_of_memory(error):
            raise
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None if (found / loss(CPU) - 1).abs().max() < _TOLERANCE else "its result differs from the CPU's"
