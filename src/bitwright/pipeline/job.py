"""One model, one format and one work folder: the steps that planning and quantizing share."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from bitwright.allocate.prices import Candidates, Price, Prices
from bitwright.allocate.priors import prior_prices
from bitwright.checkpoint.scratch import Saved
from bitwright.checkpoint.staging import check_space
from bitwright.checkpoint.writer import SHARD_BYTES
from bitwright.families.weight import Weight
from bitwright.formats.format import Format
from bitwright.formats.scheme import FLOAT, Scheme
from bitwright.measure.metrics import expert_runs
from bitwright.measure.passes import is_measured, measure
from bitwright.measure.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS, default_tokens
from bitwright.pipeline.calibration import Calibration, Calibrator
from bitwright.pipeline.estimate import comparison_bytes, disk_bytes, memory_bytes
from bitwright.pipeline.settings import Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.workers import Work, Workers, open_workers
from bitwright.pipeline.workshop import Task, Workshop, price_task, read_notes
from bitwright.progress import Reporter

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
            ready = self.calibrator.ready
            if not ready or not is_measured(self._measured(ready)):
                held = _size(self._measured(ready), "*") if ready else 0
                needed = disk_bytes(self.source.inventory, ready.record.tokens if ready else self.calibrator.tokens)
                check_space(needs | {self.work: needs.get(self.work, 0) + max(0, needed - held)})
        self.workers.check_sees(Path(self.source.local.checkpoint.store.locate("")), self.work)

    @cached_property
    def calibration(self) -> Calibration | None:
        return self.calibrator.get() if self.calibrator else None

    @cached_property
    def workshop(self) -> Workshop:
        folder = self._measured(self.calibration).absolute() if self.calibration else None
        if folder and self.calibration:
            folder.mkdir(exist_ok=True)
            measure(self.source.model, self.calibration.windows, self.settings.seed, folder, self.reporter)
        return Workshop(self.source.weights, self.target, folder, self.settings.effort)

    def prices(self, candidates: Candidates) -> Prices:
        weights = self.source.inventory.weights
        wanted = {name: own for name, own in candidates.items() if weights[name].quantizable and tuple(own) != (FLOAT,)}
        if not self.calibrator:
            return prior_prices(self.source.inventory, wanted)
        found = defaultdict(list)
        for task in self.run("Pricing", price_task, wanted, per_matrix=False):
            for name, figures in read_notes(Saved(task.result)).items():
                found[name].append(figures)
        return {
            name: Price(
                {scheme: sum(losses[i] for losses, _ in runs) for i, scheme in enumerate(wanted[name])},
                [part for _, parts in runs for part in parts],
            )
            for name, runs in found.items()
        }

    def run(self, title: str, work: Work, schemes: Mapping[str, Sequence[Scheme]], *, per_matrix: bool) -> list[Task]:
        """Split the work into tasks, and run those whose results are not in the work folder yet."""
        workshop, weights = self.workshop, self.source.inventory.weights
        depends = (
            workshop.measured and workshop.measured.name,
            self.target.name,
            self.target.options.model_dump(),
            software(),
        )
        key = self.source.key(*depends, str(self.target.scale_dtype), workshop.effort if per_matrix else None)
        folder = self.work.absolute() / f"{'rounded' if per_matrix else 'priced'}-{key}"
        folder.mkdir(exist_ok=True)
        for leftover in folder.glob("*.partial"):
            leftover.unlink(missing_ok=True)
        sites: dict[str, list[Weight]] = defaultdict(list)
        for name in schemes:
            sites[weights[name].site].append(weights[name])
        tasks = []
        for site, members in sites.items():
            for run in expert_runs(members):
                own = {w.name: _of_run(schemes[w.name], run) if per_matrix else schemes[w.name] for w in members}
                tasks.append(
                    Task(site, run, own, folder / hashlib.sha256(repr((site, run, own)).encode()).hexdigest()[:20])
                )

        def size(task: Task) -> int:
            return int(task.experts.stop - task.experts.start) * sum(
                weights[n].parameters // weights[n].matrices for n in task.schemes
            )

        if left := [task for task in tasks if not task.result.exists()]:
            with self.reporter.stage(title, sum(map(size, left))) as advance:
                for task in self.workers.run(work, workshop, left):
                    advance(size(task))
        return tasks

    def _measured(self, calibration: Calibration) -> Path:
        record = calibration.record
        return self.work / f"measured-{self.source.key(record.sha256, record.length, self.settings.seed)}"


@contextmanager
def open_job(
    source: Source, target: Format, settings: Settings, work: Path, ray: str | None, reporter: Reporter
) -> Iterator[Job]:
    """Checks the memory, the calibration text and the cluster, so that each fails before the long work."""
    inventory = source.inventory
    tokens = (settings.tokens or default_tokens(inventory)) if settings.calibrated else 0
    needed = max(memory_bytes(inventory, tokens), comparison_bytes(inventory, HELD_OUT_WINDOWS * HELD_OUT_LENGTH))
    with source.resources.claimed(needed, ", or ask for fewer --tokens" if tokens else ""):
        calibrator = Calibrator(source, settings, work, reporter) if settings.calibrated else None
        with open_workers(ray, source.resources.device) as workers:
            yield Job(source, target, settings, work, reporter, calibrator, workers)


def software() -> dict[str, str]:
    return {package: version(package) for package in _SOFTWARE}


def _of_run(schemes: Sequence[Scheme], run: slice) -> Sequence[Scheme]:
    return schemes[run] if len(schemes) > 1 else (schemes[0],) * (run.stop - run.start)


def _size(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))
