"""`bitwright plan`."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from bitwright.allocate.plan import Effort, Plan
from bitwright.allocate.request import SizeRequest, lay_out
from bitwright.checkpoint.locate import Location
from bitwright.checkpoint.staging import check_new, write_new
from bitwright.formats.registry import format_named
from bitwright.pipeline.job import Job
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.work import beside, work_folder
from bitwright.progress import Reporter
from bitwright.runner.matmul import fast_matmul
from bitwright.runner.memory import retained_heap
from bitwright.textfiles import json_text


@fast_matmul()
@retained_heap()
def plan(
    model: Location,
    output: Location | None = None,
    *,
    to: str = "mlx",
    bpw: float | None = None,
    size: int | str | None = None,
    bits: int | None = None,
    group_size: int | None = None,
    pins: Sequence[str] = (),
    effort: Effort = "standard",
    calibration: Location | None = None,
    tokens: int | None = None,
    seed: int = 0,
    work_dir: Location | None = None,
    reporter: Reporter | None = None,
) -> Plan:
    """Decide each tensor's scheme, and write the plan to `output` if one is named.

    The arguments are those of `quantize`. The measurements stay in `work_dir`, by default beside `output`, where
    `quantize(plan=output)` finds them. At quick effort only headers are downloaded.
    """
    reporter = reporter or Reporter()
    request = SizeRequest(bpw, size, bits, group_size, pins)
    settings = Settings(effort, calibration, tokens, seed)
    target_type = format_named(to)
    path = None if output is None else Path(output).expanduser()
    if path:
        check_new(path, folder=False)
    source = Source(model, reporter)
    target = target_type(source.inventory)
    units = lay_out(target, request)
    with ExitStack() as stack:
        if work_dir is not None:
            work = Path(work_dir).expanduser()
        else:
            work = beside(path) if path else Path(stack.enter_context(TemporaryDirectory(prefix="bitwright-")))
        job = Job(
            source, target, settings, stack.enter_context(work_folder(work, named=work_dir is not None)), reporter
        )
        if settings.calibrated:
            job.check({})
        result = job.make_plan(units, request.budget(source.inventory.parameters))
    if path:
        write_new(path, json_text(result))
    return result
