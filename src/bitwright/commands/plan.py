"""`bitwright plan`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from bitwright.allocate.axquant import to_axquant
from bitwright.allocate.plan import Effort, Plan
from bitwright.backend.precision import WIDE, PrecisionName
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.formats.options import Cache, Hardware, Refit
from bitwright.model.weights.rotation import why_not
from bitwright.pipeline.choosing import choose_plan
from bitwright.pipeline.job import Job, open_job
from bitwright.pipeline.planning import check_job, give_notices, list_choices, preview, price_model, with_safe_biases
from bitwright.pipeline.request import Request, Text
from bitwright.pipeline.selftest import check_workers, self_tested
from bitwright.pipeline.source import Source
from bitwright.pipeline.stages import measure_model
from bitwright.progress import Reporter
from bitwright.store.loaded import as_location
from bitwright.store.locate import Location
from bitwright.store.staging import new_file, write_new
from bitwright.store.work import beside, work_folder
from bitwright.textfiles import json_text


def plan(
    model: Location | nn.Module,
    output: Location | None = None,
    *,
    to: str = "mlx",
    as_: str | None = None,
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
    hardware: Hardware | None = None,
    tensor_parallel: int | None = None,
    weights_only: bool = False,
    kv_cache: Cache | None = None,
    effort: Effort = "standard",
    calibration: Text | None = None,
    tokens: int | None = None,
    seed: int = 0,
    work_dir: Location | None = None,
    max_memory: int | str | None = None,
    max_disk: int | str | None = None,
    device: str | None = None,
    precision: PrecisionName | None = None,
    ray: str | None = None,
    reporter: Reporter | None = None,
) -> Plan:
    """Decide each tensor's scheme, and write the plan to `output` if one is named.

    The arguments are those of `quantize`. The measurements stay in `work_dir`, by default beside `output`, where
    `quantize(plan=output)` finds them. At quick effort only headers are read, and the plan estimates a full run.

    Args:
        as_: With `"axquant"`, the plan keeps within AXQuant's rules, and the file is an `axquant.plan.v1`.
    """
    if as_ is not None and (as_, to) != ("axquant", "mlx"):
        raise BitwrightError("--as writes only AXQuant's plans, which are for MLX. Use --as axquant with --to mlx.")
    request, reporter, path = Request.of(locals() | {"policy": as_ or policy}), reporter or Reporter(), new_file(output)
    settings = request.settings
    if request.rungs:
        raise BitwrightError("A plan has one size. Give --like or --bpw once, or make a ladder with `quantize`.")
    if max_kl is not None and not settings.calibrated:
        raise BitwrightError("plan --effort quick reads no weights, so it cannot measure --max-kl. Drop one of them.")
    with ExitStack() as stack:
        location = stack.enter_context(as_location(model, tokenizer, path))
        resources = Resources.of(device, max_memory, max_disk, precision, cluster=bool(ray))
        # AXQuant keeps multi-token prediction in a file of its own, and counts it.
        source = Source(
            location, reporter, resources, None if as_ else request.no_mtp, adapter, rotate=request.options.rotate
        )
        options = with_safe_biases(source.require_original(), request.options, reporter)
        target = request.format(source.inventory, options)
        choices = list_choices(
            source, target, request.size, reporter, reads_weights=settings.calibrated, for_axquant=bool(as_)
        )
        work = beside(path) if path else Path(stack.enter_context(TemporaryDirectory(prefix="bitwright-")))
        job = Job(source, target, settings, work if work_dir is None else Path(work_dir).expanduser(), reporter)
        if settings.calibrated:
            source.move_to(self_tested(resources, reporter))
            stack.enter_context(work_folder(job.work, named=work_dir is not None))
            job = stack.enter_context(open_job(source, target, settings, job.work, ray, reporter))
            check_workers(job)
            check_job(job, choices, None)
        else:
            give_notices(source, target, reporter)
            if settings.sources:
                reporter.notice("--effort quick uses no calibration, so --calibration is not read.")
        text = job.calibrate()
        measure_model(job, text, choices.candidates)
        result = choose_plan(job, text, price_model(job, text, choices))
        if settings.calibrated:
            source.check_unchanged()
    if not (request.options.rotate or as_ or why_not(source.inventory)) and source.inventory.hidden >= WIDE:
        reporter.notice("This model's head is not tied, so --rotate is likely to lower the loss at the same size.")
    if not settings.calibrated:
        result = result.model_copy(update={"estimate": preview(source, settings, result.bytes)})
    if path:
        sizes = {name: info.count for name, info in source.artifact.tensors.items()}
        write_new(path, json_text(to_axquant(result, target, sizes) if as_ else result))
    return result
