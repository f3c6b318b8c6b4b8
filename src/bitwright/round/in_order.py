"""Round a block at a time, so that each makes up for what it can of the errors before it.

The calibration text runs through the source and through the rounded model side by side. Both streams are saved after
each block, so a rerun continues from there.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.calibrate.windows import Windows
from bitwright.codecs.scheme import FLOAT
from bitwright.model.blocks import BlockModel, Stream
from bitwright.model.roles import Role
from bitwright.model.weight import Weight
from bitwright.round.experts import expert_shifts
from bitwright.round.goal import Goal
from bitwright.round.linears import linear_shift
from bitwright.round.partly import RoundedSoFar
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved, save_atomically

#: Runs those of some tasks that have no result yet.
Perform = Callable[[Sequence[Task]], None]

_LAST_PARTS = ("o_proj", "out_proj", "down_proj", "w2")
_ORDER = (Role.ATTENTION, Role.SHARED_EXPERT, Role.MLP, Role.EXPERT)


@torch.no_grad()
def round_in_order(source: BlockModel, windows: Windows, tasks: Sequence[Task], perform: Perform) -> None:
    weights, saved = source.inventory.weights, tasks[0].result.with_name("streams")
    blocks: dict[int | None, list[Task]] = defaultdict(list)
    for task in tasks:
        blocks[weights[next(iter(task.schemes))].layer].append(task)
    perform(blocks[None])
    block = _Block(source, perform)
    original = source.start(windows.calibration, windows.images)
    if saved.exists():
        start, original, rounded = _load(saved, original)
    else:
        block.settled.include(blocks[None])
        start, rounded = 0, Stream(block.before.start(windows.calibration, windows.images).hidden, original.chunks)
    for layer in range(start, source.inventory.layers):
        source.advance(layer, original)
        block.round(layer, blocks[layer], rounded, Goal.of(original.hidden))
        block.before.advance(layer, rounded)
        _save(saved, layer + 1, original, rounded)
        for task in (*blocks[layer], *blocks[None]):
            task.values.unlink(missing_ok=True)
            task.shift.unlink(missing_ok=True)
        release_memory()
    saved.unlink()


class _Block:
    """Rounds a block's sublayers in turn. `before` holds those that are finished, and `after` also the one begun."""

    def __init__(self, source: BlockModel, perform: Perform) -> None:
        self.settled, self._begun, self._perform = RoundedSoFar(source.weights), RoundedSoFar(source.weights), perform
        self.before, self.after = BlockModel(self.settled), BlockModel(self._begun)

    def round(self, layer: int, tasks: Sequence[Task], stream: Stream, goal: Goal) -> None:
        last = [task for task in tasks if self._weight(task).part in _LAST_PARTS and self._weight(task).role in _ORDER]
        first = [task for task in tasks if task not in last]
        self._perform(first)
        self._begun.include(first)
        waiting = list(tasks)
        for weight in sorted(dict.fromkeys(map(self._weight, last)), key=lambda weight: _ORDER.index(weight.role)):
            own = [task for task in last if weight.name in task.schemes]
            if any(not task.result.exists() and set(task.schemes[weight.name]) != {FLOAT} for task in own):
                self._shift(layer, weight, own, stream, goal)
            self._perform(own)
            sublayer = [task for task in waiting if task.site.startswith(weight.module.removesuffix(weight.part))]
            self.settled.include(sublayer)
            waiting = [task for task in waiting if task not in sublayer]
        self.settled.include(waiting)

    def _shift(self, layer: int, weight: Weight, tasks: list[Task], stream: Stream, goal: Goal) -> None:
        """Leave each task's shift where it will look for it."""
        waiting, held = list(tasks), list[Tensor]()

        def take(shift: Tensor) -> None:
            held.append(shift)
            if len(held) == waiting[0].experts.stop - waiting[0].experts.start:
                save_atomically({weight.name: torch.stack(held)}, waiting.pop(0).shift)
                held.clear()

        if weight.stacked:
            expert_shifts(self.before, self.after, layer, stream, goal, take)
        else:
            ends_block = weight.role is Role.MLP and layer not in self.before.experts
            take(linear_shift(self.before, self.after, weight, stream, goal, ends_block=ends_block))

    def _weight(self, task: Task) -> Weight:
        return self.before.inventory.weights[next(iter(task.schemes))]


def _save(path: Path, layer: int, *streams: Stream) -> None:
    tensors = {"layer": torch.tensor(layer)}
    for index, stream in enumerate(streams):
        tensors[f"hidden{index}"] = stream.hidden
        if stream.carried is not None:
            tensors[f"carried{index}"] = stream.carried
    save_atomically(tensors, path)


def _load(path: Path, started: Stream) -> tuple[int, Stream, Stream]:
    tensors = Saved(path).load_all(started.hidden.device)
    original, rounded = (Stream(tensors[f"hidden{i}"], started.chunks, tensors.get(f"carried{i}")) for i in range(2))
    return int(tensors["layer"]), original, rounded
