"""The tasks that predict each weight's loss at each scheme, from rounding its weights and its inputs."""

from collections.abc import Sequence

from torch import Tensor

from bitwright.allocate.activations import channel_costs
from bitwright.allocate.prices import PredictedLosses, predict_losses
from bitwright.measure.hessians import Hessians
from bitwright.measure.input_losses import BLOCKS
from bitwright.measure.observations import Observations
from bitwright.measure.smoothing import gains_from_smoothing
from bitwright.model.weights.weight import Weight
from bitwright.round.tasks import Quantizer, Task
from bitwright.store.scratch import save_with_notes


def price_tasks(quantizer: Quantizer, tasks: Sequence[Task]) -> None:
    """Predict the losses of a bundle of tasks, and save each task's as its result."""
    for task, hessians in quantizer.hessians(tasks):
        predicted = {name: _predict(quantizer, task, hessians, name) for name in task.schemes}
        save_with_notes({}, predicted, task.result)


def _predict(quantizer: Quantizer, task: Task, hessians: Hessians, name: str) -> PredictedLosses:
    weight = quantizer.weights.inventory.weights[name]
    schemes = task.schemes[name]
    W = quantizer.load(weight, task.experts)
    smoothing = _smoothing_scales(quantizer.observations, weight)
    precision = quantizer.weights.backend.at(quantizer.precision).precision
    losses, by_matrix = predict_losses(quantizer.target, weight, schemes, W, hessians, smoothing, precision)

    # Where the runtime rounds the inputs too, their noise adds to the loss.
    input_losses = [0.0] * len(schemes)
    for index, scheme in enumerate(schemes):
        block = quantizer.target.input_block(weight, scheme)
        if block:
            # A rotation evens the channels out, so that even a wide block loses no more than a narrow one did.
            measured = BLOCKS.index(BLOCKS[0] if quantizer.target.rotates(weight) else block)
            input_losses[index] += float(hessians.input_losses[name][measured])
    roundings = [quantizer.target.inputs(weight, scheme) for scheme in schemes]
    inputs = quantizer.observations.inputs(weight) if any(roundings) else None
    if inputs and quantizer.measurements:
        costs = channel_costs(quantizer.measurements, hessians, weight, W, inputs)
        for index, rounding in enumerate(roundings):
            if rounding:
                noise = inputs.noise(rounding, smoothing if gains_from_smoothing(rounding) else None)
                input_losses[index] += float(noise @ costs)
    return PredictedLosses(losses, input_losses, by_matrix)


def _smoothing_scales(observations: Observations, weight: Weight) -> Tensor | None:
    """Return what smoothing would multiply a weight's columns by, or None if it cannot be smoothed."""
    for mapping, scales in observations.smoothing(weight.layer).items():
        if weight.name in mapping.readers:
            return scales
    return None
