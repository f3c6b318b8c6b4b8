"""`bitwright compare`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from bitwright.allocate.plan import parse_record
from bitwright.backend.resources import PROCESS_BYTES, Resources
from bitwright.calibrate.documents import Reader
from bitwright.errors import BitwrightError
from bitwright.evaluate.comparison import Compared, compare_models
from bitwright.evaluate.results import Comparison
from bitwright.evaluate.runtimes import find_scorer
from bitwright.evaluate.text import LENGTH, Scored, built_in_windows, text_windows
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.read import UnrelatedError
from bitwright.formats.read.layout import read_stored_layout
from bitwright.formats.read.model import Artifact, open_any
from bitwright.inspecting.checkpoint import checkpoint_items
from bitwright.inspecting.gguf import gguf_items
from bitwright.model.weights.inventory import Inventory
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
from bitwright.text.tokenizer import Tokenizer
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
        windows: How many windows, spread evenly over the text. By default up to 16.
        length: Tokens per window. By default 256.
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
    reporter, resources, page = reporter or Reporter(), Resources.of(device, max_memory), new_file(html)
    resources = self_tested(resources, reporter)
    original, others = Source(source, reporter, resources, adapter=adapter), [open_any(name) for name in names]
    inventory, tokenizer = original.inventory, original.tokenizer
    length = length or inventory.longest(LENGTH)
    remedy = ", or ask for a shorter --length"
    remedy += " or fewer --windows" if windows else ""
    if windows and windows * length > _MANY_TOKENS:
        resources.fit(
            lambda _: comparison_peak(inventory, (windows, length), 1, len(others), resources),
            resources.capacity(),
            remedy,
        )
    if text is None:
        scored = built_in_windows(tokenizer, windows, length)
    else:
        content, label = Reader(tokenizer, reporter, resources.memory).read(Path(text).expanduser()), os.fspath(text)
        scored = Scored(
            text_windows(content, tokenizer, windows, length, label, resources.memory - PROCESS_BYTES), label
        )
    ids = scored.windows
    for name, other in zip(names, others, strict=True):
        if not tokenizer.agrees_with(_vocabulary(other, inventory)):
            raise BitwrightError(
                f"{name} has another tokenizer than {source}, so their predictions cannot be compared. "
                "Name the model that it was made from."
            )
    checkout = None if llama_cpp is None else os.fspath(llama_cpp)
    pairs = [(other, os.fspath(name)) for other, name in zip(others, names, strict=True)]
    scorers = [find_scorer(other, name, checkout) if runtime else None for other, name in pairs]
    if any(scorer and scorer.is_mlx_on_cpu for scorer in scorers):
        reporter.notice(
            f"MLX has no GPU here, and on a CPU its {ids.numel():,} tokens may take hours. To score fewer, lower "
            "--windows or --length."
        )
    extras = Extras(original, reporter, answers, tasks, limit, images)
    if images and any(isinstance(other, GgufModel) for other in others):
        reporter.notice("An mmproj file is not read, so for a GGUF the source's own tower sees the pictures.")
    batches = resources.backend.batches
    resources.fit(lambda _: comparison_batch(inventory, ids, len(others), resources)[1], resources.capacity(), remedy)
    at_once, needed = comparison_batch(inventory, ids, len(others), resources)
    usual = batches.tokens
    with resources.claimed(needed, remedy), ExitStack() as stack:
        traces = None
        if work_dir is not None:
            work = stack.enter_context(work_folder(Path(work_dir).expanduser(), named=True, clears=False))
            traces = saved_traces(original.identified(), work)
        compared = [
            replace(_beside(other, name, original, checkout, towers=bool(images)), scorer=scorer)
            for (other, name), scorer in zip(pairs, scorers, strict=True)
        ]
        for one in compared:
            extras.check(one)
        reference = Compared(os.fspath(source), original.checkpoint.nbytes, original.model)
        result = resources.retry_on_oom(
            lambda: compare_models(
                reference, compared, scored, reporter, max(1, at_once * batches.tokens // usual), traces
            ),
            reporter,
        )
        extras.add(compared, result.artifacts)
    original.check_unchanged()
    for score in result.artifacts:
        if min_quality_retention is not None and not score.quality_retention >= min_quality_retention:
            score.failures.append(f"quality retention {score.quality_retention:.4f} is below {min_quality_retention}")
        if max_size_ratio is not None and not score.size_ratio <= max_size_ratio:
            score.failures.append(f"size ratio {score.size_ratio:.4f} is above {max_size_ratio}")
    if page:
        breakdowns = {one.name: _breakdown(other) for one, other in zip(compared, others, strict=True)}
        write_new(page, comparison_page(result, breakdowns))
    return result


def _beside(
    artifact: Artifact | GgufModel, name: str, source: Source, llama_cpp: str | None, *, towers: bool
) -> Compared:
    """A GGUF is checked against the source and completed from it, so a rotated one needs the source rotated too."""
    try:
        return Compared.of(artifact, name, source.weights, llama_cpp, towers=towers)
    except UnrelatedError:
        if (rotated := source.rotated_weights()) is None:
            raise
        return Compared.of(artifact, name, rotated, llama_cpp, towers=towers)


def _breakdown(artifact: Artifact | GgufModel) -> Breakdown:
    if isinstance(artifact, GgufModel):
        store, items = artifact.store, gguf_items(artifact)
    else:
        store, items = artifact.checkpoint.store, checkpoint_items(read_stored_layout(artifact.checkpoint))
    try:
        stored = parse_json_object(store.read(MANIFEST_FILE) or b"", MANIFEST_FILE)
        manifest = parse_record(Manifest, stored, MANIFEST_FILE)
    except BitwrightError:  # another tool made it
        return Breakdown(items, None)
    # A folder may hold several GGUF files, and the manifest is of one.
    return Breakdown(
        items, manifest if not isinstance(artifact, GgufModel) or manifest.bytes == artifact.nbytes else None
    )


def _vocabulary(artifact: Artifact | GgufModel, inventory: Inventory) -> dict[int, str]:
    if isinstance(artifact, GgufModel):
        tokens, kinds = (artifact.get(f"tokenizer.ggml.{key}") or () for key in ("tokens", "token_type"))
        # Converters respell added and unused tokens.
        return {index: token for index, (token, kind) in enumerate(zip(tokens, kinds, strict=False)) if kind == 1}
    checkpoint = artifact.checkpoint
    return Tokenizer(checkpoint.on_disk(weights=False), inventory).vocabulary if checkpoint.has_tokenizer else {}
