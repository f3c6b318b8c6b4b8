"""The likely loss of a weight that was never measured, from its role and from an importance matrix if there is one."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping

from torch import Tensor

from bitwright.allocate.prices import Candidates, Price, Prices
from bitwright.codecs.scheme import CODEBOOKS, FLOAT, TERNARY, Scheme
from bitwright.formats.base import Format
from bitwright.measure.held_out import kind_of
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
#: The same for an embedding that is also the output head.
_EMBEDDING = 0.033
#: An embedding that is only looked up has this share of that loss.
_LOOKUP_SHARE = 0.1
#: Those two models have about so many layers. Deeper ones spread a kind's loss over more, and shallower ones lose less.
_LAYERS = 27
#: A wider group spans a wider range, so its error grows with this power of its size.
_GROUP_EXPONENT = 0.3
#: The `distortion` of the types that bits and a group do not describe, on normal weights and in line with the K-quants.
_DISTORTIONS = dict(zip(CODEBOOKS, (30.0, 26.0, 17.0, 13.0, 9.2, 4.9, 2.6), strict=True))
_DISTORTIONS |= {"nvfp4": 0.95, "mxfp4": 1.8, "fp8": 0.1, "fp8-block": 0.1, "mxfp8": 0.1, "int8": 0.02}
#: Inputs that are rounded on the weights' grid lose about as much again.
_WITH_INPUTS = 2
#: Peaked inputs raise a sensitivity by at most this factor. An attention sink alone can make them far more peaked.
_MOST_FOR_PEAKS = 4.0


def prior_prices(target: Format, candidates: Candidates, columns: Mapping[str, Tensor]) -> Prices:
    """Return each weight's likely loss at each scheme, which is its sensitivity times the scheme's distortion.

    `columns` has an importance matrix's mean squares [matrices, columns], by input group. It may be empty.
    """
    factors = _peak_factors(columns)
    prices = {}
    for name, schemes in candidates.items():
        weight = target.inventory.weights[name]
        sensitivity = _sensitivity(target.inventory, weight) * factors.get(weight.input_group, 1.0)
        losses = {}
        for scheme in schemes:
            factor = _WITH_INPUTS if target.inputs(weight, scheme) else 1
            losses[scheme] = sensitivity * (distortion(scheme) * factor)
        prices[name] = Price(losses, [1.0] * weight.matrices)
    return prices


def distortion(scheme: Scheme) -> float:
    """Return a scheme's squared error relative to that of 4 bits in groups of 64. Each bit halves the step."""
    if scheme.name in _DISTORTIONS:
        return _DISTORTIONS[scheme.name]
    if scheme == FLOAT:
        return 0.0
    bits = math.log2(3) if scheme == TERNARY else scheme.bits
    return float(4.0 ** (4 - bits) * (scheme.group / 64) ** _GROUP_EXPONENT)


def _peak_factors(columns: Mapping[str, Tensor]) -> dict[str, float]:
    """Return, by input group, how much more peaked its inputs are than those of its kind in a typical layer.

    A few large channels lift the mean square above the median. That marks the layers that make or cancel massive
    activations, which are also the ones that lose most to rounding.
    """
    by_kind: dict[str, dict[str, float]] = defaultdict(dict)
    for name, squares in columns.items():
        by_kind[kind_of(name)][name] = float(squares.mean() / squares.median())
    factors: dict[str, float] = {}
    for peaks in by_kind.values():
        typical = statistics.median(peaks.values())
        factors |= {name: min(max(peak / typical, 1.0), _MOST_FOR_PEAKS) for name, peak in peaks.items()}
    return factors


def _sensitivity(inventory: Inventory, weight: Weight) -> float:
    """Return the likely KL of rounding this one weight to 4 bits in groups of 64."""
    if not weight.writer:
        is_head = weight.role is Role.HEAD or (inventory.tied and weight.name == inventory.graph.embedding)
        return _EMBEDDING * (1.0 if is_head else _LOOKUP_SHARE)
    kind = next((named for named, numbered in NUMBERED.items() if numbered == weight.part), weight.part)
    if kind not in _AT_4_BITS:
        kind = "o_proj" if weight.role is Role.ATTENTION else "down_proj"
    return _AT_4_BITS[kind] / max(inventory.layers, _LAYERS)
