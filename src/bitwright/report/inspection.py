"""Show the summary of a checkpoint, plan, config or manifest in the terminal."""

from bitwright.inspecting.summary import Inspection
from bitwright.report.terminal import show, show_table
from bitwright.sizes import format_size


def show_inspection(result: Inspection) -> None:
    """Print the totals, a row for each role, the totals that were recomputed, and any problems."""
    show(f"{result.name}: {result.kind}{f', {result.family}' if result.family else ''}")
    figures = [
        f"{result.parameters:,} parameters" if result.parameters else "",
        f"{result.bytes:,} bytes ({format_size(result.bytes)})" if result.bytes else "",
        f"{result.bpw:.4f} bits per weight" if result.bpw else "",
    ]
    for parts in (figures, [f"{name.replace('_', ' ')}: {count:,}" for name, count in result.counts.items()]):
        if any(parts):
            show("; ".join(filter(None, parts)))
    show()
    rows = [
        (
            role.role,
            f"{role.tensors:,}",
            f"{role.parameters:,}" if role.parameters else "",
            format_size(role.bytes) if role.bytes else "",
            f"{role.bpw:.2f}" if role.bpw else "",
            ", ".join(f"{scheme} x {count}" for scheme, count in role.schemes.items()),
        )
        for role in result.roles
    ]
    if rows:
        show_table(("Role", "Tensors", "Parameters", "Size", "bpw", "Schemes"), rows, left=(0, 5))
    if result.totals:
        totals = [
            (t.name, _number(t.stated), _number(t.recomputed), "yes" if t.agrees else "NO") for t in result.totals
        ]
        show_table(("Total", "Stated", "Recomputed", "Agrees"), totals)
    for line in (*(f"Problem: {problem}" for problem in result.problems), *(f"Note: {note}" for note in result.notes)):
        show(line)


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:.8g}"
