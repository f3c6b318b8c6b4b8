"""Choose a plan: the best within the budget or, for `--max-kl`, the smallest that is measured to meet a KL."""

import math
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bitwright.allocate.plan import KlSearch, Plan
from bitwright.codecs.scheme import TERNARY
from bitwright.errors import BitwrightError, NotFiniteError
from bitwright.pipeline import keys
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.pipeline.output import CHOOSING, UnreadableOutputError, compare_output
from bitwright.pipeline.planning import Frontier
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

#: Sizes in bytes, each with its predicted loss.
Curve = tuple[tuple[int, float], ...]


class Trial(NamedTuple):
    plan: Plan
    kl: float


def choose_plan(job: Job, calibration: Calibration | None, frontier: Frontier) -> Plan:
    plan_for, curve, budget, max_kl, lossless, _ = frontier
    plan = plan_for(budget) if max_kl is None else _meet(job, calibration, curve, plan_for, max_kl)
    if budget and plan.bytes < 0.99 * budget:
        slower = " without slowing the file. --ignore-speed allows that" * frontier.weighs_speed
        job.reporter.notice(f"No scheme makes use of the budget's last {format_size(budget - plan.bytes)}{slower}.")
    coarse = [t for t in plan.tensors if lossless is not None and t.name not in lossless and t.scheme == str(TERNARY)]
    if coarse:
        job.reporter.notice(
            f"{len(coarse)} tensors that are not ternary will be rounded to it, at a predicted KL of "
            f"{sum(t.predicted_loss or 0 for t in coarse):.2g} or more. A model not trained for that is usually ruined."
        )
    return plan


def enlarged_plan(job: Job, calibration: Calibration | None, frontier: Frontier, plan: Plan, kl: float) -> Plan | None:
    """Return the next size up for a plan of `--max-kl` whose closing comparison gave this KL, if that is too much.

    The KL on the choosing windows must fall by as much as the closing one was over the limit, and by a margin.
    """
    max_kl, trial = frontier.max_kl, plan.kl_search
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
            trial = _try(job, calibration, larger, max_kl)
        except (NotFiniteError, UnreadableOutputError):
            return None
    if larger.tensors == plan.tensors:
        return None
    return larger.model_copy(update={"kl_search": trial.model_copy(update={"enlarged": True})})


def _meet(
    job: Job, calibration: Calibration | None, curve: Curve, plan_for: Callable[[int], Plan], max_kl: float
) -> Plan:
    trials: dict[int, KlSearch] = {}
    tried: list[Plan] = []

    def measured(plan: Plan) -> float:
        tried.append(plan)
        trials[plan.bytes] = _try(job, calibration, plan, max_kl)
        return trials[plan.bytes].kl

    try:
        plan = search(curve, plan_for, measured, AIM * max_kl)
    except (NotFiniteError, UnreadableOutputError) as error:
        job.reporter.notice(f"The search for a size ends here, without meeting --max-kl. {error}")
        return tried[-1]  # its closing checks will fail in the same way
    return plan.model_copy(update={"kl_search": trials[plan.bytes]})


def _try(job: Job, calibration: Calibration | None, plan: Plan, max_kl: float) -> KlSearch:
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
    """Each trial is where the predicted curve, scaled to the last measurement, crosses `max_kl`."""
    least, most = curve[0][0], curve[-1][0]
    missed, met, ratio, trials = 0, None, 1.0, 0
    while not met or (max(missed, least - 1) < (1 - CLOSE) * met.plan.bytes and trials < MAX_TRIALS):
        # A trial keeps its distance from both bounds, so that the bracket closes.
        low = max(least, min(most, int(missed * (1 + CLOSE)) + 1))
        high = int((1 - CLOSE) * met.plan.bytes) + 1 if met else most
        guess = _size_for(curve, max_kl / ratio) if met or trials < MAX_TRIALS else most
        budget = max(least, min(high, max(low, guess)))
        plan, trials = plan_for(budget), trials + 1
        trial = Trial(plan, measured(plan))
        if trial.kl <= max_kl:
            met = trial
        elif budget < most:
            missed = budget
        else:
            raise BitwrightError(
                f"Even the largest {plan.format} file ({plan.bpw:.3f} bpw) has a KL of {trial.kl:.3g}. "
                f"Raise --max-kl to {1.01 * trial.kl / AIM:.3g} or more."
            )
        ratio = trial.kl / plan.predicted_loss if trial.kl and plan.predicted_loss else ratio
    return met.plan


def _size_for(curve: Curve, loss: float) -> int:
    sizes, losses = zip(*curve, strict=True)
    return math.ceil(float(np.interp(-math.log(loss), -np.log(np.maximum(losses, 1e-12)), sizes)))
