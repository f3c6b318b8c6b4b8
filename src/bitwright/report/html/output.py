"""Build the report that each output holds."""

import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from bitwright.allocate.plan import Plan
from bitwright.evaluate.results import loss_name
from bitwright.inspecting.summary import Item
from bitwright.model.graph.roles import Role
from bitwright.pipeline.manifest import Manifest
from bitwright.pipeline.quantized import Quantized
from bitwright.report.html.charts import Series, chart
from bitwright.report.html.comparison import Breakdown, figures_section, layers_section, maps_section
from bitwright.report.html.maps import ExpertMap
from bitwright.report.html.page import Section, Table, render_page
from bitwright.report.plan import plan_table
from bitwright.report.statements import FAILED, caveats, gains_of, making_of, memory_of
from bitwright.report.terms import terms_of
from bitwright.report.text import fold_numbers
from bitwright.sizes import format_size

REPORT_FILE = "bitwright_report.html"

_STEPS = (-2, -1, 0, 1, 2, 5)
#: The page says so if a plan loses this many times the least loss of its size.
_NOTED_SCALE = 1.1


def output_page(result: Quantized, notes: Sequence[str] = ()) -> str:
    """Return the HTML of an output's report. `notes` are the notices that still hold for it."""
    plan = result.plan
    manifest = result.manifest
    comparison = result.comparison
    if comparison:  # The page gives one size throughout: that of the files, with their headers.
        sized = comparison.artifacts[0].model_copy(update={"bytes": result.file_bytes})
        comparison = comparison.model_copy(update={"artifacts": [sized]})
    figures = {"Size": format_size(result.file_bytes), "Bits per weight": f"{manifest.bpw:.3f}"}
    if comparison:
        score = comparison.artifacts[0]
        loss, same_top, _ = terms_of(score.task)
        figures |= {loss: f"{score.kl:.3g}", same_top: f"{score.top1:.1%}"}
        figures |= {f"{loss} of plain rounding": f"{score.plain_rounding.kl:.3g}"} if score.plain_rounding else {}
        figures |= {} if score.routing is None else {"Same experts": f"{score.routing:.1%}"}
    breakdown = Breakdown([Item(t.role, t.scheme, math.prod(t.shape), t.bytes, t.name) for t in plan.tensors], manifest)
    sections = [
        figures_section(comparison) if comparison else None,
        Section("Caveats", " ".join(said)) if (said := [*caveats(plan, manifest), *notes]) else None,
        _memory(plan),
        _curve(plan, result.file_bytes - plan.bytes),
        layers_section(comparison, {comparison.artifacts[0].artifact if comparison else "": breakdown}),
        maps_section("Where the bits and the loss are", breakdown),
        _schemes(plan),
        _validation(manifest),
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


def _schemes(plan: Plan) -> Section:
    return Section("Schemes by role", "", [Table(*plan_table(plan), left=(0, 4))])


def _validation(manifest: Manifest) -> Section | None:
    """Show what was chosen on held-out tokens, for each kind of matrix."""
    headings = "Matrices", "Shrinkage of H", "Shrinkage of G", "Loss against the usual", "Loss over the predicted"
    rows = [
        (
            chosen.kind,
            f"{chosen.input_strength:g}",
            "G is not used" if chosen.output_strength is None else f"{chosen.output_strength:g}",
            f"{chosen.share_of_usual:.2f}",
            f"{chosen.unseen_factor:.2f}",
        )
        for chosen in manifest.validation
    ]
    note = (
        "H and G are the Hessians of a matrix's inputs and outputs. A shrinkage of 1 is what their token counts "
        "suggest. Each was chosen by its loss on held-out tokens, which also corrected the predicted losses."
    )
    return Section("Chosen on held-out tokens", note, [Table(headings, rows)]) if rows else None


def _curve(plan: Plan, headers: int) -> Section | None:
    """Show what other sizes would lose, as the plan predicts it. Each size counts so many bytes of `headers` too.

    The plan's curve is that of the least loss, and a plan may pay some more for speed. So the curve is scaled to pass
    through this plan, as if the other sizes paid alike.
    """
    least = [(nbytes + headers, loss) for nbytes, loss in plan.curve if loss > 0]
    if len(least) < 2 or not plan.predicted_loss:
        return None
    size = plan.bytes + headers
    sizes, losses = zip(*least, strict=True)
    scale = plan.predicted_loss / math.exp(np.interp(size, sizes, np.log(losses)))
    curve = [(nbytes, scale * loss) for nbytes, loss in least]
    unit, name = (1e9, "GB") if size > 2e9 else (1e6, "MB")
    series = [
        Series("Plans of other sizes", [(nbytes / unit, loss) for nbytes, loss in curve]),
        Series("This plan", [(size / unit, plan.predicted_loss)], line=False, dots=True),
    ]
    sizes, losses = zip(*curve, strict=True)
    step = 10 ** round(math.log10(size / 10))
    rows = []
    for nbytes in (size + count * step for count in _STEPS):
        if sizes[0] <= nbytes <= sizes[-1]:
            loss = plan.predicted_loss if nbytes == size else math.exp(np.interp(nbytes, sizes, np.log(losses)))
            change = f"{'+' if nbytes > size else '−'}{format_size(abs(nbytes - size))}"
            label = "This plan" if nbytes == size else change
            rows.append((label, format_size(nbytes), f"{loss:.3g}", f"{loss / plan.predicted_loss:.2f}"))
    measure = loss_name(plan.source.task)
    if plan.evidence == "measured":
        kl, note = f"Predicted {measure}", "Predicted from measurements. The ratios are more reliable than the values."
    else:
        kl, note = (
            f"Guessed {measure}",
            "Guessed from priors by role, not measured. The values can be several times off.",
        )
    if scale > _NOTED_SCALE:
        note += f" Chosen by loss alone, as under --ignore-speed, this size would lose {1 - 1 / scale:.0%} less."
    note = f"{note} {gains_of(plan)}".strip()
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
