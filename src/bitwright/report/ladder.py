"""The one card of a ladder, with its table and chart."""

import sys
from collections.abc import Sequence
from urllib.parse import quote

from bitwright.allocate.cache import plan_memory
from bitwright.allocate.plan import PLAN_FILE, MemoryPlan
from bitwright.allocate.request import DEFAULT_CONTEXT
from bitwright.allocate.runtimes import context_to_fit
from bitwright.evaluate.results import Comparison
from bitwright.formats.base import Format
from bitwright.formats.gguf.drafter import drafter_files
from bitwright.formats.gguf.ollama.modelfile import MODELFILE
from bitwright.formats.labels import Labels
from bitwright.pipeline.ladder import RECORDS, suggested
from bitwright.pipeline.manifest import MANIFEST_FILE
from bitwright.pipeline.output import Quantized
from bitwright.report.card import (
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


def name_of(rung: Quantized) -> str:
    """Without the suffix of a file or of its first part."""
    name = rung.output.name
    return name.removesuffix(".gguf").partition("-00001-of-")[0]


def figures_of(rung: Quantized) -> tuple[str, ...]:
    score = rung.comparison.artifacts[0] if rung.comparison else None
    plain = f"{own.kl:.3g} at {own.bpw:.2f}" if score and (own := score.plain_rounding) else ""
    lost = (f"{score.kl:.3g}", plain, f"{score.top1:.1%}") if score else ("not measured", "", "")
    return format_size(rung.file_bytes), f"{rung.manifest.bpw:.2f}", *lost


def compared_together(result: Quantized) -> Comparison | None:
    """Every size that was measured, since some may have run in the runtime and others not."""
    each = [(name_of(rung), rung.comparison) for rung in result.rungs if rung.comparison]
    scores = [own.artifacts[0].model_copy(update={"artifact": name}) for name, own in each]
    return each[0][1].model_copy(update={"artifacts": scores}) if each else None


def ladder_chart(result: Quantized, labels: Labels, target: Format) -> Chart | None:
    """None where nothing was measured. A size that loses nothing has no place on the scale."""
    kls = [(rung, rung.comparison.artifacts[0].kl) for rung in result.rungs if rung.comparison]
    kls = [(rung, kl) for rung, kl in kls if kl > 1e-6]
    memory = _memory(target)
    beside = memory.cache_bytes + memory.buffer_bytes
    unit, name = (1e9, "GB") if result.rungs[-1].file_bytes > 2e9 else (1e6, "MB")
    sizes, needs = ([((rung.file_bytes + more) / unit, kl) for rung, kl in kls] for more in (0, beside))
    series = [
        Series("Size", sizes, dots=True, labels=[_label(rung, labels) for rung, _ in kls]),
        Series(f"Memory for {memory.context:,} tokens", needs, dots=True),
    ]
    return chart("KL against size and memory", name, "KL, lower is closer", series, log=True)


def ladder_card(result: Quantized, command: str, labels: Labels, notes: Sequence[str], target: Format) -> str:
    manifest, memory, chosen = result.manifest, _memory(target), suggested(result.rungs)
    gguf, stem, beside = manifest.format == "gguf", name_of(chosen), memory.cache_bytes + memory.buffer_bytes
    rows = [(*HEADINGS, "Memory needed"), ("---", *["---:"] * len(HEADINGS))]
    for rung in result.rungs:
        link = f"[`{rung.output.name}`](./{quote(rung.output.name)})"
        parts = f", first of {len(rung.model_files)}" if gguf and len(rung.model_files) > 1 else ""
        parts += "" if rung.passed else ", **failed**"
        rows.append((link + parts, *figures_of(rung), format_size(rung.file_bytes + beside)))
    wanted = [f"{stem}/*"]
    if gguf:
        wanted = [f"{stem}.*", *[f"{stem}-0*"] * (len(chosen.model_files) > 1), *filter(None, [chosen.projector])]
        wanted += drafter_files(chosen.files)
    download = "hf download OWNER/REPOSITORY --local-dir . " + " ".join(f"--include '{files}'" for files in wanted)
    paragraphs = [
        front_matter(result, labels),
        failure_banner(result),
        f"# {escaped(labels.name or '')}, {manifest.format}",
        f"Quantizations of {origin_of(manifest.source)}. The original's licence and terms apply.",
        "## Choosing a size",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        f"![KL against size and memory]({CHART_FILE})" if ladder_chart(result, labels, target) else "",
        "A preset's name gives a file's size. Each tensor's type was chosen for this model, so it is not that preset's."
        * any(not name_of(rung).endswith("bpw") for rung in result.rungs),
        f"The memory is an estimate for one sequence of {memory.context:,} tokens in {memory.runtime}: the weights, "
        f"{format_size(memory.cache_bytes)} of unquantized cache and {format_size(memory.buffer_bytes)} of buffers.",
        projector_of(chosen),
        how_measured(together) if (together := compared_together(result)) else "",
        f"For `{stem}`: {in_use(chosen.comparison.artifacts[0])}" if chosen.comparison else "",
        *dict.fromkeys(escaped(said) for rung in result.rungs for said in caveats(rung.plan, rung.manifest)),
        "## Running it",
        f"For `{stem}`, with this repository's id in the first line:",
        *running_paragraphs(chosen, [download] if gguf else [download, f"cd {stem}"], f"{stem}.{MODELFILE}"),
        *map(escaped, notes),
        "## How it was made",
        code(command),
        escaped(making_of(result.plan, manifest)),
        f"For each size, Bitwright {manifest.software['bitwright']} wrote `{PLAN_FILE}`, `{MANIFEST_FILE}` and "
        f"`{REPORT_FILE}` in its folder{f' under `{RECORDS}`' if gguf else ''}.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _label(rung: Quantized, labels: Labels) -> str:
    return name_of(rung).removeprefix(f"{labels.name}-")


def _memory(target: Format) -> MemoryPlan:
    """What the runtime needs beside the weights, as it is started by default."""
    return plan_memory(target, sys.maxsize, context_to_fit(target, None, DEFAULT_CONTEXT), 0)[0]
