"""Show an audit in the terminal: its routing precision, its findings and the gate's decision."""

from bitwright.auditing.results import Audit, BiasAudit, CheckpointAudit, Finding, Gate, Simulation
from bitwright.report.terminal import show, show_table
from bitwright.sizes import format_size

BIAS_HEADINGS = (
    "Layer",
    "Stored",
    "Range",
    "Distinct in\nf32 / bf16 / f16",
    "Rerouted\nby bf16",
    "by f16",
    "by bf16\nif centred",
)

_ROWS = 8
_NAMES = 4


def show_audit(audit: Audit) -> None:
    """Print the whole audit."""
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
    if audit.deployment_gate:
        show(gate_line(audit.deployment_gate))


def _show_precision(precision: CheckpointAudit) -> None:
    mean = precision.aggregate.synthetic
    simulation = precision.simulation
    if not mean or not simulation:
        show("It has no selection biases.\n")
        return
    worst = sorted(precision.tensors, key=lambda tensor: -tensor.synthetic.bf16_changed_share)[:_ROWS]
    show(f"Selection biases: {len(precision.tensors)}. The {len(worst)} that a cast would harm most:\n")
    means = "Mean of all", "", "", "", *(f"{share:.1%}" for _, share in mean)
    show_table(BIAS_HEADINGS, [*map(bias_row, worst), means])
    show(f"{simulation_line(simulation)}\n")


def bias_row(tensor: BiasAudit) -> tuple[str, ...]:
    """Return one bias's cells under `BIAS_HEADINGS`."""
    return (
        f"{tensor.layer}{' (MTP)' if tensor.mtp else ''}",
        tensor.dtype,
        f"{tensor.min:.4g} to {tensor.max:.4g}",
        f"{tensor.fp32_distinct} / {tensor.bf16_distinct} / {tensor.fp16_distinct}",
        *(f"{share:.1%}" for _, share in tensor.synthetic),
    )


def simulation_line(simulation: Simulation) -> str:
    """Return the sentence that says how rerouting was simulated."""
    return f"Rerouting is simulated on {simulation.tokens:,} tokens of synthetic logits: {simulation.rule}."


def gate_line(gate: Gate) -> str:
    """Return the gate's decision as a sentence, with any evidence that was missing."""
    missing = f" Not recorded: {', '.join(gate.missing)}." if gate.missing else ""
    return f"Gate: {gate.decision} ({gate.reason}).{missing}"


def _show_finding(finding: Finding) -> None:
    more = f" and {len(finding.tensors) - _NAMES:,} more" if len(finding.tensors) > _NAMES else ""
    show(f"{finding.severity.upper()} {finding.code}: {finding.message}")
    show(f"  In: {', '.join(finding.tensors[:_NAMES])}{more}")
    show(f"  Remedy: {finding.remedy}\n")
