"""Finish a written output: have it checked, and store its plan and its manifest beside the weights."""

import shlex
from dataclasses import replace
from pathlib import Path
from statistics import median

from bitwright.allocate.plan import PLAN_FILE, CalibrationRecord, Plan
from bitwright.formats.gguf.write import FILE
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.choices import planned_schemes
from bitwright.pipeline.evidence import add_evidence
from bitwright.pipeline.importance import save_imatrix
from bitwright.pipeline.job import Job
from bitwright.pipeline.keys import software
from bitwright.pipeline.manifest import MANIFEST_FILE, ImatrixRecord, Manifest, Validated, account
from bitwright.pipeline.output import CheckResults, closing_checks
from bitwright.pipeline.quantized import Quantized
from bitwright.pipeline.stages import validate_model
from bitwright.pipeline.writing import Written
from bitwright.store.staging import OURS
from bitwright.store.work import keep_after_failure
from bitwright.textfiles import write_json


def record_output(
    job: Job, calibration: Calibration | None, plan: Plan, written: Written, folder: Path, output: Path
) -> Quantized:
    """Check the written model, and add its plan and manifest to `folder`, which becomes `output`."""
    plan = _publishable_plan(job, plan)
    checks = closing_checks(job, calibration, plan, folder, output.absolute().name)
    if checks.comparison and not checks.failures:
        add_evidence(job, calibration, plan, written.preset, folder, checks.comparison)
    save_imatrix(job, calibration, folder)
    manifest = _manifest(job, calibration, plan, written, checks, folder)
    job.source.check_unchanged()
    result = Quantized(output, plan, manifest, job.target.next_step(job.source.location, output), manifest.weights)
    result = replace(result, plan=_with_final_command(result))
    write_json(folder / PLAN_FILE, result.plan)
    write_json(folder / MANIFEST_FILE, manifest)
    return result


def report_failures(job: Job, result: Quantized) -> None:
    """Tell the caller of each failed check, and keep the work folder for another try."""
    for failure in result.failures:
        job.reporter.notice(f"A check failed. {failure}")
    if not result.passed:
        keep_after_failure(job.work)
        job.reporter.notice(f"The files are kept, but do not publish them. --work-dir {job.work} reuses the work.")


def _manifest(
    job: Job, calibration: Calibration | None, plan: Plan, written: Written, checks: CheckResults, folder: Path
) -> Manifest:
    nbytes = sum(outcome.nbytes for outcomes in written.outcomes.values() for outcome in outcomes)
    schemes = planned_schemes(job.target, plan.tensors)
    imatrix = job.settings.imatrix
    return Manifest(
        passed=not checks.failures,
        failures=checks.failures,
        format=job.target.name,
        source=job.source.record,
        effort=job.settings.effort,
        calibration=_publishable_calibration(calibration.record if calibration else None),
        imatrix=ImatrixRecord(name=imatrix.name, sha256=imatrix.sha256) if imatrix else None,
        seed=job.settings.seed,
        precision=str(job.precision).removeprefix("torch."),
        software=software(),
        bytes=nbytes,
        bpw=8 * nbytes / job.target.parameters,
        comparison=checks.comparison,
        validation=_validation(job, calibration),
        side_files=written.side_files,
        written=_sizes_in(folder),
        tensors=account(job.source, plan, written.outcomes, written.set_aside),
        cautions=job.target.cautions(schemes) | checks.cautions,
        requirements=job.target.requirements(schemes, is_split=written.is_split),
        run_flags=job.target.run_flags(has_fitted_context=bool(plan.memory and plan.memory.context)),
    )


def _sizes_in(folder: Path) -> dict[str, int]:
    files = {file.relative_to(folder).as_posix(): file for file in sorted(folder.rglob("*")) if file.is_file()}
    return {name: file.stat().st_size for name, file in files.items() if not name.startswith(OURS)}


def _validation(job: Job, calibration: Calibration | None) -> tuple[Validated, ...]:
    return tuple(
        Validated(
            kind=kind,
            input_strength=round(choice.shrinkage.H, 2),
            output_strength=choice.shrinkage.G and round(choice.shrinkage.G, 2),
            share_of_usual=round(choice.share_of_usual, 3),
            unseen_factor=round(median(choice.factors.values()), 2),
        )
        for kind, choice in validate_model(job, calibration).items()
    )


def _publishable_plan(job: Job, plan: Plan) -> Plan:
    """Return the plan with this source's record, and without local paths or URLs, since outputs get uploaded."""
    metadata_from = plan.options.metadata_from
    if metadata_from:
        metadata_from = Path(metadata_from.partition("?")[0]).name
    options = plan.options.model_copy(update={"metadata_from": metadata_from})
    calibration = _publishable_calibration(plan.calibration)
    return plan.model_copy(update={"source": job.source.record, "calibration": calibration, "options": options})


def _publishable_calibration(record: CalibrationRecord | None) -> CalibrationRecord | None:
    """Return the record with each calibration file named without its folder."""
    if record is None:
        return None
    if record.kind == "file" and record.name:
        return record.model_copy(update={"name": Path(record.name).name or "."})
    return record.model_copy(update={"sources": tuple(map(_publishable_calibration, record.sources))})


def _with_final_command(result: Quantized) -> Plan:
    """Return the plan with the output's real file and flags in the command that `--fit` gave it."""
    plan = result.plan
    if not (plan.memory and plan.memory.command):
        return plan
    command = plan.memory.command.replace(FILE, result.model_files[0])
    command = " ".join([command, *map(shlex.quote, result.manifest.run_flags)])
    return plan.model_copy(update={"memory": plan.memory.model_copy(update={"command": command})})
