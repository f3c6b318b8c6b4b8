"""Choose the device on which the solver runs, by trying the kernels there."""

from functools import cache

import torch

from bitwright.backend.device import BACKENDS, CPU, is_out_of_memory
from bitwright.solver.codebook import Codebook, gptq_codebook
from bitwright.solver.gptq import gptq
from bitwright.solver.grid import Grid
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.kernels.codebook import VECTOR_DIM

#: A device's loss may differ from the CPU's by this share.
_TOLERANCE = 0.05


def solver_device(device: torch.device) -> torch.device:
    """Return the device if the kernels run on it, and otherwise the CPU.

    A lack of memory in trying them is raised, so that the step is taken again with smaller batches.
    """
    if device == CPU or not BACKENDS[device.type].has_kernel:
        return CPU
    return CPU if _try_kernels(device) else device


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
    try:
        losses = _sample_losses(device)
    except Exception as error:  # Triton may be missing, or lack a C compiler or Python's headers.
        if is_out_of_memory(error):
            raise
        first_line = str(error).strip().partition("\n")[0]
        return f"{type(error).__name__}: {first_line}"
    difference = (losses / _sample_losses(CPU) - 1).abs().max()
    return None if difference < _TOLERANCE else "its result differs from the CPU's"


def _sample_losses(device: torch.device) -> torch.Tensor:
    """Quantize one fixed matrix with each of the two kernels on a device, and return the two losses."""
    W, x = torch.randn(2, 1, 256, 160, generator=torch.Generator().manual_seed(0))
    H = x.mT @ x
    grid = Grid(bits=4, group=32, dtype=torch.bfloat16)
    codewords = torch.cartesian_prod(*[torch.tensor([1.0, 3.0])] * 4)
    book = Codebook(codewords, group=32, super_block=32, max_scale_code=15, unit=1.0, headroom=1.0)

    on_grid, _ = gptq(W, BlockLDL.of(H, grid.group, device), grid, descents=1, trials=4)
    in_book, _ = gptq_codebook(W, BlockLDL.of(H, book.group, device, VECTOR_DIM), book, descents=2)
    return torch.stack([((W - quantized.decode()) @ x.mT).square().sum() for quantized in (on_grid, in_book)])
