"""Choose a plan: the best within the budget or, for `--max-kl`, the smallest that is measured to meet a KL."""

import math
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bitwright.allocate.plan import KlSearch, Plan
from bitwright.codecs.scheme import TERNARY
from bitwright.errors import BitwrightError
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.pipeline.output import CHOOSING, compare_output
from bitwright.pipeline.planning import Frontier
from bitwright.pipeline.stages import round_model
from bitwright.pipeline.writing import write_model
from bitwright.sizes import format_size

#: The search ends when a plan this much smaller has been measured to miss.
CLOSE = 0.01
MAX_TRIALS = 10
#: It aims at this share of the limit, since the KL of other text of the same kind differs by about the rest.
AIM = 0.9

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


def _meet(
    job: Job, calibration: Calibration | None, curve: Curve, plan_for: Callable[[int], Plan], max_kl: float
) -> Plan:
    trials: dict[int, KlSearch] = {}

    def measured(plan: Plan) -> float:
        folder = job.work / f"rounded-{job.source.key('trial')}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_model(job, plan, round_model(job, calibration, plan), folder)
        trial = compare_output(job, calibration, folder, "the trial", CHOOSING)
        shutil.rmtree(folder)
        kl = trial.artifacts[0].kl
        trials[plan.bytes] = KlSearch(max_kl=max_kl, kl=kl, text=trial.text, windows=trial.windows, length=trial.length)
        job.reporter.notice(f"At {format_size(plan.bytes)} ({plan.bpw:.3f} bpw) the KL is {kl:.4g}.")
        return kl

    plan = search(curve, plan_for, measured, AIM * max_kl)
    return plan.model_copy(update={"kl_search": trials[plan.bytes]})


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
