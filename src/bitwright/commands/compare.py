"""`bitwright compare`: how far quantized models are from their source."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from bitwright.allocate.plan import parse_record
from bitwright.backend.resources import PROCESS_BYTES, Resources
from bitwright.calibrate.corpus import CorpusReader
from bitwright.calibrate.documents import Reader
from bitwright.errors import BitwrightError
from bitwright.evaluate.comparison import Compared, compare_models
from bitwright.evaluate.examples import EXAMPLES, built_in_examples, corpus_examples
from bitwright.evaluate.results import Comparison, Score
from bitwright.evaluate.runtimes import find_scorer
from bitwright.evaluate.text import LENGTH, Scored, built_in_windows, text_windows
from bitwright.formats.gguf.read import UnrelatedError
from bitwright.formats.gguf.readout import readout_faults
from bitwright.formats.read.layout import read_stored_layout
from bitwright.formats.read.model import Artifact, open_model
from bitwright.inspecting.checkpoint import checkpoint_items
from bitwright.inspecting.gguf import gguf_items
from bitwright.pipeline.estimate import comparison_batch, comparison_peak
from bitwright.pipeline.extras import Extras
from bitwright.pipeline.job import saved_traces
from bitwright.pipeline.manifest import MANIFEST_FILE, Manifest
from bitwright.pipeline.selftest import self_tested
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.report.html.comparison import Breakdown, comparison_page
from bitwright.store.locate import Location
from bitwright.store.staging import new_file, write_new
from bitwright.store.work import work_folder
from bitwright.text.examples import Encoder
from bitwright.textfiles import parse_json_object

#: Windows of more tokens than this in all are checked against the memory before they are made.
_MANY_TOKENS = 2**20


def compare(
    source: Location,
    artifacts: Location | Sequence[Location],
    *,
    adapter: Location | None = None,
    text: Location | None = None,
    windows: int | None = None,
    length: int | None = None,
    runtime: bool = False,
    answers: bool = False,
    tasks: str | Sequence[str] = (),
    images: Location | None = None,
    limit: int | None = None,
    work_dir: Location | None = None,
    min_quality_retention: float | None = None,
    max_size_ratio: float | None = None,
    html: Location | None = None,
    max_memory: int | str | None = None,
    device: str | None = None,
    llama_cpp: Location | None = None,
    reporter: Reporter | None = None,
) -> Comparison:
    """Run each artifact's written files beside the source, and measure what was lost.

    Args:
        source: The original model: a folder, or a Hub id with an optional `@revision`.
        artifacts: One or more quantized models, named likewise.
        adapter: A LoRA adapter that was merged into the source.
        text: A file of text or conversations. By default a short built-in sample, which calibration never uses.
        windows: How many windows, spread evenly over the text. By default up to 16, or 256 examples for a model that
            does not generate text.
        length: Tokens per window, or the most of an example. By default 256.
        runtime: Score through llama.cpp, mlx-lm or vLLM, whichever each artifact is for.
        answers: Also compare greedy answers to some built-in questions.
        tasks: lm-eval tasks, by name or as YAML files.
        images: A picture, a folder of them, or a file of chats with some. The KL of the answers is added.
        limit: The most questions of each task, and the most pictures.
        work_dir: Keeps the source's side, for later comparisons on the same text.
        min_quality_retention, max_size_ratio: Limits. An artifact that misses one has it in its `failures`.
        html: A new file for a report that a browser shows.
    """
    names = [artifacts] if isinstance(artifacts, str | os.PathLike) else list(artifacts)
    if not names:
        raise BitwrightError("There is nothing to compare. Name at least one quantized model after the source.")
    if (windows is not None and windows < 1) or (length is not None and length < 2):
        raise BitwrightError("A comparison needs at least one window of two tokens. Raise --windows or --length.")
    reporter = reporter or Reporter()
    resources = Resources.of(device, max_memory)
    page = new_file(html)
    resources = self_tested(resources, reporter)
    checkout = None if llama_cpp is None else os.fspath(llama_cpp)
    original = Source(source, reporter, resources, adapter=adapter, llama_cpp=checkout)
    opened = [(open_model(name), os.fspath(name)) for name in names]
    inventory = original.inventory
    tokenizer = original.tokenizer

    _check_options_for_task(
        original, answers=answers, tasks=tasks, images=images, min_quality_retention=min_quality_retention
    )
    length = length or inventory.longest(LENGTH)
    remedy = ", or ask for a shorter --length"
    if windows:
        remedy += " or fewer --windows"
    if windows and windows * length > _MANY_TOKENS:
        resources.fit(
            lambda _: comparison_peak(inventory, (windows, length), 1, len(opened), resources),
            resources.capacity(),
            remedy,
        )
    scored = _read_windows(original, text, windows, length, reporter)

    for artifact, name in opened:
        if not tokenizer.agrees_with(artifact.vocabulary(inventory)):
            raise BitwrightError(
                f"{name} has another tokenizer than {source}, so their predictions cannot be compared. "
                "Name the model that it was made from."
            )
    scorers = [find_scorer(artifact, name, checkout, inventory.task) if runtime else None for artifact, name in opened]
    if any(scorer and scorer.is_mlx_on_cpu for scorer in scorers):
        reporter.notice(
            f"MLX has no GPU here, and on a CPU its {scored.windows.numel():,} tokens may take hours. To score fewer, "
            "lower --windows or --length."
        )
    extras = Extras(original, reporter, answers, tasks, limit, images)
    if images and any(artifact.gguf for artifact, _ in opened):
        reporter.notice("An mmproj file is not read, so for a GGUF the source's own tower sees the pictures.")

    at_once, needed = _fit_batch(original, scored.windows, len(opened), remedy)
    batches = resources.backend.batches
    first_tokens = batches.tokens
    with resources.claimed(needed, remedy), ExitStack() as stack:
        traces = None
        if work_dir is not None:
            work = stack.enter_context(work_folder(Path(work_dir).expanduser(), named=True, clears=False))
            traces = saved_traces(original.identified(), work)
        compared = [
            replace(_beside(artifact, name, original, checkout, towers=bool(images)), scorer=scorer)
            for (artifact, name), scorer in zip(opened, scorers, strict=True)
        ]
        for one in compared:
            extras.check(one)
        reference = Compared(os.fspath(source), original.artifact.nbytes, original.model)

        def run() -> Comparison:
            # Running out of memory shrinks the device's batches, and the windows that go together shrink with them.
            together = max(1, at_once * batches.tokens // first_tokens)
            return compare_models(reference, compared, scored, reporter, together, traces)

        result = resources.retry_on_oom(run, reporter)
        extras.add(compared, result.artifacts)
    original.check_unchanged()

    for score, one in zip(result.artifacts, compared, strict=True):
        if inventory.readout and one.stored and one.stored.gguf:
            score.failures += readout_faults(one.stored.gguf, inventory)
        _apply_limits(score, min_quality_retention, max_size_ratio)
    if page:
        write_new(page, comparison_page(result, {name: _breakdown(artifact) for artifact, name in opened}))
    return result


def _read_windows(source: Source, text: Location | None, count: int | None, length: int, reporter: Reporter) -> Scored:
    """Return the windows to score on, from the user's text or else from the built-in sample."""
    if source.inventory.readout:
        return _read_examples(source, text, count or EXAMPLES, length, reporter)
    if text is None:
        return built_in_windows(source.tokenizer, count, length)
    memory = source.resources.memory
    content = Reader(source.tokenizer, reporter, memory).read(Path(text).expanduser())
    label = os.fspath(text)
    return Scored(text_windows(content, source.tokenizer, count, length, label, memory - PROCESS_BYTES), label)


def _read_examples(source: Source, text: Location | None, count: int, length: int, reporter: Reporter) -> Scored:
    encoder = Encoder(source.tokenizer, source.inventory, length)
    if text is None:
        return built_in_examples(encoder, count)
    corpus = CorpusReader(source.tokenizer, reporter, source.resources.memory).corpus(Path(text).expanduser())
    return corpus_examples(corpus, encoder, count, os.fspath(text))


def _check_options_for_task(source: Source, **options: object) -> None:
    """Refuse any of these options, which are for generated text, if the source generates none."""
    given = [f"--{name.replace('_', '-')}" for name, value in options.items() if value]
    if given and source.inventory.readout:
        raise BitwrightError(f"{given[0]} is for models that generate text, and {source.name} does not. Drop it.")


def _fit_batch(source: Source, windows: Tensor, artifacts: int, remedy: str) -> tuple[int, int]:
    """Fit the device's batch sizes to its memory, and return how many windows go together and the peak then."""
    resources = source.resources

    def batch_and_peak() -> tuple[int, int]:
        return comparison_batch(source.inventory, windows, artifacts, resources)

    resources.fit(lambda _: batch_and_peak()[1], resources.capacity(), remedy)
    return batch_and_peak()


def _apply_limits(score: Score, min_quality_retention: float | None, max_size_ratio: float | None) -> None:
    """Add to a score's failures each limit that it misses. A figure that is NaN misses its limit."""
    retention = score.quality_retention
    if min_quality_retention is not None and retention is not None and not retention >= min_quality_retention:
        score.failures.append(f"quality retention {retention:.4f} is below {min_quality_retention}")
    if max_size_ratio is not None and not score.size_ratio <= max_size_ratio:
        score.failures.append(f"size ratio {score.size_ratio:.4f} is above {max_size_ratio}")


def _beside(artifact: Artifact, name: str, source: Source, llama_cpp: str | None, *, towers: bool) -> Compared:
    """Make an artifact ready to run beside its source.

    A GGUF is checked against the source and completed from it, so a rotated one needs the source rotated too.
    """
    try:
        return Compared.of(artifact, name, source.weights, llama_cpp, towers=towers)
    except UnrelatedError:
        for rotated in source.rotated_weights():
            with suppress(UnrelatedError):
                return Compared.of(artifact, name, rotated, llama_cpp, towers=towers)
        raise


def _breakdown(artifact: Artifact) -> Breakdown:
    """Return an artifact's tensors for the report, with its manifest if Bitwright made it."""
    items = gguf_items(artifact.gguf) if artifact.gguf else checkpoint_items(read_stored_layout(artifact.checkpoint))
    try:
        stored = parse_json_object(artifact.store.read(MANIFEST_FILE) or b"", MANIFEST_FILE)
        manifest = parse_record(Manifest, stored, MANIFEST_FILE)
    except BitwrightError:  # Another tool made it.
        return Breakdown(items, None)
    # A folder may hold several GGUF files, and the manifest describes only one.
    if artifact.gguf and manifest.bytes != artifact.nbytes:
        return Breakdown(items, None)
    return Breakdown(items, manifest)
