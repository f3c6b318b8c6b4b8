"""Run the GPU's kernels in Triton's interpreter beside the CPU's, and compare their results.

For each case, it prints the share of codes that are equal and the ratio of the losses.
"""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from bitwright.codecs.scalar import Scalar
from bitwright.solver import gptq
from bitwright.solver.codebook import Codebook, gptq_codebook
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.kernels import cpu
from bitwright.solver.kernels.lanes import WARP, with_addresses


def rint(x):
    return tl.tensor(interpreter.TensorHandle(np.rint(x.handle.data), x.handle.dtype), x.type)


def call(function, *args):
    """As shipped, each call patches the whole language again, with an `__index__` that NumPy 2.4 refuses."""
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    return function.rewrite()(*args)


def launcher(args, programs):
    interpreter._patch_lang(rint)  # before the kernels take `tl.where` and the like
    from bitwright.solver.kernels import cuda

    cuda.libdevice.rint = rint
    table = torch.tensor(with_addresses(args), dtype=torch.float64)
    return lambda start, stop: cuda.KERNELS[type(args)][(programs,)](table, start, stop)


def solve_cases():
    """Run both kernels in every mode, on small matrices."""
    torch.manual_seed(0)
    W = torch.randn(1, 32, 16)
    x = torch.randn(1, 64, 16)
    H = x.mT @ x
    grid = Scalar(3, 4, torch.bfloat16)
    codewords = torch.tensor([[1.0, 1, 1, 1], [3, 1, 1, 3], [1, 3, 3, 1], [3, 3, 1, 1], [1, 1, 3, 1]])
    book = Codebook(codewords, group=8, super_block=16, max_scale_code=2, unit=1.0, headroom=1.0, even_signs=True)
    return [
        gptq.gptq(W[..., :8], BlockLDL.of(H[:, :8, :8], grid.group), grid, descents=1, trials=2),
        gptq.gptq(W[..., :4], BlockLDL.diagonal(H.diagonal(0, 1, 2)[:, :4]), grid),
        gptq_codebook(W, BlockLDL.of(H, book.group, vector_dim=8), book, descents=2),
        gptq_codebook(W, BlockLDL.diagonal(H.diagonal(0, 1, 2)), book),
    ]


def main():
    on_cpu = solve_cases()
    cpu.launcher = launcher
    gptq.LANES = WARP
    interpreter.InterpretedFunction.__call__ = call
    for (expected, expected_loss), (found, loss) in zip(on_cpu, solve_cases(), strict=True):
        print(float((found.codes == expected.codes).float().mean()), float(loss.sum() / expected_loss.sum()))


main()
