"""Round one block at a time, so that each can be corrected for the errors before it (see correction.py).

The calibration text runs through the source and through the rounded model side by side. Both streams of hidden states
are saved after each block, so a rerun continues from there.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.calibrate.windows import Windows
from bitwright.codecs.scheme import FLOAT
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel, Stream, pack_states, unpack_states
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Transform, Weights
from bitwright.model.weights.weight import Weight
from bitwright.progress import Reporter
from bitwright.round.correction import TargetActivations, expert_corrections, linear_correction
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved, save_atomically

#: Runs those of the given tasks that have no result yet.
RunTasks = Callable[[Sequence[Task]], None]


@torch.no_grad()
def round_sequential(source: BlockModel, windows: Windows, tasks: Sequence[Task], run_tasks: RunTasks) -> None:
    """Run the tasks block by block, and correct the last matrix of each sublayer before it is rounded."""
    by_layer: dict[int | None, list[Task]] = defaultdict(list)
    for task in tasks:
        by_layer[task.weights(source.inventory)[0].layer].append(task)
    outside_blocks = by_layer[None]
    run_tasks(outside_blocks)

    rounder = _BlockRounder(source, run_tasks)
    chunks = source.record(windows.calibration, windows.images)
    streams_file = _streams_file(tasks)
    if streams_file.exists():
        tensors = Saved(streams_file).load_all(source.device)
        first_layer = int(tensors.pop("layer"))
        states = unpack_states(tensors, 2 * len(chunks))
        exact = Stream(chunks, states[: len(chunks)])
        rounded = Stream(chunks, states[len(chunks) :])
        del tensors, states
    else:
        first_layer = 0
        rounder.finished.include(outside_blocks)
        exact = source.start(chunks)
        rounded = rounder.before.start(chunks)

    last_layer = max(layer or 0 for layer in by_layer)
    for layer in range(first_layer, last_layer + 1):
        source.advance(layer, exact)
        rounder.round(layer, by_layer[layer], rounded, TargetActivations.of(exact.results(layer)))
        rounder.before.advance(layer, rounded)
        save_atomically(pack_states(exact.states + rounded.states) | {"layer": torch.tensor(layer + 1)}, streams_file)
        for task in (*by_layer[layer], *outside_blocks):
            task.values_file.unlink(missing_ok=True)
            task.correction_file.unlink(missing_ok=True)
        release_memory()
    streams_file.unlink()


class _BlockRounder:
    """Rounds the sublayers of a block in turn.

    It holds two models. In `before`, only the finished sublayers are rounded. In `after`, so is every other matrix that
    has been rounded, which includes the first matrices of the current sublayer.
    """

    def __init__(self, source: BlockModel, run_tasks: RunTasks) -> None:
        self._run_tasks = run_tasks
        self.finished = PartlyRounded()
        self._begun = PartlyRounded()
        self.before = BlockModel(source.weights.then(self.finished))
        self.after = BlockModel(source.weights.then(self._begun))

    def round(self, layer: int, tasks: Sequence[Task], stream: Stream, target: TargetActivations) -> None:
        """Run one block's tasks. `stream` is the block's input in the rounded model."""
        corrected = [task for task in tasks if self._weight(task).writes_residual and len(task.schemes) == 1]
        uncorrected = [task for task in tasks if task not in corrected]
        self._run_tasks(uncorrected)
        self._begun.include(uncorrected)

        waiting = list(tasks)
        for weight in self._in_order_of_use(corrected):
            of_weight = [task for task in corrected if weight.name in task.schemes]
            if any(not task.result.exists() and set(task.schemes[weight.name]) != {FLOAT} for task in of_weight):
                self._save_corrections(layer, weight, of_weight, stream, target)
            self._run_tasks(of_weight)
            self._begun.include(of_weight)
            sublayer = [task for task in waiting if self._weight(task).writer == weight.input_group]
            self.finished.include(sublayer)
            waiting = [task for task in waiting if task not in sublayer]
        self.finished.include(waiting)

    def _in_order_of_use(self, tasks: list[Task]) -> list[Weight]:
        """Return the tasks' weights in the order of the forward pass, with routed experts last."""
        order = {name: index for index, name in enumerate(self.before.graph.linears)}
        weights = dict.fromkeys(self._weight(task) for task in tasks)
        return sorted(weights, key=lambda weight: order.get(weight.fills[0], len(order)))

    def _save_corrections(
        self, layer: int, weight: Weight, tasks: list[Task], stream: Stream, target: TargetActivations
    ) -> None:
        """Fit a weight's corrections, and save them where its tasks will look for them."""
        waiting = list(tasks)
        collected: list[Tensor] = []

        def take(correction: Tensor) -> None:
            collected.append(correction)
            if len(collected) == waiting[0].experts.stop - waiting[0].experts.start:
                save_atomically({weight.name: torch.stack(collected)}, waiting.pop(0).correction_file)
                collected.clear()

        if weight.stacked:
            expert_corrections(self.before, self.after, layer, stream, target, take)
            return
        graph = self.before.graph
        last_linear = [name for name in graph.linears if graph.layer_of(name) == layer][-1]
        ends_block = weight.role is Role.MLP and weight.fills == (last_linear,)
        gain = graph.linears[last_linear].gain if ends_block else None
        take(linear_correction(self.before, self.after, weight, stream, target, gain))

    def _weight(self, task: Task) -> Weight:
        return task.weights(self.before.inventory)[0]


class PartlyRounded(Transform):
    """Replaces the weights whose tasks have been included by their dequantized values."""

    name = "partly rounded"

    def __init__(self) -> None:
        self._tasks: dict[str, list[Task]] = defaultdict(list)

    def include(self, tasks: Iterable[Task]) -> None:
        """Add all the finished tasks of some weights, in the order of their experts."""
        for task in tasks:
            for name in task.schemes:
                self._tasks[name].append(task)

    def changes(self, weight: Weight) -> bool:
        return weight.name in self._tasks

    def apply(self, weight: Weight, part: slice, before: Weights) -> Tensor:
        tasks = self._tasks[weight.name]
        if not weight.stacked:
            return Saved(tasks[0].values_file).load(weight.name, part)
        start, stop, _ = part.indices(weight.matrices)
        pieces = []
        for task in tasks:
            first = task.experts.start
            if first < stop and start < task.experts.stop:
                pieces.append(Saved(task.values_file).load(weight.name, slice(max(0, start - first), stop - first)))
        return torch.cat(pieces)


def rewind(inventory: Inventory, tasks: Sequence[Task], reporter: Reporter) -> list[Task]:
    """Return the tasks for `round_sequential` to continue with: those up to the last block that lacks a result.

    A block is fitted to the values of those before it, which are not kept once the saved streams have passed them. So
    results whose values are needed again are removed.
    """
    with_layers = [(task, task.weights(inventory)[0].layer) for task in tasks]
    lacking = [layer for task, layer in with_layers if layer is not None and not task.result.exists()]
    if not lacking:
        return []
    streams_file = _streams_file(tasks)
    start = int(Saved(streams_file).load("layer")) if streams_file.exists() else 0
    if min(lacking) < start:
        streams_file.unlink()
        start = 0
    last = max(lacking)
    ahead = [task for task, layer in with_layers if start <= (layer or 0) <= last]
    without_values = [task for task in ahead if task.result.exists() and not task.values_file.exists()]
    if without_values:
        reporter.notice(
            f"Some saved work is missing, and each block depends on those before it, so blocks {start} to {last} are "
            "rounded again."
        )
        for task in without_values:
            task.result.unlink()
    return [task for task, layer in with_layers if (layer or 0) <= last]


def _streams_file(tasks: Sequence[Task]) -> Path:
    return tasks[0].result.with_name("streams")
