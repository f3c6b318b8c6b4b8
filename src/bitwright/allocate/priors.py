"""What a scheme is likely to cost a weight that was never measured, from its role alone."""

import math

from bitwright.allocate.prices import Candidates, Price, Prices
from bitwright.families.inventory import Inventory
from bitwright.families.roles import Role
from bitwright.families.weight import Weight
from bitwright.formats.scheme import FLOAT, TERNARY, Scheme

# The KL that rounding every weight of a kind to 4/64 adds, without error feedback. `benchmarks/priors.py` derives
# them from measured plans. A dense MLP and a layer's experts count as one kind.
_AT_4_BITS = {
    "q_proj": 0.004,
    "k_proj": 0.004,
    "v_proj": 0.03,
    "o_proj": 0.02,
    "gate_proj": 0.02,
    "up_proj": 0.03,
    "down_proj": 0.04,
}
_TABLE = 0.08
_LOOKUP_SHARE = 0.1  # of a table's loss, when it is not also the output head
_GROUP_EXPONENT = 0.3  # a wider group spans a wider range


def prior_prices(inventory: Inventory, candidates: Candidates) -> Prices:
    return {
        name: Price(
            {scheme: _sensitivity(inventory, weight) * distortion(scheme) for scheme in candidates[name]},
            [1.0] * weight.matrices,
        )
        for name, weight in inventory.weights.items()
        if name in candidates
    }


def _sensitivity(inventory: Inventory, weight: Weight) -> float:
    if weight.layer is None:
        return _TABLE * (_LOOKUP_SHARE if weight.role is Role.EMBEDDING and not inventory.tied else 1.0)
    return _AT_4_BITS.get(weight.part, max(_AT_4_BITS.values())) / inventory.layers


def distortion(scheme: Scheme) -> float:
    """Squared error relative to 4/64. Each bit halves the step."""
    bits = math.log2(3) if scheme == TERNARY else scheme.bits
    return 0.0 if scheme == FLOAT else float(4.0 ** (4 - bits) * (scheme.group / 64) ** _GROUP_EXPONENT)
