"""Report the end of a `quantize` run, as JSON or on the terminal."""

from collections import Counter
from typing import Any

from bitwright.formats.labels import CARD_FILE
from bitwright.pipeline.quantized import Quantized
from bitwright.report.comparison import how_scored, scored_on, show_comparison
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.ladder import HEADINGS, compared_together, figures_of, name_of
from bitwright.report.plan import show_plan
from bitwright.report.statements import FAILED, caveats, rounding_of
from bitwright.report.terminal import show, show_table


def summarize(result: Quantized) -> dict[str, Any]:
    """Return the verdict, the manifest without its list of tensors, and what the plan says about the whole."""
    verdict = {"passed": result.passed, "failures": list(result.failures)}
    if result.rungs:
        rungs = list(map(summarize, result.rungs))
        return {**verdict, "output": str(result.output), "format": result.plan.format, "rungs": rungs}
    figures = result.manifest.model_dump(mode="json", exclude={"kind", "version", "tensors"})
    return {
        **verdict,
        "output": str(result.output),
        "evidence": result.plan.evidence,
        **figures,
        **result.plan.model_dump(mode="json", include={"memory", "kv_cache", "kl_search"}),
        "caveats": caveats(result.plan, result.manifest),
        "fallbacks": _fallbacks(result),
        "next_step": result.next_step,
        "files": result.files,
    }


def show_quantized(result: Quantized) -> None:
    """Print what was made and what it lost, and then any checks that failed."""
    if result.rungs:
        _show_ladder(result)
    else:
        _show_output(result)
    if not result.passed:  # last, since that is what stays on the screen
        show(" ".join([FAILED, *result.failures]))


def _show_output(result: Quantized) -> None:
    show_plan(result.plan)
    if rounding := rounding_of(result.plan, result.manifest):
        show(rounding)
    for reason, count in _fallbacks(result).items():
        show(f"Fallback for {count} {'matrix' if count == 1 else 'matrices'}, named in the manifest: {reason}.")
    show()
    if result.comparison:
        show_comparison(result.comparison)
    for caveat in caveats(result.plan, result.manifest):
        show(caveat)
    show(f"Wrote {result.output}. Its report is {result.output / REPORT_FILE}.")
    if result.next_step:
        show(result.next_step)


def _show_ladder(result: Quantized) -> None:
    show_table(HEADINGS, [(name_of(rung), *figures_of(rung)) for rung in result.rungs])
    if together := compared_together(result):
        show(f"Against {together.source}, {scored_on(together)}. {how_scored(together)}")
    for said in dict.fromkeys(said for rung in result.rungs for said in caveats(rung.plan, rung.manifest)):
        show(said)
    if count := max(sum(_fallbacks(rung).values()) for rung in result.rungs):
        show(f"Up to {count} matrices of a size needed a fallback. Its manifest names them.")
    show(f"Wrote {result.output}. Its card is {result.output / CARD_FILE}.")
    for rung in result.rungs:
        if rung.next_step:
            show(rung.next_step)


def _fallbacks(result: Quantized) -> dict[str, int]:
    """Count the matrices that departed from the method, by the reason."""
    parts = (part for tensor in result.manifest.tensors for part in tensor.parts)
    return dict(Counter(fallback.reason for part in parts for fallback in part.fallbacks))
