"""The model as far as it has been rounded."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved


class PartlyRounded(Weights):
    """The source's weights, but for those whose tasks it has been told of."""

    def __init__(self, source: Weights) -> None:
        super().__init__(source.source, source.inventory, source.backend)
        self._tasks: dict[str, list[Task]] = defaultdict(list)
        self._source = source

    def include(self, tasks: Iterable[Task]) -> None:
        """All the tasks of some weights, in order."""
        for task in tasks:
            for name in task.schemes:
                self._tasks[name].append(task)

    def changes(self, weight: Weight) -> bool:
        return weight.name in self._tasks or self._source.changes(weight)

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        if weight.name not in self._tasks:
            return self._source.load(weight, part)
        tasks = self._tasks[weight.name]
        if not weight.stacked:
            return Saved(tasks[0].values).load(weight.name, part)
        start, stop, _ = part.indices(weight.matrices)
        overlaps = [
            (task, task.experts.start) for task in tasks if task.experts.start < stop and start < task.experts.stop
        ]
        return torch.cat(
            [
                Saved(task.values).load(weight.name, slice(max(0, start - first), stop - first))
                for task, first in overlaps
            ]
        )
