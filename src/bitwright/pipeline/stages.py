"""Measuring, pricing and rounding, each of which keeps its results in the work folder and continues from them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from bitwright.allocate.allocation import schemes_of
from bitwright.allocate.plan import Plan
from bitwright.allocate.prices import Candidates, Prices, measured_price, shrink_toward_layer_mean
from bitwright.allocate.priors import prior_prices
from bitwright.backend.workers import Work
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.measure.measurements import Measurements
from bitwright.measure.metrics import expert_runs
from bitwright.measure.observations import Observations, observe
from bitwright.measure.passes import Beside, measure
from bitwright.measure.probe import probe
from bitwright.measure.smoothing import Smoothed, Smoothing, gains_from_smoothing
from bitwright.measure.towers import measure_towers
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.smoothing import SmoothingMapping
from bitwright.model.weights.weight import Weight
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.distilling import distil_model
from bitwright.pipeline.job import Job
from bitwright.pipeline.output import trace_ahead
from bitwright.pipeline.rewind import rewind
from bitwright.pipeline.worth_distilling import is_worth_distilling
from bitwright.progress import Quiet
from bitwright.round.bundles import bundled
from bitwright.round.distillation import refitted
from bitwright.round.exact import keeps_values, stored_scheme
from bitwright.round.in_order import Perform, round_in_order
from bitwright.round.rounding import round_tasks
from bitwright.round.tasks import Quantizer, Task, price_tasks
from bitwright.store.damage import discard_damaged
from bitwright.store.scratch import Saved


def measure_model(
    job: Job, calibration: Calibration | None, candidates: Candidates | None = None, *, compared: bool = False
) -> None:
    """A source that is streamed under a limit is spared two reads.

    Its side of the closing comparison goes with the forward pass, and pricing the `candidates` with the backward one.
    """
    if not calibration:
        return
    folder, low_disk = job.measured(calibration.windows), job.disk.limit is not None
    folder.mkdir(exist_ok=True)

    def price_ahead(layer: int) -> None:
        weights = job.source.inventory.weights
        own = {name: schemes for name, schemes in (candidates or {}).items() if weights[name].layer == layer}
        if not any(job.target.inputs(weights[name], scheme) for name in own for scheme in own[name]):
            _price(replace(job, reporter=Quiet()), calibration, own)

    def step() -> None:
        job.disk.reserve(job.disk.measuring(folder)[0])
        model, seed = BlockModel(job.source.weights.at(job.precision)), job.settings.seed
        trace = trace_ahead(job, calibration) if compared else iter(())
        beside = Beside(partial(next, trace, None), price_ahead) if low_disk and job.source.stream else None
        measure(model, calibration.windows, seed, folder, job.reporter, job.workers, low_disk=low_disk, beside=beside)

    job.retry_on_oom(step)
    job.disk.reserve(0)


def price_schemes(job: Job, calibration: Calibration | None, candidates: Candidates) -> Prices:
    """The loss of each weight at each of its candidate schemes."""
    return job.retry_on_oom(partial(_price, job, calibration, candidates))


def round_model(job: Job, calibration: Calibration | None, plan: Plan) -> list[Task]:
    """Round each matrix to its scheme. The tasks' results hold the tensors to be stored."""
    return job.retry_on_oom(partial(_round, job, calibration, plan))


def _price(job: Job, calibration: Calibration | None, candidates: Candidates) -> Prices:
    weights = job.source.inventory.weights
    wanted = {name: own for name, own in candidates.items() if weights[name].quantizable and tuple(own) != (FLOAT,)}
    if not calibration:
        return prior_prices(job.target, wanted)
    # Shrinking H overprices the matrices that error feedback helps most, such as the head.
    observations = _observe(job, calibration, any(job.target.inputs(weights[n], s) for n in wanted for s in wanted[n]))
    quantizer, found = replace(_quantizer(job, calibration, observations, {}), shrink_more=False), defaultdict(list)
    tasks = _tasks(job, _folder(job, quantizer, "priced"), wanted, lambda own, _: own, {})
    with _running(job, "Pricing", price_tasks, quantizer, tasks, 0) as perform:
        perform(tasks)
    for task in tasks:
        for name, figures in Saved(task.result).notes().items():
            found[name].append(figures)
    prices = {name: measured_price(weights[name], wanted[name], runs) for name, runs in found.items()}
    return prices if calibration.has_own_text else shrink_toward_layer_mean(weights, prices)


def _round(job: Job, calibration: Calibration | None, plan: Plan) -> list[Task]:
    weights, target = job.source.inventory.weights, job.target
    job = replace(job, distils=job.distils and is_worth_distilling(target, plan))
    planned = {entry.name: schemes_of(target, entry) for entry in plan.tensors}
    schemes = {name: own for name, own in planned.items() if own != (FLOAT,) or weights[name].stacked}
    cached = [name for name in planned if target.cache_bytes(weights[name])]
    inputs = [
        rounding for name, own in schemes.items() for s in set(own) if (rounding := target.inputs(weights[name], s))
    ]
    needed = bool(cached) or any(rounding.is_calibrated or gains_from_smoothing(rounding) for rounding in inputs)
    observations = _observe(job, calibration, needed)
    smoothing = _smoothing(job, observations, planned) if needed else {}
    quantizer = _quantizer(job, calibration, observations, smoothing)
    if calibration and calibration.windows.images:
        _measure_towers(job, calibration, [weights[name] for name in schemes if weights[name].role is Role.VISION])
    # Where blocks make up for each other, every result depends on the whole plan.
    batches = job.source.resources.backend.batches
    whole = (repr(schemes), batches.tokens, batches.elements, job.distils) if job.corrects else None
    folder = _folder(job, quantizer, "rounded", job.settings.effort, whole)
    tasks = _tasks(job, folder, schemes, _of_run, smoothing)
    tasks = [task._replace(followed=job.corrects, keeps=job.distils) for task in tasks]
    in_order = rewind(job.source.inventory, tasks, job.reporter) if job.corrects else []
    tasks = tasks if calibration else _probed(job, tasks)
    # Those that stay in float, but are not simply copied.
    floats = [weight.name for weight in refitted(job.source.inventory, target.options.refit_roles)]
    others = {name: (FLOAT,) for name in (*quantizer.weights.rows, *cached, *floats) if name not in schemes}
    tasks += [_task(folder, name, slice(0, 1), {name: own}, smoothing) for name, own in others.items()]
    done = sum(task.result.stat().st_size for task in tasks if task.result.exists())
    job.disk.reserve(job.disk.rounding(plan.bytes, done), in_use=[task.result for task in tasks])
    with _running(job, "Rounding", round_tasks, quantizer, tasks, batches.room) as perform:
        if in_order and calibration:
            round_in_order(
                BlockModel(quantizer.weights) if smoothing else job.source.model, calibration.windows, in_order, perform
            )
        perform(tasks)
    if not (job.distils and calibration):
        return tasks
    distilled = _folder(job, quantizer, "rounded", whole, "distilled", target.options.refit)
    return distil_model(job, calibration, quantizer.weights, tasks, distilled)


def _measure_towers(job: Job, calibration: Calibration, rounded: list[Weight]) -> None:
    """Under a limit, only those that need no more memory than the language model's own Hessians."""
    source, windows = job.source, calibration.windows
    limited = source.resources.max_memory is not None or job.disk.limit is not None
    widest = max(input_group[0].shape[-1] for input_group in source.inventory.input_groups().values())
    narrow = job.measurable_towers(rounded)
    job.disk.reserve(job.disk.towers(narrow, job.measured(windows)))
    model = BlockModel(source.weights.at(job.precision))
    room = 32 * widest**2 if limited else source.resources.memory // 8
    measure_towers(model, windows, narrow, Measurements(job.measured(windows), model), room, job.reporter)


def _observe(job: Job, calibration: Calibration | None, needed: bool) -> Observations:
    """Empty unless they are `needed`."""
    windows = calibration.windows if calibration else None
    cached = [weight for weight in job.source.inventory.weights.values() if job.target.cache_bytes(weight)]
    folder = job.observed(windows)
    if not needed:
        return Observations(folder / "none", 0)
    job.disk.reserve(job.disk.observing(folder))
    return observe(job.source.model, windows, cached, folder, job.reporter)


def _smoothing(job: Job, observations: Observations, planned: Candidates) -> Smoothing:
    """Wherever a reader gains from it, unless it would change a matrix that was to keep its values."""
    known, target = job.source.inventory.weights, job.target

    def applies(fold: SmoothingMapping) -> bool:
        linears = [known[name] for name in (*fold.readers, *fold.divided) if known[name].quantizable]
        gains = any(gains_from_smoothing(target.inputs(known[name], planned[name][0])) for name in fold.readers)
        return gains and not any(keeps_values(job.source.weights, target, w, planned[w.name][0]) for w in linears)

    layers = map(observations.smoothing, range(job.source.inventory.layers))
    return {fold: scales for own in layers for fold, scales in own.items() if applies(fold)}


def _probed(job: Job, tasks: list[Task]) -> list[Task]:
    """The model is not run if no grid is left to be searched."""
    weights, inventory = job.source.weights, job.source.inventory
    left = (
        (inventory.weights[n], own) for task in tasks if not task.result.exists() for n, own in task.schemes.items()
    )
    anew = ((w, s) for w, own in left if w.quantizable for s in set(own) - {FLOAT, stored_scheme(weights, w)})
    if not any(job.target.codec(weight, scheme).searches_grids for weight, scheme in anew):
        return tasks
    with job.reporter.stage("Probing", inventory.layers) as advance:
        found = probe(job.source.model, advance)
    return [
        task._replace(probed=found[task.input_group][task.experts].clone()) if task.input_group in found else task
        for task in tasks
    ]


def _quantizer(
    job: Job, calibration: Calibration | None, observations: Observations, smoothing: Smoothing
) -> Quantizer:
    measured = job.measured(calibration.windows) if calibration else None
    shrink_more = bool(calibration and not calibration.has_own_text)
    weights, effort, turns = Smoothed(job.source.weights, smoothing), job.settings.effort, job.source.artifact.turns
    return Quantizer(weights, job.target, measured, effort, observations, shrink_more, job.precision, turns)


def _folder(job: Job, quantizer: Quantizer, kind: str, *more: object) -> Path:
    measured = quantizer.measured.name if quantizer.measured else None
    folder = job.work.absolute() / keys.solved(kind, job.source, job.target, measured, quantizer.shrink_more, *more)
    folder.mkdir(exist_ok=True)
    for leftover in folder.glob("*.partial"):
        leftover.unlink(missing_ok=True)
    if folder not in job.searched:
        discard_damaged(folder.glob("[!.]*"), job.reporter)
        job.searched.add(folder)
    return folder


def _tasks(
    job: Job,
    folder: Path,
    schemes: Candidates,
    of_run: Callable[[Sequence[Scheme], slice], Sequence[Scheme]],
    smoothing: Smoothing,
) -> list[Task]:
    weights, tasks = job.source.inventory.weights, []
    input_groups: dict[str, list[Weight]] = defaultdict(list)
    for name in schemes:
        input_groups[weights[name].input_group].append(weights[name])
    for input_group, members in input_groups.items():
        for run in expert_runs(members[0], job.source.resources.backend.batches.elements):
            own = {weight.name: of_run(schemes[weight.name], run) for weight in members}
            tasks.append(_task(folder, input_group, run, own, smoothing))
    return tasks


def _task(folder: Path, input_group: str, run: slice, schemes: Candidates, smoothing: Smoothing) -> Task:
    """A matrix's global scale may depend on the folds of its neighbours."""
    near = {name.rsplit(".", 2)[0] for name in schemes}
    folds = [fold for fold in smoothing if any(name.startswith(tuple(near)) for name in (*fold.readers, *fold.divided))]
    return Task(input_group, run, schemes, folder / keys.piece(input_group, run, schemes, *folds))


def _of_run(schemes: Sequence[Scheme], run: slice) -> Sequence[Scheme]:
    return schemes[run] if len(schemes) > 1 else (schemes[0],) * (run.stop - run.start)


@contextmanager
def _running(
    job: Job, title: str, work: Work[None], quantizer: Quantizer, tasks: Sequence[Task], room: int
) -> Iterator[Perform]:
    """Gives a function that runs tasks, unless their results are in the work folder already."""
    inventory, workers = job.source.inventory, job.workers

    def size(some: Sequence[Task]) -> int:
        weights = ((task.experts, inventory.weights[name]) for task in some for name in task.schemes)
        return sum(int(run.stop - run.start) * weight.parameters // weight.matrices for run, weight in weights)

    def left(some: Sequence[Task]) -> list[Task]:
        return [task for task in some if not task.result.exists()]

    if not left(tasks):
        yield lambda _: None
        return
    with job.reporter.stage(title, size(left(tasks))) as advance:

        def perform(some: Sequence[Task]) -> None:
            # Finished tasks count in making the bundles, so that a resumed run makes the same.
            bundles = bundled(inventory, some, room, lambda layer: workers.owner(layer, inventory.layers))
            lacking = [(owner, left(bundle)) for owner, bundle in bundles if left(bundle)]
            workers.run(work, quantizer, lacking, lambda bundle: advance(size(bundle)))

        yield perform
