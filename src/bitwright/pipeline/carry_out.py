"""Round each weight as planned, and write the files that the runtime loads."""

import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from bitwright.allocate.allocation import scheme_of
from bitwright.allocate.plan import Plan
from bitwright.checkpoint.layout import CONFIG, Checkpoint
from bitwright.checkpoint.writer import ShardWriter
from bitwright.families.weight import Weight
from bitwright.formats.scheme import FLOAT, Scheme
from bitwright.measure.metrics import Batch, batches
from bitwright.pipeline.job import Job
from bitwright.pipeline.manifest import Outcome, Written
from bitwright.progress import Advance
from bitwright.rounding.grid import Rounded
from bitwright.rounding.solver import solve
from bitwright.runner.memory import release_memory
from bitwright.textfiles import write_json

DESCENTS = {"quick": 0, "standard": 0, "max": 3}

_SOLVE_ELEMENTS = 1 << 23


def write_model(job: Job, plan: Plan, folder: Path) -> dict[str, Written]:
    """Write the weights and config.json."""
    target, inventory = job.target, job.source.inventory
    schemes = {entry.name: scheme_of(target, entry) for entry in plan.tensors}
    writer = ShardWriter(folder, target.metadata)
    written: dict[str, Written] = {}
    for weight in inventory.weights.values():
        if schemes[weight.name] == FLOAT:
            tensors = target.keep(weight, job.source.weights.load(weight))
            written[weight.name] = Written(tuple(tensors), writer.add(tensors))
    measurements = job.measurements
    total = sum(weight.parameters for weight in inventory.weights.values() if weight.name not in written)
    with job.reporter.stage("Rounding", total) as advance:
        for site in inventory.sites().values():
            wanted = {weight: schemes[weight.name] for weight in site if weight.name not in written}
            if not wanted:
                continue
            for weight, rounded, outcomes in _round_site(job, wanted, batches(site, measurements), advance):
                tensors = target.pack(weight, wanted[weight], rounded if weight.stacked else rounded[0])
                written[weight.name] = Written(tuple(tensors), writer.add(tensors), outcomes)
            release_memory()
    writer.finish()
    write_json(folder / CONFIG, target.config(schemes, job.source.model.module.config))
    return written


def copy_side_files(checkpoint: Checkpoint, folder: Path) -> tuple[str, ...]:
    """Copy what a runtime needs beside the config and weights, and list it."""
    root = Path(checkpoint.store.locate(""))
    templates = sorted(path.relative_to(root).as_posix() for path in root.glob("additional_chat_templates/*.jinja"))
    files = (*checkpoint.side_files(), *templates)
    for file in files:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copyfile(root / file, folder / file)
    return files


def _round_site(
    job: Job, schemes: dict[Weight, Scheme], site: Iterator[Batch], advance: Advance
) -> Iterator[tuple[Weight, Rounded, tuple[Outcome, ...]]]:
    pieces: dict[Weight, list[Rounded]] = {weight: [] for weight in schemes}
    outcomes: dict[Weight, list[Outcome]] = {weight: [] for weight in schemes}
    for batch in site:
        for weight, scheme in schemes.items():
            rounded, figures = _round_batch(job, weight, scheme, batch, advance)
            pieces[weight].append(rounded)
            for tokens, fallback, (error, norm, loss) in zip(batch.tokens, batch.fallbacks, figures, strict=True):
                outcomes[weight].append(Outcome(tokens, error, norm, loss if batch.importance else None, fallback))
    for weight in schemes:
        yield weight, Rounded.join(pieces.pop(weight), 0), tuple(outcomes[weight])


def _round_batch(
    job: Job, weight: Weight, scheme: Scheme, batch: Batch, advance: Advance
) -> tuple[Rounded, list[list[float]]]:
    """Also returns each matrix's squared error, squared norm and loss. A tall matrix goes a run of rows at a time."""
    stored = job.source.weights.load(weight, batch.experts) if weight.stacked else job.source.weights.load(weight)[None]
    grid, step = job.target.grid(scheme), max(1, _SOLVE_ELEMENTS // stored[:, 0].numel())
    pieces, figures = [], torch.zeros(len(stored), 3, dtype=torch.float64)
    for first in range(0, stored.shape[1], step):
        rows = slice(first, first + step)
        W = stored[:, rows].float().contiguous()
        rounded, loss = solve(W, batch.metric, grid, DESCENTS[job.settings.effort])
        pieces.append(rounded)
        figures[:, 0] += _squared_norms(rounded.decode().sub_(W))
        figures[:, 1] += _squared_norms(W)
        if batch.importance:
            figures[:, 2] += (loss.double() * batch.importance[weight.name][:, rows]).sum(-1)
        advance(W.numel())
    return Rounded.join(pieces, 1), figures.tolist()


def _squared_norms(W: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(W, dim=-1)
    return norms.double().square().sum(-1)
