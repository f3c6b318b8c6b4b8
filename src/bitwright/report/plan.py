"""A plan, folded by role and layer."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import timedelta

from bitwright.allocate.plan import Plan, PlannedTensor
from bitwright.model.graph.roles import QUANTIZABLE
from bitwright.report.statements import evidence_of, memory_of
from bitwright.report.terminal import show, show_table
from bitwright.report.text import fold_numbers
from bitwright.sizes import format_size


def show_plan(plan: Plan) -> None:
    kinds: dict[tuple[str, str], list[PlannedTensor]] = defaultdict(list)
    for tensor in plan.tensors:
        part = tensor.name.removesuffix(".weight").rpartition(".")[2]
        kinds[tensor.role, part if tensor.role in QUANTIZABLE and tensor.layer is not None else ""].append(tensor)
    rows = [(f"{role} {part}".strip(), *_columns(tensors, plan)) for (role, part), tensors in sorted(kinds.items())]
    loss = "Guessed loss" if plan.evidence == "priors" else "Predicted loss"
    show_table(("Role", "Size", "bpw", loss, "Scheme: layers"), rows, left=(0, 4))
    budget = f" of {format_size(plan.budget_bytes)} allowed" if plan.budget_bytes else ""
    show(f"{plan.source.name} as {plan.format}: {format_size(plan.bytes)}{budget}, {plan.bpw:.3f} bpw.")
    if evidence := evidence_of(plan):
        show(evidence)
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


def _columns(tensors: Sequence[PlannedTensor], plan: Plan) -> tuple[str, ...]:
    layers: dict[str, list[int]] = defaultdict(list)
    for tensor in tensors:
        widths = sorted({scheme.partition("/")[0] for scheme in tensor.scheme.split(",")})
        layers[f"{', '.join(widths)} by expert" if "," in tensor.scheme else tensor.scheme] += (
            [] if tensor.layer is None else [tensor.layer]
        )
    schemes = "\n".join(f"{s}: {fold_numbers(found)}" if found else s for s, found in sorted(layers.items()))
    nbytes, loss = sum(t.bytes for t in tensors), sum(t.predicted_loss or 0.0 for t in tensors)
    share = f"{loss / plan.predicted_loss:.1%}" if plan.predicted_loss and loss else ""
    return format_size(nbytes), f"{8 * nbytes / sum(math.prod(t.shape) for t in tensors):.2f}", share, schemes
