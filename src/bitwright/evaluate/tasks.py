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

_LENGTH = 4096
_BATCH = 4


class TaskResult(NamedTuple):
    """One model's figure for one metric of one task."""

    value: float
    #: Each question's figure, if the metric has one for a single question.
    each: dict[int, float]


#: The keys are a task, and a metric with its filter.
Results = dict[tuple[str, str], TaskResult]


class Tasks:
    """Some of lm-eval's tasks. Their data is loaded at once, so that a wrong name fails before the long work."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        try:
            manager = import_module("lm_eval.tasks").TaskManager
            self._evaluate = import_module("lm_eval").evaluate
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
            unknown = [name for name in known if name not in index.all_tasks]
            if unknown:
                raise BitwrightError(
                    f"lm-eval has no task {unknown[0]}. Name one that `lm-eval ls tasks` lists, a task's YAML file, or "
                    "a folder of those."
                )
            self._tasks = index.load([*known, *files, *local])
        except BitwrightError:
            raise
        except Exception as error:  # A task's own loader may raise anything.
            raise BitwrightError(
                f"lm-eval cannot load {', '.join(names)}: {first_line(error)}. Check the task and its data."
            ) from error
        self._limit = limit
        unsafe = [name for name, task in self._tasks["tasks"].items() if getattr(task, "UNSAFE_CODE", False)]
        if unsafe:
            raise BitwrightError(f"{unsafe[0]} runs code that the model writes. Run it with lm-eval, in a sandbox.")

    def run(self, model: BlockModel, tokenizer: Tokenizer) -> Results:
        """Run the tasks on a fully loaded model, and return each metric that is a number."""
        length = model.inventory.longest(_LENGTH)
        runner = self._runner(model.module, "causal", tokenizer=tokenizer.backend, max_length=length, batch_size=_BATCH)
        for task in self._tasks["tasks"].values():
            task.set_fewshot_seed(0)
        found = self._evaluate(runner, self._tasks, self._limit, bootstrap_iters=0)
        results: Results = {}
        for task, samples in found["samples"].items():
            metrics = dict.fromkeys((metric, sample["filter"]) for sample in samples for metric in sample["metrics"])
            for metric, filter_name in metrics:
                value = found["results"][task].get(f"{metric},{filter_name}")
                if _is_number(value):
                    label = metric if filter_name == "none" else f"{metric},{filter_name}"
                    results[task, label] = TaskResult(value, _by_question(samples, metric, filter_name))
        return results


def _by_question(samples: Sequence[dict[str, Any]], metric: str, filter_name: str) -> dict[int, float]:
    """Return each question's figure for a metric, or nothing unless they are all numbers."""
    values = {
        sample["doc_id"]: sample[metric] for sample in samples if sample["filter"] == filter_name and metric in sample
    }
    if not all(map(_is_number, values.values())):
        return {}
    return {question: float(value) for question, value in values.items()}


def paired(source: Results, artifact: Results) -> list[TaskScore]:
    """Pair an artifact's results with the source's, question by question."""
    scores = []
    for (task, metric), expected in source.items():
        found = artifact[task, metric]
        pairs = [(value, found.each[question]) for question, value in expected.each.items()]
        before, after = np.array(pairs).reshape(-1, 2).T
        count = len(pairs)
        is_right_or_wrong = count > 0 and np.isin([before, after], (0, 1)).all()
        is_mean = count > 1 and np.isclose(before.mean(), expected.value)
        scores.append(
            TaskScore(
                task=task,
                metric=metric,
                value=found.value,
                source=expected.value,
                questions=count or None,
                flips=(before != after).mean() if is_right_or_wrong else None,
                stderr=(after - before).std(ddof=1) / count**0.5 if is_mean else None,
            )
        )
    return scores


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)
