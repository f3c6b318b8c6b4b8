"""Describe a comparison, with the artifacts side by side and the closest first."""

from collections.abc import Callable, Sequence
from functools import partial

from bitwright.evaluate.answers import START
from bitwright.evaluate.interval import MIN_WINDOWS
from bitwright.evaluate.results import Comparison, Score, TaskScore
from bitwright.report.terminal import show, show_table
from bitwright.report.terms import agreement_of, terms_of
from bitwright.sizes import format_size
from bitwright.store.readout import Task

KIND_TITLES = {"prose": "prose", "code": "code", "chat": "chat", "tools": "tool calls", "languages": "other languages"}


def _of_kind(kind: str, score: Score) -> str:
    return f"{score.kl_by_kind[kind]:.3g}" if score.kl_by_kind and kind in score.kl_by_kind else ""


def _conduct(field: str, score: Score) -> str:
    if not (answers := score.answers):
        return ""
    among = answers.json_questions if field == "valid_json" else len(answers.pairs)
    return f"{getattr(answers.artifact, field)} of {among} (source: {getattr(answers.source, field)})"


def _plain(score: Score) -> str:
    plain = score.plain_rounding
    return f"{plain.kl:.3g} at {plain.bpw:.2f} bits per weight" if plain else ""


def share(value: float | None) -> str:
    """Write a share as a percentage, or nothing for a figure that was not measured."""
    return "" if value is None else f"{value:.1%}"


def _perplexity(value: float | None) -> str:
    """Write a perplexity, which for a ruined model has dozens of digits."""
    if value is None:
        return ""
    return f"{value:.3f}" if value < 1000 else f"{value:.3g}"


def perplexity_change(score: Score) -> str:
    """Say how an artifact's perplexity differs from its source's, as in `2.6% higher`."""
    assert score.ppl
    assert score.ppl_source
    ratio = score.ppl / score.ppl_source
    if ratio >= 3:
        return f"{ratio:.3g} times as high"
    return f"{abs(ratio - 1):.1%} {'higher' if ratio > 1 else 'lower'}"


def _task_cell(task: TaskScore) -> str:
    error = "" if task.stderr is None else f" ± {task.stderr:.2g}"
    flips = "" if task.flips is None else f"; {task.flips:.1%} of {task.questions:,} flip"
    return f"{task.value:.4g} ({task.value - task.source:+.2g}{error}{flips})"


_FIGURES: dict[str, Callable[[Score], str]] = {
    "Size": lambda s: format_size(s.bytes),
    "Bits per weight": lambda s: f"{s.bpw:.3f}",
    "Run in": lambda s: s.runtime or "",
    "Cosine, mean": lambda s: "" if s.cosine is None else f"{s.cosine:.5f}",
    "Same ten nearest neighbours": lambda s: share(s.neighbour_overlap),
    "Those found in the source's index": lambda s: share(s.source_index_overlap),
    "Passages in the same order": lambda s: share(s.ranking_agreement),
    "KL, mean": lambda s: f"{s.kl:.4g}",
    "KL, as Bitwright decodes it": lambda s: "" if s.kl_decoded is None else f"{s.kl_decoded:.4g}",
    "KL of plain rounding": _plain,
    "KL, 95% interval": lambda s: "{:.3g} to {:.3g}".format(*s.kl_interval) if s.kl_interval else "",
    "KL, median": lambda s: f"{s.kl_median:.3g}",
    "KL, 99th percentile": lambda s: f"{s.kl_p99:.3g}",
    "KL, 99.9th percentile": lambda s: "" if s.kl_p999 is None else f"{s.kl_p999:.3g}",
    **{f"KL, {title}": partial(_of_kind, kind) for kind, title in KIND_TITLES.items()},
    "KL, answers about pictures": lambda s: "" if s.kl_images is None else f"{s.kl_images:.3g} on {s.images}",
    "KL, with the source's routing": lambda s: "" if s.kl_forced_routing is None else f"{s.kl_forced_routing:.4g}",
    "Same top token": lambda s: f"{s.top1:.1%}",
    "Perplexity": lambda s: _perplexity(s.ppl),
    "Perplexity of the source": lambda s: _perplexity(s.ppl_source),
    "Same experts": lambda s: "" if s.routing is None else f"{s.routing:.1%}",
    "Answers that are the source's": lambda s: f"{s.answers.identical} of {len(s.answers.pairs)}" if s.answers else "",
    f"Answers with its first {START} tokens": lambda s: (
        f"{s.answers.same_start} of {len(s.answers.pairs)}" if s.answers else ""
    ),
    "Tokens until the others part, median": lambda s: (
        "" if not s.answers or s.answers.median_parting is None else f"{s.answers.median_parting:g}"
    ),
    "Answers that stop": partial(_conduct, "stopped"),
    "Answers that loop": partial(_conduct, "looped"),
    "Answers in valid JSON": partial(_conduct, "valid_json"),
    "Tokens per second": lambda s: (
        f"{s.answers.tokens_per_second:.3g}" if s.answers and s.answers.tokens_per_second else ""
    ),
}
_LAYERS_PER_ROW = 6


def figure_rows(scores: Sequence[Score]) -> list[tuple[str, ...]]:
    """Return a row for each figure that some artifact has: its title, and then a cell for each artifact."""
    rows: list[tuple[str, ...]] = []
    terms = terms_of(scores[0].task)
    for title, figure in _FIGURES.items():
        cells = [figure(score) for score in scores]
        if any(cells):
            rows.append((title.replace("KL", terms.loss).replace("Same top token", terms.same_top), *cells))
    for results in zip(*(score.tasks or () for score in scores), strict=True):
        first = results[0]
        rows.append((f"{first.task}, {first.metric} (source: {first.source:.4g})", *map(_task_cell, results)))
    return rows


def in_use(score: Score) -> str:
    """Say what the figures mean to someone who will run the model."""
    if score.task is not Task.GENERATION:
        return agreement_of(score)
    if score.top1 == 1:
        return "On this text it always picked the same likeliest token as the original."
    change = perplexity_change(score)
    said = (
        f"In use, this KL means that about one token in {1 / (1 - score.top1):.0f} is not the original's first choice, "
        f"which is where a greedy answer takes other words, and that perplexity is {change}."
    )
    if (plain := score.plain_rounding) and (ours := score.kl if score.kl_decoded is None else score.kl_decoded):
        scheme = plain.scheme.replace("/", " bits in groups of ")
        said += f" Plain rounding to {scheme} has {plain.kl / ours:.1f} times the KL."
    return said


def scored_on(comparison: Comparison) -> str:
    """Return the phrase that names the windows and their text."""
    if comparison.task is not Task.GENERATION:
        return f"on {comparison.windows} examples of {comparison.text}, of up to {comparison.length} tokens"
    return f"on {comparison.windows} x {comparison.length} tokens of {comparison.text}"


def how_scored(comparison: Comparison) -> str:
    """Say in which runtime each artifact ran, and whether there was text enough for an interval."""
    scores = comparison.artifacts
    runtimes = " and ".join(dict.fromkeys(score.runtime for score in scores if score.runtime))
    decoded = "in Transformers' graph, in float32"
    if not runtimes:
        said = f"Bitwright decoded the files and ran them {decoded}, not in their own runtime."
        if any(score.imitates_runtime for score in scores):
            said += " Each matrix's inputs were rounded to 8 bits, as llama.cpp does on a CPU. A GPU loses less."
    else:
        said = f"The files ran in {runtimes}, and the source {decoded}."
        if others := [score.artifact for score in scores if not score.runtime]:
            said += f" {', '.join(others)} ran in that graph too, as Bitwright decodes it."
        if any(score.answers and score.answers.runtime for score in scores):
            said += " The figures on experts come from Bitwright's decoding." if scores[0].routing else ""
        elif any(score.routing or score.answers or score.tasks or score.images for score in scores):
            said += " Only the KL on text, the top tokens and the perplexity come from the runtime."
    if any(map(_has_outliers, scores)):
        said += " A few texts make up most of the mean there, as they do where its tokenizer splits a script otherwise."
    if not any(score.kl_interval for score in comparison.artifacts):
        said += f" Other text may differ: an interval needs {MIN_WINDOWS} or more windows that do not overlap."
    return said


def _has_outliers(score: Score) -> bool:
    """Return whether an embedder's runtime adds much to the mean distance, and little to that of most texts."""
    decoded = score.kl_decoded
    return score.task is Task.EMBEDDING and decoded is not None and score.kl > 3 * max(score.kl_median, decoded)


def show_comparison(comparison: Comparison) -> None:
    """Print the table of figures, how they were measured, and any limits that were missed."""
    scores = sorted(comparison.artifacts, key=lambda score: score.kl)
    rows = figure_rows(scores)
    layers = list(scores[0].routing_by_layer or ())
    for first in range(0, len(layers), _LAYERS_PER_ROW):
        run = layers[first : first + _LAYERS_PER_ROW]
        cells = (" ".join(f"{100 * (s.routing_by_layer or {})[layer]:.1f}" for layer in run) for s in scores)
        rows.append((f"  in layers {run[0]}-{run[-1]}, %", *cells))
    spans = scores[0].kl_by_position or {}
    if len(spans) > 1:
        for span in spans:
            rows.append((f"KL, positions {span}", *(f"{(score.kl_by_position or {})[span]:.3g}" for score in scores)))
    show(f"Against {comparison.source}, {scored_on(comparison)}:\n")
    show_table(("", *(score.artifact for score in scores)), rows)
    show(how_scored(comparison))
    if len(scores) == 1:
        show(in_use(scores[0]))
    for score in scores:
        for failure in score.failures:
            show(f"Failed: {score.artifact}: {failure}.")
