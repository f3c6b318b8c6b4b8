"""One model, one format and one work folder, checked for all that can be known before the long work."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import torch

from bitwright.backend.cluster import cluster_workers
from bitwright.backend.device import Batches
from bitwright.backend.precision import WIDE
from bitwright.backend.resources import Capacity, Result
from bitwright.backend.workers import Workers, machine_workers
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS, Windows
from bitwright.errors import BitwrightError
from bitwright.evaluate.traces import Traces
from bitwright.formats.format import Format
from bitwright.pipeline import estimate
from bitwright.pipeline.calibration import Calibration, Calibrator, token_count, with_added
from bitwright.pipeline.disk import DiskBudget
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.worth_distilling import is_worth_distilling
from bitwright.progress import Reporter
from bitwright.round.distillation import refitted
from bitwright.sizes import format_size
from bitwright.store.damage import discard_damaged_tokens

_SOFTWARE = ("bitwright", "torch", "transformers", "numba")
_MOST_MEMORY = 0.85


@dataclass(frozen=True)
class Job:
    source: Source
    target: Format
    settings: Settings
    work: Path
    reporter: Reporter
    calibrator: Calibrator | None = None
    workers: Workers = field(default_factory=Workers)
    #: Whether each block makes up for the errors before it.
    corrects: bool = False
    #: That of the passes.
    precision: torch.dtype = torch.float32
    #: Whether the rounded model's scales are then learned from the source's logits.
    distils: bool = False
    #: The source's side of the comparisons so far.
    traces: Traces = field(default_factory=Traces)
    #: The folders of prices and rounded pieces that this job has searched for damage.
    searched: set[Path] = field(default_factory=set)

    def check(self, output: Path | None, nbytes: int) -> None:
        """Refuse a disk without room for the work and an output of `nbytes`, and then damaged weights."""
        source, disk = self.source, self.disk
        disk.check(output, nbytes, list(self.work.glob("measured-*")))
        if source.stream:
            source.stream.open(self.work, estimate.block_bytes(source.inventory, source.checkpoint.nbytes))
            disk.reserve(0)
        source.check_model(self.target)
        source.check_values(self.target, self.work)
        if self.calibrator:  # now that the source is hashed, it is known which of the measurements are this job's
            ready = self.calibrator.widened_already()
            disk.check(output, nbytes, [self.measured(ready)] if ready else [])

    @property
    def disk(self) -> DiskBudget:
        tokens = self.calibrator.most_tokens if self.calibrator else 0
        return DiskBudget(self.source, self.work, tokens, self.precision, self.corrects, self.distils)

    def calibrate(self) -> Calibration | None:
        return self.persevere(self.calibrator.calibrate) if self.calibrator else None

    def persevere(self, step: Callable[[], Result]) -> Result:
        return self.source.resources.persevere(step, self.reporter)

    def measured(self, windows: Windows) -> Path:
        """The folder of the statistics of these windows."""
        narrow = () if self.precision == torch.float32 else (str(self.precision),)
        key = self.source.key(windows.sha256, windows.calibration.shape[1], self.settings.seed, *narrow)
        return self.work.absolute() / f"measured-{key}"


@contextmanager
def open_job(
    source: Source, target: Format, settings: Settings, work: Path, ray: str | None, reporter: Reporter
) -> Iterator[Job]:
    """Checks the cluster, the memory and the calibration text, so that each fails before the long work."""
    resources = source.resources
    tokens = token_count(source.inventory, settings) if settings.calibrated else 0
    remedy = ", or ask for fewer --tokens or --effort quick" if tokens else ""
    with ExitStack() as stack:
        workers = stack.enter_context(cluster_workers(ray, resources, work)) if ray else machine_workers(resources)
        capacity = workers.capacity()
        corrects = settings.effort == "max" and _can_correct(source, tokens, reporter)
        needed = resources.fit(lambda batches: _memory(source, tokens, batches, corrects), capacity, remedy)
        obstacle = _against_distilling(source, tokens, corrects)
        _check_refit(target, obstacle)
        wanted = is_worth_distilling(target)
        if distils := wanted and not obstacle:
            needed = max(needed, estimate.distillation_bytes(source.inventory, tokens))
        elif wanted and corrects:
            reporter.notice(f"Distillation is left out, which matters only at 2 to 3 bits: {obstacle}.")
        stack.enter_context(resources.claimed(needed, remedy))
        stack.callback(source.close)
        precision, calibrator = precision_for(source, capacity) if tokens else torch.float32, None
        if precision != torch.float32 and not capacity.bfloat16:
            reporter.notice(
                f"{capacity.device} has no bfloat16 matmul, so it is imitated, which is slower than float32."
            )
        if tokens:
            discard_damaged_tokens(work, reporter)
            calibrator = Calibrator(source, settings, work, reporter, workers, widens=corrects)
        traces = saved_traces(source, work) if resources.max_disk is None else Traces()
        yield Job(source, target, settings, work, reporter, calibrator, workers, corrects, precision, distils, traces)


def saved_traces(source: Source, work: Path) -> Traces:
    return Traces(lambda key: work / f"traced-{source.key(key, software())}.safetensors")


def precision_for(source: Source, capacity: Capacity) -> torch.dtype:
    asked = source.resources.precision
    gains = capacity.bfloat16 and source.inventory.hidden >= WIDE
    return torch.bfloat16 if asked == "bfloat16" or (asked == "auto" and gains) else torch.float32


def _memory(source: Source, tokens: int, batches: Batches, corrects: bool) -> int:
    inventory, traced = source.inventory, bool(source.resources.max_memory)
    length = inventory.longest(HELD_OUT_LENGTH)
    figures = (estimate.memory_bytes, estimate.correction_bytes) if corrects else ()
    return max(
        estimate.memory_bytes(inventory, tokens, batches, traced=traced),
        estimate.comparison_bytes(inventory, HELD_OUT_WINDOWS, length, batches, traced=traced),
        *(figure(inventory, with_added(tokens), batches) for figure in figures),
    )


def _can_correct(source: Source, tokens: int, reporter: Reporter) -> bool:
    if (limit := source.resources.max_memory) is None:
        return True
    needed, more = (_memory(source, tokens, Batches(), corrects) for corrects in (False, True))
    if needed <= limit < more:
        reporter.notice(
            f"Most of what --effort max gains needs about {format_size(more)} of memory. Under this --max-memory "
            "it only tries more grids."
        )
    return not needed <= limit < more


def _against_distilling(source: Source, tokens: int, corrects: bool) -> str | None:
    """It holds the whole model, on this machine's device."""
    needed, room = estimate.distillation_bytes(source.inventory, tokens), int(_MOST_MEMORY * source.resources.memory)
    if source.resources.max_disk is not None:
        return "it needs the whole model at once, and --max-disk is given"
    if needed > room or not corrects:
        return f"it needs about {format_size(int(needed / _MOST_MEMORY))} of memory on one device"
    return None


def _check_refit(target: Format, obstacle: str | None) -> None:
    if target.options.refit and obstacle:
        raise BitwrightError(f"--refit is a part of distillation, and {obstacle}. Mend that, or drop --refit.")
    for role in target.options.refit_roles:
        if not refitted(target.inventory, [role]):
            raise BitwrightError(f"This model has no {role}s to refit. Drop --refit {role}s.")


def software() -> dict[str, str]:
    return {package: version(package) for package in _SOFTWARE}
