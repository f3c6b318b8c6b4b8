"""Apply `--imatrix` and `--save-imatrix` to a job."""

from pathlib import Path

import torch
from torch import Tensor

from bitwright.formats.gguf.container import IMATRIX_FILE
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.importance import write_importance
from bitwright.measure.hessians import expert_ranges
from bitwright.measure.measurements import Measurements
from bitwright.measure.probe import column_weights
from bitwright.model.run.blocks import BlockModel
from bitwright.pipeline.calibration import Calibration
from bitwright.pipeline.job import Job


def given_columns(job: Job) -> dict[str, Tensor]:
    """Return, by input group, the weight of each column [matrices, columns] under `--imatrix`, if that was given."""
    if not job.settings.imatrix:
        return {}
    assert isinstance(job.target, Gguf)
    by_group = job.settings.imatrix.by_input_group(job.target.layout, job.source.inventory)
    return {name: column_weights(sums) for name, sums in by_group.items()}


def check_imatrix(job: Job) -> None:
    """Refuse an importance matrix of another model, and say how many matrices one lacks."""
    if not (imatrix := job.settings.imatrix):
        return
    given = given_columns(job)
    groups = job.source.inventory.input_groups()
    lacking = [name for name, (weight, *_) in groups.items() if weight.writer and name not in given]
    if lacking:
        job.reporter.notice(
            f"{imatrix.name} lacks {len(lacking)} matrices, such as {lacking[0]}. Random tokens stand in for it there."
        )


def save_imatrix(job: Job, calibration: Calibration | None, folder: Path) -> None:
    """Under `--save-imatrix`, write the diagonal of each measured H into an output's folder."""
    if not job.settings.saves_imatrix or not calibration:
        return
    assert isinstance(job.target, Gguf)
    inventory = job.source.inventory
    model = BlockModel(job.source.weights.at(job.precision, integers=job.integers))
    measurements = Measurements(job.measured(calibration.windows), model)
    elements = job.source.resources.backend.batches.elements
    groups = {name: weight for name, (weight, *_) in inventory.input_groups().items() if weight.writer}
    diagonals = {}
    with job.reporter.stage("Writing the imatrix", len(groups)) as advance:
        for name, weight in groups.items():
            ranges = expert_ranges(weight, elements)
            parts = [measurements.load(name, experts).H.diagonal(dim1=-2, dim2=-1).cpu().clone() for experts in ranges]
            diagonals[name] = column_weights(torch.cat(parts).float())
            advance(1)
    text = f"Bitwright: {calibration.record.kind}"
    shape = calibration.windows.calibration.shape
    write_importance(folder / IMATRIX_FILE, diagonals, job.target.layout, inventory, text, shape)
