"""Which tasks a worker takes together."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from bitwright.measure.statistics import row_tiles
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.round.tasks import Task
from bitwright.solver.kernels.lanes import WARP
from bitwright.solver.rows import block_rows

#: A warp for each of the four schedulers of an H100's 132 multiprocessors.
FULL_ROWS = 4 * 132 * WARP


def bundled(
    inventory: Inventory, tasks: Sequence[Task], room: int, owner: Callable[[int | None], int]
) -> list[tuple[int, list[Task]]]:
    """Each bundle after its owner.

    The same experts' projections go together, so that their Hessians are rebuilt in one run. Error feedback along rows
    lets a lone matrix give the kernel few rows at a time, so with `room` those of several layers go together too.
    """
    kinds: dict[tuple[object, ...], list[Task]] = defaultdict(list)
    for task in tasks:
        weights = [inventory.weights[name] for name in task.schemes]
        first, own = weights[0], owner(weights[0].layer)
        if first.stacked:
            kinds[own, first.layer, task.experts.start].append(task)
        else:
            alike = tuple((w.shape, bool(row_tiles(w)), tuple(task.schemes[w.name])) for w in weights)
            kinds[own, alike if room and first.quantizable else task.result].append(task)
    bundles = []
    for alike_tasks in kinds.values():
        weights = [inventory.weights[name] for name in alike_tasks[0].schemes]
        most = len(alike_tasks) if weights[0].stacked or len(alike_tasks) == 1 else most_together(weights, room)
        count = -(-len(alike_tasks) // most)
        for index in range(count):
            some = alike_tasks[index * len(alike_tasks) // count : (index + 1) * len(alike_tasks) // count]
            bundles.append((owner(weights[0].layer), some))
    return bundles


def rows_at_once(weight: Weight) -> int:
    """Of one matrix."""
    return sum(map(block_rows, row_tiles(weight))) or weight.shape[-2]


def most_together(input_group: list[Weight], room: int) -> int:
    """Four copies of the weights and of the Hessian are held for each."""
    nbytes = 16 * (sum(weight.parameters for weight in input_group) + input_group[0].shape[-1] ** 2)
    return max(1, min(room // nbytes, -(-FULL_ROWS // sum(map(rows_at_once, input_group)))))
