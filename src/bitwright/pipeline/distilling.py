"""Distillation as the last step of a job at max effort: its text, its saved result, and repacking."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from bitwright.calibrate.passages import spread
from bitwright.codecs.scheme import FLOAT
from bitwright.evaluate.divergence import trace
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.loader import Weights
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job
from bitwright.round.distillation import STEP_TOKENS, TeacherBatch, distil, refitted, repack
from bitwright.round.kept import RoundedWeights, is_tunable
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved, save_with_notes

#: At most so many of the calibration's tokens are learned from, beside the fresh ones.
SEEN_TOKENS = 16_384


def distil_model(
    job: Job, calibration: Calibration, weights: Weights, tasks: Sequence[Task], folder: Path
) -> list[Task]:
    """Distil what the tasks have made of `weights`, and return the tasks whose results are to be written.

    Those have their results in `folder` if the held-out KL has fallen. Otherwise they are the given tasks.
    """
    if not any(is_tunable(task) for task in tasks):
        job.reporter.notice("No matrix has scales that distillation can tune, so it is left out.")
        return list(tasks)
    path = folder / "learned"
    if not path.exists():
        _learn(job, calibration, RoundedWeights(weights.at(job.precision), tasks), tasks, path)
    learned = Saved(path)
    before, after = learned.notes()
    if not after < before:  # This catches NaN too.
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
    """Run the source on the text, distil, and save what was learned with the KL before and after."""
    inventory = job.source.inventory
    ids = _text(job, calibration)
    source = BlockModel(job.source.weights.at(job.precision))
    with job.reporter.stage("Running the source", inventory.layers) as advance:
        teacher = TeacherBatch(ids, trace(source, ids, advance)[0].features.cpu())
    in_float = {name for task in tasks for name, schemes in task.schemes.items() if schemes == (FLOAT,)}
    floats = [weight for weight in refitted(inventory, job.target.options.refit_roles) if weight.name in in_float]
    with job.reporter.stage("Distilling", len(ids)) as advance:
        distilled = distil(source, rounded, job.target, floats, teacher, job.settings.seed, advance)
    save_with_notes(distilled.tensors, [distilled.before, distilled.after], path)


def _text(job: Job, calibration: Calibration) -> Tensor:
    """Return windows [count, length] of at most one step each: fresh ones first, then some of the calibration's."""
    assert job.calibrator
    windows = calibration.windows
    cuts = -(-windows.calibration.shape[1] // STEP_TOKENS)
    short = torch.cat(windows.calibration.chunk(cuts, dim=1))
    seen = short[[not images for images in windows.images]] if windows.images else short
    count = min(len(seen), SEEN_TOKENS // seen.shape[1])
    return torch.cat([job.calibrator.fresh(short), seen[spread(len(seen), count)]])
