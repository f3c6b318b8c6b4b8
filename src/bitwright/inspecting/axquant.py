"""Inspect an AXQuant plan."""

from collections import Counter
from collections.abc import Callable, Sequence

from bitwright.allocate.axquant.rules import average_bits, distribution, floor
from bitwright.allocate.axquant.schema import Assignment, AxPlan, Share
from bitwright.inspecting.summary import Inspection, Item, Total, problem, summarize, total
from bitwright.model.graph.roles import role_of

_SLACK = 1e-6


def inspect_axquant(plan: AxPlan) -> Inspection:
    """Summarize a plan, recompute the totals that it states, and check it against AXQuant's rules."""
    entries = plan.assignments
    result = summarize(
        plan.schema_version,
        plan.source_model.model_id,
        plan.architecture_profile.config_model_type,
        map(_item, entries),
    )
    nominal, effective = average_bits(entries)
    mtp_entries = [entry for entry in entries if entry.role.startswith("mtp")]
    result.totals = [
        *total("effective_bpw", plan.effective_bpw, effective, _SLACK),
        *total("nominal_bpw", plan.nominal_bpw, nominal, _SLACK),
        *_shares("weight_distribution", plan.weight_distribution, entries),
        *_shares("mtp_distribution", plan.mtp_distribution, mtp_entries),
    ]
    result.problems = _plan_problems(plan, effective) + _entry_problems(plan)
    result.notes = _notes(plan)
    return result


def _item(entry: Assignment) -> Item:
    scheme = f"{entry.bits}-bit/{entry.group_size}" if entry.bits < 16 else "BF16"
    return Item(entry.role, scheme, entry.parameters, entry.parameters * entry.storage_bpw / 8)


def _shares(name: str, stated: dict[str, Share], entries: Sequence[Assignment]) -> list[Total]:
    """Set each share of a stated distribution beside the one that the entries give."""
    recomputed = distribution(entries)
    nothing = Share(parameters=0, fraction=0)
    totals = []
    for label in sorted(stated.keys() | recomputed.keys()):
        in_plan = stated.get(label, nothing)
        found = recomputed.get(label, nothing)
        totals += total(f"{name} {label} parameters", in_plan.parameters, found.parameters)
        totals += total(f"{name} {label} fraction", in_plan.fraction, found.fraction, 1e-9)
    return totals


def _plan_problems(plan: AxPlan, effective: float) -> list[str]:
    problems = []
    if not effective:
        problems.append("It assigns no parameters.")
    if effective > plan.target_bpw + _SLACK:
        problems.append("Its effective bits exceed its target_bpw.")
    if abs(plan.target_bpw - plan.constraints.effective_bpw_limit) > 1e-9:
        problems.append("target_bpw is not constraints.effective_bpw_limit.")
    if plan.hardware.runtime != plan.primary_runtime:
        problems.append("hardware.runtime is not primary_runtime.")
    if any(listed != sorted(set(listed)) for listed in (plan.candidate_bits, plan.candidate_group_sizes)):
        problems.append("The candidate lists must ascend, without repeats.")
    if not any(plan.objective.values()):
        problems.append("The objective's weights are all zero.")
    profile = plan.architecture_profile
    if profile.support_tier != "inspect-only" and profile.support_level != "supported":
        problems.append("Its support_tier needs the support_level `supported`.")
    cache = plan.kv_cache
    if cache is not None and any(
        layer.layer_index != index or layer.bits < cache.min_bits for index, layer in enumerate(cache.layers)
    ):
        problems.append("kv_cache must list its layers in order, none below min_bits.")
    return problems


def _entry_problems(plan: AxPlan) -> list[str]:
    hardware = plan.hardware
    listings = Counter(entry.tensor for entry in plan.assignments)
    groups = plan.candidate_group_sizes or hardware.supported_group_sizes

    def is_misnamed(entry: Assignment) -> bool:
        return listings[entry.tensor] > 1 or not entry.tensor.strip()

    def is_below_floor(entry: Assignment) -> bool:
        return entry.bits < floor(entry.role, plan.mtp, plan.constraints.lm_head_min_bits)

    def is_unsupported(entry: Assignment) -> bool:
        return (
            entry.bits not in hardware.supported_bits
            or entry.group_size not in (None, *hardware.supported_group_sizes)
            or entry.method not in hardware.supported_methods
        )

    def is_no_candidate(entry: Assignment) -> bool:
        return entry.bits < 16 and (entry.bits not in plan.candidate_bits or entry.group_size not in groups)

    def is_partly_float(entry: Assignment) -> bool:
        signs_of_float = (entry.bits == 16, entry.method == "bf16", entry.group_size is None)
        return any(signs_of_float) and not all(signs_of_float)

    def misuses_mxfp4(entry: Assignment) -> bool:
        allowed = plan.schema_version.endswith("2") and entry.bits == 4 and entry.group_size == 32
        return entry.method == "mxfp4" and not allowed

    def check(rule: str, breaks: Callable[[Assignment], bool]) -> list[str]:
        return problem(rule, (entry.tensor for entry in plan.assignments if breaks(entry)))

    return [
        *check("A tensor is unnamed or listed twice", is_misnamed),
        *check("Below its role's floor", is_below_floor),
        *check("The hardware does not support its bits, group or method", is_unsupported),
        *check("Its bits or group are not among the candidates", is_no_candidate),
        *check("16 bits, the method bf16 and a null group must go together", is_partly_float),
        *check("mxfp4 needs a v2 plan, 4 bits and group 32", misuses_mxfp4),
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
