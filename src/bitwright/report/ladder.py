"""Write the one card of a ladder, with its table and its chart."""

from collections.abc import Sequence
from urllib.parse import quote

from bitwright.allocate.cache import usual_memory
from bitwright.allocate.plan import PLAN_FILE, MemoryPlan
from bitwright.evaluate.results import Comparison
from bitwright.formats.base import Format
from bitwright.formats.gguf.drafter import drafter_files, stem_of
from bitwright.formats.gguf.ollama.modelfile import MODELFILE
from bitwright.formats.labels import Labels
from bitwright.pipeline.ladder import RECORDS, is_close, suggested
from bitwright.pipeline.manifest import MANIFEST_FILE
from bitwright.pipeline.quantized import Quantized
from bitwright.report.card import (
    ANY_REPOSITORY,
    ASK_FOR_ID,
    LOST,
    RUNNING,
    checking_paragraphs,
    code,
    escaped,
    failure_banner,
    front_matter,
    how_measured,
    origin_of,
    projector_of,
    prompt_paragraphs,
    running_paragraphs,
    table,
)
from bitwright.report.comparison import in_use, scored_on
from bitwright.report.evidence import against_baseline, evidence_tables, on_answers, score_of
from bitwright.report.html.charts import Chart, Series, chart
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.statements import caveats, making_of
from bitwright.report.terms import terms_of
from bitwright.sizes import format_size

CHART_FILE = "bitwright_ladder.svg"

_CHART_TITLE = "Distance from the original, by size"
_NO_LOSS = 1e-6
#: The sizes of memory that GPUs and Macs come in, in gigabytes.
_USUAL_MEMORIES = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)

_ON_PRESETS = (
    "A preset's name gives a file's size. Each tensor's type was chosen for this model, so it is not that preset's."
)


def name_of(rung: Quantized) -> str:
    """Return a rung's name, without the suffix of its file or of its first part."""
    return stem_of(rung.output.name)


def summary_table(rungs: Sequence[Quantized]) -> list[tuple[str, ...]]:
    """Return the headings and a row for each rung. Beside its KL stands its baseline's, or else plain rounding's."""
    tool = _baseline_tool(rungs)
    loss, same_top, _ = terms_of(rungs[0].manifest.source.task)
    rows: list[tuple[str, ...]] = [
        ("Name", "Size", "Bits per weight", loss, f"{loss} of {tool or 'plain rounding'}", same_top)
    ]
    for rung in rungs:
        size = name_of(rung), format_size(rung.file_bytes), f"{rung.manifest.bpw:.2f}"
        score = score_of(rung)
        if not score:
            rows.append((*size, "not measured", "", ""))
            continue
        other = (score.baseline and score.baseline.score) if tool else score.plain_rounding
        rows.append(
            (*size, f"{score.kl:.3g}", f"{other.kl:.3g} at {other.bpw:.2f}" if other else "", f"{score.top1:.1%}")
        )
    return rows


def _baseline_tool(rungs: Sequence[Quantized]) -> str | None:
    return next((score.baseline.tool for score in map(score_of, rungs) if score and score.baseline), None)


def compared_together(result: Quantized) -> Comparison | None:
    """Return one comparison of all the rungs that were measured. Some may have run in the runtime, and others not."""
    measured = [(name_of(rung), rung.comparison) for rung in result.rungs if rung.comparison]
    if not measured:
        return None
    scores = [comparison.artifacts[0].model_copy(update={"artifact": name}) for name, comparison in measured]
    _, first = measured[0]
    return first.model_copy(update={"artifacts": scores})


def ladder_chart(result: Quantized, labels: Labels) -> Chart | None:
    """Return the chart of KL against size, with the baselines as a second line, or None if nothing was measured."""
    unit, unit_name = (1e9, "GB") if result.rungs[-1].file_bytes > 2e9 else (1e6, "MB")
    # A size that loses nothing has no place on a logarithmic scale.
    ours = {_label(rung, labels): score for rung in result.rungs if (score := score_of(rung)) and score.kl > _NO_LOSS}
    theirs = [score.baseline.score for score in ours.values() if score.baseline and score.baseline.score.kl > _NO_LOSS]
    series = [
        Series(
            "These files", [(score.bytes / unit, score.kl) for score in ours.values()], dots=True, labels=list(ours)
        ),
        Series(f"{_baseline_tool(result.rungs)}'s own", [(s.bytes / unit, s.kl) for s in theirs], dots=True),
    ]
    return chart(
        _CHART_TITLE,
        f"Size, {unit_name}",
        f"{terms_of(result.manifest.source.task).loss}, lower is closer",
        series,
        log=True,
    )


def ladder_card(result: Quantized, command: str, labels: Labels, notes: Sequence[str], target: Format) -> str:
    """Return the card of a ladder. `command` made it, and `notes` are the notices that still hold for it."""
    manifest = result.manifest
    memory = usual_memory(target)
    chosen = suggested(result.rungs)
    stem = name_of(chosen)
    gguf = manifest.format == "gguf"
    has_presets = any(not name_of(rung).endswith("bpw") for rung in result.rungs)
    paragraphs = [
        front_matter(result, labels),
        failure_banner(result),
        f"# {escaped(labels.name or '')}, {manifest.format}",
        f"Quantizations of {origin_of(manifest.source)}. The original's licence and terms apply.",
        "## Choosing a size",
        _advice(result.rungs, chosen, memory),
        _table(result.rungs, memory),
        f"![{_CHART_TITLE}]({CHART_FILE})" if ladder_chart(result, labels) else "",
        _ON_PRESETS if has_presets else "",
        f"The memory is an estimate for one sequence of {memory.context:,} tokens in {memory.runtime}: the weights, "
        f"{format_size(memory.cache_bytes)} of unquantized cache and {format_size(memory.buffer_bytes)} of buffers.",
        projector_of(chosen),
        RUNNING,
        f"For `{stem}`{ASK_FOR_ID}",
        *running_paragraphs(chosen, _download_lines(chosen), f"{stem}.{MODELFILE}"),
        *map(escaped, notes),
        *prompt_paragraphs(labels, target),
        *_measured(result, chosen, labels),
        *dict.fromkeys(escaped(said) for rung in result.rungs for said in caveats(rung.plan, rung.manifest)),
        *checking_paragraphs(chosen),
        "## How it was made",
        code(command),
        escaped(making_of(result.plan, manifest)),
        f"For each size, Bitwright {manifest.software['bitwright']} wrote `{PLAN_FILE}`, `{MANIFEST_FILE}` and "
        f"`{REPORT_FILE}` in its folder{f' under `{RECORDS}`' if gguf else ''}.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _advice(rungs: Sequence[Quantized], chosen: Quantized, memory: MemoryPlan) -> str:
    """Say which size to take, and which is the largest that each usual amount of memory holds."""
    if not chosen.passed:
        return ""
    score = score_of(chosen)
    stays_close = score and is_close(score)
    why = "the smallest that stays close to the original" if stays_close else "the closest to the original"
    said = f"**Take `{name_of(chosen)}`**, which is {why}. {escaped(against_baseline(score)) if score else ''}".strip()
    first_memories: dict[str, int] = {}
    for gigabytes in _USUAL_MEMORIES:
        fitting = [rung for rung in rungs if rung.passed and memory.needed(rung.file_bytes) <= gigabytes * 1e9]
        if fitting:
            first_memories.setdefault(name_of(fitting[-1]), gigabytes)
    if len(first_memories) == 1:
        return f"{said} Every size fits in {min(first_memories.values())} GB of memory."
    lines = (f"- With {gigabytes} GB of memory, up to `{name}`" for name, gigabytes in first_memories.items())
    return "\n".join([f"{said}\n", *lines])


def _table(rungs: Sequence[Quantized], memory: MemoryPlan) -> str:
    """Return the Markdown table of the sizes, with a link to each."""
    headings, *figures = summary_table(rungs)
    rows = [(*headings, "Memory needed")]
    for rung, (_, *cells) in zip(rungs, figures, strict=True):
        name = f"[`{rung.output.name}`](./{quote(rung.output.name)})"
        if rung.manifest.format == "gguf" and len(rung.model_files) > 1:
            name += f", first of {len(rung.model_files)}"
        if not rung.passed:
            name += ", **failed**"
        rows.append((name, *cells, format_size(memory.needed(rung.file_bytes))))
    return table(rows)


def _measured(result: Quantized, chosen: Quantized, labels: Labels) -> list[str]:
    """Return the section on what each size lost."""
    together = compared_together(result)
    if not together:
        return []
    scores = {escaped(_label(rung, labels)): score for rung in result.rungs if (score := score_of(rung))}
    apart = [
        f"`{name_of(rung)}` was scored {escaped(scored_on(rung.comparison))}, so its figures do not compare."
        for rung in result.rungs
        if rung.comparison and scored_on(rung.comparison) != scored_on(together)
    ]
    score = score_of(chosen)
    return [
        LOST,
        " ".join([how_measured(together), "Brackets hold 95% intervals.", *apart]),
        *map(table, evidence_tables(scores)),
        on_answers(list(scores.values())),
        f"For `{name_of(chosen)}`: {in_use(score)}" if score else "",
    ]


def _download_lines(rung: Quantized) -> list[str]:
    """Return the commands that fetch one rung's files from the Hub, and go to their folder."""
    stem = name_of(rung)
    download = f"hf download {ANY_REPOSITORY} --local-dir ."
    if rung.manifest.format != "gguf":
        return [f"{download} --include '{stem}/*'", f"cd {stem}"]
    patterns = [f"{stem}.*"]
    if len(rung.model_files) > 1:
        patterns.append(f"{stem}-0*")
    if rung.projector:
        patterns.append(rung.projector)
    patterns += drafter_files(rung.files)
    return [" ".join([download, *(f"--include '{pattern}'" for pattern in patterns)])]


def _label(rung: Quantized, labels: Labels) -> str:
    return name_of(rung).removeprefix(f"{labels.name}-")
