"""Choose a plan: the best within the budget or, for `--max-kl`, the smallest that is measured to meet a KL."""

import math
import shutil
from collections.abc import Callable

import numpy as np

from bitwright.allocate.plan import KlSearch, Plan
from bitwright.codecs.scheme import TERNARY
from bitwright.errors import BitwrightError, NotFiniteError
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.pipeline.output import CHOOSING, UnreadableOutputError, compare_output
from bitwright.pipeline.planning import Curve, Frontier
from bitwright.pipeline.stages import round_model
from bitwright.pipeline.writing import write_model
from bitwright.sizes import format_size

#: The search ends when a plan this much smaller has been measured to miss.
CLOSE = 0.01
MAX_TRIALS = 10
#: It aims at this share of the limit, since the KL of other text of the same kind differs by about the rest.
AIM = 0.9
#: After a miss only one more output is made, so it aims lower. So many trials may be spent on finding its size.
_RETRY_AIM = 0.8
_RETRY_TRIALS = 3


def choose_plan(job: Job, calibration: Calibration | None, frontier: Frontier) -> Plan:
    """Return the plan for the size that was asked for, with a notice if it is far smaller or likely to be ruined."""
    budget = frontier.budget
    if frontier.max_kl is None:
        plan = frontier.plan_for(budget)
    else:
        plan = _smallest_within(job, calibration, frontier, frontier.max_kl)
    has_two_memories = plan.memory and plan.memory.host
    if budget and plan.bytes < 0.99 * budget and not has_two_memories:
        reason = " without slowing the file. --ignore-speed allows that" if frontier.weighs_speed else ""
        job.reporter.notice(f"No scheme makes use of the budget's last {format_size(budget - plan.bytes)}{reason}.")
    if frontier.lossless is not None:
        _warn_of_new_ternary(job, plan, frontier.lossless)
    return plan


def _warn_of_new_ternary(job: Job, plan: Plan, lossless: frozenset[str]) -> None:
    coarse = [tensor for tensor in plan.tensors if tensor.name not in lossless and tensor.scheme == str(TERNARY)]
    if coarse:
        loss = sum(tensor.predicted_loss or 0 for tensor in coarse)
        job.reporter.notice(
            f"{len(coarse)} tensors that are not ternary will be rounded to it, at a predicted KL of "
            f"{loss:.2g} or more. A model not trained for that is usually ruined."
        )


def enlarged_plan(job: Job, calibration: Calibration | None, frontier: Frontier, plan: Plan, kl: float) -> Plan | None:
    """Return the next size up for a plan of `--max-kl` whose closing comparison gave this KL, if that is too much.

    The KL on the choosing windows must fall by as much as the closing one was over the limit, and by a margin.
    """
    max_kl = frontier.max_kl
    trial = plan.kl_search
    if max_kl is None or trial is None or kl <= max_kl:
        return None
    job.reporter.notice(f"On the closing windows the KL is {kl:.4g}, which is over --max-kl. A larger size is tried.")
    wanted_kl = trial.kl * _RETRY_AIM * max_kl / kl
    larger = plan
    for _ in range(_RETRY_TRIALS):
        if trial.kl <= wanted_kl or not larger.predicted_loss:
            break
        budget = _size_for(frontier.curve, larger.predicted_loss * wanted_kl / trial.kl)
        larger = frontier.plan_for(max(budget, int((1 + CLOSE) * larger.bytes)))
        try:
            trial = _score_trial(job, calibration, larger, max_kl)
        except (NotFiniteError, UnreadableOutputError):
            return None
    if larger.tensors == plan.tensors:
        return None
    return larger.model_copy(update={"kl_search": trial.model_copy(update={"enlarged": True})})


def _smallest_within(job: Job, calibration: Calibration | None, frontier: Frontier, max_kl: float) -> Plan:
    """Search for the smallest plan whose written files meet `max_kl`, and return it with its measurement."""
    trials: dict[int, KlSearch] = {}
    tried: list[Plan] = []

    def measured(plan: Plan) -> float:
        tried.append(plan)
        trials[plan.bytes] = _score_trial(job, calibration, plan, max_kl)
        return trials[plan.bytes].kl

    try:
        plan = search(frontier.curve, frontier.plan_for, measured, AIM * max_kl)
    except (NotFiniteError, UnreadableOutputError) as error:
        job.reporter.notice(f"The search for a size ends here, without meeting --max-kl. {error}")
        return tried[-1]  # Its closing checks will fail in the same way.
    return plan.model_copy(update={"kl_search": trials[plan.bytes]})


def _score_trial(job: Job, calibration: Calibration | None, plan: Plan, max_kl: float) -> KlSearch:
    """Write a plan's files, and score them on the windows that choose the size."""
    folder = job.work / keys.trial(job.source)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    rounded = round_model(job, calibration, plan)
    job.disk.reserve(job.disk.trial(plan.bytes), in_use=[task.result for task in rounded])
    write_model(job, plan, rounded, folder)
    trial = compare_output(job, calibration, folder, "the trial", CHOOSING, plan)
    shutil.rmtree(folder)
    score = trial.artifacts[0]
    # No size mends a fault in the runtime, and the closing checks will name it.
    kl = score.kl_decoded if score.failures and score.kl_decoded is not None else score.kl
    job.reporter.notice(f"At {format_size(plan.bytes)} ({plan.bpw:.3f} bpw) the KL is {kl:.4g}.")
    return KlSearch(max_kl=max_kl, kl=kl, text=trial.text, windows=trial.windows, length=trial.length)


def search(curve: Curve, plan_for: Callable[[int], Plan], measured: Callable[[Plan], float], max_kl: float) -> Plan:
    """Return about the smallest plan whose `measured` KL is at most `max_kl`.

    The size is bracketed between the largest budget that missed and the smallest plan that met the limit. Each trial
    is where the predicted curve, scaled to the last measurement, crosses `max_kl`.
    """
    least = curve[0][0]
    most = curve[-1][0]
    missed = 0
    met: Plan | None = None
    measured_over_predicted = 1.0
    trials = 0
    while not met or (max(missed, least - 1) < (1 - CLOSE) * met.bytes and trials < MAX_TRIALS):
        # A trial keeps its distance from both bounds, so that the bracket closes.
        low = max(least, min(most, int(missed * (1 + CLOSE)) + 1))
        high = int((1 - CLOSE) * met.bytes) + 1 if met else most
        guess = _size_for(curve, max_kl / measured_over_predicted) if met or trials < MAX_TRIALS else most
        budget = max(least, min(high, max(low, guess)))
        plan = plan_for(budget)
        kl = measured(plan)
        trials += 1
        if kl <= max_kl:
            met = plan
        elif budget < most:
            missed = budget
        else:
            raise BitwrightError(
                f"Even the largest {plan.format} file ({plan.bpw:.3f} bpw) has a KL of {kl:.3g}. "
                f"Raise --max-kl to {1.01 * kl / AIM:.3g} or more."
            )
        if kl and plan.predicted_loss:
            measured_over_predicted = kl / plan.predicted_loss
    return met


def _size_for(curve: Curve, loss: float) -> int:
    """Return the size at which the curve predicts this loss, interpolating in the loss's logarithm."""
    sizes, losses = zip(*curve, strict=True)
    return math.ceil(float(np.interp(-math.log(loss), -np.log(np.maximum(losses, 1e-12)), sizes)))
