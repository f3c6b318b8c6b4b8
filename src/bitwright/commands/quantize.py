"""`bitwright quantize`: the stages of a job in order, for one size or for a ladder of them."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from bitwright.allocate.axquant.schema import AxPlan
from bitwright.allocate.plan import PLAN_FILE, Effort, Plan
from bitwright.allocate.request import SizeRequest
from bitwright.backend.precision import PrecisionName
from bitwright.errors import BitwrightError
from bitwright.formats.gguf.container import SUFFIX
from bitwright.formats.gguf.origin import model_name
from bitwright.formats.labels import Labels, plain_name
from bitwright.formats.options import Cache, Hardware, Refit
from bitwright.formats.targets import Target, name_of
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.choices import Choices
from bitwright.pipeline.choosing import choose_plan, enlarged_plan
from bitwright.pipeline.job import Job
from bitwright.pipeline.ladder import Ladder, as_ladder
from bitwright.pipeline.planning import Frontier, price_model
from bitwright.pipeline.preflight import check_job
from bitwright.pipeline.prepare import Places, prepare
from bitwright.pipeline.quantized import Quantized
from bitwright.pipeline.ranges import choose_dtype
from bitwright.pipeline.record import record_output, report_failures
from bitwright.pipeline.request import Machine, ModelInput, Request, Text
from bitwright.pipeline.stages import measure_model, round_model
from bitwright.pipeline.writing import write_model
from bitwright.progress import Reporter
from bitwright.report.card import command_line
from bitwright.report.documents import write_documents, write_ladder_documents
from bitwright.store.locate import Location, file_name, open_store, without_revision
from bitwright.store.staging import check_new, staged_folder
from bitwright.store.work import beside, is_work_folder


def quantize(
    model: Location | nn.Module,
    output: Location | None = None,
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
    host_memory: int | str | None = None,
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
    imatrix: Location | None = None,
    save_imatrix: bool = False,
    baseline: bool = False,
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
        tokenizer: The tokenizer of a loaded model. By default, the one where the model was loaded from.
        output: By default, a folder in the current one that is named after the model and the format.
        to: The format, or a runtime such as `ollama`. By default the plan's, or `mlx`.
        bpw, size, bits, fit, like, max_kl, plan: The size, in one way. `size` and `fit` take bytes, or `"700MB"`.
            Several values of `like` and `bpw` make a ladder, whose sizes are the result's `rungs`. Without a size,
            the format's usual one is taken.
        effort, calibration, tokens, seed: By default the plan's; without one, standard effort on text that the
            model writes itself, with seed 0. `calibration` may be a list of strings or conversations, or of paths.
        work_dir: Where measurements are kept for later runs. By default they go beside `output`, and are removed
            once it is complete.

    Returns:
        The output. Check `passed` before you use it: files that fail a closing check are kept, and raise nothing.

    Raises:
        BitwrightError: For unusable input, before the long work starts.
    """
    request = Request.of(
        ModelInput(model, adapter, tokenizer),
        Machine(device, max_memory, max_disk, precision, ray),
        to=to,
        sizing={
            "bpw": bpw,
            "size": size,
            "bits": bits,
            "group_size": group_size,
            "fit": fit,
            "context": context,
            "host_memory": host_memory,
            "pins": pins,
            "towers": towers,
            "policy": policy,
            "like": like,
            "max_kl": max_kl,
            "ignore_speed": ignore_speed,
        },
        options={
            "low_bits": low_bits,
            "hadamard": hadamard,
            "rotate": rotate,
            "refit": refit,
            "centre_biases": centre_biases,
            "drop_mtp": drop_mtp,
            "metadata_from": metadata_from,
            "llama_cpp": llama_cpp,
            "hardware": hardware,
            "tensor_parallel": tensor_parallel,
            "weights_only": weights_only,
            "kv_cache": kv_cache,
        },
        effort=effort,
        calibration=calibration,
        tokens=tokens,
        seed=seed,
        plan=plan,
        name=name,
        base_model=base_model,
        split=split,
        output=output,
        imatrix=imatrix,
        save_imatrix=save_imatrix,
        baseline=baseline,
    )
    reporter = reporter or Reporter()
    path = _named_after_model(request) if output is None else Path(output).expanduser()
    request = as_ladder(request, path)
    if request.rungs:
        ladder = Ladder(path, request, reporter)
        return _quantize_ladder(request, ladder, _places(path, plan, work_dir), reporter)
    check_new(path, folder=True)

    with prepare(request, _places(path, plan, work_dir), staged_folder(path), reporter) as (job, sizes, folder):
        choices, labels = sizes[0]
        job = check_job(job, choices, path, [choices])
        # Calibrate: read the text, or have the model write it.
        text = job.calibrate()
        # Measure: run the model forward and backward on that text, and save the Hessians.
        measure_model(job, text, choices.candidates, compared=max_kl is None)
        job = choose_dtype(job, text)
        # Price: predict each matrix's loss at each scheme.
        frontier = price_model(job, text, choices)
        # Allocate: choose the schemes that lose least within the size.
        chosen = choose_plan(job, text, frontier)
        # Round: quantize each matrix with GPTQ.
        rounded = round_model(job, text, chosen)
        # Write: put the pieces together in the runtime's files.
        written = write_model(job, chosen, rounded, folder, labels)
        del rounded
        # Check: run those files beside the source, and record the result.
        result = record_output(job, text, chosen, written, folder, path)
        result = _enlarge_if_over_max_kl(job, text, frontier, result, folder, labels)
        # Document: add the model card and the report.
        write_documents(
            result, folder, _command(result, request, [_as_asked(request, choices)]), labels, job.notices, job.target
        )
        report_failures(job, result)
    return result


def _named_after_model(request: Request) -> Path:
    """Return the output for a job that names none, such as SmolLM2-135M-Instruct-gguf."""
    model, adapter, _ = request.model
    if isinstance(model, nn.Module):
        raise BitwrightError("A loaded model has no name for its output to take. Give `output`.")
    location = os.fspath(adapter or model)
    # A snapshot in the Hub's cache is named by its commit, and only its store knows the repository.
    origin = open_store(location).public_name if Path(location).expanduser().is_dir() else without_revision(location)
    if file_name(location).lower().endswith(SUFFIX):
        origin = model_name(file_name(location)) or Path(file_name(location)).absolute().parent.name
    labels = request.labels
    return Path(f"{labels.name or plain_name(labels.base_model or origin)}-{request.format.name}")


def _as_asked(request: Request, choices: Choices) -> SizeRequest | Plan | AxPlan:
    """Return the size of a job, with the format's usual one in place of none."""
    return choices.size if isinstance(choices.size, SizeRequest) else request.size


def _carry_out(job: Job, text: Calibration | None, plan: Plan, labels: Labels, folder: Path, path: Path) -> Quantized:
    """Round, write and check one plan in `folder`, which will become `path`."""
    rounded = round_model(job, text, plan)
    written = write_model(job, plan, rounded, folder, labels)
    return record_output(job, text, plan, written, folder, path)


def _enlarge_if_over_max_kl(
    job: Job, text: Calibration | None, frontier: Frontier, result: Quantized, folder: Path, labels: Labels
) -> Quantized:
    """Make the output once more at a larger size if its only failure is a missed `--max-kl`, which that can mend."""
    if not result.comparison or len(result.failures) != 1:
        return result
    larger = enlarged_plan(job, text, frontier, result.plan, result.comparison.artifacts[0].kl)
    if not larger:
        return result
    shutil.rmtree(folder)
    folder.mkdir()
    return _carry_out(job, text, larger, labels, folder, result.output)


def _quantize_ladder(request: Request, ladder: Ladder, places: Places, reporter: Reporter) -> Quantized:
    """Measure once, and make each rung that the ladder lacks. Its card is brought up to date after each."""
    with prepare(request, places, ladder.held(), reporter) as (job, sizes, folder):
        first = sizes[0]
        rungs = zip(request.rungs, sizes, strict=True)
        missing = [(asked, size) for asked, size in rungs if ladder.lacks(size.labels.stem)]
        missing_bytes = sum(size.choices.nbytes for _, size in missing)
        job = check_job(
            job, replace(first.choices, nbytes=missing_bytes), ladder.path, [size.choices for _, size in missing]
        )
        ladder.check_same_inputs(job)
        text = job.calibrate()
        ladder.check_same(keys.ladder_text(text.record if text else None))
        if missing:
            measure_model(job, text, first.choices.candidates, compared=True)
        else:
            result = _document_ladder(job, request, ladder, folder, first.labels)
        for asked, (choices, labels) in missing:
            job.reporter.notice(f"Making {labels.stem}.")
            job = choose_dtype(job, text)
            chosen = choose_plan(job, text, price_model(job, text, choices))
            rung = _carry_out(job, text, chosen, labels, folder, ladder.path / labels.stem)
            write_documents(rung, folder, _command(rung, request, [asked]), labels, job.notices, job.target)
            ladder.add(labels.stem, asked, rung, folder, job.notices)
            result = _document_ladder(job, request, ladder, folder, first.labels)
        report_failures(job, result)
    return result


def _document_ladder(job: Job, request: Request, ladder: Ladder, folder: Path, labels: Labels) -> Quantized:
    """Write the card and the report of all the rungs that are finished, and return those rungs."""
    result, asked = ladder.finished(job, folder)
    write_ladder_documents(result, folder, _command(result, request, asked), labels, ladder.notes, job.target)
    ladder.publish(folder)
    return result


def _command(result: Quantized, request: Request, sizes: Sequence[SizeRequest | Plan | AxPlan]) -> str:
    """Return the command that makes this output again. It has only what decides the output, and no local path."""
    manifest = result.manifest
    text = manifest.calibration
    asked = [asdict(size) for size in sizes if isinstance(size, SizeRequest)]
    sizing: dict[str, Any] = {"plan": PLAN_FILE}
    if asked:
        sizing = asked[0] | {key: [size[key] for size in asked] for key in ("like", "bpw")}
    options = {
        "to": name_of(Target(manifest.format, result.plan.options.runtime)),
        **sizing,
        **result.plan.options.model_dump(exclude={"runtime"}),
        "name": request.labels.name,
        "base_model": request.labels.base_model,
        "split": request.labels.split,
        "effort": manifest.effort,
        "calibration": text and text.arguments,
        "tokens": text and text.asked_tokens,
        "seed": manifest.seed or None,
        "imatrix": manifest.imatrix and manifest.imatrix.name,
        "save_imatrix": request.settings.saves_imatrix,
        "baseline": request.settings.has_baseline,
    }
    return command_line("quantize", manifest.source, options)


def _places(output: Path, plan: Plan | AxPlan | Location | None, work_dir: Location | None) -> Places:
    """Choose the work folder: the user's, or else the plan's, or else a temporary one beside the output."""
    if work_dir is not None:
        work = Path(work_dir).expanduser()
        if work.resolve().is_relative_to(output.resolve()):
            raise BitwrightError(
                f"The work folder cannot be inside {output}, which appears only when complete. Move it."
            )
        return Places(output, work, work_is_named=True)
    work = beside(output)
    if plan is not None and not isinstance(plan, Plan | AxPlan):
        plans_work = beside(Path(plan).expanduser())
        if is_work_folder(plans_work):
            work = plans_work
    return Places(output, work, work_is_named=False, keeps_work=work != beside(output))
