"""One model, one format and one work folder, checked for all that can be known before the long work."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from bitwright.backend.workers import Workers, open_workers
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS, Windows, default_tokens
from bitwright.evaluate.divergence import Trace
from bitwright.formats.format import Format
from bitwright.measure.passes import is_measured
from bitwright.pipeline.calibration import Calibration, Calibrator, with_added
from bitwright.pipeline.estimate import (
    comparison_bytes,
    correction_bytes,
    correction_disk_bytes,
    disk_bytes,
    memory_bytes,
)
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.sizes import format_size
from bitwright.store.damage import discard_damaged_tokens
from bitwright.store.staging import check_space
from bitwright.store.writer import SHARD_BYTES

_SOFTWARE = ("bitwright", "torch", "transformers", "numba")


@dataclass(frozen=True)
class Job:
    source: Source
    target: Format
    settings: Settings
    work: Path
    reporter: Reporter
    calibrator: Calibrator | None = None
    workers: Workers = Workers()  # noqa: RUF009 - it has no state
    #: Whether each block makes up for the errors before it.
    corrects: bool = False
    #: The folders of prices and rounded pieces that this job has searched for damage.
    searched: set[Path] = field(default_factory=set)
    #: The source's side of the comparisons so far.
    traces: dict[str, Trace] = field(default_factory=dict)

    def check(self, output: Path | None, nbytes: int) -> None:
        """Refuse damaged weights, and a disk without room for the work and an output of `nbytes`."""
        # Rounded pieces wait in the work folder, and the shard being written is spooled before it gets its header.
        needs = (
            {output: nbytes + min(nbytes, SHARD_BYTES), self.work: max(0, nbytes - _size(self.work, "rounded-*/*"))}
            if output
            else {}
        )
        check_space(needs)
        self.source.check_values(self.target)
        if self.calibrator:
            inventory, ready = self.source.inventory, self.calibrator.widened_already()
            tokens = ready.calibration.numel() if ready else self.calibrator.most_tokens
            needed = correction_disk_bytes(inventory, tokens) if output and self.corrects else 0
            if not ready or not is_measured(self.measured(ready)):
                needed += max(0, disk_bytes(inventory, tokens) - (_size(self.measured(ready), "*") if ready else 0))
            needs[self.work] = needs.get(self.work, 0) + needed
            check_space(needs, ", or ask for fewer --tokens or --effort quick")
        self.workers.check_sees(Path(self.source.local.checkpoint.store.locate("")), self.work)

    def calibrate(self) -> Calibration | None:
        return self.calibrator.calibrate() if self.calibrator else None

    def measured(self, windows: Windows) -> Path:
        """The folder of the statistics of these windows."""
        key = self.source.key(windows.sha256, windows.calibration.shape[1], self.settings.seed)
        return self.work.absolute() / f"measured-{key}"


@contextmanager
def open_job(
    source: Source, target: Format, settings: Settings, work: Path, ray: str | None, reporter: Reporter
) -> Iterator[Job]:
    """Checks the memory, the calibration text and the cluster, so that each fails before the long work."""
    inventory = source.inventory
    tokens = (settings.tokens or default_tokens(inventory)) if settings.calibrated else 0
    corrects, limit = settings.effort == "max", source.resources.max_memory
    comparing = comparison_bytes(inventory, HELD_OUT_WINDOWS, inventory.longest(HELD_OUT_LENGTH), traced=bool(limit))
    needed = max(memory_bytes(inventory, tokens, traced=bool(limit)), comparing)
    if corrects:
        more = max(needed, *(figure(inventory, with_added(tokens)) for figure in (memory_bytes, correction_bytes)))
        if limit is not None and needed <= limit < more:
            corrects = False
            reporter.notice(
                f"Most of what --effort max gains needs about {format_size(more)} of memory. Under this --max-memory "
                "it only tries more grids."
            )
        else:
            needed = more
    with source.resources.claimed(needed, ", or ask for fewer --tokens or --effort quick" if tokens else ""):
        if settings.calibrated:
            discard_damaged_tokens(work, reporter)
        calibrator = Calibrator(source, settings, work, reporter, widens=corrects) if settings.calibrated else None
        with open_workers(ray, source.resources.device) as workers:
            yield Job(source, target, settings, work, reporter, calibrator, workers, corrects)


def software() -> dict[str, str]:
    return {package: version(package) for package in _SOFTWARE}


def _size(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))
