"""What a scheme is likely to cost a weight that was never measured, from its role alone."""

import math
from collections.abc import Sequence

from bitwright.allocate.prices import Candidates, Price, Prices
from bitwright.codecs.scheme import CODEBOOKS, FLOAT, TERNARY, Scheme
from bitwright.formats.base import Format
from bitwright.model.graph.roles import Role
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import NUMBERED, Weight

# The measured KL of rounding every weight of a kind to 4/64: the geometric mean over SmolLM2-135M and Granite 3.1
# 1B-A400M, from `benchmarks/priors.py`. A dense MLP and a layer's experts count as one kind.
_AT_4_BITS = {
    "q_proj": 0.0043,
    "k_proj": 0.0053,
    "v_proj": 0.017,
    "o_proj": 0.012,
    "gate_proj": 0.014,
    "up_proj": 0.022,
    "down_proj": 0.025,
}
_TABLE = 0.033
_LAYERS = 27  # of those two. Deeper models spread a kind's loss over more layers, but shallower ones lose less in all
_LOOKUP_SHARE = 0.1  # of a table's loss, when it is not also the output head
_GROUP_EXPONENT = 0.3  # a wider group spans a wider range
#: Of types that bits and a group do not describe, from normal weights, and in line with the K-quants'.
_DISTORTIONS = dict(zip(CODEBOOKS, (30.0, 26.0, 17.0, 13.0, 9.2, 4.9, 2.6), strict=True))
_DISTORTIONS |= {"nvfp4": 0.95, "mxfp4": 1.8, "fp8": 0.1, "fp8-block": 0.1, "mxfp8": 0.1, "int8": 0.02}
_WITH_INPUTS = 2  # inputs that are rounded on the weights' grid lose about as much again


def prior_prices(target: Format, candidates: Candidates) -> Prices:
    inventory = target.inventory

    def price(weight: Weight, schemes: Sequence[Scheme]) -> Price:
        losses = {s: distortion(s) * (_WITH_INPUTS if target.inputs(weight, s) else 1) for s in schemes}
        return Price({s: _sensitivity(inventory, weight) * own for s, own in losses.items()}, [1.0] * weight.matrices)

    return {name: price(inventory.weights[name], schemes) for name, schemes in candidates.items()}


def _sensitivity(inventory: Inventory, weight: Weight) -> float:
    if not weight.writer:
        is_head = weight.role is Role.HEAD or (inventory.tied and weight.name == inventory.graph.embedding)
        return _TABLE * (1.0 if is_head else _LOOKUP_SHARE)
    part = next((named for named, numbered in NUMBERED.items() if numbered == weight.part), weight.part)
    otherwise = _AT_4_BITS["o_proj" if weight.role is Role.ATTENTION else "down_proj"]
    return _AT_4_BITS.get(part, otherwise) / max(inventory.layers, _LAYERS)


def distortion(scheme: Scheme) -> float:
    """Squared error relative to 4/64. Each bit halves the step."""
    if scheme.name in _DISTORTIONS:
        return _DISTORTIONS[scheme.name]
    bits = math.log2(3) if scheme == TERNARY else scheme.bits
    return 0.0 if scheme == FLOAT else float(4.0 ** (4 - bits) * (scheme.group / 64) ** _GROUP_EXPONENT)
