"""Where rounding in order continues from, when some of what it saved is gone."""

from collections.abc import Sequence

from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Reporter
from bitwright.round.tasks import Task
from bitwright.store.scratch import Saved


def rewind(inventory: Inventory, tasks: Sequence[Task], reporter: Reporter) -> list[Task]:
    """The tasks up to the last block that lacks a result.

    A block is fitted to the values of those before it, which are not kept once the saved streams have passed them.
    So results whose values are needed again are removed.
    """
    layers = [inventory.weights[next(iter(task.schemes))].layer for task in tasks]
    pairs = list(zip(tasks, layers, strict=True))
    lacking = [layer for task, layer in pairs if layer is not None and not task.result.exists()]
    if not lacking:
        return []
    streams = tasks[0].result.with_name("streams")
    start = int(Saved(streams).load("layer")) if streams.exists() else 0
    if min(lacking) < start:
        streams.unlink()
        start = 0
    last = max(lacking)
    ahead = [task for task, layer in pairs if start <= (layer or 0) <= last]
    if spent := [task for task in ahead if task.result.exists() and not task.values.exists()]:
        reporter.notice(
            f"Some saved work is missing, and each block depends on those before it, so blocks {start} to {last} are "
            "rounded again."
        )
        for task in spent:
            task.result.unlink()
    return [task for task, layer in pairs if (layer or 0) <= last]
