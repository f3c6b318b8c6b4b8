"""The preparation that `quantize` and `plan` share: from a request to a job that is ready to run."""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, TypeVar

from bitwright.allocate.axquant.schema import AxPlan
from bitwright.allocate.plan import Plan
from bitwright.allocate.request import SizeRequest
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.labels import Labels
from bitwright.pipeline.choices import Choices, check_split, list_choices, usual_size
from bitwright.pipeline.job import Job, open_job
from bitwright.pipeline.preflight import check_options_for_task, gguf_notices, with_safe_biases
from bitwright.pipeline.request import Request, Settings
from bitwright.pipeline.selftest import check_workers, self_tested
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.store.loaded import as_location
from bitwright.store.work import work_folder

Staged = TypeVar("Staged")


class Places(NamedTuple):
    """Where a job's output and its saved work go."""

    output: Path | None
    work: Path
    #: Whether the user named the work folder, which may then hold other things too.
    work_is_named: bool
    #: Whether the work folder stays after the job has succeeded.
    keeps_work: bool = True


class Size(NamedTuple):
    """One size to be made, with the names that its files get."""

    choices: Choices
    labels: Labels


@contextmanager
def prepare(
    request: Request, places: Places, staging: AbstractContextManager[Staged], reporter: Reporter
) -> Iterator[tuple[Job, list[Size], Staged]]:
    """Open the model, list what there is to choose, and hold the device and the folders while the job runs.

    The cheapest checks come first, so that bad input is refused before the device is tested or a folder is made.

    Args:
        staging: Gives the place where the output is built. It is entered once the work folder is held, and left
            before that is cleared, so that no work is lost if the output cannot be moved into place.

    Yields:
        The job, each size that was asked for, and what `staging` gave.
    """
    model, adapter, tokenizer = request.model
    device, max_memory, max_disk, precision, ray = request.machine
    with as_location(model, tokenizer, places.output) as location:
        resources = Resources.of(device, max_memory, max_disk, precision, cluster=bool(ray))
        options = request.options
        source = Source(
            location, reporter, resources, request.no_mtp, adapter, rotate=options.rotate, llama_cpp=options.llama_cpp
        )
        check_options_for_task(source, request)
        options = with_safe_biases(source.require_original(), options, reporter)
        target = request.format.for_source(source.artifact, source.inventory, options)
        sizes = []
        for asked in request.rungs or [request.size]:
            target, size = _size(source, target, request, asked, reporter)
            sizes.append(size)
        notices = list(dict.fromkeys(notice for size in sizes for notice in size.choices.notices))
        notices += gguf_notices(source, target, reporter)
        if not request.reads_weights:  # A preview needs no tested device, no workers and no saved work.
            with staging as staged:
                job = Job(source, target, request.settings, places.work, reporter, notices=[*target.notices, *notices])
                yield job, sizes, staged
            return
        source.move_to(self_tested(resources, reporter))
        with (
            work_folder(places.work, named=places.work_is_named, keep=places.keeps_work),
            staging as staged,
            open_job(source, target, _settings(request, sizes, reporter), places.work, ray, reporter) as job,
        ):
            job.notices.extend(notices)
            check_workers(job)
            _note_default_format(request, reporter)
            yield job, sizes, staged


def _note_default_format(request: Request, reporter: Reporter) -> None:
    """Say so if the user named no format, and the default one has no runtime on this machine.

    Only someone who watches the forecast is told. A program that takes the default has chosen it.
    """
    is_apple_silicon = platform.system() == "Darwin" and platform.machine() == "arm64"
    if request.has_default_format and reporter.wants_forecast and not request.plan_only and not is_apple_silicon:
        reporter.notice(
            "Without --to the format is mlx, which is for Apple silicon. To run the model on this machine, stop now "
            "and give --to ollama, --to llama.cpp or --to vllm."
        )


def _size(
    source: Source, target: Format, request: Request, asked: SizeRequest | Plan | AxPlan, reporter: Reporter
) -> tuple[Format, Size]:
    """Return the format for one size, and its choices and names. In a ladder, an error says which size it is about."""
    if isinstance(asked, SizeRequest) and not asked.has_size:
        asked, option = usual_size(target, asked)
        reporter.notice(f"No size was given, so it is {option}.")
    labels = request.labels if request.plan_only else source.labelled(request.labels)
    preset = asked.preset if isinstance(asked, SizeRequest) else None
    size_label = asked.label if isinstance(asked, SizeRequest) else None
    stem = labels.stem
    if request.rungs or request.labels.name:
        stem = "-".join(filter(None, (labels.name, size_label)))
    try:
        target, choices = list_choices(
            source, target, asked, reporter, reads_weights=request.reads_weights, for_axquant=request.for_axquant
        )
        check_split(target, choices, labels.split)
    except BitwrightError as error:
        if request.rungs:
            raise BitwrightError(f"For {size_label}: {error}") from error
        raise
    return target, Size(choices, replace(labels, stem=stem, preset=preset))


def _settings(request: Request, sizes: list[Size], reporter: Reporter) -> Settings:
    """Return the job's settings. A model whose matrices all keep their values is written without calibration."""
    settings = request.settings
    if request.plan_only:
        return settings
    settings = replace(settings, is_thorough=bool(request.rungs) or settings.has_baseline)
    if not settings.calibrated and not settings.planned and (settings.sources or settings.tokens):
        reporter.notice("--effort quick uses no calibration, so --calibration and --tokens have no effect.")
    if all(size.choices.lossless for size in sizes):
        return replace(settings, effort="quick")
    return settings
