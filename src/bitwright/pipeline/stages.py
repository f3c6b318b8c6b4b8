"""Measuring, validating, pricing and rounding. Each keeps its results in the work folder, and continues from them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from torch import Tensor

from bitwright.allocate.allocation import schemes_of
from bitwright.allocate.plan import Plan
from bitwright.allocate.prices import Candidates, PredictedLosses, Prices, measured_price
from bitwright.allocate.priors import prior_prices
from bitwright.backend.workers import Work
from bitwright.calibrate.library import validation_windows
from bitwright.calibrate.windows import Windows
from bitwright.codecs.scheme import FLOAT
from bitwright.measure.held_out import kind_of, validated_groups, validated_matrices
from bitwright.measure.hessians import expert_ranges
from bitwright.measure.measurements import Measurements
from bitwright.measure.observations import Observations, observe
from bitwright.measure.passes import OUTDATED, Beside, is_outdated, measure
from bitwright.measure.probe import probe
from bitwright.measure.sample import validation_shape, with_own_kind
from bitwright.measure.smoothing import Smoothing, gains_from_smoothing
from bitwright.measure.towers import measure_towers
from bitwright.measure.validation import Choices, Trials, choose
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.smoothing import ChannelSmoothing, SmoothingMapping
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.distilling import distil_model
from bitwright.pipeline.importance import given_columns
from bitwright.pipeline.job import Job
from bitwright.pipeline.output import trace_ahead
from bitwright.progress import Quiet
from bitwright.recipe import current_recipe
from bitwright.round.balancing import balance
from bitwright.round.batching import bundled
from bitwright.round.distillation import is_worth_distilling, refitted
from bitwright.round.lossless import keeps_values, stored_scheme
from bitwright.round.pricing import price_tasks
from bitwright.round.quantize import round_tasks
from bitwright.round.sequential import RunTasks, rewind, round_sequential
from bitwright.round.tasks import Quantizer, Task
from bitwright.round.validating import validate_tasks
from bitwright.store.scratch import Saved


def measure_model(
    job: Job, calibration: Calibration | None, candidates: Candidates | None = None, *, compared: bool = False
) -> None:
    """Measure the Hessians on the calibration text, if there is any.

    A source that is streamed under a disk limit is spared two reads. If the output will be `compared`, the source's
    side of that goes with the forward pass. Validating, and pricing the `candidates`, go with the backward pass.
    """
    if not calibration:
        return
    weights = job.source.inventory.weights
    folder = job.measured(calibration.windows)
    # Earlier versions used no integers, and so named the folder otherwise.
    if job.integers and not folder.exists() and is_outdated(replace(job, integers=False).measured(calibration.windows)):
        job.reporter.notice(OUTDATED)
    folder.mkdir(exist_ok=True)
    low_disk = job.disk.limit is not None

    windows, validation = _with_validation(job, calibration)

    def price_ahead(layer: int) -> None:
        quiet = replace(job, reporter=Quiet())
        _run_trials(quiet, calibration, layer)
        of_layer = {name: schemes for name, schemes in (candidates or {}).items() if weights[name].layer == layer}
        if not (_rounds_inputs(job, of_layer) or _balances(job)):
            _predict(quiet, calibration, of_layer)

    def attempt() -> None:
        job.disk.reserve(job.disk.measuring(folder)[0])
        model = BlockModel(job.source.weights.at(job.precision, integers=job.integers))
        trace = trace_ahead(job, calibration) if compared else iter(())
        beside = Beside(partial(next, trace, None), price_ahead) if low_disk and job.source.stream else None
        seed = job.settings.seed
        measure(
            model,
            windows,
            seed,
            folder,
            job.reporter,
            job.workers,
            validation=validation,
            low_disk=low_disk,
            beside=beside,
        )

    job.retry_on_oom(attempt)
    job.disk.reserve(0)


def _with_validation(job: Job, calibration: Calibration) -> tuple[Windows, Tensor | None]:
    """Return the windows to measure on, and those to validate on if there are enough tokens for that."""
    windows = calibration.windows
    if job.source.inventory.readout:
        return windows, windows.held_out
    length = min(validation_shape(windows.tokens).length, windows.calibration.shape[1])
    if not length:
        return windows, None
    validation = validation_windows(job.source.tokenizer, length)
    return (windows, validation) if calibration.record.has_own_text else with_own_kind(windows, validation)


def validate_model(job: Job, calibration: Calibration | None) -> Choices:
    """Return the shrinkage that loses least on held-out tokens, for each kind of matrix that was validated."""
    if not calibration:
        return {}
    tasks = job.retry_on_oom(partial(_run_trials, job, calibration))
    results = ((task.weights(job.source.inventory)[0], Saved(task.result).notes()) for task in tasks)
    return choose((weight, Trials(*notes)) for weight, notes in results if notes)


def price_schemes(job: Job, calibration: Calibration | None, candidates: Candidates) -> Prices:
    """Return the predicted loss of each weight at each of its candidate schemes."""
    if not calibration:
        return prior_prices(job.target, _priced(job, candidates), given_columns(job))
    choices = validate_model(job, calibration)
    prices = {}
    for name, ranges in job.retry_on_oom(partial(_predict, job, calibration, candidates)).items():
        weight = job.source.inventory.weights[name]
        choice = choices.get(kind_of(weight.input_group))
        factor = choice.factor(weight.layer) if choice and weight.layer is not None else 1.0
        prices[name] = measured_price(candidates[name], ranges, factor)
    return prices


def round_model(job: Job, calibration: Calibration | None, plan: Plan) -> list[Task]:
    """Round each matrix to its scheme, and return the tasks whose results hold the tensors to be stored."""
    for attempt in job.source.resources.attempts(job.reporter):  # Each time that memory runs out, batches are halved.
        with attempt:
            return _round(job, calibration, plan)
    raise AssertionError("The attempts never end.")


def _round(job: Job, calibration: Calibration | None, plan: Plan) -> list[Task]:
    """Take the steps of rounding in order. Each skips whatever is in the work folder already."""
    job = replace(job, distils=job.distils and is_worth_distilling(job.target, plan))
    weights = job.source.inventory.weights
    planned = {entry.name: schemes_of(job.target, entry) for entry in plan.tensors}
    rounded = {name: schemes for name, schemes in planned.items() if schemes != (FLOAT,) or weights[name].stacked}

    # Prepare for a runtime that rounds activations, and for towers.
    observes = _needs_observations(job, planned, rounded)
    observations = _observe_activations(job, calibration, needed=observes)
    smoothing = _choose_smoothing(job, observations, planned) if observes else {}
    smoothing = {**_balancing_scales(job, calibration), **smoothing}
    quantizer = _validated_quantizer(job, calibration, observations, smoothing)
    if calibration and calibration.windows.images:
        _measure_towers(job, calibration, rounded)

    # List the tasks. Under error correction, every result depends on the whole plan.
    batches = job.source.resources.backend.batches
    whole_plan = (repr(rounded), batches.tokens, batches.elements, job.distils) if job.corrects else None
    imatrix = job.settings.imatrix
    folder = _folder(job, quantizer, "rounded", job.settings.effort, whole_plan, imatrix and imatrix.sha256)
    tasks = _rounding_tasks(job, folder, rounded, smoothing)
    sequential = rewind(job.source.inventory, tasks, job.reporter) if job.corrects else []
    if not calibration:
        tasks = _with_probe(job, tasks)
    tasks += _float_tasks(job, quantizer, folder, planned, rounded, smoothing)
    saved_bytes = sum(task.result.stat().st_size for task in tasks if task.result.exists())
    job.disk.reserve(job.disk.rounding(plan.bytes, saved_bytes), in_use=[task.result for task in tasks])

    # Round block by block under error correction, and whatever is left in parallel.
    with _task_runner(job, "Rounding", round_tasks, quantizer, tasks, batches.room) as run_tasks:
        if sequential and calibration and current_recipe().error_correction:
            model = BlockModel(quantizer.weights) if smoothing else job.source.model
            round_sequential(model, calibration.windows, sequential, run_tasks)
            del model
        run_tasks(tasks)

    if job.distils and calibration:
        folder = _folder(job, quantizer, "rounded", whole_plan, "distilled", job.target.options.refit)
        return distil_model(job, calibration, quantizer.weights, tasks, folder)
    return tasks


def _run_trials(job: Job, calibration: Calibration, layer: int | None = None) -> list[Task]:
    """Try the strengths of shrinkage on each validated matrix, or on those of one layer, and return the tasks."""
    if not validation_shape(calibration.windows.tokens).tokens:
        return []
    inventory = job.source.inventory
    quantizer = _quantizer(job, calibration, _observe_activations(job, calibration, needed=False), smoothing={})
    folder = job.entry(keys.validated(job.source, job.measured(calibration.windows).name))
    tasks = []
    for name in validated_groups(inventory):
        input_group = inventory.input_groups()[name]
        if layer in (None, input_group[0].layer):
            weights: Candidates = {weight.name: () for weight in input_group}
            matrices = validated_matrices(input_group[0].matrices)
            tasks += [_task(folder, name, slice(matrix, matrix + 1), weights, smoothing={}) for matrix in matrices]
    with _task_runner(job, "Validating", validate_tasks, quantizer, tasks, room=0) as run_tasks:
        run_tasks(tasks)
    return tasks


def _priced(job: Job, candidates: Candidates) -> Candidates:
    """Return the candidates of the weights that may lose something."""
    weights = job.source.inventory.weights
    return {
        name: schemes
        for name, schemes in candidates.items()
        if weights[name].quantizable and tuple(schemes) != (FLOAT,)
    }


def _predict(job: Job, calibration: Calibration, candidates: Candidates) -> dict[str, list[PredictedLosses]]:
    """Return what the Hessians predict at the usual shrinkage, for each range of each weight's matrices."""
    wanted = _priced(job, candidates)
    observations = _observe_activations(job, calibration, needed=_rounds_inputs(job, wanted))
    # Where inputs are rounded, smoothing takes the place of other scales, and is priced scheme by scheme.
    scales = {} if _rounds_inputs(job, wanted) else _balancing_scales(job, calibration)
    quantizer = _quantizer(job, calibration, observations, scales)
    folder = _folder(job, quantizer, "priced")
    tasks = [
        _task(folder, input_group, experts, {name: wanted[name] for name in names}, scales)
        for input_group, experts, names in _ranges(job, wanted)
    ]
    with _task_runner(job, "Pricing", price_tasks, quantizer, tasks, room=0) as run_tasks:
        run_tasks(tasks)

    by_weight = defaultdict(list)
    for task in tasks:
        for name, predicted in Saved(task.result).notes().items():
            by_weight[name].append(PredictedLosses(*predicted))
    return by_weight


# The steps before rounding


def _rounds_inputs(job: Job, candidates: Candidates) -> bool:
    """Return whether the runtime rounds a matrix's inputs under any of these schemes."""
    weights = job.source.inventory.weights
    return any(job.target.inputs(weights[name], scheme) for name, schemes in candidates.items() for scheme in schemes)


def _needs_observations(job: Job, planned: Candidates, rounded: Candidates) -> bool:
    """Return whether a plan needs a sample of activations: for the cache's scales, input scales or smoothing."""
    weights = job.source.inventory.weights
    if any(job.target.cache_bytes(weights[name]) for name in planned):
        return True
    for name, schemes in rounded.items():
        for scheme in set(schemes):
            rounding = job.target.inputs(weights[name], scheme)
            if rounding and (rounding.is_calibrated or gains_from_smoothing(rounding)):
                return True
    return False


def _observe_activations(job: Job, calibration: Calibration | None, *, needed: bool) -> Observations:
    """Return a sample of what each matrix reads, or empty observations if that is not `needed`."""
    windows = calibration.windows if calibration else None
    folder = job.observed(windows)
    if not needed:
        return Observations(folder / "none", headroom=0)
    cached = [weight for weight in job.source.inventory.weights.values() if job.target.cache_bytes(weight)]
    job.disk.reserve(job.disk.observing(folder))
    return observe(job.source.model, windows, cached, folder, job.reporter)


def _choose_smoothing(job: Job, observations: Observations, planned: Candidates) -> Smoothing:
    """Return the channel scales from which a reader gains, unless they change a matrix that must keep its values."""
    weights = job.source.inventory.weights

    def applies(mapping: SmoothingMapping) -> bool:
        roundings = (job.target.inputs(weights[name], planned[name][0]) for name in mapping.readers)
        if not any(gains_from_smoothing(rounding) for rounding in roundings):
            return False
        linears = [name for name in (*mapping.readers, *mapping.divided) if weights[name].quantizable]
        return not any(
            keeps_values(job.source.weights, job.target, weights[name], planned[name][0]) for name in linears
        )

    return {
        mapping: scales
        for layer in range(job.source.inventory.layers)
        for mapping, scales in observations.smoothing(layer).items()
        if applies(mapping)
    }


def _balances(job: Job) -> bool:
    """Return whether `--rotate` folds in channel scales. A rotated stream leaves them nothing to gain."""
    return job.target.options.rotate and not job.source.has_rotated_stream


def _balancing_scales(job: Job, calibration: Calibration | None) -> Smoothing:
    """Return the channel scales of `--rotate`, if it has any in this job."""
    if not calibration or not _balances(job):
        return {}
    observations = _observe_activations(job, calibration, needed=False)
    quantizer = _validated_quantizer(job, calibration, observations, smoothing={})
    return balance(job.source.model, quantizer, _folder(job, quantizer, "priced", "scales"), job.reporter)


def _measure_towers(job: Job, calibration: Calibration, rounded: Candidates) -> None:
    """Measure the vision tower's Hessians. Under a limit, that takes no more memory than the language model's."""
    source = job.source
    weights = [source.inventory.weights[name] for name in rounded]
    measurable = job.measurable_towers([weight for weight in weights if weight.role is Role.VISION])
    folder = job.measured(calibration.windows)
    job.disk.reserve(job.disk.towers(measurable, folder))
    if source.resources.max_memory is not None or job.disk.limit is not None:
        widest = max(input_group[0].shape[-1] for input_group in source.inventory.input_groups().values())
        room = 32 * widest**2
    else:
        room = source.resources.memory // 8
    model = BlockModel(source.weights.at(job.precision))
    measure_towers(model, calibration.windows, measurable, Measurements(folder, model), room, job.reporter)


def _with_probe(job: Job, tasks: list[Task]) -> list[Task]:
    """Return the tasks with the column weights of `--imatrix`, or else the probe's, if a grid is left to search."""
    if not any(_searches_grids(job, task) for task in tasks if not task.result.exists()):
        return tasks
    with job.reporter.stage("Probing", job.source.inventory.layers) as advance:
        found = probe(job.source.model, advance) | given_columns(job)
    return [
        task._replace(probed=found[task.input_group][task.experts].clone()) if task.input_group in found else task
        for task in tasks
    ]


def _searches_grids(job: Job, task: Task) -> bool:
    """Return whether a task rounds a matrix anew, with a codec on which column weights have an effect."""
    for weight in task.weights(job.source.inventory):
        if weight.quantizable:
            new_schemes = set(task.schemes[weight.name]) - {FLOAT, stored_scheme(job.source.weights, weight)}
            if any(job.target.codec(weight, scheme).searches_grids for scheme in new_schemes):
                return True
    return False


# Tasks, and where their results go


def _quantizer(
    job: Job, calibration: Calibration | None, observations: Observations, smoothing: Smoothing
) -> Quantizer:
    return Quantizer(
        weights=job.source.weights.then(ChannelSmoothing(smoothing)),
        target=job.target,
        measured=job.measured(calibration.windows) if calibration else None,
        effort=job.settings.effort,
        observations=observations,
        precision=job.precision,
        integers=job.integers,
    )


def _validated_quantizer(
    job: Job, calibration: Calibration | None, observations: Observations, smoothing: Smoothing
) -> Quantizer:
    """Return a quantizer with the shrinkage that validation chose."""
    shrinkage = {kind: choice.shrinkage for kind, choice in validate_model(job, calibration).items()}
    return replace(_quantizer(job, calibration, observations, smoothing), shrinkage=shrinkage)


def _folder(job: Job, quantizer: Quantizer, kind: str, *settings: object) -> Path:
    """Return the folder for a stage's results, cleared of unfinished and damaged files."""
    measured = quantizer.measured.name if quantizer.measured else None
    return job.entry(keys.solved(kind, job.source, job.target, measured, *settings))


def _ranges(job: Job, wanted: Candidates) -> Iterator[tuple[str, slice, list[str]]]:
    """Yield what each task is to cover: an input group, a range of its experts, and its wanted weights."""
    weights = job.source.inventory.weights
    input_groups: dict[str, list[str]] = defaultdict(list)
    for name in wanted:
        input_groups[weights[name].input_group].append(name)
    for input_group, names in input_groups.items():
        for experts in expert_ranges(weights[names[0]], job.source.resources.backend.batches.elements):
            yield input_group, experts, names


def _rounding_tasks(job: Job, folder: Path, rounded: Candidates, smoothing: Smoothing) -> list[Task]:
    """Return the tasks for the rounded weights, each of which has one scheme for all its experts or one for each."""
    tasks = []
    for input_group, experts, names in _ranges(job, rounded):
        schemes = {}
        for name in names:
            if len(rounded[name]) > 1:
                schemes[name] = rounded[name][experts]
            else:
                schemes[name] = (rounded[name][0],) * (experts.stop - experts.start)
        task = _task(folder, input_group, experts, schemes, smoothing)
        tasks.append(task._replace(saves_values=job.corrects, keeps_codes=job.distils))
    return tasks


def _float_tasks(
    job: Job, quantizer: Quantizer, folder: Path, planned: Candidates, rounded: Candidates, smoothing: Smoothing
) -> list[Task]:
    """Return a task for each weight that stays in float but is not simply copied."""
    inventory = job.source.inventory
    smoothed = list(quantizer.smoothing.rows)
    with_cache_scales = [name for name in planned if job.target.cache_bytes(inventory.weights[name])]
    learned = [weight.name for weight in refitted(inventory, job.target.options.refit_roles)]
    names = [name for name in dict.fromkeys(smoothed + with_cache_scales + learned) if name not in rounded]
    return [_task(folder, name, slice(0, 1), {name: (FLOAT,)}, smoothing) for name in names]


def _task(folder: Path, input_group: str, experts: slice, schemes: Candidates, smoothing: Smoothing) -> Task:
    """Return a task whose result is named after all that it depends on."""
    # A matrix's global scale may depend on the smoothing of the others in its sublayer.
    sublayers = tuple({name.rsplit(".", 2)[0] for name in schemes})
    nearby = [
        mapping
        for mapping in smoothing
        if any(name.startswith(sublayers) for name in (*mapping.readers, *mapping.divided))
    ]
    return Task(input_group, experts, schemes, folder / keys.piece(input_group, experts, schemes, *nearby))


@contextmanager
def _task_runner(
    job: Job, title: str, work: Work[None], quantizer: Quantizer, tasks: Sequence[Task], room: int
) -> Iterator[RunTasks]:
    """Show a stage's progress, and yield a function that runs those of its tasks that have no result yet."""
    inventory = job.source.inventory

    def parameters(some: Sequence[Task]) -> int:
        return sum(
            int(task.experts.stop - task.experts.start) * weight.parameters // weight.matrices
            for task in some
            for weight in task.weights(inventory)
        )

    def unfinished(some: Sequence[Task]) -> list[Task]:
        return [task for task in some if not task.result.exists()]

    if not unfinished(tasks):
        yield lambda _: None
        return
    with job.reporter.stage(title, parameters(unfinished(tasks))) as advance:

        def run_tasks(some: Sequence[Task]) -> None:
            # Finished tasks count in making the bundles, so that a resumed run makes the same.
            bundles = bundled(inventory, some, room, lambda layer: job.workers.owner(layer, inventory.layers))
            left = [(owner, unfinished(bundle)) for owner, bundle in bundles if unfinished(bundle)]
            job.workers.run(work, quantizer, left, lambda bundle: advance(parameters(bundle)))

        yield run_tasks
