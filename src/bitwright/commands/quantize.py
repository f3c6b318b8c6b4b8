"""`bitwright quantize`."""

import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

from bitwright.allocate.axquant import from_axquant
from bitwright.allocate.plan import PLAN_FILE, Effort, Plan, parse_record
from bitwright.allocate.request import SizeRequest
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.formats.axquant.schema import AxPlan, is_axquant
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.inspecting.axquant import inspect_axquant
from bitwright.pipeline.job import open_job
from bitwright.pipeline.output import Quantized, write_output
from bitwright.pipeline.planning import adopt_plan, give_notices, make_plan, new_plan, units_for
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.report.card import command_line, inherited_terms
from bitwright.report.documents import write_documents
from bitwright.store.locate import Location
from bitwright.store.staging import check_new, staged_folder
from bitwright.store.work import beside, is_work_folder, work_folder
from bitwright.textfiles import parse_json_object, read_bytes, validate


def quantize(
    model: Location,
    output: Location,
    *,
    to: str | None = None,
    bpw: float | None = None,
    size: int | str | None = None,
    bits: int | str | None = None,
    group_size: int | None = None,
    fit: int | str | None = None,
    context: int | None = None,
    like: str | None = None,
    max_kl: float | None = None,
    plan: Plan | AxPlan | Location | None = None,
    pins: Sequence[str] = (),
    towers: int | str | None = None,
    policy: str | None = None,
    low_bits: bool = False,
    hadamard: int | None = None,
    centre_biases: bool = False,
    drop_mtp: bool = False,
    metadata_from: Location | None = None,
    effort: Effort | None = None,
    calibration: Location | None = None,
    tokens: int | None = None,
    seed: int | None = None,
    work_dir: Location | None = None,
    max_memory: int | str | None = None,
    device: str | None = None,
    ray: str | None = None,
    reporter: Reporter | None = None,
) -> Quantized:
    """Quantize a model into the new folder `output`, and compare the result with its source.

    Each argument is the option of the same name in docs/commands.md; `pins` is `--set`.

    Args:
        model: A folder, or a Hub id with an optional `@revision`.
        to: The format. By default the plan's, or `mlx`.
        bpw, size, bits, fit, like, max_kl, plan: The size, in one way. `size` and `fit` take bytes, or `"700MB"`.
        effort, calibration, tokens, seed: By default the plan's; without one, standard effort on text that the
            model writes itself, with seed 0.
        work_dir: Where measurements are kept for later runs. By default they go beside `output`, and are removed
            once it is complete.

    Raises:
        BitwrightError: For unusable input, before the long work starts.
    """
    reporter, path = reporter or Reporter(), Path(output).expanduser()
    sizing = bpw, size, bits, group_size, fit, context, pins, towers, policy, like, max_kl
    if plan is not None and any(value not in (None, (), []) for value in sizing):
        raise BitwrightError("--plan already fixes every scheme. Drop the other size options and --set, or edit it.")
    request = SizeRequest(*sizing) if plan is None else None
    given = plan if plan is None or isinstance(plan, Plan | AxPlan) else _read_plan(Path(plan).expanduser())
    stored = given if isinstance(given, Plan) else None
    donor = None if metadata_from is None else os.fspath(metadata_from)
    options = Options(
        low_bits=low_bits, hadamard=hadamard, centre_biases=centre_biases, drop_mtp=drop_mtp, metadata_from=donor
    )
    if stored:
        options = stored.options.model_copy(update=options.model_dump(exclude_defaults=True))
    settings = Settings.resolve(stored, effort, calibration, tokens, seed)
    kind = format_named(to or (stored.format if stored else "mlx"), options)
    check_new(path, folder=True)
    work = _work_path(path, plan, work_dir)

    source = Source(model, reporter, Resources.of(device, max_memory), kind.why_no_mtp(options)).require_original()
    target, terms = kind(source.inventory, options), inherited_terms(source.checkpoint)
    units = units_for(source, target, request, reads_weights=True) if request else []
    stored = adopt_plan(stored, target, reporter).model_copy(update={"options": options}) if stored else None
    imported = from_axquant(given, target) if isinstance(given, AxPlan) else []
    largest = sum(max(unit.nbytes(target, scheme) for scheme in unit.schemes) for unit in units)
    nbytes = (
        min(largest, request.budget(source.inventory) or largest)
        if request
        else sum(t.bytes for t in (stored.tensors if stored else imported))
    )
    if units and all(unit.lossless for unit in units if unit.weights[0].quantizable):
        settings = replace(settings, effort="quick")  # there is nothing that calibration could improve
    elif not settings.calibrated and (calibration or tokens):
        reporter.notice("--effort quick uses no calibration, so --calibration and --tokens have no effect.")

    with (
        work_folder(work, named=work_dir is not None, keep=work_dir is not None or work != beside(path)),
        staged_folder(path) as folder,
        open_job(source, target, settings, work, ray, reporter) as job,
    ):
        give_notices(source, target, reporter)
        job.check(path, nbytes)
        if stored:
            source.check_same(stored.source)
        chosen = make_plan(job, units, request) if request else stored or new_plan(job, imported, "imported")
        result = write_output(job, chosen, folder, path)
        write_documents(result, folder, _command(result, request), terms)
        return result


def _command(result: Quantized, request: SizeRequest | None) -> str:
    """With only what decides the output, and no path of this machine."""
    made, text = result.manifest, result.manifest.calibration
    options = {
        "to": made.format,
        **(asdict(request) if request else {"plan": PLAN_FILE}),
        **result.plan.options.model_dump(),
        "effort": made.effort,
        "calibration": text and text.name,
        "tokens": text and text.asked_tokens,
        "seed": made.seed or None,
    }
    return command_line("quantize", made.source, options)


def _read_plan(path: Path) -> Plan | AxPlan:
    stored = parse_json_object(read_bytes(path), str(path))
    if not is_axquant(stored):
        return parse_record(Plan, stored, str(path))
    plan = validate(AxPlan, stored, str(path))
    if problems := inspect_axquant(plan).problems:
        raise BitwrightError(f"{path} breaks AXQuant's rules. {problems[0]} See `bitwright inspect` for the rest.")
    return plan


def _work_path(output: Path, plan: Plan | AxPlan | Location | None, work_dir: Location | None) -> Path:
    if work_dir is None:
        planned = None if plan is None or isinstance(plan, Plan | AxPlan) else beside(Path(plan).expanduser())
        return planned if planned and is_work_folder(planned) else beside(output)
    work = Path(work_dir).expanduser()
    if work.resolve().is_relative_to(output.resolve()):
        raise BitwrightError(f"The work folder cannot be inside {output}, which appears only when complete. Move it.")
    return work
