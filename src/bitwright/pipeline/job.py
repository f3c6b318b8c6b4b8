"""One model, one format and one work folder: the steps that planning and quantizing share."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path

from bitwright.allocate.prices import Candidates, Price, Prices
from bitwright.allocate.priors import prior_prices
from bitwright.backend.workers import Work, Workers, open_workers
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS, Windows, default_tokens
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.format import Format
from bitwright.measure.metrics import expert_runs
from bitwright.measure.passes import is_measured, measure
from bitwright.model.weight import Weight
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
from bitwright.round.in_order import Perform, round_in_order
from bitwright.round.tasks import Quantizer, Task, price_task, read_notes, round_task
from bitwright.sizes import format_size
from bitwright.store.scratch import Saved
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
            if not ready or not is_measured(self._measured(ready)):
                needed += max(0, disk_bytes(inventory, tokens) - (_size(self._measured(ready), "*") if ready else 0))
            check_space(needs | {self.work: needs.get(self.work, 0) + needed})
        self.workers.check_sees(Path(self.source.local.checkpoint.store.locate("")), self.work)

    @cached_property
    def calibration(self) -> Calibration | None:
        return self.calibrator.get() if self.calibrator else None

    @cached_property
    def windows(self) -> Windows | None:
        """What is measured on: the calibration text and, at max effort, what the model adds to it."""
        return self.calibrator.widened() if self.calibrator else None

    @cached_property
    def workshop(self) -> Quantizer:
        if not (self.calibrator and self.windows):
            return Quantizer(self.source.weights, self.target, None, self.settings.effort)
        folder = self._measured(self.windows).absolute()
        folder.mkdir(exist_ok=True)
        measure(self.source.model, self.windows, self.settings.seed, folder, self.reporter)
        wary = not self.calibrator.has_own_text
        return Quantizer(self.source.weights, self.target, folder, self.settings.effort, wary)

    def prices(self, candidates: Candidates) -> Prices:
        weights = self.source.inventory.weights
        wanted = {name: own for name, own in candidates.items() if weights[name].quantizable and tuple(own) != (FLOAT,)}
        if not self.calibrator:
            return prior_prices(self.source.inventory, wanted)
        found = defaultdict(list)
        tasks = self._tasks(self._folder("priced"), wanted, lambda own, _: own)
        # Shrinking H overprices the matrices that error feedback helps most, such as the head.
        with self._stage("Pricing", price_task, replace(self.workshop, shrink_more=False), tasks) as perform:
            perform(tasks)
        for task in tasks:
            for name, figures in read_notes(Saved(task.result)).items():
                found[name].append(figures)
        return {
            name: Price(
                {scheme: sum(losses[i] for losses, _ in runs) for i, scheme in enumerate(wanted[name])},
                [part for _, parts in runs for part in parts],
            )
            for name, runs in found.items()
        }

    def round(self, schemes: Candidates) -> list[Task]:
        """Round each matrix to its scheme. Returns the tasks, whose results hold the stored tensors."""
        # Where blocks make up for each other, every result depends on the whole plan.
        folder = self._folder("rounded", self.settings.effort, repr(schemes) if self.corrects else None)
        tasks = [task._replace(followed=self.corrects) for task in self._tasks(folder, schemes, _of_run)]
        with self._stage("Rounding", round_task, self.workshop, tasks) as perform:
            if self.corrects and self.windows and not all(task.result.exists() for task in tasks):
                round_in_order(self.source.model, self.windows, tasks, perform)
            perform(tasks)
        return tasks

    def _folder(self, kind: str, *more: object) -> Path:
        measured, target = self.workshop.measured, self.target
        depends = measured and measured.name, target.name, target.options.model_dump(), software()
        folder = self.work.absolute() / f"{kind}-{self.source.key(*depends, str(target.scale_dtype), *more)}"
        folder.mkdir(exist_ok=True)
        for leftover in folder.glob("*.partial"):
            leftover.unlink(missing_ok=True)
        return folder

    def _tasks(
        self, folder: Path, schemes: Candidates, of_run: Callable[[Sequence[Scheme], slice], Sequence[Scheme]]
    ) -> list[Task]:
        weights, tasks = self.source.inventory.weights, []
        sites: dict[str, list[Weight]] = defaultdict(list)
        for name in schemes:
            sites[weights[name].site].append(weights[name])
        for site, members in sites.items():
            for run in expert_runs(members):
                own = {weight.name: of_run(schemes[weight.name], run) for weight in members}
                name = hashlib.sha256(repr((site, run, own)).encode()).hexdigest()[:20]
                tasks.append(Task(site, run, own, folder / name))
        return tasks

    @contextmanager
    def _stage(self, title: str, work: Work, workshop: Quantizer, tasks: Sequence[Task]) -> Iterator[Perform]:
        """Gives a function that runs tasks, unless their results are in the work folder already."""
        weights = self.source.inventory.weights

        def size(task: Task) -> int:
            each = sum(weights[name].parameters // weights[name].matrices for name in task.schemes)
            return int(task.experts.stop - task.experts.start) * each

        def left(some: Sequence[Task]) -> list[Task]:
            return [task for task in some if not task.result.exists()]

        if not left(tasks):
            yield lambda _: None
            return
        with self.reporter.stage(title, sum(map(size, left(tasks)))) as advance:
            yield lambda some: self.workers.run(work, workshop, left(some), lambda task: advance(size(task)))

    def _measured(self, windows: Windows) -> Path:
        key = self.source.key(windows.sha256, windows.calibration.shape[1], self.settings.seed)
        return self.work / f"measured-{key}"


@contextmanager
def open_job(
    source: Source, target: Format, settings: Settings, work: Path, ray: str | None, reporter: Reporter
) -> Iterator[Job]:
    """Checks the memory, the calibration text and the cluster, so that each fails before the long work."""
    inventory = source.inventory
    tokens = (settings.tokens or default_tokens(inventory)) if settings.calibrated else 0
    needed = max(memory_bytes(inventory, tokens), comparison_bytes(inventory, HELD_OUT_WINDOWS * HELD_OUT_LENGTH))
    corrects, limit = settings.effort == "max", source.resources.max_memory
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
    with source.resources.claimed(needed, ", or ask for fewer --tokens" if tokens else ""):
        calibrator = Calibrator(source, settings, work, reporter, widens=corrects) if settings.calibrated else None
        with open_workers(ray, source.resources.device) as workers:
            yield Job(source, target, settings, work, reporter, calibrator, workers, corrects)


def software() -> dict[str, str]:
    return {package: version(package) for package in _SOFTWARE}


def _of_run(schemes: Sequence[Scheme], run: slice) -> Sequence[Scheme]:
    return schemes[run] if len(schemes) > 1 else (schemes[0],) * (run.stop - run.start)


def _size(folder: Path, pattern: str) -> int:
    return sum(file.stat().st_size for file in folder.glob(pattern))
