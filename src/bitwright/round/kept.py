"""What a task keeps for distillation beside its packed tensors, and the rounded model that can be read from it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from bitwright.codecs.codec import Tensors
from bitwright.codecs.scheme import Scheme
from bitwright.model.weights.loader import Weights
from bitwright.model.weights.weight import Weight
from bitwright.round.tasks import Task
from bitwright.solver.grid import QuantizedTensor
from bitwright.store.scratch import Saved

_KEPT = "kept/"


class Kept(NamedTuple):
    """Those of a task's matrices that have one weight and one scheme."""

    scheme: Scheme
    chosen: list[int]
    #: Their codes and grids, if those can be tuned. Otherwise only what they stand for.
    form: QuantizedTensor | Tensor


def as_tensors(name: str, chosen: list[int], form: QuantizedTensor | Tensor) -> Tensors:
    fields = {"values": form} if isinstance(form, Tensor) else vars(form)
    return {f"{_prefix(name, chosen)}{key}": torch.as_tensor(own) for key, own in fields.items() if own is not None}


def packed_tensors(saved: Saved) -> Tensors:
    return {name: saved.load(name) for name in saved.tensors if not name.startswith(_KEPT)}


def is_tunable(task: Task) -> bool:
    return any(name.startswith(_KEPT) and name.endswith("/codes") for name in Saved(task.result).tensors)


def read_kept(task: Task, name: str) -> Iterator[Kept]:
    """Matrices that have kept the source's values are left out."""
    saved = Saved(task.result)
    for scheme, chosen in task.runs(name).items():
        prefix = _prefix(name, chosen)
        own = {key.removeprefix(prefix): saved.load(key) for key in saved.tensors if key.startswith(prefix)}
        if "values" in own:
            yield Kept(scheme, chosen, own["values"])
        elif own:
            levels = tuple(own["levels"].tolist()) if "levels" in own else None
            yield Kept(
                scheme, chosen, QuantizedTensor(own["codes"], own["scales"], own["biases"], levels, own.get("outer"))
            )


def _prefix(name: str, chosen: list[int]) -> str:
    return f"{_KEPT}{name}/{chosen[0]}/"


class Matrix(NamedTuple):
    values: Tensor
    #: None unless it can be tuned.
    scheme: Scheme | None
    #: ‖W − Ŵ‖ / ‖W‖
    error: float


class RoundedWeights(Weights):
    """The source's weights, as these tasks have rounded them."""

    def __init__(self, source: Weights, tasks: Sequence[Task]) -> None:
        super().__init__(source.source, source.inventory, source.backend)
        self._source, self._tasks = source, defaultdict[str, list[Task]](list)
        for task in tasks:
            for name in task.schemes:
                self._tasks[name].append(task)
        self._run = lru_cache(maxsize=3)(self._read)  # an expert's projections are asked for in turn

    def changes(self, weight: Weight) -> bool:
        return weight.name in self._tasks or self._source.changes(weight)

    def matrix(self, weight: Weight, index: int) -> Matrix:
        for place, task in enumerate(self._tasks.get(weight.name, ())):
            own = index - task.experts.start
            if 0 <= own < len(task.schemes[weight.name]) and (found := self._run(weight.name, place).get(own)):
                return found
        values = self._source.load(weight, slice(index, index + 1))[0] if weight.stacked else self._source.load(weight)
        return Matrix(values, None, 0.0)

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        if not weight.quantizable:
            return self._source.load(weight, part)
        if weight.stacked:
            return torch.stack([self.matrix(weight, index).values.float() for index in range(weight.matrices)[part]])
        return self.matrix(weight, 0).values[part]

    def _read(self, name: str, place: int) -> dict[int, Matrix]:
        task, found = self._tasks[name][place], {}
        outcomes = Saved(task.result).notes()[name]
        for scheme, chosen, form in read_kept(task, name):
            for row, index in enumerate(chosen):
                own, outcome = form[row], outcomes[index]
                error = (outcome["squared_error"] / (outcome["squared_norm"] or 1)) ** 0.5
                found[index] = (
                    Matrix(own, None, error)
                    if isinstance(own, Tensor)
                    else Matrix(own.decode().bfloat16(), scheme, error)
                )
        return found
