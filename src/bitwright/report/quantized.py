"""The end of a `quantize` run."""

from collections import Counter
from typing import Any

from bitwright.pipeline.output import Quantized
from bitwright.report.comparison import show_comparison
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.plan import show_plan
from bitwright.report.statements import caveats, rounding_of
from bitwright.report.terminal import show


def summarize(result: Quantized) -> dict[str, Any]:
    """The manifest without its list of tensors, and what the plan says about the whole."""
    figures = result.manifest.model_dump(mode="json", exclude={"kind", "version", "tensors"})
    return {
        "output": str(result.output),
        "evidence": result.plan.evidence,
        **figures,
        **result.plan.model_dump(mode="json", include={"memory", "kv_cache", "kl_search"}),
        "caveats": caveats(result.plan, result.manifest),
        "fallbacks": _fallbacks(result),
        "next_step": result.next_step,
    }


def show_quantized(result: Quantized) -> None:
    show_plan(result.plan)
    if rounding := rounding_of(result.manifest):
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


def _fallbacks(result: Quantized) -> dict[str, int]:
    parts = (part for tensor in result.manifest.tensors for part in tensor.parts)
    return dict(Counter(fallback.reason for part in parts for fallback in part.fallbacks))
