"""The unit of work in pricing and rounding. A task reads a few matrices, and leaves its result in a file."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bitwright.allocate.plan import Effort
from bitwright.backend.device import CPU
from bitwright.codecs.scheme import Scheme
from bitwright.formats.base import Format
from bitwright.measure.hessians import Hessians, Shrinkage
from bitwright.measure.measurements import Measurements
from bitwright.measure.observations import Observations
from bitwright.model.graph.roles import TOWERS
from bitwright.model.run.blocks import BlockModel
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.rotation import rotation_of
from bitwright.model.weights.smoothing import ChannelSmoothing
from bitwright.model.weights.weight import Weight
from bitwright.round.lossless import stored_cache_scales
from bitwright.solver.placement import solver_device


class Task(NamedTuple):
    """The weights of one input group, or a range of its experts, to be priced or rounded."""

    input_group: str
    #: The range of experts, which is the one matrix of a dense weight.
    experts: slice
    #: By weight: the schemes to price, or the scheme to which each matrix of the range is rounded.
    schemes: Mapping[str, Sequence[Scheme]]
    #: The task is finished once this file exists.
    result: Path
    #: Whether later blocks are fitted to this one, so that it also writes `values_file`.
    saves_values: bool = False
    #: Without calibration: the weight of each column [matrices, columns] that the probe found.
    probed: Tensor | None = None
    #: Whether distillation follows, so that the result also holds the unpacked codes and scales.
    keeps_codes: bool = False

    def weights(self, inventory: Inventory) -> list[Weight]:
        """Return the task's weights, which are all of one layer."""
        return [inventory.weights[name] for name in self.schemes]

    def by_scheme(self, name: str) -> dict[Scheme, list[int]]:
        """Return which of a weight's matrices have each scheme, counted from the task's first."""
        matrices: dict[Scheme, list[int]] = {}
        for index, scheme in enumerate(self.schemes[name]):
            matrices.setdefault(scheme, []).append(index)
        return matrices

    @property
    def correction_file(self) -> Path:
        """The file that, if it exists, holds what to add to the weights before rounding them."""
        return self.result.with_suffix(".shift")

    @property
    def values_file(self) -> Path:
        """The file of the dequantized weights, in bfloat16."""
        return self.result.with_suffix(".values")


@dataclass
class Quantizer:
    """What all the tasks of a stage share. It can be sent to another process."""

    #: The source's weights with all their transforms, of which smoothing is the last.
    weights: Weights
    target: Format
    #: The folder of the measured Hessians, or None without calibration.
    measured: Path | None
    effort: Effort
    observations: Observations
    #: What validation chose for each kind of input group. The others have the usual shrinkage.
    shrinkage: Mapping[str, Shrinkage] = field(default_factory=dict)
    #: The dtype of the measuring passes, in which Hessians are rebuilt too.
    precision: torch.dtype = torch.float32
    #: Whether those passes multiplied the tokens without gradients in integers.
    integers: bool = False

    def __getstate__(self) -> dict[str, Any]:
        # Each process opens the measurements for itself.
        return {key: value for key, value in vars(self).items() if key != "measurements"}

    @property
    def smoothing(self) -> ChannelSmoothing:
        """The channel scales that are folded into the weights, which may be none."""
        return self.weights.find(ChannelSmoothing) or ChannelSmoothing({})

    @cached_property
    def measurements(self) -> Measurements | None:
        """The measured sums, or None without calibration."""
        if not self.measured:
            return None
        model = BlockModel(self.weights.at(self.precision, integers=self.integers))
        return Measurements(self.measured, model, shrinkage=self.shrinkage)

    def hessians(self, tasks: Sequence[Task]) -> Iterator[tuple[Task, Hessians]]:
        """Yield each task with its regularized Hessians, which match the weights as `load` gives them."""
        inventory = self.weights.inventory
        measurements = self.measurements
        input_groups = inventory.input_groups()
        for experts, adjacent in groupby(tasks, lambda task: task.experts):
            # Tasks with the same experts are loaded together, so that their Hessians are rebuilt in one run.
            same_experts = list(adjacent)
            measured = [task.input_group for task in same_experts if task.input_group in input_groups]
            statistics = measurements.load_each(measured, experts) if measurements else iter(())
            for task in same_experts:
                weight = task.weights(inventory)[0]
                input_group = input_groups.get(task.input_group) or [weight]
                rotation = rotation_of(self.weights, weight)
                if measurements and task.input_group in measured:
                    hessians = measurements.regularized(input_group, next(statistics), rotation)
                elif measurements and weight.role in TOWERS and measurements.has(task.input_group):
                    hessians = measurements.regularized(input_group, measurements.load(task.input_group), rotation)
                    # A tower is measured without gradients, so its losses do not predict a KL.
                    hessians = replace(hessians, importance={})
                else:
                    matrices = experts.stop - experts.start
                    hessians = Hessians.unmeasured(weight, matrices, task.probed, self.weights.device)
                yield task, hessians.rescaled(self.smoothing.columns.get(input_group[0].name), self.smoothing.rows)

    def load(self, weight: Weight, experts: slice) -> Tensor:
        """Return W [matrices, rows, columns] on the solver's device, not yet widened to float32."""
        load = self.weights.load if solver_device(self.weights.device) == CPU else self.weights.upload
        return load(weight, experts) if weight.stacked else load(weight, slice(None))[None]

    def fused_with(self, weight: Weight) -> list[Weight]:
        """Return the other weights that share a weight's global scale. An expert's down projection shares none."""
        inventory = self.weights.inventory
        nearby = inventory.input_groups()[weight.input_group] if weight.stacked else inventory.weights.values()
        others = [other for other in nearby if other.layer == weight.layer and other != weight and other.roundable]
        return [other for other in others if self.target.fused(other) == self.target.fused(weight)]

    def cache_scales(self, weight: Weight) -> Tensor:
        """Return the scales [2] of the keys and values beside a weight. A source's beat those of random tokens."""
        stored = None if self.measured else stored_cache_scales(self.weights, weight)
        return self.observations.cache_scales(weight) if stored is None else stored


def packed_parts(
    target: Format, weight: Weight, experts: slice, chosen: list[int]
) -> list[tuple[int | slice, int | None]]:
    """Return the parts in which a format stores the `chosen` matrices of a range of experts.

    Each is an index into those matrices, with the expert's number if the format stores experts one by one.
    """
    if not weight.stacked:
        return [(0, None)]
    if target.splits_experts:
        return [(index, experts.start + place) for index, place in enumerate(chosen)]
    return [(slice(None), None)]
