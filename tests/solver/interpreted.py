"""Run the GPU's kernels in Triton's interpreter beside the CPU's, and print the share of codes that are equal."""

import os

os.environ["TRITON_INTERPRET"] = "1"

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from bitwright.codecs.scalar import Scalar
from bitwright.solver import solver
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.kernels import cpu
from bitwright.solver.kernels.lanes import WARP
from bitwright.solver.kernels.work import addressed


def rint(x):
    return tl.tensor(interpreter.TensorHandle(np.rint(x.handle.data), x.handle.dtype), x.type)


def call(function, *args):
    """As shipped, each call patches the whole language again, with an `__index__` that NumPy 2.4 refuses."""
    tl.tensor.__index__ = lambda self: self.handle.data.item()
    return function.rewrite()(*args)


def launcher(work, programs):
    interpreter._patch_lang(rint)  # before the kernels take `tl.where` and the like
    from bitwright.solver.kernels import cuda

    cuda.libdevice.rint = rint
    table = torch.tensor(addressed(work), dtype=torch.float64)
    return lambda start, stop: cuda.KERNELS[type(work)][(programs,)](table, start, stop)


def main():
    torch.manual_seed(0)
    W, x, grid = torch.randn(1, 32, 8), torch.randn(1, 64, 8), Scalar(3, 4, torch.bfloat16)
    metric = BlockLDL.of(x.mT @ x, grid.group)
    expected, least = solver.solve(W, metric, grid, descents=1, trials=2)
    cpu.launcher, solver.LANES = launcher, WARP
    interpreter.InterpretedFunction.__call__ = call
    found, loss = solver.solve(W, metric, grid, descents=1, trials=2)
    print(float((found.codes == expected.codes).float().mean()), float(loss.sum() / least.sum()))


main()
