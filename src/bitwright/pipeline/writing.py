"""Put the rounded pieces together into the files that the runtime loads."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from bitwright.allocate.allocation import schemes_of
from bitwright.allocate.placement import Side, side_of
from bitwright.allocate.plan import Plan, PlannedTensor
from bitwright.allocate.units import centres
from bitwright.backend.memory import release_memory
from bitwright.codecs.codec import Tensors
from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError
from bitwright.formats.base import Contents, Outcome, Writer
from bitwright.formats.labels import Labels
from bitwright.formats.read.model import open_model
from bitwright.model.graph.selection import selection_rule
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.pipeline.job import Job
from bitwright.round.lossless import check_repacked
from bitwright.round.tasks import Task
from bitwright.store.layout import CONFIG
from bitwright.store.scratch import Saved, is_intact
from bitwright.store.side_files import GENERATION_CONFIG, TOKENIZER_CONFIG, copy_side_files

_GENERIC_CLASS = (
    f"{TOKENIZER_CONFIG} now names PreTrainedTokenizerFast, since the source's class splits some text otherwise than "
    "its tokenizer.json."
)
_FORCED_CLASS = (
    "Transformers' AutoTokenizer, which mlx-lm and vLLM use, splits some text otherwise than tokenizer.json, as it "
    "does for the source. It chooses the class of this type of model itself, so no setting in the files changes that."
)


class Written(NamedTuple):
    """What `write_model` has put in a folder."""

    #: What became of each weight.
    outcomes: dict[str, list[Outcome]]
    side_files: tuple[str, ...]
    #: Source tensors that are in a file apart from the model, each with the reason.
    set_aside: dict[str, str]
    #: Whether `--split` has put the language model in several files.
    is_split: bool
    #: The preset of llama.cpp that gave the size, if one did.
    preset: str | None


def write_model(job: Job, plan: Plan, rounded: Sequence[Task], folder: Path, labels: Labels | None = None) -> Written:
    """Write the weights, the side files and the format's config into `folder`.

    Tensors that were only repacked are read back, and must have the source's values.
    """
    source = job.source
    plan = _in_order_of_writing(job, plan)
    schemes = {entry.name: schemes_of(job.target, entry) for entry in plan.tensors}
    outcomes = _write_weights(job, plan, _tasks_by_weight(rounded), folder)
    side_files = copy_side_files(source.local.checkpoint, folder, calibration=_calibration_paths(job))
    contents = Contents(
        folder,
        source.name,
        schemes,
        outcomes,
        lambda: source.tokenizer,
        labels or Labels(),
        source.local,
        context=plan.memory.context if plan.memory else None,
        cache_bits=plan.kv_cache.default_bits if plan.kv_cache else 16,
    )
    description = job.target.describe(contents)
    for notice in description.notices:
        _note(job, notice)
    # A GGUF has no config, and holds its own tokenizer. An embedder's must stay as it is, or its vectors would change.
    if (folder / CONFIG).exists() and not source.inventory.readout:
        with suppress(BitwrightError):  # If there is no tokenizer, the step that needs one says so.
            side_files = tuple(dict.fromkeys((*side_files, *_complete_tokenizer(job, folder))))
    repacked = [name for name, (first, *_) in outcomes.items() if first.scheme != str(FLOAT) and first.tokens is None]
    if repacked:
        read_back = open_model(folder)
        if source.inventory.readout:
            read_back = read_back.beside(source.weights, job.target.options.llama_cpp, is_ours=True)
        check_repacked(source.weights, Weights(read_back), repacked, job.reporter)
    source.check_unchanged()
    return Written(outcomes, side_files, dict(description.set_aside), description.is_split, contents.labels.preset)


def _in_order_of_writing(job: Job, plan: Plan) -> Plan:
    """Put the host's tensors first, if the plan has two memories. llama.cpp maps all from their first to their last."""
    host = plan.memory and plan.memory.host
    if not host:
        return plan
    inventory = job.source.inventory

    def is_elsewhere(tensor: PlannedTensor) -> bool:
        return side_of(inventory, inventory.weights[tensor.name], host.expert_layers) not in (Side.HOST, Side.BOTH)

    return plan.model_copy(update={"tensors": tuple(sorted(plan.tensors, key=is_elsewhere))})


def _tasks_by_weight(rounded: Sequence[Task]) -> dict[str, list[Task]]:
    """Group the tasks by the weights that they hold, and refuse a result that was damaged since it was saved."""
    tasks: dict[str, list[Task]] = defaultdict(list)
    for task in rounded:
        if not is_intact(task.result):  # It may have lain there for hours.
            raise BitwrightError(
                f"{task.result} was damaged while the job ran. Check the disk, or name another with --work-dir; "
                "the same command rounds that piece again."
            )
        for name in task.schemes:
            tasks[name].append(task)
    return tasks


def _write_weights(job: Job, plan: Plan, tasks: dict[str, list[Task]], folder: Path) -> dict[str, list[Outcome]]:
    """Write each planned tensor, from its tasks' results or else from the source, and return what became of it."""
    writer = job.target.writer(folder)
    keep = job.target.keeper()
    outcomes = {}
    with job.reporter.stage("Writing", plan.bytes) as advance:
        for entry in plan.tensors:
            weight = job.source.inventory.weights[entry.name]
            if entry.name in tasks:
                outcomes[entry.name] = _write_rounded(writer, weight, tasks[entry.name])
            else:
                outcomes[entry.name] = [_write_unrounded(job, writer, keep, weight)]
            release_memory()
            advance(entry.bytes)
        writer.finish()
    return outcomes


def _calibration_paths(job: Job) -> list[Path]:
    """Return the local files and folders that were given as calibration text."""
    paths = [Path(given).expanduser() for given in job.settings.sources if isinstance(given, str | os.PathLike)]
    return [path for path in paths if os.path.exists(path)]  # noqa: PTH110 - Unlike Path.exists, it takes any string.


def _note(job: Job, notice: str) -> None:
    """Give a notice once, and keep it for the card."""
    if notice not in job.notices:
        job.notices.append(notice)
        job.reporter.notice(notice)


def _complete_tokenizer(job: Job, folder: Path) -> tuple[str, ...]:
    """Mend the tokenizer's files for the runtimes that load it through Transformers. Return those that changed."""
    tokenizer = job.source.tokenizer
    changed = []
    if tokenizer.class_differs():
        if tokenizer.name_generic_class(folder):
            changed.append(TOKENIZER_CONFIG)
        _note(job, _GENERIC_CLASS if changed else _FORCED_CLASS)
    stops = tokenizer.complete_stops(folder)
    if stops:
        changed.append(GENERATION_CONFIG)
        job.reporter.notice(f"{GENERATION_CONFIG} gains the stop ids {stops}, which the source keeps elsewhere.")
    return tuple(changed)


def _write_unrounded(job: Job, writer: Writer, keep: Callable[[Weight, Tensor], Tensors], weight: Weight) -> Outcome:
    """Copy a weight that stays in float, centring it if it is a selection bias that needs that."""
    values = job.source.weights.load(weight)
    if centres(job.target, weight):
        values = values - selection_rule(job.source.inventory.config).centre(values.numpy())
    tensors = keep(weight, values)
    writer.add({name: [tensor] for name, tensor in tensors.items()})
    return Outcome(str(FLOAT), tuple(tensors), sum(tensor.nbytes for tensor in tensors.values()))


def _write_rounded(writer: Writer, weight: Weight, tasks: Sequence[Task]) -> list[Outcome]:
    """Join a weight's pieces, which are read one at a time as the writer asks for them."""
    outcomes: list[Outcome] = []
    files_by_tensor: dict[str, list[Saved]] = defaultdict(list)
    for task in tasks:
        saved = Saved(task.result)
        notes = saved.notes()[weight.name]
        found = [Outcome(**noted | {"stored_as": tuple(noted["stored_as"])}) for noted in notes]
        for name in dict.fromkeys(name for outcome in found for name in outcome.stored_as):
            files_by_tensor[name].append(saved)
        outcomes += found
    writer.add({name: _pieces(name, files) for name, files in files_by_tensor.items()})
    return outcomes


def _pieces(name: str, files: list[Saved]) -> Iterator[Tensor]:
    return (saved.load(name) for saved in files)
