"""Where the solver runs."""

from functools import cache

import torch

from bitwright.solver.grid import Grid
from bitwright.solver.groups import GroupMetric
from bitwright.solver.solver import solve

_CPU = torch.device("cpu")
_TOLERANCE = 0.05


def solver_device(device: torch.device) -> torch.device:
    return device if device.type == "cuda" and not cuda_failure(device) else _CPU


@cache
def cuda_failure(device: torch.device) -> str | None:
    """Why the kernel cannot be used on this GPU. It must compile there, and round a small matrix as the CPU does."""
    W, x = torch.randn(2, 1, 256, 160, generator=torch.Generator().manual_seed(0))

    def loss(place: torch.device) -> float:
        metric = GroupMetric.of(x.mT @ x, 32, place)
        E = W - solve(W, metric, Grid(4, 32, torch.bfloat16), descents=1, trials=4)[0].decode()
        return float((E @ x.mT).square().sum())

    try:
        found = loss(device)
    except Exception as error:  # noqa: BLE001 - Triton may be missing, or lack a C compiler or Python's headers
        return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    return None if abs(found / loss(_CPU) - 1) < _TOLERANCE else "its result differs from the CPU's"
