"""Pricing and rounding are independent tasks. Each reads a few matrices, and leaves its result in a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.allocate.activations import channel_costs
from bitwright.allocate.plan import Effort
from bitwright.allocate.prices import price_batch
from bitwright.backend.device import CPU
from bitwright.codecs.scheme import Scheme
from bitwright.formats.base import Format
from bitwright.measure.measurements import Measurements
from bitwright.measure.metrics import Hessians, measured_batch, unmeasured_batch
from bitwright.measure.observations import Observations
from bitwright.measure.smoothing import Smoothed, gains_from_smoothing
from bitwright.model.graph.roles import TOWERS
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.rotation import Rotation, turn_of
from bitwright.model.weights.weight import Weight
from bitwright.round.exact import stored_cache_scales
from bitwright.solver.placement import solver_device
from bitwright.store.scratch import save_with_notes


class Task(NamedTuple):
    """A run of one site's matrices."""

    input_group: str
    experts: slice
    #: Per weight: the schemes to price, or the scheme of each matrix of the run.
    schemes: Mapping[str, Sequence[Scheme]]
    result: Path
    #: Whether later blocks are fitted to this one, so that its `values` are needed.
    followed: bool = False
    #: Without calibration: what the probe found for these matrices.
    probed: Tensor | None = None
    #: Whether distillation follows, so that its result must also hold what that needs.
    keeps: bool = False

    def runs(self, name: str) -> dict[Scheme, list[int]]:
        """Which of a weight's matrices have each scheme."""
        schemes = self.schemes[name]
        return {scheme: [i for i, own in enumerate(schemes) if own == scheme] for scheme in dict.fromkeys(schemes)}

    @property
    def shift(self) -> Path:
        """If this file is there, it holds what to add to the weights before rounding them."""
        return self.result.with_suffix(".shift")

    @property
    def values(self) -> Path:
        """What the rounded weights stand for, in bfloat16."""
        return self.result.with_suffix(".values")


@dataclass
class Quantizer:
    """All that a task needs. It can be sent to another process."""

    weights: Smoothed
    target: Format
    measured: Path | None
    effort: Effort
    observations: Observations
    #: As for `Measurements`.
    shrink_more: bool = False
    #: That of the passes, in which Hessians are rebuilt.
    precision: torch.dtype = torch.float32
    #: Those of `--rotate`, by stored tensor.
    turns: Mapping[str, Rotation] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "measurements"}

    @cached_property
    def measurements(self) -> Measurements | None:
        if not self.measured:
            return None
        return Measurements(self.measured, BlockModel(self.weights.at(self.precision)), shrink_more=self.shrink_more)

    def batches(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Hessians]]:
        inventory, measurements = self.weights.inventory, self.measurements
        for experts, own in groupby(tasks, lambda task: task.experts):
            same = [(task, inventory.weights[next(iter(task.schemes))]) for task in own]
            input_groups = [task.input_group for task, _ in same if task.input_group in inventory.input_groups()]
            statistics = measurements.load_each(input_groups, experts) if measurements else iter(())
            for task, weight in same:
                input_group, turn = (
                    inventory.input_groups().get(task.input_group) or [weight],
                    turn_of(weight, self.turns),
                )
                if measurements and task.input_group in input_groups:
                    batch = measured_batch(input_group, next(statistics), measurements, turn)
                elif measurements and weight.role in TOWERS and measurements.has(task.input_group):
                    batch = measured_batch(input_group, measurements.load(task.input_group), measurements, turn)
                    batch = replace(batch, importance={})
                else:
                    batch = unmeasured_batch(weight, experts.stop - experts.start, task.probed, self.weights.device)
                yield task, batch.rescaled(self.weights.columns.get(input_group[0].name), self.weights.rows)

    def fused_with(self, weight: Weight) -> list[Weight]:
        """The others that share its scales. An expert's down projection has its own."""
        fused, inventory = self.target.fused, self.weights.inventory
        near = inventory.input_groups()[weight.input_group] if weight.stacked else inventory.weights.values()
        return [
            w for w in near if w.layer == weight.layer and w != weight and w.roundable and fused(w) == fused(weight)
        ]

    def cache_scales(self, weight: Weight) -> Tensor:
        """A source's own are better than those of random tokens."""
        theirs = None if self.measured else stored_cache_scales(self.weights, weight)
        return self.observations.cache_scales(weight) if theirs is None else theirs

    def stored(self, weight: Weight, experts: slice) -> Tensor:
        """[matrices, rows, columns], where the solver runs, and not yet widened."""
        load = self.weights.load if solver_device(self.weights.device) == CPU else self.weights.upload
        return load(weight, experts) if weight.stacked else load(weight, slice(None))[None]


def price_tasks(quantizer: Quantizer, tasks: Sequence[Task]) -> None:
    for task, batch in quantizer.batches(tasks):
        save_with_notes({}, {name: _price(quantizer, task, batch, name) for name in task.schemes}, task.result)


def _price(quantizer: Quantizer, task: Task, batch: Hessians, name: str) -> tuple[list[float], list[float]]:
    weight, schemes = quantizer.weights.inventory.weights[name], task.schemes[name]
    stored, smoothing = quantizer.stored(weight, task.experts), quantizer.observations.smoothing(weight.layer)
    scales = next((own for fold, own in smoothing.items() if name in fold.readers), None)
    losses, parts = price_batch(quantizer.target, weight, schemes, stored, batch, scales)
    roundings = [quantizer.target.inputs(weight, scheme) for scheme in schemes]
    if any(roundings) and quantizer.measurements and (seen := quantizer.observations.inputs(weight)):
        costs = channel_costs(quantizer.measurements, batch, weight, stored, seen)
        for index, own in enumerate(roundings):
            if own:
                losses[index] += float(seen.noise(own, scales if gains_from_smoothing(own) else None) @ costs)
    return losses, parts
