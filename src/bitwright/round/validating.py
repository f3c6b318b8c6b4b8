"""The tasks that try each strength of shrinkage on the held-out tokens of one matrix."""

from collections.abc import Sequence

from bitwright.measure.validation import try_strengths
from bitwright.model.weights.rotation import rotation_of
from bitwright.round.tasks import Quantizer, Task
from bitwright.store.scratch import save_with_notes


def validate_tasks(quantizer: Quantizer, tasks: Sequence[Task]) -> None:
    """Run the trials of a bundle of tasks, and save each task's as its result."""
    assert quantizer.measurements
    weights = quantizer.weights
    precision = weights.backend.at(quantizer.precision).precision
    for task in tasks:
        input_group = weights.inventory.input_groups()[task.input_group]
        rotation = rotation_of(weights, input_group[0])
        trials = try_strengths(quantizer.measurements, input_group, task.experts.start, rotation, precision)
        save_with_notes({}, trials, task.result)
