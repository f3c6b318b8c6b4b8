"""Routers and selection biases that have lost precision, or easily could."""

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


def check_routers(survey: StoredLayout) -> list[Finding]:
    routing = [w for w in survey.weights.values() if role_of(w.name) in (Role.ROUTER, Role.SELECTION_BIAS)]
    routing = [w for w in routing if "shared_expert_gate" not in w.name]  # it scales, and selects nothing
    coarse = [w.name for w in routing if w.quantized and (w.bits < 8 or w.packing == "fp8" or len(w.shape) < 2)]
    fine = [w.name for w in routing if w.quantized and w.name not in coarse]
    floats = [w for w in routing if w.packing == "float" and role_of(w.name) is Role.ROUTER and len(w.shape) == 2]
    config = survey.checkpoint.config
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
    by_name = {tensor.tensor: tensor for tensor in figures}
    broken = [bias.name for bias in biases if not bias.finite]
    findings = finding("bias-not-finite", "error", broken, "Selection biases hold NaN or infinity.", _RESTORE)
    recast = {
        b.name: _lost(b.values, "BF16", rule) for b in biases if b.finite and by_name[b.name].already_through_bf16
    }
    findings += _damage("bias-already-bf16", recast, "are stored in float32 but have already been through bfloat16")
    narrow = {
        bias.name: _lost(bias.values, bias.info.dtype, rule)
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
        fix = f"`audit --fix` centres them, which brings that to {centred:.1%}. Or make"
        findings += finding(
            "bias-fragile",
            "warning",
            (tensor.tensor for tensor in fragile),
            f"A runtime that casts these biases to bfloat16 sends {now:.0%} of synthetic tokens to other experts.",
            f"{fix if rule.known and centred < now else 'Make'} sure that the runtime keeps them in float32.",
        )
    return findings


def _lost(values: Floats, dtype: str, rule: SelectionRule) -> float:
    """The rerouting that a past cast caused, estimated against values drawn from those that round to the same."""
    step = np.ldexp(1.0, np.frexp(values)[1] - 1 - _MANTISSA_BITS[dtype]) * (values != 0)
    original = values + step * np.random.default_rng(SEED).uniform(-0.5, 0.5, len(values))
    return changed_shares(rule, values, original.astype(np.float32))[0]


def _damage(code: str, shares: dict[str, float], state: str) -> list[Finding]:
    worst = max(shares.values(), default=0.0)
    message = f"Selection biases {state}, which reroutes an estimated {worst:.1%} of synthetic tokens at worst."
    remedy = f"Centring cannot bring the lost digits back. {_RESTORE}"
    return finding(code, "error" if worst > TOLERATED_SHARE else "warning", shares, message, remedy)
