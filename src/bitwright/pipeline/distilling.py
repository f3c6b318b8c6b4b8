"""The last step of max effort, for one job: its text, its saved result, and the tasks whose results then count."""

from collections.abc import Sequence
from pathlib import Path

import torch

from bitwright.calibrate.passages import spread
from bitwright.codecs.scheme import FLOAT
from bitwright.evaluate.divergence import trace
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.round.distillation import STEP_TOKENS, Lesson, distil, refitted
from bitwright.round.kept import RoundedWeights, is_tunable
from bitwright.round.repacking import repack
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved, save_with_notes

#: The most of the calibration's own tokens that are learned from, beside the fresh ones.
SEEN_TOKENS = 16_384


def distil_model(
    job: Job, calibration: Calibration, weights: Weights, tasks: Sequence[Task], folder: Path
) -> list[Task]:
    """`weights` are what the tasks started from. Their own results stand, unless held-out KL falls."""
    if not any(map(is_tunable, tasks)):
        job.reporter.notice("No matrix has scales that distillation can tune, so it is left out.")
        return list(tasks)
    if not (path := folder / "learned").exists():
        _learn(job, calibration, RoundedWeights(weights.at(job.precision), tasks), tasks, path)
    learned = Saved(path)
    before, after = learned.notes()
    if not after < before:
        job.reporter.notice(
            f"Distillation took the KL of its held-out text from {before:.3g} to {after:.3g}, so it is undone."
        )
        return list(tasks)
    job.reporter.notice(f"Distillation lowered the KL of its held-out text from {before:.3g} to {after:.3g}.")
    with job.reporter.stage("Repacking", len(tasks)) as advance:
        for task in tasks:
            if not (folder / task.result.name).exists():
                repack(job.target, task, learned, folder / task.result.name)
            advance(1)
    return [task._replace(result=folder / task.result.name) for task in tasks]


def _learn(job: Job, calibration: Calibration, rounded: RoundedWeights, tasks: Sequence[Task], path: Path) -> None:
    assert job.calibrator
    windows, inventory = calibration.windows, job.source.inventory
    short = torch.cat(windows.calibration.chunk(-(-windows.calibration.shape[1] // STEP_TOKENS), dim=1))
    seen = short[[not own for own in windows.images]] if windows.images else short
    seen = seen[spread(len(seen), min(len(seen), SEEN_TOKENS // seen.shape[1]))]
    ids, source = torch.cat([job.calibrator.fresh(short), seen]), BlockModel(job.source.weights.at(job.precision))
    with job.reporter.stage("Running the source", inventory.layers) as advance:
        lesson = Lesson(ids, trace(source, ids, advance)[0].features.cpu())
    in_float = {name for task in tasks for name, own in task.schemes.items() if own == (FLOAT,)}
    floats = [weight for weight in refitted(inventory, job.target.options.refit_roles) if weight.name in in_float]
    with job.reporter.stage("Distilling", len(ids)) as advance:
        tensors, *figures = distil(source, rounded, job.target, floats, lesson, job.settings.seed, advance)
    save_with_notes(tensors, figures, path)
