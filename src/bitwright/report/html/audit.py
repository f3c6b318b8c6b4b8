"""Build the page of `audit --html`."""

from collections.abc import Sequence

from bitwright.auditing.results import Audit, CheckpointAudit, Finding
from bitwright.inspecting.summary import Item
from bitwright.report.audit import BIAS_HEADINGS, bias_row, gate_line, simulation_line
from bitwright.report.html.charts import Series, chart
from bitwright.report.html.maps import bits_map
from bitwright.report.html.page import Section, Table, render_page
from bitwright.sizes import format_size
from bitwright.store.privacy import without_locations

_NAMES = 20


def audit_page(audit: Audit, items: Sequence[Item]) -> str:
    """Return the HTML of an audit. `items` are the checkpoint's tensors, for the map of bits."""
    figures = {
        "Result": "Passed" if audit.passed else "Failed",
        "Findings": str(len(audit.findings)),
        "Errors": str(sum(finding.severity == "error" for finding in audit.findings)),
        "Read": format_size(audit.bytes_read),
    }
    findings = Table(("Severity", "Finding", "In", "Remedy"), [_finding(f) for f in audit.findings], left=range(4))
    sections = [
        Section("Deployment gate", gate_line(audit.deployment_gate)) if audit.deployment_gate else None,
        Section("Findings", "", [findings]) if audit.findings else Section("Findings", "There are none."),
        _precision(audit.checkpoint_audit),
        Section("Where the bits are", "From the headers.", [bits_map("Bits per weight", items)]),
    ]
    pinned = f", at revision {audit.revision}" if audit.revision else ""
    name = without_locations(audit.model) or "a model"
    return render_page(f"Audit of {name}", f"A model of type {audit.model_type}{pinned}.", figures, sections)


def _finding(finding: Finding) -> tuple[str, ...]:
    more = [f"and {len(finding.tensors) - _NAMES:,} more"] if len(finding.tensors) > _NAMES else []
    return (
        finding.severity,
        f"{finding.code}: {finding.message}",
        "\n".join(finding.tensors[:_NAMES] + more),
        finding.remedy,
    )


def _precision(precision: CheckpointAudit) -> Section:
    if not precision.simulation:
        return Section("Selection biases", "It has none.")
    placed = [(tensor.layer, tensor.synthetic) for tensor in precision.tensors if tensor.layer is not None]
    casts = {"bfloat16": "bf16", "float16": "fp16", "bfloat16, if centred": "centred_bf16"}
    series = [
        Series(name, [(layer, 100 * getattr(shares, f"{cast}_changed_share")) for layer, shares in placed], dots=True)
        for name, cast in casts.items()
    ]
    panels = [
        chart("Tokens that a cast reroutes, simulated", "Layer", "Rerouted, %", series),
        Table(BIAS_HEADINGS, [bias_row(tensor) for tensor in precision.tensors]),
    ]
    return Section("Selection biases", simulation_line(precision.simulation), panels)
