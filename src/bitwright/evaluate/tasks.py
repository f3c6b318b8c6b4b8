"""lm-eval's tasks, with each question's result paired with the source's."""

from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from bitwright.errors import BitwrightError
from bitwright.evaluate.results import TaskScore
from bitwright.model.graph.meta_model import first_line
from bitwright.model.run.blocks import BlockModel
from bitwright.text.tokenizer import Tokenizer

_LENGTH, _BATCH = 4096, 4


class TaskResult(NamedTuple):
    value: float
    #: By question, where each has a number of its own.
    each: dict[int, float]


#: By task, and by metric with its filter.
Results = dict[tuple[str, str], TaskResult]


class Tasks:
    """Construction loads their data, so that a wrong name fails before the long work."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        try:
            manager, self._evaluate = import_module("lm_eval.tasks").TaskManager, import_module("lm_eval").evaluate
            self._runner = import_module("lm_eval.models.huggingface").HFLM
        except ImportError as error:
            raise BitwrightError(f"--tasks needs lm-eval ({error}). Run `pip install 'bitwright[tasks]'`.") from error
        paths = {name: Path(name).expanduser() for name in names}
        folders = {name: str(path) for name, path in paths.items() if any(path.glob("**/*.yaml"))}
        files = [str(path) for path in paths.values() if path.is_file()]
        known = [name for name, path in paths.items() if name not in folders and not path.is_file()]
        try:
            local = manager(include_path=[*folders.values()], include_defaults=False).all_subtasks if folders else []
            index = manager(include_path=[*folders.values()] or None, include_defaults=bool(known))
            if unknown := [name for name in known if name not in index.all_tasks]:
                raise BitwrightError(
                    f"lm-eval has no task {unknown[0]}. Name one that `lm-eval ls tasks` lists, a task's YAML file, or "
                    "a folder of those."
                )
            self._tasks, self._limit = index.load([*known, *files, *local]), limit
        except BitwrightError:
            raise
        except Exception as error:  # a task's own loader may raise anything
            raise BitwrightError(
                f"lm-eval cannot load {', '.join(names)}: {first_line(error)}. Check the task and its data."
            ) from error
        if unsafe := [name for name, task in self._tasks["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]:
            raise BitwrightError(f"{unsafe[0]} runs code that the model writes. Run it with lm-eval, in a sandbox.")

    def run(self, model: BlockModel, tokenizer: Tokenizer) -> Results:
        """The model must be `resident`."""
        length = model.inventory.longest(_LENGTH)
        runner = self._runner(model.module, "causal", tokenizer=tokenizer.backend, max_length=length, batch_size=_BATCH)
        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(0)
        found, results = self._evaluate(runner, self._tasks, self._limit, bootstrap_iters=0), Results()
        for task, samples in found["samples"].items():
            for metric, kind in dict.fromkeys((metric, own["filter"]) for own in samples for metric in own["metrics"]):
                each = {own["doc_id"]: own[metric] for own in samples if own["filter"] == kind and metric in own}
                if _is_number(value := found["results"][task].get(f"{metric},{kind}")):
                    numbers = {doc: float(x) for doc, x in each.items()} if all(map(_is_number, each.values())) else {}
                    results[task, metric if kind == "none" else f"{metric},{kind}"] = TaskResult(value, numbers)
        return results


def paired(source: Results, own: Results) -> list[TaskScore]:
    scores = []
    for (task, metric), theirs in source.items():
        ours = own[task, metric]
        a, b = np.array([(value, ours.each[doc]) for doc, value in theirs.each.items()]).reshape(-1, 2).T
        scores.append(
            TaskScore(
                task=task,
                metric=metric,
                value=ours.value,
                source=theirs.value,
                questions=len(a) or None,
                flips=(a != b).mean() if len(a) and np.isin([a, b], (0, 1)).all() else None,
                stderr=(b - a).std(ddof=1) / len(a) ** 0.5
                if len(a) > 1 and np.isclose(a.mean(), theirs.value)
                else None,
            )
        )
    return scores


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)
