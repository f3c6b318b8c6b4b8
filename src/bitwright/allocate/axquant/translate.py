"""Bitwright's plans as AXQuant's, and AXQuant's as Bitwright's."""

import hashlib
import platform
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import get_args

from bitwright.allocate.allocation import check_entries, planned, schemes_of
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
    """`sizes` gives each source tensor's parameters."""
    inventory, measured = target.inventory, plan.evidence == "measured"
    by_source: dict[str, Assignment] = {}
    for entry in plan.tensors:
        weight, (scheme,) = inventory.weights[entry.name], schemes_of(target, entry)
        for name in weight.sources:
            before = by_source[name].predicted_loss if name in by_source else 0
            loss = before + (entry.predicted_loss or 0.0) / len(weight.sources)
            by_source[name] = _assignment(name, weight, sizes[name], scheme, loss, entry.reason)
    entries = list(by_source.values())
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


def from_axquant(plan: AxPlan, target: Format) -> list[PlannedTensor]:
    """What the format cannot quantize stays in float, and says so."""
    family, inventory = target.graph, target.inventory
    assigned = {bare_name(entry.tensor): entry for entry in plan.assignments}
    sources = {bare_name(name) for weight in inventory.weights.values() for name in weight.sources}
    if odd := sorted((assigned.keys() ^ sources) - set(map(bare_name, inventory.left_out)) - {bare_name(family.head)}):
        raise BitwrightError(f"{odd[0]} is in only one of the plan and the model. Name the model that it was made for.")
    entries, spared = [], []
    for weight in inventory.weights.values():
        found = [assigned.get(bare_name(name)) for name in weight.sources]
        schemes = [_scheme(entry) if entry else FLOAT for entry in found]
        reason = f"from an AXQuant plan: {found[0].reason if found[0] else 'not listed'}"
        if set(schemes) != {FLOAT} and (obstacle := target.why_not_quantizable(weight)):
            schemes, reason = [FLOAT], f"kept in float, against the AXQuant plan: {obstacle}"
            spared.append(weight.name)
        entries.append(planned(target, weight, schemes, None, reason))
    if routers := sum(entry.role is Role.ROUTER and entry.scheme != str(FLOAT) for entry in entries):
        target.notices.append(f"The plan quantizes {routers} routers, which changes the experts that tokens reach.")
    if spared:
        target.notices.append(f"{target.name} cannot quantize {len(spared)} tensors of the plan, such as {spared[0]}.")
    return check_entries(target, entries)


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
    named = FLOAT if entry.bits == 16 else MXFP4 if entry.method == "mxfp4" else None
    return named or Scheme(entry.bits, entry.group_size or 0)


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
