"""Translation of Bitwright's plans to AXQuant's, and back."""

import hashlib
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from bitwright.allocate.allocation import planned, schemes_of
from bitwright.allocate.axquant import schema
from bitwright.allocate.axquant.rules import average_bits, axquant_role, distribution, target_class
from bitwright.allocate.axquant.schema import Assignment, AxPlan
from bitwright.allocate.plan import CalibrationRecord, Plan, PlannedTensor
from bitwright.codecs.scheme import FLOAT, MXFP4, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.model.graph.roles import Role
from bitwright.model.weights.binding import bare_name
from bitwright.model.weights.weight import Weight

_ONLY_KL = (
    "output_kl is Bitwright's {} of the KL per token that a tensor adds. No other metric was measured: each is "
    "absent, and has weight 0."
)


def to_axquant(plan: Plan, target: Format, sizes: dict[str, int]) -> AxPlan:
    """Return a plan as `axquant.plan.v1`. `sizes` gives the number of parameters of each source tensor."""
    inventory = target.inventory
    measured = plan.evidence == "measured"
    entries = _assignments(plan, target, sizes)
    nominal, effective = average_bits(entries)
    limit = min(16.0, max(effective, 8 * (plan.budget_bytes or 0) / plan.source.parameters))
    groups = sorted({entry.group_size for entry in entries if entry.group_size}) or [target.default_group]
    runtime: schema.Runtime = "mlx-vlm" if inventory.has_towers else "mlx-lm"
    return AxPlan(
        schema_version="axquant.plan.v1",
        source_model=schema.SourceModel(
            model_id=plan.source.name,
            revision=plan.source.revision,
            architecture=next(iter(inventory.config.get("architectures") or ()), None),
        ),
        architecture_profile=schema.ArchitectureProfile(
            config_model_type=plan.source.model_type,
            dense=not inventory.experts,
            text_layer_count=inventory.layers,
            mtp_declared=any(entry.role.startswith("mtp") for entry in entries),
            vision_present=any(entry.role == "vision" for entry in entries),
            audio_present=any(entry.role == "audio" for entry in entries),
        ),
        profile="general",
        target_bpw=limit,
        nominal_bpw=nominal,
        effective_bpw=effective,
        target_class=target_class(limit),
        target_mode="quality",
        candidate_bits=sorted({16, *(entry.bits for entry in entries)}),
        candidate_group_sizes=groups,
        group_size=target.default_group if target.default_group in groups else groups[0],
        objective={metric: float(metric == "output_kl") for metric in get_args(schema.AxMetric)},
        hardware=schema.Hardware(runtime=runtime, supported_methods=["affine", "bf16"]),
        primary_runtime=runtime,
        mtp=schema.MtpPolicy(),
        constraints=schema.Constraints(effective_bpw_limit=limit),
        software_versions=schema.SoftwareVersions(
            axquant=f"none (bitwright {plan.software['bitwright']})",
            python=platform.python_version(),
            safetensors=version("safetensors"),
            pydantic=version("pydantic"),
        ),
        analysis_sha256=hashlib.sha256(plan.model_dump_json(include={"tensors"}).encode()).hexdigest(),
        evidence_kind="measured_development" if measured else "architecture_prior",
        calibration=_calibration(plan.calibration) if plan.calibration else None,
        weight_distribution=distribution(entries),
        mtp_distribution=distribution([entry for entry in entries if entry.role.startswith("mtp")]),
        kv_cache=plan.kv_cache,
        random_seed=plan.seed,
        created_at=datetime.now(UTC).isoformat(),
        warnings=[_ONLY_KL.format("prediction, from measured Hessians," if measured else "prior, by role alone,")],
        assignments=entries,
    )


def from_axquant(plan: AxPlan, target: Format) -> tuple[list[PlannedTensor], list[str]]:
    """Return an AXQuant plan's entries, not yet checked, and notices. What cannot be quantized stays in float."""
    inventory = target.inventory
    assigned = {bare_name(entry.tensor): entry for entry in plan.assignments}
    sources = {bare_name(name) for weight in inventory.weights.values() for name in weight.sources}
    optional = {bare_name(name) for name in (*inventory.left_out, target.graph.head)}
    unmatched = (assigned.keys() ^ sources) - optional
    if unmatched:
        raise BitwrightError(
            f"{min(unmatched)} is in only one of the plan and the model. Name the model that it was made for."
        )

    entries = []
    kept_in_float = []
    for weight in inventory.weights.values():
        assignments = [assigned.get(bare_name(name)) for name in weight.sources]
        schemes = [_scheme(assignment) if assignment else FLOAT for assignment in assignments]
        reason = f"from an AXQuant plan: {assignments[0].reason if assignments[0] else 'not listed'}"
        why_float = target.why_not_quantizable(weight)
        if why_float and set(schemes) != {FLOAT}:
            schemes = [FLOAT]
            reason = f"kept in float, against the AXQuant plan: {why_float}"
            kept_in_float.append(weight.name)
        entries.append(planned(target, weight, schemes, None, reason))

    notices = []
    routers = sum(entry.role is Role.ROUTER and entry.scheme != str(FLOAT) for entry in entries)
    if routers:
        notices.append(f"The plan quantizes {routers} routers, which changes the experts that tokens reach.")
    if kept_in_float:
        notices.append(
            f"{target.name} cannot quantize {len(kept_in_float)} tensors of the plan, such as {kept_in_float[0]}."
        )
    return entries, notices


def _assignments(plan: Plan, target: Format, sizes: dict[str, int]) -> list[Assignment]:
    """Return an assignment for each source tensor.

    A weight's loss is shared evenly among its source tensors, and a tensor that holds several weights adds theirs up.
    """
    by_source: dict[str, Assignment] = {}
    for entry in plan.tensors:
        weight = target.inventory.weights[entry.name]
        (scheme,) = schemes_of(target, entry)
        for name in weight.sources:
            earlier_loss = by_source[name].predicted_loss if name in by_source else 0
            loss = earlier_loss + (entry.predicted_loss or 0.0) / len(weight.sources)
            by_source[name] = _assignment(name, weight, sizes[name], scheme, loss, entry.reason)
    return list(by_source.values())


def _calibration(record: CalibrationRecord) -> schema.AxCalibration:
    return schema.AxCalibration(
        dataset_id=", ".join(Path(name).name for name in record.arguments) or "text written by the model",
        dataset_sha256=record.sha256,
        samples=record.tokens // record.length,
        domains=["general"],
        sequence_length=record.length,
        backend="bitwright",
        reference="source model in float32",
    )


def _scheme(entry: Assignment) -> Scheme:
    if entry.bits == 16:
        return FLOAT
    if entry.method == "mxfp4":
        return MXFP4
    return Scheme(entry.bits, entry.group_size or 0)


def _assignment(name: str, weight: Weight, parameters: int, scheme: Scheme, loss: float, reason: str) -> Assignment:
    kept = scheme == FLOAT
    return Assignment(
        tensor=name,
        module_path=name.removesuffix(".weight"),
        role=axquant_role(weight.role),
        parameters=parameters,
        bits=16 if kept else scheme.bits,
        group_size=None if kept else scheme.group,
        method="bf16" if kept else "affine",
        predicted_loss=loss,
        metrics={"output_kl": loss},
        reason=reason,
        scale_strategy="none" if kept else "group-affine",
    )
