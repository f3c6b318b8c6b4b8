"""`--max-kl`: the smallest plan that is measured to meet a KL."""

import math
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bitwright.allocate.plan import Plan
from bitwright.errors import BitwrightError
from bitwright.pipeline.job import Job
from bitwright.pipeline.output import compare_output
from bitwright.pipeline.writing import write_model
from bitwright.sizes import format_size

#: The search ends when a plan this much smaller has been measured to miss.
CLOSE = 0.01
MAX_TRIALS = 10

#: Sizes in bytes, each with its predicted loss.
Curve = tuple[tuple[int, float], ...]


class Trial(NamedTuple):
    plan: Plan
    kl: float


def smallest_plan(job: Job, curve: Curve, plan_for: Callable[[int], Plan], max_kl: float) -> Plan:
    """`plan_for` gives the best plan within a budget."""

    def measured(plan: Plan) -> float:
        folder = job.work / f"rounded-{job.source.key('trial')}"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        write_model(job, plan, folder)
        kl = compare_output(job, folder, "the trial").artifacts[0].kl
        shutil.rmtree(folder)
        job.reporter.notice(f"At {format_size(plan.bytes)} ({plan.bpw:.3f} bpw) the KL is {kl:.4g}.")
        return kl

    return search(curve, plan_for, measured, max_kl)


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
                "Raise --max-kl above that."
            )
        ratio = trial.kl / plan.predicted_loss if trial.kl and plan.predicted_loss else ratio
    return met.plan


def _size_for(curve: Curve, loss: float) -> int:
    sizes, losses = zip(*curve, strict=True)
    return math.ceil(float(np.interp(-math.log(loss), -np.log(np.maximum(losses, 1e-12)), sizes)))
