"""An audit: routing precision, findings, and the gate's decision."""

from bitwright.auditing.results import Audit, CheckpointAudit, Finding
from bitwright.report.terminal import show, show_table
from bitwright.sizes import format_size

_ROWS = 8
_NAMES = 4


def show_audit(audit: Audit) -> None:
    pinned = f" at {audit.revision}" if audit.revision else ""
    show(f"{audit.model}{pinned} ({audit.model_type}): read {format_size(audit.bytes_read)}.\n")
    _show_precision(audit.checkpoint_audit)
    if audit.repair and audit.repair.before:
        show(
            f"Centred {len(audit.repair.shifts)} biases of {audit.repair.source}. Before that, bfloat16 rerouted "
            f"{audit.repair.before.bf16_changed_share:.1%} of tokens. The figures here are those of the new folder.\n"
        )
    for finding in audit.findings:
        _show_finding(finding)
    errors = sum(finding.severity == "error" for finding in audit.findings)
    show(f"Findings: {len(audit.findings)}, of which errors: {errors}." if audit.findings else "No findings.")
    if gate := audit.deployment_gate:
        missing = f" Not recorded: {', '.join(gate.missing)}." if gate.missing else ""
        show(f"Gate: {gate.decision} ({gate.reason}).{missing}")


def _show_precision(precision: CheckpointAudit) -> None:
    mean, simulation = precision.aggregate.synthetic, precision.simulation
    if not mean or not simulation:
        show("It has no selection biases.\n")
        return
    worst = sorted(precision.tensors, key=lambda tensor: -tensor.synthetic.bf16_changed_share)[:_ROWS]
    show(f"Selection biases: {len(precision.tensors)}. The {len(worst)} that a cast would harm most:\n")
    rows = [
        (
            f"{tensor.layer}{' (MTP)' if tensor.mtp else ''}",
            tensor.dtype,
            f"{tensor.min:.4g} to {tensor.max:.4g}",
            f"{tensor.fp32_distinct} / {tensor.bf16_distinct} / {tensor.fp16_distinct}",
            *(f"{share:.1%}" for _, share in tensor.synthetic),
        )
        for tensor in worst
    ]
    rows.append(("Mean of all", "", "", "", *(f"{share:.1%}" for _, share in mean)))
    headings = (
        "Layer",
        "Stored",
        "Range",
        "Distinct in\nf32 / bf16 / f16",
        "Rerouted\nby bf16",
        "by f16",
        "by bf16\nif centred",
    )
    show_table(headings, rows)
    show(f"Rerouting is simulated on {simulation.tokens:,} tokens of synthetic logits: {simulation.rule}.\n")


def _show_finding(finding: Finding) -> None:
    more = f" and {len(finding.tensors) - _NAMES:,} more" if len(finding.tensors) > _NAMES else ""
    show(f"{finding.severity.upper()} {finding.code}: {finding.message}")
    show(f"  In: {', '.join(finding.tensors[:_NAMES])}{more}")
    show(f"  Remedy: {finding.remedy}\n")
