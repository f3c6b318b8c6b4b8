"""Which jobs gain enough from distillation to be worth its time."""

import math

from bitwright.allocate.plan import Plan
from bitwright.codecs.scheme import FLOAT
from bitwright.formats.base import Format

#: On finer grids than of so many bits per weight, the noise of its steps outweighs what it learns.
COARSE_BPW = 3.75


def is_worth_distilling(target: Format, plan: Plan | None = None) -> bool:
    """Before there is a plan, whether it could be."""
    if target.options.refit:
        return True
    # On a real mixture of experts, it gained nothing and took over a quarter of the job's time.
    return not target.inventory.experts and (plan is None or _is_coarse(plan))


def _is_coarse(plan: Plan) -> bool:
    rounded = [entry for entry in plan.tensors if entry.scheme != FLOAT.name]
    return 8 * sum(entry.bytes for entry in rounded) <= COARSE_BPW * sum(math.prod(entry.shape) for entry in rounded)
