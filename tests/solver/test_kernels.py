"""The kernels compile from cold for a CPU and for CUDA, and Triton's version agrees with Numba's."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.system

SOLVE = """
import hashlib, torch
from bitwright.codecs.scalar import Scalar
from bitwright.solver.hessian import BlockLDL
from bitwright.codecs.floats import E2M1
from bitwright.solver.gptq import gptq

torch.manual_seed(0)
torch.set_num_threads(1)
W, x = torch.randn(1, 256, 128), torch.randn(1, 400, 128)
for grid in (Scalar(4, 64, torch.float32), Scalar(4, 32, torch.float32, E2M1, zero_point=0, size=len(E2M1))):
    quantized, _ = gptq(W, BlockLDL.of(x.mT @ x, grid.group), grid, 1, 8)
    print(hashlib.sha256(quantized.decode().numpy()).hexdigest())
assert torch.get_num_threads() == 1
"""


def test_the_run_that_compiles_the_kernels_gives_the_same_bytes_as_later_ones(tmp_path):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    first, later = (subprocess.check_output([sys.executable, "-c", SOLVE], env=environment) for _ in range(2))
    assert list(tmp_path.rglob("*.nbc"))
    assert first == later


def test_tritons_interpreter_gives_the_cpus_codes():
    pytest.importorskip("triton")
    cases = subprocess.check_output([sys.executable, Path(__file__).with_name("interpreted.py")]).splitlines()
    assert len(cases) == 4
    for case in cases:
        equal, loss = map(float, case.split())
        assert equal == 1
        assert loss == pytest.approx(1, rel=1e-4)


@pytest.mark.parametrize("kernel", [0, 1])
def test_the_kernels_compile_for_cuda(kernel):
    """This needs Triton, but no GPU."""
    triton = pytest.importorskip("triton")
    from triton.backends.compiler import GPUTarget

    from bitwright.solver.kernels.cuda import KERNELS

    source = triton.compiler.ASTSource(
        list(KERNELS.values())[kernel], {"table": "*fp64", "start": "i32", "stop": "i32"}
    )
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": 1})
    assert "st.global" in compiled.asm["ptx"] and "bar.sync" not in compiled.asm["ptx"]
