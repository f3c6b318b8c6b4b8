"""`bitwright quantize`."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from torch import nn

from bitwright.allocate.plan import PLAN_FILE, Effort, Plan
from bitwright.allocate.request import SizeRequest
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.formats.axquant.schema import AxPlan
from bitwright.pipeline.choosing import choose_plan
from bitwright.pipeline.job import open_job
from bitwright.pipeline.output import Quantized, record_output
from bitwright.pipeline.planning import Choices, check_job, list_choices, price_model
from bitwright.pipeline.request import Request
from bitwright.pipeline.settings import Settings, Text
from bitwright.pipeline.source import Source
from bitwright.pipeline.stages import measure_model, round_model
from bitwright.pipeline.writing import write_model
from bitwright.progress import Reporter
from bitwright.report.card import command_line, inherited_terms
from bitwright.report.documents import write_documents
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
    llama_cpp: Location | None = None,
    effort: Effort | None = None,
    calibration: Text | None = None,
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
        model: A folder, a Hub id with an optional `@revision`, or a loaded Transformers or PEFT model.
        tokenizer: That of a loaded model. By default, the one where the model was loaded from.
        to: The format. By default the plan's, or `mlx`.
        bpw, size, bits, fit, like, max_kl, plan: The size, in one way. `size` and `fit` take bytes, or `"700MB"`.
        effort, calibration, tokens, seed: By default the plan's; without one, standard effort on text that the
            model writes itself, with seed 0. `calibration` may be a list of strings or conversations, or of paths.
        work_dir: Where measurements are kept for later runs. By default they go beside `output`, and are removed
            once it is complete.

    Raises:
        BitwrightError: For unusable input, before the long work starts.
    """
    request, reporter, path = Request.of(locals()), reporter or Reporter(), Path(output).expanduser()
    check_new(path, folder=True)
    work = _work_path(path, plan, work_dir)
    with as_location(model, tokenizer, path) as location:
        source = Source(location, reporter, Resources.of(device, max_memory), request.no_mtp, adapter)
        target = request.format(source.require_original().inventory, request.options)
        choices = list_choices(source, target, request.size, reporter)
        with (
            work_folder(work, named=work_dir is not None, keep=work_dir is not None or work != beside(path)),
            staged_folder(path) as folder,
            open_job(source, target, _settings(request, choices, reporter), work, ray, reporter) as job,
        ):
            check_job(job, choices, path)
            text = job.calibrate()
            measure_model(job, text)
            chosen = choose_plan(job, text, price_model(job, text, choices))
            rounded = round_model(job, text, chosen)
            written = write_model(job, chosen, rounded, folder)
            result = record_output(job, text, chosen, written, folder, path)
            terms = inherited_terms(source.checkpoint)
            write_documents(result, folder, _command(result, request), terms, target.notices)
    return result


def _settings(request: Request, choices: Choices, reporter: Reporter) -> Settings:
    settings = request.settings
    if not settings.calibrated and not settings.planned and (settings.sources or settings.tokens):
        reporter.notice("--effort quick uses no calibration, so --calibration and --tokens have no effect.")
    return replace(settings, effort="quick") if choices.lossless else settings


def _command(result: Quantized, request: Request) -> str:
    """With only what decides the output, and no path of this machine."""
    made, text = result.manifest, result.manifest.calibration
    options = {
        "to": made.format,
        **(asdict(request.size) if isinstance(request.size, SizeRequest) else {"plan": PLAN_FILE}),
        **result.plan.options.model_dump(),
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
