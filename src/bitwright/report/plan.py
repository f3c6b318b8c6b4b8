"""Show a plan in the terminal, with its tensors grouped by role."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from bitwright.allocate.plan import Plan, PlannedTensor
from bitwright.model.graph.roles import QUANTIZABLE
from bitwright.report.statements import evidence_of, gains_of, memory_of
from bitwright.report.terminal import show, show_table
from bitwright.report.text import fold_numbers
from bitwright.sizes import format_size


def plan_table(plan: Plan) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """Return the headings of a plan's table, and a row for each role and projection."""
    kinds: dict[tuple[str, str], list[PlannedTensor]] = defaultdict(list)
    for tensor in plan.tensors:
        part = tensor.name.removesuffix(".weight").rpartition(".")[2]
        kinds[tensor.role, part if tensor.role in QUANTIZABLE and tensor.layer is not None else ""].append(tensor)
    rows = [(f"{role} {part}".strip(), *_columns(tensors, plan)) for (role, part), tensors in sorted(kinds.items())]
    loss = "Guessed loss" if plan.evidence == "priors" else "Predicted loss"
    return ("Role", "Size", "bpw", loss, "Scheme: layers"), rows


def show_plan(plan: Plan) -> None:
    """Print a plan's table, then the totals and what they rest on."""
    if plan.rungs:
        _show_rungs(plan)
    else:
        show_table(*plan_table(plan), left=(0, 4))
        budget = f" of {format_size(plan.budget_bytes)} allowed" if plan.budget_bytes else ""
        show(f"{plan.source.name} as {plan.format}: {format_size(plan.bytes)}{budget}, {plan.bpw:.3f} bpw.")
    if evidence := evidence_of(plan):
        show(evidence)
    if gains := gains_of(plan):
        show(gains)
    if plan.left_out:
        show(f"Source tensors left out: {len(plan.left_out)}. The plan gives the reasons.")
    if plan.memory:
        show(memory_of(plan))
        if plan.memory.command:
            show(f"To run it so, in the output folder: {plan.memory.command}")
    if needs := plan.estimate:
        show(
            f"Estimate for standard effort on {needs.tokens:,} tokens: {format_size(needs.disk_bytes)} of disk beside "
            f"the {format_size(needs.source_bytes)} source, {format_size(needs.memory_bytes)} of memory, and "
            f"{timedelta(seconds=needs.seconds)} on this {needs.device}."
        )


def _show_rungs(plan: Plan) -> None:
    loss = "Guessed loss" if plan.evidence == "priors" else "Predicted loss"
    rows = [
        (
            rung.name,
            format_size(rung.bytes),
            f"{rung.bpw:.2f}",
            f"{rung.predicted_loss or 0:.2g}",
            format_size(rung.memory_bytes),
        )
        for rung in plan.rungs
    ]
    show_table(("Name", "Size", "bpw", loss, "Memory needed"), rows)
    total = format_size(sum(rung.bytes for rung in plan.rungs))
    show(f"{plan.source.name} as a ladder of {len(plan.rungs)} sizes in {plan.format}: {total} in all.")


def _columns(tensors: Sequence[PlannedTensor], plan: Plan) -> tuple[str, ...]:
    """Return the size, bits per weight, share of the loss and schemes of one row's tensors."""
    nbytes = sum(tensor.bytes for tensor in tensors)
    parameters = sum(math.prod(tensor.shape) for tensor in tensors)
    loss = sum(tensor.predicted_loss or 0.0 for tensor in tensors)
    share = f"{loss / plan.predicted_loss:.1%}" if plan.predicted_loss and loss else ""
    return format_size(nbytes), f"{8 * nbytes / parameters:.2f}", share, _layers_by_scheme(tensors)


def _layers_by_scheme(tensors: Sequence[PlannedTensor]) -> str:
    """Return a line for each scheme, such as `4/64: 0-2,5`."""
    layers: dict[str, list[int]] = {}
    for tensor in tensors:
        label = tensor.scheme
        if "," in label:
            widths = sorted({scheme.partition("/")[0] for scheme in label.split(",")})
            label = f"{', '.join(widths)} by expert"
        numbers = layers.setdefault(label, [])
        if tensor.layer is not None:
            numbers.append(tensor.layer)
    lines = [f"{label}: {fold_numbers(numbers)}" if numbers else label for label, numbers in sorted(layers.items())]
    return "\n".join(lines)
