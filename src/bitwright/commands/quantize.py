"""`bitwright quantize`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bitwright.allocate.plan import PLAN_FILE, CalibrationRecord, Effort, Plan, load_plan
from bitwright.allocate.request import SizeRequest, lay_out
from bitwright.checkpoint.layout import read_checkpoint
from bitwright.checkpoint.locate import Location
from bitwright.checkpoint.staging import check_new, staged_folder
from bitwright.checkpoint.writer import SHARD_BYTES
from bitwright.errors import BitwrightError
from bitwright.evaluate.contest import Entrant, run_contest
from bitwright.evaluate.results import Comparison
from bitwright.evaluate.text import BUILT_IN, built_in_text, spread_windows
from bitwright.formats.registry import format_named
from bitwright.measure.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS
from bitwright.pipeline.carry_out import copy_side_files, write_model
from bitwright.pipeline.job import Job, adopt_plan, software
from bitwright.pipeline.manifest import MANIFEST_FILE, Manifest, account
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.work import beside, is_work_folder, work_folder
from bitwright.progress import Reporter
from bitwright.runner.matmul import fast_matmul
from bitwright.runner.memory import retained_heap
from bitwright.textfiles import write_json


@dataclass(frozen=True)
class Quantized:
    """A finished output folder, with the plan and the manifest that it holds."""

    output: Path
    plan: Plan
    manifest: Manifest

    @property
    def comparison(self) -> Comparison | None:
        return self.manifest.comparison


@fast_matmul()
@retained_heap()
def quantize(
    model: Location,
    output: Location,
    *,
    to: str | None = None,
    bpw: float | None = None,
    size: int | str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    plan: Plan | Location | None = None,
    pins: Sequence[str] = (),
    effort: Effort | None = None,
    calibration: Location | None = None,
    tokens: int | None = None,
    seed: int | None = None,
    work_dir: Location | None = None,
    reporter: Reporter | None = None,
) -> Quantized:
    """Quantize a model into the new folder `output`, and compare the result with its source.

    Args:
        model: A folder, or a Hub id with an optional `@revision`.
        to: The format. By default the plan's, or `mlx`.
        bpw, size, bits, plan: The size, in exactly one way. `size` is bytes, or text such as `"700MB"`.
        group_size: Goes with `bits`.
        pins: Schemes fixed by hand, each `GLOB=BITS[/GROUP]`.
        effort, calibration, tokens, seed: By default the plan's; without one, standard effort on text that the
            model writes itself, with seed 0.
        work_dir: Where measurements are kept for later runs. By default they go beside `output`, and are removed
            once it is complete.

    Raises:
        BitwrightError: For unusable input, before the long work starts.
    """
    reporter = reporter or Reporter()
    path = Path(output).expanduser()
    if plan is not None and (pins or any(value is not None for value in (bpw, size, bits, group_size))):
        raise BitwrightError("--plan already fixes every scheme. Drop --bpw, --size, --bits and --set, or edit it.")
    request = SizeRequest(bpw, size, bits, group_size, pins) if plan is None else None
    stored = plan if plan is None or isinstance(plan, Plan) else load_plan(Path(plan).expanduser())
    settings = Settings.resolve(stored, effort, calibration, tokens, seed)
    target_type = format_named(to or (stored.format if stored else "mlx"))
    check_new(path, folder=True)
    work = _work_path(path, plan, work_dir)

    source = Source(model, reporter)
    target = target_type(source.inventory)
    units = lay_out(target, request) if request else []
    budget = request.budget(source.inventory.parameters) if request else None
    stored = adopt_plan(stored, target, reporter) if stored else None
    largest = stored.bytes if stored else sum(max(u.nbytes(target, s) for s in u.schemes) for u in units)
    nbytes = min(largest, budget or largest)

    keep = work_dir is not None or work != beside(path)
    with work_folder(work, named=work_dir is not None, keep=keep), staged_folder(path) as folder:
        job = Job(source, target, settings, work, reporter)
        job.check({path: nbytes + min(nbytes, SHARD_BYTES)})  # a shard is spooled before it gets its header
        if stored:
            source.check_same(stored.source)
        return _write(job, stored or job.make_plan(units, budget), folder, path)


def _work_path(output: Path, plan: Plan | Location | None, work_dir: Location | None) -> Path:
    if work_dir is None:
        planned = None if plan is None or isinstance(plan, Plan) else beside(Path(plan).expanduser())
        return planned if planned and is_work_folder(planned) else beside(output)
    work = Path(work_dir).expanduser()
    if work.resolve().is_relative_to(output.resolve()):
        raise BitwrightError(f"The work folder cannot be inside {output}, which appears only when complete. Move it.")
    return work


def _write(job: Job, plan: Plan, folder: Path, output: Path) -> Quantized:
    written = write_model(job, plan, folder)
    side_files = copy_side_files(job.source.local, folder)
    nbytes = sum(weight.nbytes for weight in written.values())
    plan = plan.model_copy(update={"calibration": _publishable(plan.calibration)})
    manifest = Manifest(
        format=job.target.name,
        source=job.source.record,
        effort=job.settings.effort,
        calibration=_publishable(job.calibration.record if job.calibration else None),
        seed=job.settings.seed,
        software=software(),
        bytes=nbytes,
        bpw=8 * nbytes / job.source.inventory.parameters,
        comparison=_closing_comparison(job, folder, output.absolute().name),
        side_files=side_files,
        tensors=account(job.source, plan, written),
    )
    write_json(folder / PLAN_FILE, plan)
    write_json(folder / MANIFEST_FILE, manifest)
    return Quantized(output, plan, manifest)


def _publishable(record: CalibrationRecord | None) -> CalibrationRecord | None:
    """Outputs get uploaded, so they name a calibration file without its folder."""
    if record and record.kind == "file" and record.name:
        return record.model_copy(update={"name": Path(record.name).name})
    return record


def _closing_comparison(job: Job, folder: Path, name: str) -> Comparison | None:
    """A failure here costs the figures, never the finished weights."""
    source = job.source
    windows, text = job.calibration.windows.held_out if job.calibration else None, "held-out calibration text"
    try:
        if windows is None:
            ids, text = source.tokenizer.encode(built_in_text()), BUILT_IN
            windows = spread_windows(ids, None, source.inventory.longest(HELD_OUT_LENGTH), text, HELD_OUT_WINDOWS)
        original = Entrant(source.name, source.checkpoint.nbytes, source.model)
        return run_contest(original, [Entrant.of(read_checkpoint(folder), name)], windows, text, job.reporter)
    except BitwrightError as error:
        job.reporter.notice(f"The output was not compared with its source. {error}")
        return None
