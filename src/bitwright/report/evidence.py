"""The parts of a card that say what was lost, beside the baseline, and how a reader can check that."""

import shlex
from collections.abc import Callable, Mapping, Sequence

from bitwright.evaluate.answers import START
from bitwright.evaluate.results import Score, loss_name
from bitwright.evaluate.text import EVALUATION_FILE
from bitwright.pipeline.quantized import Quantized
from bitwright.report.comparison import KIND_TITLES, share
from bitwright.report.terms import Terms, terms_of
from bitwright.sizes import format_size
from bitwright.store.readout import Task

_ORIGINAL = "original.gguf"
_LOGITS = "original.logits"


def score_of(output: Quantized) -> Score | None:
    """Return an output's closing score, if its files could be run."""
    return output.comparison.artifacts[0] if output.comparison else None


def _with_interval(kl: float, interval: tuple[float, float] | None) -> str:
    return f"{kl:.3g} ({interval[0]:.2g} to {interval[1]:.2g})" if interval else f"{kl:.3g}"


def _of_kind(kind: str) -> Callable[[Score], str]:
    def cell(score: Score) -> str:
        kl = (score.kl_by_kind or {}).get(kind)
        return "" if kl is None else _with_interval(kl, score.kl_interval_by_kind.get(kind))

    return cell


def _same_start(score: Score) -> str:
    answers = score.answers
    return f"{answers.same_start / len(answers.pairs):.0%}" if answers else ""


def _unended(score: Score) -> str:
    answers = score.answers
    return f"{1 - answers.artifact.stopped / len(answers.pairs):.0%}" if answers else ""


def _speed(score: Score) -> str:
    speed = score.answers and score.answers.tokens_per_second
    return f"{speed:.3g}" if speed else ""


def _overall(terms: Terms) -> dict[str, Callable[[Score], str]]:
    return {
        "Weights": lambda score: format_size(score.bytes),
        terms.loss: lambda score: _with_interval(score.kl, score.kl_interval),
        terms.same_top: lambda score: share(score.top1),
        "Same ten neighbours": lambda score: share(score.neighbour_overlap),
        "Same order": lambda score: share(score.ranking_agreement),
        f"Same first {START} tokens": _same_start,
        "Never ends": _unended,
        "Tokens/s": _speed,
    }


_BY_KIND = {title.capitalize(): _of_kind(kind) for kind, title in KIND_TITLES.items()}


def evidence_tables(scores: Mapping[str, Score]) -> list[list[tuple[str, ...]]]:
    """Return the table of overall figures and that of the KL by kind, with a row for each size and for its baseline."""
    rows: list[tuple[str, Score]] = []
    for name, score in scores.items():
        rows.append((f"**{name}**", score))
        if score.baseline:
            rows.append((f"{score.baseline.tool}, {score.baseline.setting.partition(',')[0]}", score.baseline.score))
    tables = []
    for title, columns in (("", _overall(terms_of(rows[0][1].task))), ("KL on", _BY_KIND)):
        filled = {heading: cell for heading, cell in columns.items() if any(cell(score) for _, score in rows)}
        if filled:
            body = [(name, *(cell(score) for cell in filled.values())) for name, score in rows]
            tables.append([(title, *filled), *body])
    return tables


def against_baseline(score: Score) -> str:
    """Say how an output's KL and size compare with its baseline's, whichever is closer."""
    baseline = score.baseline
    if not baseline or not baseline.score.kl:
        return ""
    theirs = baseline.score
    interval = " (95% interval: {:.2f} to {:.2f})".format(*baseline.ratio_interval) if baseline.ratio_interval else ""
    size = score.bytes / theirs.bytes
    sized = (
        "at the same size"
        if abs(size - 1) < 0.005
        else f"in {abs(size - 1):.0%} {'more' if size > 1 else 'fewer'} bytes"
    )
    return (
        f"It has {score.kl / theirs.kl:.2f} times the {loss_name(score.task)}{interval} of {baseline.tool}'s own "
        f"quantization, {sized}. That was {baseline.setting}."
    )


def on_answers(scores: Sequence[Score]) -> str:
    """Explain the columns that come from greedy answers."""
    answered = [score.answers for score in scores if score.answers]
    if not answered:
        return ""
    first = answered[0]
    count = len(first.pairs)
    said = (
        f"Each model answered {count} questions greedily. The table has the share of answers whose first {START} "
        f"tokens are the original's, and of those that had not ended after {first.limit} tokens. Of the original's "
        f"answers, {1 - first.source.stopped / count:.0%} had not."
    )
    if runtime := next((answers.runtime for answers in answered if answers.runtime), None):
        said += f" Tokens/s is the speed of those answers in {runtime}, on the machine that made the files."
    return said


def checking_lines(output: Quantized) -> list[str]:
    """Return the lines of shell with which llama.cpp alone measures a GGUF's KL, or none for another format."""
    if output.manifest.format != "gguf" or not output.comparison or output.comparison.task is not Task.GENERATION:
        return []
    has_text = EVALUATION_FILE in output.manifest.written
    text = EVALUATION_FILE if has_text else "YOUR.txt"
    options = f"-f {text} -c {output.comparison.length} --no-escape --kl-divergence-base {_LOGITS}"
    flags = shlex.join(_without_context(output.manifest.run_flags))
    return [
        f"# {_ORIGINAL} is the original in BF16, as llama.cpp's convert_hf_to_gguf.py writes it.",
        f"llama-perplexity -m {_ORIGINAL} {options} {flags}".rstrip(),
        f"llama-perplexity -m {output.model_files[0]} {options} --kl-divergence {flags}".rstrip(),
    ]


def _without_context(flags: Sequence[str]) -> list[str]:
    return [flag for flag, before in zip(flags, ("", *flags), strict=False) if "-c" not in (flag, before)]


def on_checking(output: Quantized) -> str:
    """Say what `checking_lines` should give."""
    score = score_of(output)
    if not score or not score.kl_by_position or EVALUATION_FILE not in output.manifest.written:
        return "It gives the mean KLD on your own text, which has other figures than this card's."
    span, kl = list(score.kl_by_position.items())[-1]
    return (
        f"`{EVALUATION_FILE}` is the text that was scored. `llama-perplexity` counts only the second half of each "
        f"window, where this file's KL is {kl:.3g} (positions {span}). It reads a chat's special tokens as plain "
        "text, so its figure is near that, and not equal to it."
    )
