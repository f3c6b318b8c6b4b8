"""`bitwright plan`."""

import os
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from bitwright.allocate.axquant import to_axquant
from bitwright.allocate.plan import Effort, Plan
from bitwright.allocate.request import SizeRequest
from bitwright.backend.resources import Resources
from bitwright.errors import BitwrightError
from bitwright.formats.options import Options
from bitwright.formats.registry import format_named
from bitwright.pipeline.job import Job, open_job
from bitwright.pipeline.planning import give_notices, make_plan, preview, units_for
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.store.locate import Location
from bitwright.store.staging import new_file, write_new
from bitwright.store.work import beside, work_folder
from bitwright.textfiles import json_text


def plan(
    model: Location,
    output: Location | None = None,
    *,
    to: str = "mlx",
    as_: str | None = None,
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
    low_bits: bool = False,
    hadamard: int | None = None,
    centre_biases: bool = False,
    drop_mtp: bool = False,
    metadata_from: Location | None = None,
    effort: Effort = "standard",
    calibration: Location | None = None,
    tokens: int | None = None,
    seed: int = 0,
    work_dir: Location | None = None,
    max_memory: int | str | None = None,
    device: str | None = None,
    ray: str | None = None,
    reporter: Reporter | None = None,
) -> Plan:
    """Decide each tensor's scheme, and write the plan to `output` if one is named.

    The arguments are those of `quantize`. The measurements stay in `work_dir`, by default beside `output`, where
    `quantize(plan=output)` finds them. At quick effort only headers are read, and the plan estimates a full run.

    Args:
        as_: With `"axquant"`, the plan keeps within AXQuant's rules, and the file is an `axquant.plan.v1`.
    """
    reporter, path = reporter or Reporter(), new_file(output)
    if as_ is not None and (as_, to) != ("axquant", "mlx"):
        raise BitwrightError("--as writes only AXQuant's plans, which are for MLX. Use --as axquant with --to mlx.")
    request = SizeRequest(bpw, size, bits, group_size, fit, context, pins, towers, as_ or policy, like, max_kl)
    donor = None if metadata_from is None else os.fspath(metadata_from)
    options = Options(
        low_bits=low_bits, hadamard=hadamard, centre_biases=centre_biases, drop_mtp=drop_mtp, metadata_from=donor
    )
    settings, kind = Settings(effort, calibration, tokens, seed), format_named(to, options)
    if max_kl is not None and not settings.calibrated:
        raise BitwrightError("plan --effort quick reads no weights, so it cannot measure --max-kl. Drop one of them.")
    # AXQuant keeps multi-token prediction in a file of its own, and counts it.
    source = Source(model, reporter, Resources.of(device, max_memory), None if as_ else kind.why_no_mtp(options))
    target = kind(source.require_original().inventory, options)
    units = units_for(source, target, request, reads_weights=settings.calibrated, for_axquant=bool(as_))
    with ExitStack() as stack:
        work = beside(path) if path else Path(stack.enter_context(TemporaryDirectory(prefix="bitwright-")))
        job = Job(source, target, settings, work if work_dir is None else Path(work_dir).expanduser(), reporter)
        if settings.calibrated:
            stack.enter_context(work_folder(job.work, named=work_dir is not None))
            job = stack.enter_context(open_job(source, target, settings, job.work, ray, reporter))
            job.check(None, 0)
        give_notices(source, target, reporter)
        result = make_plan(job, units, request)
    if not settings.calibrated:
        result = result.model_copy(update={"estimate": preview(source, tokens, result.bytes)})
    if path:
        sizes = {name: info.count for name, info in source.artifact.tensors.items()}
        write_new(path, json_text(to_axquant(result, target, sizes) if as_ else result))
    return result
