"""Write the model card. It gets uploaded, so it holds no local path, and no name can become markup in it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from bitwright.allocate.cache import usual_memory
from bitwright.allocate.plan import PLAN_FILE, SourceRecord
from bitwright.evaluate.results import Comparison
from bitwright.formats.base import Format
from bitwright.formats.gguf.ollama.modelfile import MODELFILE
from bitwright.formats.labels import Labels
from bitwright.formats.targets import TRANSFORMERS
from bitwright.pipeline.manifest import MANIFEST_FILE
from bitwright.pipeline.quantized import Quantized
from bitwright.report.comparison import figure_rows, how_scored, in_use, scored_on
from bitwright.report.evidence import against_baseline, checking_lines, on_answers, on_checking, score_of
from bitwright.report.html.output import REPORT_FILE
from bitwright.report.running import as_argument, drafting_of, hub_lines, run_lines, task_of
from bitwright.report.statements import FAILED, caveats, making_of, memory_of
from bitwright.report.terms import terms_of
from bitwright.sizes import format_size
from bitwright.store.readout import Task

RUNNING = "## Running it"
LOST = "## What was lost"
#: A ladder's card has these two until it is published.
ANY_REPOSITORY = "OWNER/REPOSITORY"
ASK_FOR_ID = ", with this repository's id in the first line:"

_FLAGS = {"pins": "--set"}
_LIBRARIES = {"mlx": "mlx", "jang": "mlx", "autoround": "transformers", "compressed-tensors": "transformers"}
#: All but what is never markup. A colon is markup in a link, and so is the dot after www.
_MARKUP = re.compile(r"[^A-Za-z0-9 .,/%;:'()-]|:(?! )|(?<=www)\.", re.IGNORECASE | re.ASCII)


def command_line(verb: str, source: SourceRecord, options: Mapping[str, Any]) -> str:
    """Return the command that makes the same output again, from options named as in the Python function."""
    model = f"{source.name}@{source.revision}" if source.revision else source.name
    adapter = source.adapter if source.adapter != source.name else None
    words = ["bitwright", verb, as_argument(model)]
    for name, given in {"adapter": adapter, **options}.items():
        flag = _FLAGS.get(name, f"--{name.replace('_', '-')}")
        values = given if isinstance(given, list | tuple) else [given]
        for value in values:
            if value is True:
                words.append(flag)
            elif value is not None and value is not False:
                words += [flag, str(value)]
    return shlex.join([*words, "-o", "OUT"])


def front_matter(result: Quantized, labels: Labels) -> str:
    """Return the card's YAML header, from which the Hub takes the base model, licence, library and task."""
    kind = result.manifest.format
    misread = any(TRANSFORMERS in output.manifest.cautions for output in (result, *result.rungs))
    library = "vllm" if misread else _LIBRARIES.get(kind)
    if library == "transformers" and result.manifest.source.task in (Task.EMBEDDING, Task.RANKING):
        library = "sentence-transformers"
    bases = list(labels.lineage.models)
    relation = labels.lineage.relation
    front = {
        **({"base_model": bases if len(bases) > 1 else bases[0], "base_model_relation": relation} if bases else {}),
        **labels.terms,
        **({"library_name": library} if library else {}),
        "pipeline_tag": task_of(result),
        "tags": ["bitwright", "quantized", kind],
    }
    return f"---\n{yaml.safe_dump(front, sort_keys=False)}---"


def origin_of(source: SourceRecord) -> str:
    """Name the source with its revision and its adapter, escaped for Markdown."""
    pinned = f" at revision {source.revision}" if source.revision else ""
    adapter = "its adapter" if source.adapter == source.name else f"the adapter {source.adapter}"
    return escaped(source.name + pinned + (f" with {adapter} merged in" if source.adapter else ""))


def failure_banner(result: Quantized) -> str:
    """Return what a card says before anything else about files that failed a check."""
    if result.passed:
        return ""
    said = "Some of these files failed Bitwright's checks, and should not be used." if result.rungs else FAILED
    return "\n".join([f"**{said}**\n", *(f"- {escaped(failure)}" for failure in result.failures)])


def running_paragraphs(result: Quantized, before: Sequence[str] = (), modelfile: str = MODELFILE) -> list[str]:
    """Return the commands that run an output after those `before`, and the releases that they need."""
    lines = run_lines(result, modelfile)
    if not lines:
        return ["No runtime that Bitwright knows is expected to load these files."]
    requirements = " ".join(result.manifest.requirements.values())
    return [code("\n".join([*before, *lines])), escaped(requirements), drafting_of(result)]


def model_card(result: Quantized, command: str, labels: Labels, notes: Sequence[str], target: Format) -> str:
    """Return the card of one output. `command` made it, and `notes` are the notices that still hold for it."""
    plan = result.plan
    manifest = result.manifest
    score = score_of(result)
    paragraphs = [
        front_matter(result, labels),
        failure_banner(result),
        f"# {escaped(labels.name or '')}, {manifest.bpw:.2f} bits per weight, {manifest.format}",
        f"A quantization of {origin_of(manifest.source)}, in {format_size(result.file_bytes)}. "
        "The original's licence and terms apply.",
        escaped(against_baseline(score)) if score else "",
        projector_of(result),
        RUNNING,
        "In this folder:",
        *running_paragraphs(result),
        escaped(memory_of(plan) or _usual_memory_of(result, target)),
        *map(escaped, notes),
        *prompt_paragraphs(labels, target),
        *_measured(result),
        *map(escaped, caveats(plan, manifest)),
        *checking_paragraphs(result),
        "## How it was made",
        code(command),
        escaped(making_of(plan, manifest)),
        f"Bitwright {manifest.software['bitwright']} wrote `{PLAN_FILE}`, which has each tensor's scheme, and "
        f"`{MANIFEST_FILE}`, which has what became of it. `{REPORT_FILE}` shows both.",
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def completed_card(card: str, result: Quantized, repository: str) -> str:
    """Return a card with its repository's id, and the lines that run `result` from there. It may have been edited."""
    card = card.replace(ASK_FOR_ID, ":").replace(ANY_REPOSITORY, repository)
    lines = hub_lines(result, repository)
    if not lines:
        return card
    from_hub = code("\n".join(lines))
    return card.replace(f"{RUNNING}\n", f"{RUNNING}\n\nStraight from the Hub:\n\n{from_hub}\n", 1)


def projector_of(result: Quantized) -> str:
    """Return a sentence on the towers' file, or nothing if there is none."""
    name = result.projector
    return f"Images or audio also need `{name}`, of {format_size(result.files[name])}." if name else ""


def how_measured(comparison: Comparison) -> str:
    """Return the sentences that say on what text, and in which runtime, the figures were measured."""
    return (
        f"Measured against {escaped(comparison.source)}, {scored_on(comparison)}. {escaped(how_scored(comparison))} "
        f"{terms_of(comparison.task).meaning} No task was run."
    )


def _measured(result: Quantized) -> list[str]:
    if not (comparison := result.comparison):
        return ["It was not compared with the original."]
    score = comparison.artifacts[0].model_copy(update={"bytes": result.file_bytes})
    scores = [score, score.baseline.score] if score.baseline else [score]
    headings = ("Figure", "This model", score.baseline.tool) if score.baseline else ("Figure", "Value")
    figures = table([headings, *figure_rows(scores)])
    return [LOST, how_measured(comparison), figures, on_answers(scores), in_use(score)]


def _usual_memory_of(result: Quantized, target: Format) -> str:
    if target.inventory.readout:
        return ""
    memory = usual_memory(target)
    needed = format_size(memory.needed(result.file_bytes))
    return f"For one sequence of {memory.context:,} tokens, {memory.runtime} needs about {needed} of memory."


def prompt_paragraphs(labels: Labels, target: Format) -> list[str]:
    """Return the section on the prompt's format, for a model that has a chat template, or an embedder's prompts."""
    readout = target.inventory.readout
    if readout and readout.task is Task.EMBEDDING and (readout.query_prompt or readout.passage_prompt):
        said = "A query and a passage go after these prompts. Only Sentence Transformers adds them for you."
        return ["## Prompt format", said, code(f"{readout.query_prompt}{{query}}\n{readout.passage_prompt}{{passage}}")]
    if not labels.prompt:
        return []
    said = "The files hold this template, so a chat needs no setting. It is for programs that send raw text."
    return ["## Prompt format", code(labels.prompt.rstrip("\n")), said]


def checking_paragraphs(output: Quantized) -> list[str]:
    """Return the section on how to measure a GGUF's KL with llama.cpp alone."""
    lines = checking_lines(output)
    return ["## Checking these figures", code("\n".join(lines)), on_checking(output)] if lines else []


def table(rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table whose first row has the headings. All columns but the first are aligned right."""
    headings, *body = rows
    rule = ("---", *["---:"] * (len(headings) - 1))
    return "\n".join(f"| {' | '.join(row)} |" for row in (headings, rule, *body))


def escaped(text: str) -> str:
    """Replace each character that could be Markdown or HTML with its entity."""
    return _MARKUP.sub(lambda found: f"&#{ord(found[0])};" if found[0].isprintable() else " ", text)


def code(text: str) -> str:
    """Return a block of code. It is indented, since a fence could be closed from within."""
    return "\n".join(f"    {''.join(c if c.isprintable() else ' ' for c in line)}" for line in text.split("\n"))
