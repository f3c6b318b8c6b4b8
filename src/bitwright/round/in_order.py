"""Round a block at a time, so that each makes up for what it can of the errors before it.

The calibration text runs through the source and through the rounded model side by side. Both streams are saved after
each block, so a rerun continues from there.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.calibrate.windows import Windows
from bitwright.codecs.scheme import FLOAT
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel, Stream, pack_states, unpack_states
from bitwright.model.weights.weight import Weight
from bitwright.round.experts import expert_shifts
from bitwright.round.goal import Goal
from bitwright.round.linears import linear_shift
from bitwright.round.partly import PartlyRounded
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved, save_atomically

#: Runs those of some tasks that have no result yet.
Perform = Callable[[Sequence[Task]], None]


@torch.no_grad()
def round_in_order(source: BlockModel, windows: Windows, tasks: Sequence[Task], perform: Perform) -> None:
    weights, saved = source.inventory.weights, tasks[0].result.with_name("streams")
    blocks: dict[int | None, list[Task]] = defaultdict(list)
    for task in tasks:
        blocks[weights[next(iter(task.schemes))].layer].append(task)
    perform(blocks[None])
    block = _Block(source, perform)
    chunks = source.record(windows.calibration, windows.images)
    if saved.exists():
        tensors = Saved(saved).load_all(source.device)
        start, states = int(tensors.pop("layer")), unpack_states(tensors, 2 * len(chunks))
        original, rounded = Stream(chunks, states[: len(chunks)]), Stream(chunks, states[len(chunks) :])
        del tensors, states
    else:
        block.settled.include(blocks[None])
        start, original, rounded = 0, source.start(chunks), block.before.start(chunks)
    for layer in range(start, 1 + max(layer or 0 for layer in blocks)):
        source.advance(layer, original)
        block.round(layer, blocks[layer], rounded, Goal.of(original.results(layer)))
        block.before.advance(layer, rounded)
        save_atomically(pack_states(original.states + rounded.states) | {"layer": torch.tensor(layer + 1)}, saved)
        for task in (*blocks[layer], *blocks[None]):
            task.values.unlink(missing_ok=True)
            task.shift.unlink(missing_ok=True)
        release_memory()
    saved.unlink()


class _Block:
    """Rounds a block's sublayers in turn. `before` holds those that are finished, and `after` also the one begun."""

    def __init__(self, source: BlockModel, perform: Perform) -> None:
        self.settled, self._begun, self._perform = PartlyRounded(source.weights), PartlyRounded(source.weights), perform
        self.before, self.after = BlockModel(self.settled), BlockModel(self._begun)

    def round(self, layer: int, tasks: Sequence[Task], stream: Stream, goal: Goal) -> None:
        last = [task for task in tasks if self._weight(task).writes_residual and len(task.schemes) == 1]
        first = [task for task in tasks if task not in last]
        self._perform(first)
        self._begun.include(first)
        waiting = list(tasks)
        order = {name: index for index, name in enumerate(self.before.graph.linears)}  # routed experts come last
        for weight in sorted(dict.fromkeys(map(self._weight, last)), key=lambda w: order.get(w.fills[0], len(order))):
            own = [task for task in last if weight.name in task.schemes]
            if any(not task.result.exists() and set(task.schemes[weight.name]) != {FLOAT} for task in own):
                self._shift(layer, weight, own, stream, goal)
            self._perform(own)
            self._begun.include(own)
            sublayer = [task for task in waiting if self._weight(task).writer == weight.input_group]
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
            graph = self.before.graph
            final = [name for name in graph.linears if graph.layer_of(name) == layer][-1]
            gain = graph.linears[final].gain if weight.role is Role.MLP and weight.fills == (final,) else None
            take(linear_shift(self.before, self.after, weight, stream, goal, gain))

    def _weight(self, task: Task) -> Weight:
        return self.before.inventory.weights[next(iter(task.schemes))]
