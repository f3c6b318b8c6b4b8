"""An AXQuant plan."""

from collections import Counter
from collections.abc import Callable, Sequence

from bitwright.formats.axquant.rules import average_bits, distribution, floor
from bitwright.formats.axquant.schema import Assignment, AxPlan, Share
from bitwright.inspecting.summary import Inspection, Item, Total, problem, summarize, total
from bitwright.model.graph.roles import role_of

_SLACK = 1e-6


def inspect_axquant(plan: AxPlan) -> Inspection:
    entries = plan.assignments
    result = summarize(
        plan.schema_version,
        plan.source_model.model_id,
        plan.architecture_profile.config_model_type,
        map(_item, entries),
    )
    nominal, effective = average_bits(entries)
    result.totals = [
        *total("effective_bpw", plan.effective_bpw, effective, _SLACK),
        *total("nominal_bpw", plan.nominal_bpw, nominal, _SLACK),
        *_shares("weight_distribution", plan.weight_distribution, entries),
        *_shares("mtp_distribution", plan.mtp_distribution, [e for e in entries if e.role.startswith("mtp")]),
    ]
    result.problems = _plan_problems(plan, effective) + _entry_problems(plan)
    result.notes = _notes(plan)
    return result


def _item(entry: Assignment) -> Item:
    scheme = f"{entry.bits}-bit/{entry.group_size}" if entry.bits < 16 else "BF16"
    return Item(entry.role, scheme, entry.parameters, entry.parameters * entry.storage_bpw / 8)


def _shares(name: str, stated: dict[str, Share], entries: Sequence[Assignment]) -> list[Total]:
    found, nothing, totals = distribution(entries), Share(parameters=0, fraction=0), []
    for label in sorted(stated.keys() | found.keys()):
        theirs, ours = stated.get(label, nothing), found.get(label, nothing)
        totals += total(f"{name} {label} parameters", theirs.parameters, ours.parameters)
        totals += total(f"{name} {label} fraction", theirs.fraction, ours.fraction, 1e-9)
    return totals


def _plan_problems(plan: AxPlan, effective: float) -> list[str]:
    profile, kv = plan.architecture_profile, plan.kv_cache
    rules = {
        "It assigns no parameters.": not effective,
        "Its effective bits exceed its target_bpw.": effective > plan.target_bpw + _SLACK,
        "target_bpw is not constraints.effective_bpw_limit.": abs(
            plan.target_bpw - plan.constraints.effective_bpw_limit
        )
        > 1e-9,
        "hardware.runtime is not primary_runtime.": plan.hardware.runtime != plan.primary_runtime,
        "The candidate lists must ascend, without repeats.": any(
            listed != sorted(set(listed)) for listed in (plan.candidate_bits, plan.candidate_group_sizes)
        ),
        "The objective's weights are all zero.": not any(plan.objective.values()),
        "Its support_tier needs the support_level `supported`.": (
            profile.support_tier != "inspect-only" and profile.support_level != "supported"
        ),
        "kv_cache must list its layers in order, none below min_bits.": kv is not None
        and any(layer.layer_index != i or layer.bits < kv.min_bits for i, layer in enumerate(kv.layers)),
    }
    return [rule for rule, broken in rules.items() if broken]


def _entry_problems(plan: AxPlan) -> list[str]:
    hardware, names = plan.hardware, Counter(entry.tensor for entry in plan.assignments)
    groups = plan.candidate_group_sizes or hardware.supported_group_sizes
    rules: dict[str, Callable[[Assignment], bool]] = {
        "A tensor is unnamed or listed twice": lambda e: names[e.tensor] > 1 or not e.tensor.strip(),
        "Below its role's floor": lambda e: e.bits < floor(e.role, plan.mtp, plan.constraints.lm_head_min_bits),
        "The hardware does not support its bits, group or method": lambda e: (
            e.bits not in hardware.supported_bits
            or e.group_size not in (None, *hardware.supported_group_sizes)
            or e.method not in hardware.supported_methods
        ),
        "Its bits or group are not among the candidates": lambda e: (
            e.bits < 16 and (e.bits not in plan.candidate_bits or e.group_size not in groups)
        ),
        "16 bits, the method bf16 and a null group must go together": lambda e: (
            len({e.bits == 16, e.method == "bf16", e.group_size is None}) > 1
        ),
        "mxfp4 needs a v2 plan, 4 bits and group 32": lambda e: (
            e.method == "mxfp4" and (plan.schema_version[-1], e.bits, e.group_size) != ("2", 4, 32)
        ),
    }
    return [
        line
        for rule, breaks in rules.items()
        for line in problem(rule, (e.tensor for e in plan.assignments if breaks(e)))
    ]


def _notes(plan: AxPlan) -> list[str]:
    notes = []
    if plan.evidence_kind == "architecture_prior":
        notes.append(
            "This plan rests on architecture priors: no weight or activation was measured. Where like tensors got "
            "different bits, the cause is tie-breaking, not sensitivity."
        )
    elif plan.calibration is None:
        notes.append(f"The plan calls its evidence {plan.evidence_kind}, but records no calibration.")
    if routers := sum(entry.bits < 16 and role_of(entry.tensor) == "router" for entry in plan.assignments):
        notes.append(f"It quantizes {routers} routers, which changes the experts that tokens reach.")
    if any(entry.method == "mxfp4" for entry in plan.assignments):
        notes.append("mxfp4 tensors are counted at 5 bits, as AXQuant counts them; they occupy 4.25.")
    return notes
