"""Write the one card of a ladder, with its table and its chart."""

import sys
from collections.abc import Sequence
from urllib.parse import quote

from bitwright.allocate.cache import context_to_fit, plan_memory
from bitwright.allocate.plan import PLAN_FILE, MemoryPlan
from bitwright.allocate.request import DEFAULT_CONTEXT
from bitwright.evaluate.results import Comparison
from bitwright.formats.base import Format
from bitwright.formats.gguf.drafter import drafter_files, stem_of
from bitwright.formats.gguf.ollama.modelfile import MODELFILE
from bitwright.formats.labels import Labels
from bitwright.pipeline.ladder import RECORDS, suggested
from bitwright.pipeline.manifest import MANIFEST_FILE
from bitwright.pipeline.quantized import Quantized
from bitwright.report.card import (
    ANY_REPOSITORY,
    ASK_FOR_ID,
    RUNNING,
    code,
    escaped,
    failure_banner,
    front_matter,
    how_measured,
    origin_of,
    projector_of,
    running_paragraphs,
)
from bitwright.report.comparison import in_use
from bitwright.report.html.charts import Chart, Series, chart
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.statements import caveats, making_of
from bitwright.sizes import format_size

CHART_FILE = "bitwright_ladder.svg"
HEADINGS = ("Name", "Size", "Bits per weight", "KL", "KL of plain rounding", "Same top token")

_ON_PRESETS = (
    "A preset's name gives a file's size. Each tensor's type was chosen for this model, so it is not that preset's."
)


def name_of(rung: Quantized) -> str:
    """Return a rung's name, without the suffix of its file or of its first part."""
    return stem_of(rung.output.name)


def figures_of(rung: Quantized) -> tuple[str, ...]:
    """Return a rung's cells under `HEADINGS`, after its name."""
    size = format_size(rung.file_bytes), f"{rung.manifest.bpw:.2f}"
    if not rung.comparison:
        return *size, "not measured", "", ""
    score = rung.comparison.artifacts[0]
    plain = score.plain_rounding
    return *size, f"{score.kl:.3g}", f"{plain.kl:.3g} at {plain.bpw:.2f}" if plain else "", f"{score.top1:.1%}"


def compared_together(result: Quantized) -> Comparison | None:
    """Return one comparison of all the rungs that were measured. Some may have run in the runtime, and others not."""
    measured = [(name_of(rung), rung.comparison) for rung in result.rungs if rung.comparison]
    if not measured:
        return None
    scores = [comparison.artifacts[0].model_copy(update={"artifact": name}) for name, comparison in measured]
    _, first = measured[0]
    return first.model_copy(update={"artifacts": scores})


def ladder_chart(result: Quantized, labels: Labels, target: Format) -> Chart | None:
    """Return the chart of KL against size and memory, or None if nothing was measured."""
    kls = [(rung, rung.comparison.artifacts[0].kl) for rung in result.rungs if rung.comparison]
    kls = [(rung, kl) for rung, kl in kls if kl > 1e-6]  # a size that loses nothing has no place on a log scale
    memory = _memory(target)
    beside_weights = memory.cache_bytes + memory.buffer_bytes
    unit, unit_name = (1e9, "GB") if result.rungs[-1].file_bytes > 2e9 else (1e6, "MB")
    sizes = [(rung.file_bytes / unit, kl) for rung, kl in kls]
    needs = [((rung.file_bytes + beside_weights) / unit, kl) for rung, kl in kls]
    series = [
        Series("Size", sizes, dots=True, labels=[_label(rung, labels) for rung, _ in kls]),
        Series(f"Memory for {memory.context:,} tokens", needs, dots=True),
    ]
    return chart("KL against size and memory", unit_name, "KL, lower is closer", series, log=True)


def ladder_card(result: Quantized, command: str, labels: Labels, notes: Sequence[str], target: Format) -> str:
    """Return the card of a ladder. `command` made it, and `notes` are the notices that still hold for it."""
    manifest = result.manifest
    memory = _memory(target)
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
        _table(result.rungs, memory),
        f"![KL against size and memory]({CHART_FILE})" if ladder_chart(result, labels, target) else "",
        _ON_PRESETS if has_presets else "",
        f"The memory is an estimate for one sequence of {memory.context:,} tokens in {memory.runtime}: the weights, "
        f"{format_size(memory.cache_bytes)} of unquantized cache and {format_size(memory.buffer_bytes)} of buffers.",
        projector_of(chosen),
        how_measured(together) if (together := compared_together(result)) else "",
        f"For `{stem}`: {in_use(chosen.comparison.artifacts[0])}" if chosen.comparison else "",
        *dict.fromkeys(escaped(said) for rung in result.rungs for said in caveats(rung.plan, rung.manifest)),
        RUNNING,
        f"For `{stem}`{ASK_FOR_ID}",
        *running_paragraphs(chosen, _download_lines(chosen), f"{stem}.{MODELFILE}"),
        *map(escaped, notes),
        "## How it was made",
        code(command),
        escaped(making_of(result.plan, manifest)),
        f"For each size, Bitwright {manifest.software['bitwright']} wrote `{PLAN_FILE}`, `{MANIFEST_FILE}` and "
        f"`{REPORT_FILE}` in its folder{f' under `{RECORDS}`' if gguf else ''}.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _table(rungs: Sequence[Quantized], memory: MemoryPlan) -> str:
    """Return the Markdown table of the sizes, with a link to each."""
    rows = [(*HEADINGS, "Memory needed"), ("---", *["---:"] * len(HEADINGS))]
    for rung in rungs:
        name = f"[`{rung.output.name}`](./{quote(rung.output.name)})"
        if rung.manifest.format == "gguf" and len(rung.model_files) > 1:
            name += f", first of {len(rung.model_files)}"
        if not rung.passed:
            name += ", **failed**"
        needed = rung.file_bytes + memory.cache_bytes + memory.buffer_bytes
        rows.append((name, *figures_of(rung), format_size(needed)))
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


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


def _memory(target: Format) -> MemoryPlan:
    """Return what the runtime needs beside the weights, when it is started with its defaults."""
    return plan_memory(target, sys.maxsize, context_to_fit(target, None, DEFAULT_CONTEXT), 0)[0]
