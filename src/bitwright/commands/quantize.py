"""`bitwright quantize`."""

import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from bitwright.allocate.plan import PLAN_FILE, Effort, Plan
from bitwright.allocate.request import SizeRequest
from bitwright.backend.precision import PrecisionName
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.formats.axquant.schema import AxPlan
from bitwright.formats.base import Format
from bitwright.formats.labels import Labels
from bitwright.formats.options import Cache, Hardware, Refit
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.choosing import choose_plan, enlarged_plan
from bitwright.pipeline.job import Job, open_job
from bitwright.pipeline.ladder import Ladder, as_ladder
from bitwright.pipeline.output import Quantized, record_output, report_failures
from bitwright.pipeline.planning import Choices, check_job, check_split, list_choices, price_model, with_safe_biases
from bitwright.pipeline.request import Request, Settings, Text
from bitwright.pipeline.selftest import check_workers, self_tested
from bitwright.pipeline.source import Source
from bitwright.pipeline.stages import measure_model, round_model
from bitwright.pipeline.writing import write_model
from bitwright.progress import Reporter
from bitwright.report.card import command_line
from bitwright.report.documents import write_documents, write_ladder_documents
from bitwright.store.loaded import as_location
from bitwright.store.locate import Location
from bitwright.store.staging import check_new, staged_folder
from bitwright.store.work import beside, is_work_folder, work_folder


def quantize(
    model: Location | nn.Module,
    output: Location,
    *,
    to: str | None = None,
    adapter: Location | None = None,
    tokenizer: Any = None,
    bpw: float | Sequence[float] | None = None,
    size: int | str | None = None,
    bits: int | str | None = None,
    group_size: int | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    like: str | Sequence[str] | None = None,
    max_kl: float | None = None,
    plan: Plan | AxPlan | Location | None = None,
    pins: Sequence[str] = (),
    towers: int | str | None = None,
    policy: str | None = None,
    ignore_speed: bool = False,
    low_bits: bool = False,
    hadamard: int | None = None,
    rotate: bool = False,
    refit: Refit | Sequence[Refit] = (),
    centre_biases: bool = False,
    drop_mtp: bool = False,
    metadata_from: Location | None = None,
    llama_cpp: Location | None = None,
    name: str | None = None,
    base_model: str | None = None,
    split: int | str | None = None,
    hardware: Hardware | None = None,
    tensor_parallel: int | None = None,
    weights_only: bool = False,
    kv_cache: Cache | None = None,
    effort: Effort | None = None,
    calibration: Text | None = None,
    tokens: int | None = None,
    seed: int | None = None,
    work_dir: Location | None = None,
    max_memory: int | str | None = None,
    max_disk: int | str | None = None,
    device: str | None = None,
    precision: PrecisionName | None = None,
    ray: str | None = None,
    reporter: Reporter | None = None,
) -> Quantized:
    """Quantize a model into the new folder `output`, and compare the result with its source.

    Each argument is the option of the same name in docs/commands.md; `pins` is `--set`.

    Args:
        model: A folder, a Hub id with an optional `@revision`, a folder's URL, or a loaded Transformers or PEFT model.
        tokenizer: That of a loaded model. By default, the one where the model was loaded from.
        to: The format. By default the plan's, or `mlx`.
        bpw, size, bits, fit, like, max_kl, plan: The size, in one way. `size` and `fit` take bytes, or `"700MB"`.
            Several values of `like` and `bpw` make a ladder, whose sizes are the result's `rungs`.
        effort, calibration, tokens, seed: By default the plan's; without one, standard effort on text that the
            model writes itself, with seed 0. `calibration` may be a list of strings or conversations, or of paths.
        work_dir: Where measurements are kept for later runs. By default they go beside `output`, and are removed
            once it is complete.

    Returns:
        The output. Check `passed` before you use it: files that fail a closing check are kept, and raise nothing.

    Raises:
        BitwrightError: For unusable input, before the long work starts.
    """
    request, reporter, path = Request.of(locals()), reporter or Reporter(), Path(output).expanduser()
    request = as_ladder(request, path)
    ladder = Ladder(path, request, reporter) if request.rungs else None
    if not ladder:
        check_new(path, folder=True)
    work = _work_path(path, plan, work_dir)
    with as_location(model, tokenizer, path) as location:
        resources = Resources.of(device, max_memory, max_disk, precision, cluster=bool(ray))
        source = Source(location, reporter, resources, request.no_mtp, adapter, rotate=request.options.rotate)
        options = with_safe_biases(source.require_original(), request.options, reporter)
        target = request.format(source.inventory, options)
        sizes = [_size(source, target, request, one, reporter) for one in request.rungs or [request.size]]
        source.move_to(self_tested(resources, reporter))
        with (
            work_folder(work, named=work_dir is not None, keep=work_dir is not None or work != beside(path)),
            ladder.held() if ladder else staged_folder(path) as folder,
            open_job(source, target, _settings(request, sizes, reporter), work, ray, reporter) as job,
        ):
            check_workers(job)
            if ladder:
                result = _climb(job, request, sizes, ladder, folder)
            else:
                ((choices, labels),) = sizes
                check_job(job, choices, path)
                text = job.calibrate()
                measure_model(job, text, choices.candidates, compared=max_kl is None)
                result = _make(job, text, choices, labels, folder, path)
                write_documents(result, folder, _command(result, request, [request.size]), labels, target.notices)
            report_failures(job, result)
    return result


class _Size(NamedTuple):
    choices: Choices
    labels: Labels


def _make(job: Job, text: Calibration | None, choices: Choices, labels: Labels, folder: Path, path: Path) -> Quantized:
    """All that follows measuring, for one size."""

    def carry_out(plan: Plan) -> Quantized:
        rounded = round_model(job, text, plan)
        written = write_model(job, plan, rounded, folder, labels)
        return record_output(job, text, plan, written, folder, path)

    frontier = price_model(job, text, choices)
    result = carry_out(choose_plan(job, text, frontier))
    # A larger size can mend a missed --max-kl, but no other failure.
    if result.comparison and len(result.failures) == 1:
        larger = enlarged_plan(job, text, frontier, result.plan, result.comparison.artifacts[0].kl)
        if larger:
            shutil.rmtree(folder)
            folder.mkdir()
            result = carry_out(larger)
    return result


def _climb(job: Job, request: Request, sizes: list[_Size], ladder: Ladder, folder: Path) -> Quantized:
    """Make the rungs that the ladder lacks. Its card is brought up to date after each."""
    left = [(asked, *size) for asked, size in zip(request.rungs, sizes, strict=True) if ladder.lacks(size.labels.stem)]
    check_job(job, replace(sizes[0].choices, nbytes=sum(choices.nbytes for _, choices, _ in left)), ladder.path)
    ladder.check_same_inputs(job)
    text = job.calibrate()
    ladder.check_same(keys.ladder_text(text.record if text else None))

    def describe() -> Quantized:
        result, asked = ladder.finished(job, folder)
        command = _command(result, request, asked)
        write_ladder_documents(result, folder, command, sizes[0].labels, ladder.notes, job.target)
        ladder.publish(folder)
        return result

    measure_model(job, text if left else None, sizes[0].choices.candidates, compared=True)
    for asked, choices, labels in left:
        job.reporter.notice(f"Making {labels.stem}.")
        rung = _make(job, text, choices, labels, folder, ladder.path / labels.stem)
        write_documents(rung, folder, _command(rung, request, [asked]), labels, job.target.notices)
        ladder.add(labels.stem, asked, rung, folder, job.target.notices)
        result = describe()
    return result if left else describe()


def _size(
    source: Source, target: Format, request: Request, size: SizeRequest | Plan | AxPlan, reporter: Reporter
) -> _Size:
    labels = request.labels.completed(source.checkpoint)
    preset, label = (size.preset, size.label) if isinstance(size, SizeRequest) else (None, None)
    stem = "-".join(filter(None, (labels.name, label))) if request.rungs or request.labels.name else labels.stem
    try:
        choices = list_choices(source, target, size, reporter)
        check_split(target, choices, labels.split)
    except BitwrightError as error:
        if request.rungs:
            raise BitwrightError(f"For {label}: {error}") from error
        raise
    return _Size(choices, replace(labels, stem=stem, preset=preset))


def _settings(request: Request, sizes: list[_Size], reporter: Reporter) -> Settings:
    settings = request.settings
    if not settings.calibrated and not settings.planned and (settings.sources or settings.tokens):
        reporter.notice("--effort quick uses no calibration, so --calibration and --tokens have no effect.")
    return replace(settings, effort="quick") if all(size.choices.lossless for size in sizes) else settings


def _command(result: Quantized, request: Request, sizes: Sequence[SizeRequest | Plan | AxPlan]) -> str:
    """With only what decides the output, and no path of this machine."""
    made, text = result.manifest, result.manifest.calibration
    asked = [asdict(size) for size in sizes if isinstance(size, SizeRequest)]
    several = {key: [size[key] for size in asked] for key in ("like", "bpw")}
    options = {
        "to": made.format,
        **(asked[0] | several if asked else {"plan": PLAN_FILE}),
        **result.plan.options.model_dump(),
        **{key: getattr(request.labels, key) for key in ("name", "base_model", "split")},
        "effort": made.effort,
        "calibration": text and text.arguments,
        "tokens": text and text.asked_tokens,
        "seed": made.seed or None,
    }
    return command_line("quantize", made.source, options)


def _work_path(output: Path, plan: Plan | AxPlan | Location | None, work_dir: Location | None) -> Path:
    if work_dir is None:
        planned = None if plan is None or isinstance(plan, Plan | AxPlan) else beside(Path(plan).expanduser())
        return planned if planned and is_work_folder(planned) else beside(output)
    work = Path(work_dir).expanduser()
    if work.resolve().is_relative_to(output.resolve()):
        raise BitwrightError(f"The work folder cannot be inside {output}, which appears only when complete. Move it.")
    return work
