"""Build the report that each output holds."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bitwright.allocate.plan import Plan
from bitwright.inspecting.summary import Item
from bitwright.model.graph.roles import Role
from bitwright.pipeline.manifest import Manifest
from bitwright.report.html.charts import Series, chart
from bitwright.report.html.comparison import Breakdown, figures_section, layers_section, maps_section
from bitwright.report.html.maps import ExpertMap
from bitwright.report.html.page import Section, Table, render_page
from bitwright.report.statements import FAILED, caveats, making_of, memory_of
from bitwright.report.text import fold_numbers
from bitwright.sizes import format_size

REPORT_FILE = "bitwright_report.html"

_STEPS = (-2, -1, 0, 1, 2, 5)


def output_page(plan: Plan, manifest: Manifest, notes: Sequence[str] = ()) -> str:
    """Return the HTML of an output's report. `notes` are the notices that still hold for it."""
    comparison = manifest.comparison
    figures = {"Size": format_size(manifest.bytes), "Bits per weight": f"{manifest.bpw:.3f}"}
    if comparison:
        score = comparison.artifacts[0]
        figures |= {"KL": f"{score.kl:.3g}", "Same top token": f"{score.top1:.1%}"}
        figures |= {"KL of plain rounding": f"{score.plain_rounding.kl:.3g}"} if score.plain_rounding else {}
        figures |= {} if score.routing is None else {"Same experts": f"{score.routing:.1%}"}
    breakdown = Breakdown([Item(t.role, t.scheme, math.prod(t.shape), t.bytes, t.name) for t in plan.tensors], manifest)
    sections = [
        figures_section(comparison) if comparison else None,
        Section("Caveats", " ".join(said)) if (said := [*caveats(plan, manifest), *notes]) else None,
        _memory(plan),
        _curve(plan),
        layers_section(comparison, {comparison.artifacts[0].artifact if comparison else "": breakdown}),
        maps_section("Where the bits and the loss are", breakdown),
        _experts(plan, manifest),
        _fallbacks(manifest),
    ]
    summary = making_of(plan, manifest)
    if not manifest.passed:
        summary = " ".join([FAILED, *manifest.failures, summary])
    return render_page(f"{manifest.source.name} as {manifest.format}", summary, figures, sections)


def _memory(plan: Plan) -> Section | None:
    if not plan.memory:
        return None
    command = Table(("To run it so, in this folder",), [(plan.memory.command,)]) if plan.memory.command else None
    return Section("Memory", memory_of(plan), [command])


def _curve(plan: Plan) -> Section | None:
    """Show what other sizes would lose, as the plan predicts it."""
    curve = [(nbytes, loss) for nbytes, loss in plan.curve if loss > 0]
    if len(curve) < 2 or not plan.predicted_loss:
        return None
    unit, name = (1e9, "GB") if plan.bytes > 2e9 else (1e6, "MB")
    series = [
        Series("The best plan of each size", [(nbytes / unit, loss) for nbytes, loss in curve]),
        Series("This plan", [(plan.bytes / unit, plan.predicted_loss)], line=False, dots=True),
    ]
    sizes, losses = zip(*curve, strict=True)
    step = 10 ** round(math.log10(plan.bytes / 10))
    rows = []
    for nbytes in (plan.bytes + count * step for count in _STEPS):
        if sizes[0] <= nbytes <= sizes[-1]:
            loss = plan.predicted_loss if nbytes == plan.bytes else math.exp(np.interp(nbytes, sizes, np.log(losses)))
            change = f"{'+' if nbytes > plan.bytes else '−'}{format_size(abs(nbytes - plan.bytes))}"
            label = "This plan" if nbytes == plan.bytes else change
            rows.append((label, format_size(nbytes), f"{loss:.3g}", f"{loss / plan.predicted_loss:.2f}"))
    if plan.evidence == "measured":
        kl, note = "Predicted KL", "Predicted from measurements. The ratios are more reliable than the values."
    else:
        kl, note = "Guessed KL", "Guessed from priors by role, not measured. The values can be several times off."
    panels = chart("", f"Size, {name}", kl, series, log=True), Table(("", "Size", kl, "Ratio"), rows)
    return Section("What another size would buy", note, panels)


def _experts(plan: Plan, manifest: Manifest) -> Section | None:
    """Show how many calibration tokens reached each expert."""
    layers = {t.name: t.layer for t in plan.tensors if t.role is Role.EXPERT and t.name.endswith("down_proj.weight")}
    tokens: dict[int, list[int]] = defaultdict(list)
    for part in (part for tensor in manifest.tensors for part in tensor.parts):
        if (layer := layers.get(part.planned)) is not None and part.tokens:
            tokens[layer] += part.tokens
    counts = [count for layer_counts in tokens.values() for count in layer_counts]
    if not any(counts):
        return None
    note = (
        f"Calibration tokens that reached each expert: {min(counts):,} at least, {round(np.median(counts)):,} at the "
        f"median, and {max(counts):,} at most. Experts that saw none: {counts.count(0):,}."
    )
    return Section("Tokens per expert", note, [ExpertMap(dict(sorted(tokens.items())))])


def _fallbacks(manifest: Manifest) -> Section:
    experts: dict[tuple[str, str], list[int]] = defaultdict(list)
    for part in (part for tensor in manifest.tensors for part in tensor.parts):
        for fallback in part.fallbacks:
            experts[part.planned, fallback.reason] += [] if fallback.expert is None else [fallback.expert]
    if not experts:
        return Section("Fallbacks", "There were none.")
    rows = [(name, fold_numbers(found).replace(",", ", "), reason) for (name, reason), found in experts.items()]
    table = Table(("Tensor", "Which experts", "Reason"), rows, left=(0, 1, 2))
    return Section("Fallbacks", "These matrices departed from the method.", [table])
