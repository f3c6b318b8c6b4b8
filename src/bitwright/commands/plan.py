"""`bitwright plan`: the stages of a job as far as allocation."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from torch import nn

from bitwright.allocate.axquant.translate import to_axquant
from bitwright.allocate.cache import usual_memory
from bitwright.allocate.plan import Effort, Plan, PlannedRung
from bitwright.allocate.request import SizeRequest
from bitwright.backend.precision import WIDE, PrecisionName
from bitwright.errors import BitwrightError
from bitwright.formats.base import Format
from bitwright.formats.options import Cache, Hardware, Refit
from bitwright.formats.targets import find_target
from bitwright.model.weights.rotation import why_not
from bitwright.pipeline.choosing import choose_plan
from bitwright.pipeline.forecast import estimate_full_run
from bitwright.pipeline.planning import price_model
from bitwright.pipeline.preflight import check_job, give_notices
from bitwright.pipeline.prepare import Places, prepare
from bitwright.pipeline.ranges import choose_dtype
from bitwright.pipeline.request import Machine, ModelInput, Request, Text
from bitwright.pipeline.stages import measure_model
from bitwright.progress import Reporter
from bitwright.store.locate import Location
from bitwright.store.staging import new_file, write_new
from bitwright.store.work import beside
from bitwright.textfiles import json_text


def plan(
    model: Location | nn.Module,
    output: Location | None = None,
    *,
    to: str = "mlx",
    as_: str | None = None,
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
    Several sizes preview a ladder, in the plan's `rungs`.

    Args:
        as_: With `"axquant"`, the plan keeps within AXQuant's rules, and the file is an `axquant.plan.v1`.
    """
    if as_ is not None and (as_, find_target(to).format) != ("axquant", "mlx"):
        raise BitwrightError("--as writes only AXQuant's plans, which are for MLX. Use --as axquant with --to mlx.")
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
            "policy": as_ or policy,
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
    )
    request = replace(request, plan_only=True, for_axquant=bool(as_))
    reporter = reporter or Reporter()
    path = new_file(output)
    settings = request.settings
    if request.rungs and (path or as_):
        raise BitwrightError("A plan's file has one size. Give --like or --bpw once, or preview the ladder without -o.")
    if max_kl is not None and not settings.calibrated:
        raise BitwrightError("plan --effort quick reads no weights, so it cannot measure --max-kl. Drop one of them.")

    with _places(path, work_dir) as places, prepare(request, places, nullcontext(), reporter) as (job, sizes, _):
        source = job.source
        choices = sizes[0].choices
        if settings.calibrated:
            job = check_job(job, choices, None)
        else:
            give_notices(job)
            if settings.sources:
                reporter.notice("--effort quick uses no calibration, so --calibration is not read.")
        text = job.calibrate()
        measure_model(job, text, choices.candidates)
        if choices.reads_weights:
            job = choose_dtype(job, text)
        plans = [choose_plan(job, text, price_model(job, text, size.choices)) for size in sizes]
        result = _as_ladder(job.target, request.rungs, plans) if request.rungs else plans[0]
        if settings.calibrated:
            source.check_unchanged()

    could_rotate = not (request.options.rotate or as_ or why_not(source.inventory))
    if could_rotate and not result.gains and source.inventory.hidden >= WIDE:
        reporter.notice("This model's head is not tied, so --rotate is likely to lower the loss at the same size.")
    if not settings.calibrated:
        result = result.model_copy(update={"estimate": estimate_full_run(source, settings, plans)})
    if path:
        counts = {name: info.count for name, info in source.artifact.tensors.items()}
        write_new(path, json_text(to_axquant(result, job.target, counts) if as_ else result))
    return result


def _as_ladder(target: Format, asked: Sequence[SizeRequest], plans: Sequence[Plan]) -> Plan:
    """Return the smallest of a ladder's plans, with a summary of them all."""
    memory = usual_memory(target)
    rungs = [
        PlannedRung(
            name=size.label or "",
            bytes=plan.bytes,
            bpw=plan.bpw,
            predicted_loss=plan.predicted_loss,
            memory_bytes=memory.needed(plan.bytes),
        )
        for size, plan in zip(asked, plans, strict=True)
    ]
    smallest = min(plans, key=lambda plan: plan.bytes)
    return smallest.model_copy(update={"rungs": tuple(sorted(rungs, key=lambda rung: rung.bytes))})


@contextmanager
def _places(output: Path | None, work_dir: Location | None) -> Iterator[Places]:
    """Choose the work folder: the user's, or else one beside the plan, or else a temporary one."""
    if work_dir is not None:
        yield Places(output, Path(work_dir).expanduser(), work_is_named=True)
    elif output:
        yield Places(output, beside(output), work_is_named=False)
    else:
        with TemporaryDirectory(prefix="bitwright-") as temporary:
            yield Places(output, Path(temporary), work_is_named=False)
