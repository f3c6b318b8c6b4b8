"""A comparison, with the artifacts side by side and the closest first."""

from collections.abc import Callable, Sequence
from functools import partial

from bitwright.evaluate.interval import MIN_WINDOWS
from bitwright.evaluate.results import Comparison, Score
from bitwright.report.terminal import show, show_table
from bitwright.sizes import format_size

_KINDS = {"prose": "prose", "code": "code", "chat": "chat", "tools": "tool calls", "languages": "other languages"}


def _of_kind(kind: str, score: Score) -> str:
    return f"{score.kl_by_kind[kind]:.3g}" if score.kl_by_kind and kind in score.kl_by_kind else ""


_FIGURES: dict[str, Callable[[Score], str]] = {
    "Size": lambda s: format_size(s.bytes),
    "Bits per weight": lambda s: f"{s.bpw:.3f}",
    "KL, mean": lambda s: f"{s.kl:.4g}",
    "KL, 95% interval": lambda s: "{:.3g} to {:.3g}".format(*s.kl_interval) if s.kl_interval else "",
    "KL, median": lambda s: f"{s.kl_median:.3g}",
    "KL, 99th percentile": lambda s: f"{s.kl_p99:.3g}",
    "KL, 99.9th percentile": lambda s: "" if s.kl_p999 is None else f"{s.kl_p999:.3g}",
    **{f"KL, {title}": partial(_of_kind, kind) for kind, title in _KINDS.items()},
    "KL, with the source's routing": lambda s: "" if s.kl_forced_routing is None else f"{s.kl_forced_routing:.4g}",
    "Same top token": lambda s: f"{s.top1:.1%}",
    "Perplexity": lambda s: f"{s.ppl:.3f}",
    "Perplexity of the source": lambda s: f"{s.ppl_source:.3f}",
    "Same experts": lambda s: "" if s.routing is None else f"{s.routing:.1%}",
}
_LAYERS_PER_ROW = 6


def figure_rows(scores: Sequence[Score]) -> list[tuple[str, ...]]:
    rows = ((title, *map(figure, scores)) for title, figure in _FIGURES.items())
    return [row for row in rows if any(row[1:])]


def scored_on(comparison: Comparison) -> str:
    return f"on {comparison.windows} x {comparison.length} tokens of {comparison.text}"


def how_scored(comparison: Comparison) -> str:
    said = "Bitwright decoded the files and ran them in Transformers' graph, in float32, not in their own runtime."
    if not any(score.kl_interval for score in comparison.artifacts):
        said += f" Other text may differ: an interval needs {MIN_WINDOWS} or more windows that do not overlap."
    return said


def show_comparison(comparison: Comparison) -> None:
    scores = sorted(comparison.artifacts, key=lambda score: score.kl)
    rows = figure_rows(scores)
    layers = list(scores[0].routing_by_layer or ())
    for first in range(0, len(layers), _LAYERS_PER_ROW):
        run = layers[first : first + _LAYERS_PER_ROW]
        cells = (" ".join(f"{100 * (s.routing_by_layer or {})[layer]:.1f}" for layer in run) for s in scores)
        rows.append((f"  in layers {run[0]}-{run[-1]}, %", *cells))
    for span in positions if len(positions := scores[0].kl_by_position or {}) > 1 else ():
        rows.append((f"KL, positions {span}", *(f"{(s.kl_by_position or {})[span]:.3g}" for s in scores)))
    show(f"Against {comparison.source}, {scored_on(comparison)}:\n")
    show_table(("", *(score.artifact for score in scores)), rows)
    show(how_scored(comparison))
    for score in scores:
        for failure in score.failures:
            show(f"Failed: {score.artifact}: {failure}.")
