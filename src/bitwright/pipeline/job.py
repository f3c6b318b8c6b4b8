"""A job: one model, one format and one work folder, with the memory and the steps that the machine has room for."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from bitwright.allocate.prices import Candidates
from bitwright.backend.cluster import cluster_workers
from bitwright.backend.device import BatchSizes
from bitwright.backend.precision import WIDE
from bitwright.backend.resources import Capacity, Result
from bitwright.backend.workers import Workers, machine_workers
from bitwright.calibrate.windows import HELD_OUT_LENGTH, HELD_OUT_WINDOWS, Windows
from bitwright.codecs.scheme import FLOAT
from bitwright.errors import BitwrightError
from bitwright.evaluate.answers import Answer
from bitwright.evaluate.results import Score
from bitwright.evaluate.traces import Traces
from bitwright.formats.base import Format
from bitwright.model.graph.roles import Role
from bitwright.model.weights.weight import Weight
from bitwright.pipeline import estimate, keys
from bitwright.pipeline.calibration import Calibration, Calibrator, token_count, with_added, writing_bytes
from bitwright.pipeline.disk import Demand, DiskBudget, SavedWork
from bitwright.pipeline.entries import open_entry
from bitwright.pipeline.example_calibration import ExampleCalibrator
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.round.distillation import is_worth_distilling, refitted
from bitwright.sizes import format_size
from bitwright.store.damage import discard_damaged_tokens

#: Distillation may take this share of the device's memory.
_DISTILLATION_MEMORY_SHARE = 0.85
#: A projector that joins many patches has more columns than the pictures have tokens, so it gets no Hessian.
_WIDEST_TOWER = 8192


@dataclass(frozen=True)
class Job:
    """Everything that the stages of one run share. `open_job` makes one."""

    source: Source
    target: Format
    settings: Settings
    work: Path
    reporter: Reporter
    #: This is None at quick effort, which uses no text.
    calibrator: Calibrator | None = None
    workers: Workers = field(default_factory=Workers)
    #: Whether blocks are rounded in sequence, each correcting the errors of those before it.
    corrects: bool = False
    #: The dtype in which the measuring passes run.
    precision: torch.dtype = torch.float32
    #: Whether the tokens that get no gradients are multiplied in 8-bit integers instead.
    integers: bool = False
    #: Whether the rounded model's scales are then learned from the source's logits.
    distils: bool = False
    #: The bytes of memory that it is estimated to need, apart from writing text.
    peak_memory: int = 0
    #: The source's side of the comparisons so far.
    traces: Traces = field(default_factory=Traces)
    #: The scores of round-to-nearest so far, by all that they depend on.
    plain_scores: dict[str, Score] = field(default_factory=dict)
    #: The source's answers to the questions of a card, once it has given them.
    source_answers: list[Answer] = field(default_factory=list)
    #: The entries of the work folder that this job has searched for damage.
    searched: set[Path] = field(default_factory=set)
    #: What the card must say of this model in this format, in the order in which it was found.
    notices: list[str] = field(default_factory=list)

    def check(
        self, output: Path | None, nbytes: int, schemes: Candidates | None = None, *, tries_sizes: bool = False
    ) -> "Job":
        """Refuse a disk without room for the work and an output of `nbytes`, and then a model that cannot be used.

        `schemes` are those that each weight may get. A job that `tries_sizes` writes models to measure their KL.

        Returns:
            The job to go on with, whose format has seen the model's values.
        """
        source = self.source
        disk = self.disk
        demand = self._demand(output, nbytes, schemes or {}, tries_sizes)
        disk.check(demand, None)
        if source.stream:
            source.stream.open(self.work, estimate.block_bytes(source.inventory, source.artifact.nbytes))
            # Under a limit nothing is cached yet, since the trial in a runtime writes temporary files.
            source.stream.resize(sys.maxsize if disk.limit is None else 0)
        target, notices = source.check_model(self.target)
        for notice in notices:
            self.notices.append(notice)
            self.reporter.notice(notice)
        job = replace(self, target=target)
        disk.reserve(0)
        source.check_values(target, self.work)
        # Now that the source is hashed, it is known which of the saved work is this job's.
        saved = job._saved_work()
        job.disk.check(demand, saved)
        return job

    @property
    def disk(self) -> DiskBudget:
        """The job's needs of disk space, as they stand now."""
        tokens = self.calibrator.most_tokens if self.calibrator else 0
        text_bytes = self.calibrator.unsaved_bytes if self.calibrator else 0
        has_cache_scales = any(map(self.target.cache_bytes, self.source.inventory.weights.values()))
        return DiskBudget(
            self.source, self.work, tokens, self.precision, self.corrects, self.distils, text_bytes, has_cache_scales
        )

    def calibrate(self) -> Calibration | None:
        """Return the tokens to measure on, which the model may first have to write. At quick effort there are none."""
        if not self.calibrator:
            return None
        if not self.calibrator.recall():
            # Text that is being written borrows the room that measuring will need.
            self.calibrator.unfinished_room = self.disk.measuring(None)[0]
            self.disk.reserve(self.calibrator.unfinished_room)
        return self.retry_on_oom(self.calibrator.calibrate)

    def retry_on_oom(self, step: Callable[[], Result]) -> Result:
        """Run `step`, and run it again with smaller batches if the device runs out of memory."""
        return self.source.resources.retry_on_oom(step, self.reporter)

    def entry(self, key: str) -> Path:
        """Return the work folder's entry with this key, cleared of partial and damaged files."""
        return open_entry(self.work.absolute() / key, self.reporter, self.searched)

    def measured(self, windows: Windows) -> Path:
        """Return the folder of the Hessians that are measured on these windows."""
        name = keys.measured(self.source, windows, self.settings.seed, self.precision, integers=self.integers)
        return self.work.absolute() / name

    def observed(self, windows: Windows | None) -> Path:
        """Return the folder of the activations that are sampled on these windows, or else on random tokens."""
        cached = [weight.name for weight in self.source.inventory.weights.values() if self.target.cache_bytes(weight)]
        measured = self.measured(windows).name if windows else None
        return self.work.absolute() / keys.observed(self.source, measured, cached)

    def measurable_towers(self, weights: Iterable[Weight]) -> list[Weight]:
        """Return the vision weights that get Hessians. Under a limit, none is wider than the language model's."""
        resources = self.source.resources
        widest = max(input_group[0].shape[-1] for input_group in self.source.inventory.input_groups().values())
        if resources.max_memory is None and resources.max_disk is None:
            widest = max(widest, _WIDEST_TOWER)
        return [weight for weight in weights if weight.role is Role.VISION and weight.shape[-1] <= widest]

    def _demand(self, output: Path | None, nbytes: int, schemes: Candidates, tries_sizes: bool) -> Demand:
        weights = self.source.inventory.weights
        rounds_inputs = any(
            self.target.inputs(weights[name], scheme) for name in schemes for scheme in set(schemes[name])
        )
        observes = rounds_inputs or self.disk.has_cache_scales
        towers = []
        if self.calibrator and self.calibrator.pictures_bytes:
            towers = self.measurable_towers(weights[name] for name in schemes if set(schemes[name]) != {FLOAT})
        return Demand(output, nbytes, observes, tries_sizes, towers)

    def _saved_work(self) -> SavedWork:
        """Return the folders that this job would reuse. They have no names while text remains to be written."""
        if not self.calibrator:
            return SavedWork([], [self.observed(None)])
        windows = self.calibrator.recall()
        if not windows:
            return SavedWork([], [])
        return SavedWork([self.measured(windows)], [self.observed(windows)])


@contextmanager
def open_job(
    source: Source, target: Format, settings: Settings, work: Path, ray: str | None, reporter: Reporter
) -> Iterator[Job]:
    """Start the workers, claim the memory and read the calibration text, so that each fails before the long work."""
    resources = source.resources
    tokens = token_count(source.inventory, settings) if settings.calibrated else 0
    remedy = ", or ask for fewer --tokens or --effort quick" if tokens else ""
    with ExitStack() as stack:
        workers = stack.enter_context(cluster_workers(ray, resources, work)) if ray else machine_workers(resources)
        capacity = workers.capacity()

        corrects = settings.effort == "max" and _can_correct(source, tokens, reporter)
        needed = resources.fit(lambda batches: _peak_memory(source, tokens, batches, corrects), capacity, remedy)
        distils = _will_distil(source, target, tokens, corrects, reporter)
        if distils:
            needed = max(needed, estimate.distillation_bytes(source.inventory, tokens))
        stack.enter_context(resources.claimed(needed, remedy))
        stack.callback(source.close)

        precision = precision_for(source, capacity) if tokens else torch.float32
        if precision != torch.float32 and not capacity.bfloat16:
            reporter.notice(
                f"{capacity.device} has no bfloat16 matmul, so it is imitated, which is slower than float32."
            )
        calibrator = None
        if tokens:
            discard_damaged_tokens(work, reporter)
            kind = ExampleCalibrator if source.inventory.readout else Calibrator
            calibrator = kind(source, settings, work, reporter, workers, widens=corrects)
        traces = saved_traces(source, work) if resources.max_disk is None else Traces()
        yield Job(
            source,
            target,
            settings,
            work,
            reporter,
            calibrator,
            workers,
            corrects,
            precision,
            bool(tokens) and uses_integers(source, capacity),
            distils,
            needed,
            traces,
            notices=list(target.notices),
        )


def saved_traces(source: Source, work: Path) -> Traces:
    """Return a cache that keeps the source's side of each comparison in the work folder."""
    return Traces(lambda windows: work / keys.traced(source, windows))


def precision_for(source: Source, capacity: Capacity) -> torch.dtype:
    """Return the dtype of the measuring passes: bfloat16 if it was asked for, or by default where it is faster."""
    asked = source.resources.precision
    is_faster = capacity.bfloat16 and source.inventory.hidden >= WIDE
    return torch.bfloat16 if asked == "bfloat16" or (asked == "auto" and is_faster) else torch.float32


def uses_integers(source: Source, capacity: Capacity) -> bool:
    """Return whether the tokens without gradients are multiplied in integers, which a named precision rules out."""
    return source.resources.precision == "auto" and capacity.integers and source.inventory.hidden >= WIDE


def standard_memory(source: Source, settings: Settings) -> int:
    """Return the peak memory of a whole job at standard effort, on this device and within these limits."""
    tokens = token_count(source.inventory, settings)
    needed = _peak_memory(source, tokens, BatchSizes(), corrects=False, traced=True)
    writing = writing_bytes(source.inventory, settings, source.resources.capacity())
    return max(source.resources.claim(needed), writing)


def _peak_memory(source: Source, tokens: int, batches: BatchSizes, corrects: bool, *, traced: bool = False) -> int:
    """Return the bytes that a job needs. Writing text is not counted, since it adapts to the memory that there is."""
    inventory = source.inventory
    traced = traced or source.resources.max_memory is not None
    converted = bool(source.transforms or source.checkpoint.adapter)
    prices_ahead = source.resources.max_disk is not None
    if corrects:
        tokens = with_added(tokens)
    peak = estimate.memory_bytes(
        inventory, tokens, batches, traced=traced, converted=converted, prices_ahead=prices_ahead
    )
    if corrects:
        peak = estimate.correction_bytes(inventory, tokens, batches, peak)
    length = inventory.longest(HELD_OUT_LENGTH)
    peak = max(peak, estimate.comparison_bytes(inventory, HELD_OUT_WINDOWS, length, batches, traced=traced))
    if converted:
        peak += estimate.conversion_bytes(inventory)
    return peak


def _can_correct(source: Source, tokens: int, reporter: Reporter) -> bool:
    """Return False for a model with a readout, or if `--max-memory` has no room for error correction.

    A limit that is too low either way is refused later, with the memory that the whole job needs.
    """
    if source.inventory.readout:
        reporter.notice("For a model that does not generate text, --effort max only tries more grids.")
        return False
    limit = source.resources.max_memory
    if limit is None:
        return True
    without_correction = _peak_memory(source, tokens, BatchSizes(), corrects=False)
    with_correction = _peak_memory(source, tokens, BatchSizes(), corrects=True)
    if without_correction <= limit < with_correction:
        reporter.notice(
            f"Most of what --effort max gains needs about {format_size(with_correction, up=True)} of memory. Under "
            "this --max-memory it only tries more grids."
        )
        return False
    return True


def _will_distil(source: Source, target: Format, tokens: int, corrects: bool, reporter: Reporter) -> bool:
    """Decide whether the job may end with distillation, and refuse a `--refit` that cannot be done."""
    obstacle = _why_no_distillation(source, tokens, corrects)
    _check_refit(target, obstacle)
    if not is_worth_distilling(target):
        return False
    if obstacle and corrects:
        reporter.notice(f"Distillation is left out, which matters only at 2 to 3 bits: {obstacle}.")
    return not obstacle


def _why_no_distillation(source: Source, tokens: int, corrects: bool) -> str | None:
    """Return what prevents distillation, which holds the whole model on this machine's device, if anything does."""
    needed = estimate.distillation_bytes(source.inventory, tokens)
    room = int(_DISTILLATION_MEMORY_SHARE * source.resources.memory)
    if source.resources.max_disk is not None:
        return "it needs the whole model at once, and --max-disk is given"
    if needed > room or not corrects:
        return f"it needs about {format_size(int(needed / _DISTILLATION_MEMORY_SHARE))} of memory on one device"
    return None


def _check_refit(target: Format, obstacle: str | None) -> None:
    if target.options.refit and obstacle:
        raise BitwrightError(f"--refit is a part of distillation, and {obstacle}. Mend that, or drop --refit.")
    for role in target.options.refit_roles:
        if not refitted(target.inventory, [role]):
            raise BitwrightError(f"This model has no {role}s to refit. Drop --refit {role}s.")
