"""One model, one format and one work folder, checked for all that can be known before the long work."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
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
from bitwright.evaluate.traces import Traces
from bitwright.formats.base import Format
from bitwright.model.graph.roles import Role
from bitwright.model.weights.weight import Weight
from bitwright.pipeline import estimate, keys
from bitwright.pipeline.calibration import Calibration, Calibrator, token_count, with_added, writing_bytes
from bitwright.pipeline.disk import Demand, DiskBudget, SavedWork
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source
from bitwright.pipeline.worth_distilling import is_worth_distilling
from bitwright.progress import Reporter
from bitwright.round.distillation import refitted
from bitwright.sizes import format_size
from bitwright.store.damage import discard_damaged_tokens

_MOST_MEMORY = 0.85
_WIDEST_TOWER = 8192  # a projector that joins many patches has more columns than the pictures have tokens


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

    def check(
        self, output: Path | None, nbytes: int, schemes: Candidates | None = None, *, tries_sizes: bool = False
    ) -> None:
        """Refuse a disk without room for the work and an output of `nbytes`, and then damaged weights.

        `schemes` are those that each weight may get. A job that `tries_sizes` writes models to measure their KL.
        """
        source, disk = self.source, self.disk
        demand = self._demand(output, nbytes, schemes or {}, tries_sizes)
        disk.check(demand, None)
        if source.stream:
            source.stream.open(self.work, estimate.block_bytes(source.inventory, source.checkpoint.nbytes))
            # Under a limit nothing is cached yet, since the trial in a runtime writes temporary files.
            source.stream.resize(sys.maxsize if disk.limit is None else 0)
        source.check_model(self.target)
        disk.reserve(0)
        source.check_values(self.target, self.work)
        # Now that the source is hashed, it is known which of the saved work is this job's.
        if not self.calibrator:
            saved = SavedWork([], [self.observed(None)])
        elif windows := self.calibrator.recall():
            saved = SavedWork([self.measured(windows)], [self.observed(windows)])
        else:
            saved = SavedWork([], [])
        self.disk.check(demand, saved)

    @property
    def disk(self) -> DiskBudget:
        tokens = self.calibrator.most_tokens if self.calibrator else 0
        text_bytes = self.calibrator.unsaved_bytes if self.calibrator else 0
        has_cache_scales = any(map(self.target.cache_bytes, self.source.inventory.weights.values()))
        return DiskBudget(
            self.source, self.work, tokens, self.precision, self.corrects, self.distils, text_bytes, has_cache_scales
        )

    def calibrate(self) -> Calibration | None:
        if not self.calibrator:
            return None
        if not self.calibrator.recall():
            # Text that is being written borrows the room that measuring will need.
            self.calibrator.unfinished_room = self.disk.measuring(None)[0]
            self.disk.reserve(self.calibrator.unfinished_room)
        return self.retry_on_oom(self.calibrator.calibrate)

    def retry_on_oom(self, step: Callable[[], Result]) -> Result:
        return self.source.resources.retry_on_oom(step, self.reporter)

    def measured(self, windows: Windows) -> Path:
        """The folder of the statistics of these windows."""
        return self.work.absolute() / keys.measured(self.source, windows, self.settings.seed, self.precision)

    def observed(self, windows: Windows | None) -> Path:
        """Return the folder of the activations that are sampled on these windows, or else on random tokens."""
        cached = [weight.name for weight in self.source.inventory.weights.values() if self.target.cache_bytes(weight)]
        measured = self.measured(windows).name if windows else None
        return self.work.absolute() / keys.observed(self.source, measured, cached)

    def measurable_towers(self, weights: Iterable[Weight]) -> list[Weight]:
        """Return those that get Hessians. Under a limit, none may be wider than the language model's widest."""
        resources = self.source.resources
        widest = max(input_group[0].shape[-1] for input_group in self.source.inventory.input_groups().values())
        if resources.max_memory is None and resources.max_disk is None:
            widest = max(widest, _WIDEST_TOWER)
        return [weight for weight in weights if weight.role is Role.VISION and weight.shape[-1] <= widest]

    def _demand(self, output: Path | None, nbytes: int, schemes: Candidates, tries_sizes: bool) -> Demand:
        weights, target = self.source.inventory.weights, self.target
        rounds_inputs = any(target.inputs(weights[name], scheme) for name in schemes for scheme in set(schemes[name]))
        observes = rounds_inputs or self.disk.has_cache_scales
        rounded = (weights[name] for name in schemes if set(schemes[name]) != {FLOAT})
        towers = self.measurable_towers(rounded) if self.calibrator and self.calibrator.pictures_bytes else []
        return Demand(output, nbytes, observes, tries_sizes, towers)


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
    return Traces(lambda windows: work / keys.traced(source, windows))


def precision_for(source: Source, capacity: Capacity) -> torch.dtype:
    asked = source.resources.precision
    gains = capacity.bfloat16 and source.inventory.hidden >= WIDE
    return torch.bfloat16 if asked == "bfloat16" or (asked == "auto" and gains) else torch.float32


def standard_memory(source: Source, settings: Settings) -> int:
    """Return the peak memory of a whole job at standard effort, on this device and within these limits."""
    resources, inventory = source.resources, source.inventory
    needed = _memory(source, token_count(inventory, settings), BatchSizes(), corrects=False, traced=True)
    writing = writing_bytes(inventory, settings, resources.capacity())
    return max(resources.claim(needed), writing)


def _memory(source: Source, tokens: int, batches: BatchSizes, corrects: bool, *, traced: bool = False) -> int:
    """Return what a job needs. Writing text is not counted, since that makes do with the memory that there is."""
    inventory, resources = source.inventory, source.resources
    traced = traced or resources.max_memory is not None
    converted = bool(source.artifact.turns or source.checkpoint.adapter)
    prices_ahead = resources.max_disk is not None
    tokens = with_added(tokens) if corrects else tokens
    peak = estimate.memory_bytes(
        inventory, tokens, batches, traced=traced, converted=converted, prices_ahead=prices_ahead
    )
    if corrects:
        peak = estimate.correction_bytes(inventory, tokens, batches, peak)
    length = inventory.longest(HELD_OUT_LENGTH)
    peak = max(peak, estimate.comparison_bytes(inventory, HELD_OUT_WINDOWS, length, batches, traced=traced))
    return peak + (estimate.conversion_bytes(inventory) if converted else 0)


def _can_correct(source: Source, tokens: int, reporter: Reporter) -> bool:
    if (limit := source.resources.max_memory) is None:
        return True
    needed, more = (_memory(source, tokens, BatchSizes(), corrects) for corrects in (False, True))
    if needed <= limit < more:
        reporter.notice(
            f"Most of what --effort max gains needs about {format_size(more, up=True)} of memory. Under this "
            "--max-memory it only tries more grids."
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
