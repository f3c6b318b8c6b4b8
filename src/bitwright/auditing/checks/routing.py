"""Find routers and selection biases that have lost precision, or easily could."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from bitwright.auditing.biases import Bias
from bitwright.auditing.precision import SEED, changed_shares
from bitwright.auditing.results import BiasAudit, Finding, finding
from bitwright.formats.read.layout import StoredLayout
from bitwright.model.graph.roles import Role, role_of
from bitwright.model.graph.selection import SelectionRule
from bitwright.store.floats import Floats

#: A cast that reroutes more than this share of synthetic tokens is fragile if it may happen, and damage if it has.
TOLERATED_SHARE = 0.05

_MANTISSA_BITS = {"BF16": 7, "F16": 10}
_RESTORE = "Copy them from the original checkpoint, in its dtype."


def check_routers(layout: StoredLayout) -> list[Finding]:
    """Return the findings on routers that are quantized, or are narrower than the config or their peers."""
    coarse = []
    fine = []
    floats = []
    for weight in layout.weights.values():
        role = role_of(weight.name)
        # A shared expert's gate only scales, and selects nothing.
        if role not in (Role.ROUTER, Role.SELECTION_BIAS) or "shared_expert_gate" in weight.name:
            continue
        if weight.quantized and (weight.bits < 8 or weight.packing == "fp8" or len(weight.shape) < 2):
            coarse.append(weight.name)
        elif weight.quantized:
            fine.append(weight.name)
        if weight.packing == "float" and role is Role.ROUTER and len(weight.shape) == 2:
            floats.append(weight)
    config = layout.checkpoint.config
    declared_wide = config.get("moe_router_dtype", config.get("router_dtype")) in ("float32", "fp32")
    widest = 32 if declared_wide else max((weight.bits for weight in floats), default=0)
    remedy = "Keep routers in float: they are a tiny part of the size, and their errors send tokens to other experts."
    return [
        *finding("router-quantized", "error", coarse, "Routers are quantized to FP8 or below 8 bits.", remedy),
        *finding("router-quantized", "warning", fine, "Routers are quantized to 8 bits.", remedy),
        *finding(
            "router-narrowed",
            "warning",
            (weight.name for weight in floats if weight.bits < widest),
            "Routers are stored in 16 bits, though the config or the other layers call for float32.",
            _RESTORE,
        ),
    ]


def check_biases(biases: Sequence[Bias], figures: Sequence[BiasAudit], rule: SelectionRule) -> list[Finding]:
    """Return the findings on selection biases that are not finite, or that a cast has damaged or would damage."""
    by_name = {tensor.tensor: tensor for tensor in figures}
    broken = [bias.name for bias in biases if not bias.finite]
    findings = finding("bias-not-finite", "error", broken, "Selection biases hold NaN or infinity.", _RESTORE)
    recast = {
        bias.name: _past_rerouting(bias.values, "BF16", rule)
        for bias in biases
        if bias.finite and by_name[bias.name].already_through_bf16
    }
    findings += _damage("bias-already-bf16", recast, "are stored in float32 but have already been through bfloat16")
    narrow = {
        bias.name: _past_rerouting(bias.values, bias.info.dtype, rule)
        for bias in biases
        if bias.finite and bias.info.dtype in _MANTISSA_BITS and bias.values.any()
    }
    # A bias that is added to logits is trained in the model's dtype, and a centred one is safe in any.
    narrow = {name: share for name, share in narrow.items() if share > TOLERATED_SHARE and rule.scoring != "logits"}
    findings += _damage("bias-narrowed", narrow, "are stored in a 16-bit dtype")
    fragile = [tensor for tensor in figures if tensor.synthetic.bf16_changed_share > TOLERATED_SHARE]
    if fragile:
        now = fmean(tensor.synthetic.bf16_changed_share for tensor in fragile)
        centred = fmean(tensor.synthetic.centred_bf16_changed_share for tensor in fragile)
        remedy = "Make sure that the runtime keeps them in float32."
        if rule.known and centred < now:
            remedy = (
                f"`audit --fix` centres them, which brings that to {centred:.1%}. "
                "Or make sure that the runtime keeps them in float32."
            )
        findings += finding(
            "bias-fragile",
            "warning",
            (tensor.tensor for tensor in fragile),
            f"A runtime that casts these biases to bfloat16 sends {now:.0%} of synthetic tokens to other experts.",
            remedy,
        )
    return findings


def _past_rerouting(values: Floats, dtype: str, rule: SelectionRule) -> float:
    """Estimate the share of tokens that a past cast to `dtype` rerouted.

    The original is unknown, so each value is moved by a uniform draw of up to half a unit in its last place.
    """
    _, exponents = np.frexp(values)
    ulp = np.where(values != 0, np.ldexp(1.0, exponents - 1 - _MANTISSA_BITS[dtype]), 0.0)
    original = values + ulp * np.random.default_rng(SEED).uniform(-0.5, 0.5, len(values))
    return changed_shares(rule, values, original.astype(np.float32))[0]


def _damage(code: str, shares: dict[str, float], state: str) -> list[Finding]:
    worst = max(shares.values(), default=0.0)
    message = f"Selection biases {state}, which reroutes an estimated {worst:.1%} of synthetic tokens at worst."
    remedy = f"Centring cannot bring the lost digits back. {_RESTORE}"
    return finding(code, "error" if worst > TOLERATED_SHARE else "warning", shares, message, remedy)
