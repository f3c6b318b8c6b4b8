"""Report the end of a `quantize` run, as JSON or on the terminal."""

from collections import Counter
from typing import Any

from bitwright.evaluate.results import Score
from bitwright.formats.labels import CARD_FILE
from bitwright.pipeline.ladder import suggested
from bitwright.pipeline.quantized import Quantized
from bitwright.report.comparison import how_scored, perplexity_change, scored_on
from bitwright.report.evidence import against_baseline
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.ladder import compared_together, name_of, summary_table
from bitwright.report.running import first_command
from bitwright.report.statements import FAILED, caveats, gains_of, reads_of
from bitwright.report.terminal import show, show_table
from bitwright.report.terms import agreement_of
from bitwright.sizes import format_size
from bitwright.store.readout import Task

#: The closing lines name an option that would save at least this share of the loss.
_WORTH_SAYING = 0.03


def summarize(result: Quantized) -> dict[str, Any]:
    """Return the verdict, the manifest without its list of tensors, and what the plan says about the whole."""
    verdict = {"passed": result.passed, "failures": list(result.failures)}
    if result.rungs:
        rungs = list(map(summarize, result.rungs))
        return {**verdict, "output": str(result.output), "format": result.plan.format, "rungs": rungs}
    figures = result.manifest.model_dump(mode="json", exclude={"kind", "version", "tensors", "written"})
    return {
        **verdict,
        "output": str(result.output),
        "evidence": result.plan.evidence,
        **figures,
        **result.plan.model_dump(mode="json", include={"memory", "kv_cache", "kl_search", "gains"}),
        "caveats": caveats(result.plan, result.manifest),
        "fallbacks": _fallbacks(result),
        "next_step": result.next_step,
        "files": result.files,
        "run": command.line if (command := first_command(result)) and result.passed else None,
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
    """Print what was made, what was lost and how to run it, in ten lines. The report has the tables."""
    plan = result.plan
    manifest = result.manifest
    show(f"Wrote {result.output}: {format_size(result.file_bytes)}, {manifest.bpw:.2f} bits per weight.")
    show(_loss_of(result.comparison.artifacts[0]) if result.comparison else "It was not compared with the original.")
    if result.comparison and result.comparison.artifacts[0].baseline:
        show(against_baseline(result.comparison.artifacts[0]))
    elif plan.memory and plan.memory.host:
        show(reads_of(plan.memory.host))
    elif max(plan.gains.values(), default=0) >= _WORTH_SAYING:
        show(gains_of(plan))
    count = len(caveats(plan, manifest))
    also = f" and {count} {'caveat' if count == 1 else 'caveats'}" if count else ""
    show(f"Figures{also}: {result.output / REPORT_FILE}")
    if not result.passed:
        return
    if result.next_step:
        show(result.next_step)
    elif command := first_command(result):
        show(f"To run it in {command.runtime}:")
        show(f"  {command.line}")
    else:
        show("No runtime that Bitwright knows is expected to load these files. The caveats say why.")


def _loss_of(score: Score) -> str:
    if score.task is not Task.GENERATION:
        return agreement_of(score)
    return (
        f"It picks the original's next token {score.top1:.0%} of the time, and its perplexity is "
        f"{perplexity_change(score)}. Its KL is {score.kl:.3g}, where 0 is the original."
    )


def _show_ladder(result: Quantized) -> None:
    headings, *rows = summary_table(result.rungs)
    show_table(headings, rows)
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
    chosen = suggested(result.rungs)
    if chosen.passed and (command := first_command(chosen)):
        show(f"To run {name_of(chosen)} in {command.runtime}:")
        show(f"  {command.line}")


def _fallbacks(result: Quantized) -> dict[str, int]:
    """Count the matrices that departed from the method, by the reason."""
    parts = (part for tensor in result.manifest.tensors for part in tensor.parts)
    return dict(Counter(fallback.reason for part in parts for fallback in part.fallbacks))
