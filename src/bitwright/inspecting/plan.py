"""Inspect one of Bitwright's own plans."""

import math

from bitwright.allocate.plan import Plan
from bitwright.inspecting.summary import Inspection, Item, summarize, total


def inspect_plan(plan: Plan) -> Inspection:
    """Summarize a plan's tensors by role, check its totals, and say where its losses come from."""
    items = (Item(tensor.role, tensor.scheme, math.prod(tensor.shape), tensor.bytes) for tensor in plan.tensors)
    result = summarize(f"Bitwright plan for {plan.format}", plan.source.name, plan.source.model_type, items)
    nbytes = result.bytes or 0
    result.totals = total("bytes", plan.bytes, nbytes)
    result.totals += total("bpw", plan.bpw, 8 * nbytes / plan.source.parameters, 1e-9)
    if plan.evidence == "imported":
        result.notes.append("Its schemes are those of another tool's plan.")
    elif plan.calibration:
        result.notes.append(f"Its losses were measured on {plan.calibration.tokens:,} tokens.")
    else:
        result.notes.append("Its losses are guesses, from priors by role.")
    unknown = sum(tensor.edited or tensor.predicted_loss is None for tensor in plan.tensors)
    if unknown and plan.evidence != "imported":
        result.notes.append(f"It was then edited, so the loss of {unknown:,} of its tensors is not known.")
    return result
