"""A plan, folded by role and layer."""

import math
from collections import defaultdict
from collections.abc import Sequence

from bitwright.allocate.plan import Plan, PlannedTensor
from bitwright.families.roles import QUANTIZABLE
from bitwright.report.terminal import fold_numbers, show, show_table
from bitwright.sizes import format_size


def show_plan(plan: Plan) -> None:
    kinds: dict[tuple[str, str], list[PlannedTensor]] = defaultdict(list)
    for tensor in plan.tensors:
        part = tensor.name.removesuffix(".weight").rpartition(".")[2]
        kinds[tensor.role, part if tensor.role in QUANTIZABLE and tensor.layer is not None else ""].append(tensor)
    rows = [(f"{role} {part}".strip(), *_columns(tensors, plan)) for (role, part), tensors in sorted(kinds.items())]
    show_table(("Role", "Size", "bpw", "Loss", "Scheme: layers"), rows, left=(0, 4))
    budget = f" of {format_size(plan.budget_bytes)} allowed" if plan.budget_bytes else ""
    show(f"{plan.source.name} as {plan.format}: {format_size(plan.bytes)}{budget}, {plan.bpw:.3f} bpw.")
    if plan.calibration:
        text = plan.calibration.name or "text that the model wrote"
        show(f"Losses were measured on {plan.calibration.tokens:,} tokens of {text}.")
    else:
        show("Losses are priors by role: nothing was measured on this model.")
    if plan.left_out:
        show(f"Source tensors left out: {len(plan.left_out)}. The plan gives the reasons.")


def _columns(tensors: Sequence[PlannedTensor], plan: Plan) -> tuple[str, ...]:
    layers: dict[str, list[int]] = defaultdict(list)
    for tensor in tensors:
        layers[tensor.scheme] += [] if tensor.layer is None else [tensor.layer]
    schemes = "\n".join(f"{s}: {fold_numbers(found)}" if found else s for s, found in sorted(layers.items()))
    nbytes, loss = sum(t.bytes for t in tensors), sum(t.predicted_loss or 0.0 for t in tensors)
    share = f"{loss / plan.predicted_loss:.1%}" if plan.predicted_loss and loss else ""
    return format_size(nbytes), f"{8 * nbytes / sum(math.prod(t.shape) for t in tensors):.2f}", share, schemes
