"""What a task keeps for distillation beside its packed tensors, and the rounded model that can be read from that."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.codecs.codec import Tensors
from bitwright.codecs.scheme import Scheme
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.weight import Weight
from bitwright.round.tasks import Task
from bitwright.solver.grid import QuantizedTensor
from bitwright.store.scratch import Saved

#: In a task's result, the names of the kept tensors start with this.
_KEPT = "kept/"


class Kept(NamedTuple):
    """The matrices of a task that have one weight and one scheme."""

    scheme: Scheme
    chosen: list[int]
    #: Their codes and scales if those can be tuned, or else only their dequantized values.
    form: QuantizedTensor | Tensor


def kept_tensors(name: str, chosen: list[int], form: QuantizedTensor | Tensor) -> Tensors:
    """Return the tensors under which a task's result keeps some matrices of the weight `name`."""
    fields = {"values": form} if isinstance(form, Tensor) else vars(form)
    prefix = _prefix(name, chosen)
    return {f"{prefix}{key}": torch.as_tensor(value) for key, value in fields.items() if value is not None}


def read_kept(task: Task, name: str) -> Iterator[Kept]:
    """Yield what a task has kept of a weight, by scheme. Matrices that still have the source's values are left out."""
    saved = Saved(task.result)
    for scheme, chosen in task.by_scheme(name).items():
        prefix = _prefix(name, chosen)
        fields = {key.removeprefix(prefix): saved.load(key) for key in saved.tensors if key.startswith(prefix)}
        if "values" in fields:
            yield Kept(scheme, chosen, fields["values"])
        elif fields:
            levels = tuple(fields["levels"].tolist()) if "levels" in fields else None
            form = QuantizedTensor(fields["codes"], fields["scales"], fields["biases"], levels, fields.get("outer"))
            yield Kept(scheme, chosen, form)


def packed_tensors(saved: Saved) -> Tensors:
    """Return the tensors of a task's result that the format stores, without the kept ones."""
    return {name: saved.load(name) for name in saved.tensors if not name.startswith(_KEPT)}


def is_tunable(task: Task) -> bool:
    """Return whether a task has kept any matrix whose scales distillation can tune."""
    return any(name.startswith(_KEPT) and name.endswith("/codes") for name in Saved(task.result).tensors)


def _prefix(name: str, chosen: list[int]) -> str:
    return f"{_KEPT}{name}/{chosen[0]}/"


class RoundedMatrix(NamedTuple):
    """One matrix of the rounded model."""

    #: The dequantized Ŵ [rows, columns].
    values: Tensor
    #: Its scheme if its scales can be tuned, or else None.
    scheme: Scheme | None
    #: ‖W − Ŵ‖ / ‖W‖
    error: float


class RoundedWeights(Transform):
    """Replaces the weights of `source` by what some finished tasks have rounded them to."""

    name = "rounded"

    def __init__(self, source: Weights, tasks: Sequence[Task]) -> None:
        self.source = source
        self._tasks: dict[str, list[Task]] = defaultdict(list)
        for task in tasks:
            for name in task.schemes:
                self._tasks[name].append(task)
        # An expert's three projections are asked for in turn.
        self._matrices = lru_cache(maxsize=3)(self._read_matrices)

    def changes(self, weight: Weight) -> bool:
        return weight.name in self._tasks

    def apply(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        if not weight.quantizable:
            return before.load(weight, part)
        if weight.stacked:
            return torch.stack([self.matrix(weight, index).values.float() for index in range(weight.matrices)[part]])
        return self.matrix(weight, 0).values[part]

    def matrix(self, weight: Weight, index: int) -> RoundedMatrix:
        """Return a weight's matrix number `index`, which has the source's values if no task has changed them."""
        for place, task in enumerate(self._tasks.get(weight.name, ())):
            within_task = index - task.experts.start
            if 0 <= within_task < len(task.schemes[weight.name]):
                matrices = self._matrices(weight.name, place)
                if within_task in matrices:
                    return matrices[within_task]
        values = self.source.load(weight, slice(index, index + 1))[0] if weight.stacked else self.source.load(weight)
        return RoundedMatrix(values, None, 0.0)

    def _read_matrices(self, name: str, place: int) -> dict[int, RoundedMatrix]:
        """Return the kept matrices of a weight's task number `place`, by their index within the task."""
        task = self._tasks[name][place]
        outcomes = Saved(task.result).notes()[name]
        matrices = {}
        for scheme, chosen, form in read_kept(task, name):
            for position, index in enumerate(chosen):
                outcome = outcomes[index]
                error = (outcome["squared_error"] / (outcome["squared_norm"] or 1)) ** 0.5
                matrix = form[position]
                if isinstance(matrix, Tensor):
                    matrices[index] = RoundedMatrix(matrix, None, error)
                else:
                    matrices[index] = RoundedMatrix(matrix.decode().bfloat16(), scheme, error)
        return matrices
