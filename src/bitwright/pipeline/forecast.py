"""Work out what a job will cost before it starts, from the headers and this device's measured rates."""

import sys
from collections.abc import Sequence
from dataclasses import replace

from bitwright.allocate.plan import Estimate, Plan
from bitwright.allocate.request import SizeRequest
from bitwright.backend.device import Backend
from bitwright.backend.memory import managed_heap
from bitwright.calibrate.windows import HELD_OUT_LENGTH
from bitwright.codecs.scheme import CODEBOOKS
from bitwright.evaluate.text import KINDS
from bitwright.measure.passes import is_measured
from bitwright.pipeline import duration, estimate
from bitwright.pipeline.calibration import expected_passages, token_count
from bitwright.pipeline.choices import Choices
from bitwright.pipeline.job import Job, precision_for, standard_memory, uses_integers
from bitwright.pipeline.output import WINDOWS_OF_KIND
from bitwright.pipeline.planning import price_model
from bitwright.pipeline.request import Settings
from bitwright.pipeline.source import Source
from bitwright.progress import Forecast, Quiet, Step

#: The KL after error feedback, as a share of what the priors give for rounding to nearest.
_CALIBRATED_SHARE = 0.55
#: `--max-kl` writes and scores about so many sizes before the last.
_SIZES_TRIED = 5
#: A CPU scores so many tokens of the long sample.
_LONG_TOKENS = len(KINDS) * WINDOWS_OF_KIND * HELD_OUT_LENGTH


def estimate_full_run(source: Source, settings: Settings, plans: Sequence[Plan]) -> Estimate:
    """Return the disk, memory and time that standard effort would need for an output or a ladder like these plans."""
    inventory = source.inventory
    tokens = token_count(inventory, settings)
    backend = _calibrating_backend(source)
    rates = _rates(backend)
    passages = expected_passages(inventory, settings, source.resources.capacity())
    works = list(duration.first_stages(inventory, tokens, passages, backend, source.artifact.nbytes).values())
    stages = _stages_of_sizes(source, plans, tokens, backend, "standard", is_thorough=len(plans) > 1, baseline=False)
    works += [work for _, work in stages]
    return Estimate(
        tokens=tokens,
        source_bytes=source.artifact.nbytes,
        disk_bytes=estimate.disk_bytes(inventory, tokens, backend.precision.dtype).peak
        + 2 * sum(plan.bytes for plan in plans),
        memory_bytes=standard_memory(source, settings),
        operations=duration.matmul_operations(inventory, tokens),
        device=str(source.resources.device),
        seconds=round(duration.STARTING_SECONDS + sum(work.time(rates) for work in works)),
    )


def announce(job: Job, sizes: Sequence[Choices]) -> None:
    """Give the reporter the forecast of a job that makes these sizes, if it shows one."""
    if sizes and job.reporter.wants_forecast:
        job.reporter.forecast(_forecast(job, sizes))


def _forecast(job: Job, sizes: Sequence[Choices]) -> Forecast:
    source = job.source
    plans = [_guessed_plan(job, choices) for choices in sizes]
    nbytes = sum(plan.bytes for plan in plans)
    tokens = job.calibrator.most_tokens if job.calibrator else 0
    backend = _calibrating_backend(source)
    rates = _rates(backend)
    tries_sizes = isinstance(sizes[0].size, SizeRequest) and sizes[0].size.max_kl is not None
    made = plans * (1 + _SIZES_TRIED * tries_sizes)

    steps = _steps(job, made, tokens, backend, rates)
    quick_seconds = sum(step.seconds for step in _steps(job, made, 0, backend, rates)) if tokens else None
    memory = job.peak_memory
    if job.calibrator and not job.calibrator.ready:
        memory = max(memory, standard_memory(source, job.settings))
    work_bytes = job.disk.measuring(None)[0] + max(plan.bytes for plan in plans)
    return Forecast(
        sizes=tuple((plan.bytes, plan.bpw) for plan in plans),
        losses=tuple(_expected_loss(job, choices, plan) for choices, plan in zip(sizes, plans, strict=True)),
        disk_bytes=nbytes + min(work_bytes, job.disk.limit or sys.maxsize),
        download_bytes=sum(source.stream.sizes.values() if source.stream else source.downloads.values()),
        memory_bytes=memory,
        device=str(source.resources.device),
        steps=tuple(steps),
        quick_seconds=quick_seconds,
    )


def _steps(job: Job, plans: Sequence[Plan], tokens: int, backend: Backend, rates: duration.Work) -> list[Step]:
    """Return the stages of a job that makes these plans from so many tokens, which is none at quick effort."""
    source = job.source
    inventory = source.inventory
    passages = 0, 1, 1
    if tokens and job.calibrator and not job.calibrator.ready:
        passages = expected_passages(inventory, job.settings, source.resources.capacity())
    # The names of saved work depend on the source's hash, which is not known yet.
    has_saved = any(map(is_measured, job.work.glob("measured-*")))
    saved = (duration.WRITING_TEXT, duration.MEASURING, duration.VALIDATING) if has_saved else ()
    first = duration.first_stages(inventory, tokens, passages, backend, source.artifact.nbytes)
    steps = [Step(title, work.time(rates), is_likely_saved=title in saved) for title, work in first.items()]
    effort = "max" if job.corrects else "standard"
    is_thorough, baseline = job.settings.is_thorough, job.settings.has_baseline
    stages = _stages_of_sizes(source, plans, tokens, backend, effort, is_thorough=is_thorough, baseline=baseline)
    return steps + [Step(title, work.time(rates)) for title, work in stages]


def _stages_of_sizes(
    source: Source,
    plans: Sequence[Plan],
    tokens: int,
    backend: Backend,
    effort: str,
    *,
    is_thorough: bool,
    baseline: bool,
) -> list[tuple[str, duration.Work]]:
    """Return the stages that run once for each plan. A thorough job gathers evidence in place of the last one."""
    inventory = source.inventory
    stages: list[tuple[str, duration.Work]] = []
    for plan in plans:
        stages += duration.size_stages(inventory, tokens, backend, _codebook_share(source, plan), effort).items()
        if is_thorough:
            stages[-1:] = duration.evidence_stages(
                inventory, tokens, _LONG_TOKENS, is_first=plan is plans[0], baseline=baseline
            )
    return stages


def _guessed_plan(job: Job, choices: Choices) -> Plan:
    """Return the stored plan, or else the one that priors give from the headers alone."""
    if isinstance(choices.size, Plan):
        return choices.size
    units = [replace(unit, legal=()) for unit in choices.units]
    size = replace(choices.size, ignore_speed=True) if isinstance(choices.size, SizeRequest) else choices.size
    preview = replace(choices, size=size, units=units, reads_weights=False)
    frontier = price_model(replace(job, reporter=Quiet()), None, preview)
    if frontier.max_kl is None:
        return frontier.plan_for(frontier.budget)
    within = (nbytes for nbytes, loss in frontier.curve if loss * _CALIBRATED_SHARE <= frontier.max_kl)
    return frontier.plan_for(next(within, frontier.curve[-1][0]))


def _expected_loss(job: Job, choices: Choices, plan: Plan) -> float | None:
    if isinstance(choices.size, SizeRequest) and choices.size.max_kl:
        return choices.size.max_kl
    is_guess = plan.evidence == "priors" and job.calibrator
    return plan.predicted_loss * _CALIBRATED_SHARE if plan.predicted_loss and is_guess else plan.predicted_loss


def _calibrating_backend(source: Source) -> Backend:
    capacity = source.resources.capacity()
    return source.resources.backend.at(precision_for(source, capacity), integers=uses_integers(source, capacity))


def _rates(backend: Backend) -> duration.Work:
    with backend.computing(), managed_heap(sys.maxsize):
        return duration.measure_rates(backend)


def _codebook_share(source: Source, plan: Plan) -> float:
    weights = source.inventory.weights
    return sum(weights[t.name].parameters for t in plan.tensors if t.scheme in CODEBOOKS) / source.inventory.parameters
