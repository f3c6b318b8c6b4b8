"""What `compare` adds on request: greedy answers, tasks and pictures. Each is checked before any model runs."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from bitwright.errors import BitwrightError
from bitwright.evaluate import answers, pictures
from bitwright.evaluate.comparison import Compared
from bitwright.evaluate.results import Score
from bitwright.evaluate.tasks import Tasks, paired
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.resident import Form, Holding, exact_form, resident, resident_bytes
from bitwright.pipeline.source import Source
from bitwright.progress import Reporter
from bitwright.sizes import format_size
from bitwright.store.locate import Location


class Extras:
    """The further comparisons that the user asked for. Making one checks their inputs and their memory."""

    def __init__(
        self,
        source: Source,
        reporter: Reporter,
        wants_answers: bool,
        tasks: str | Sequence[str],
        limit: int | None,
        images: Location | None,
    ) -> None:
        self._source = source
        self._reporter = reporter
        given = [tasks] if isinstance(tasks, str | os.PathLike) else tasks
        names = [name.strip() for item in given for name in os.fspath(item).split(",") if name.strip()]
        if limit is not None and (limit < 1 or not (names or images)):
            raise BitwrightError("--limit counts questions or pictures. Give it 1 or more, with --tasks or --images.")
        self._shown = self._read(Path(images).expanduser(), limit) if images else []
        self._questions = answers.questions(source.tokenizer) if wants_answers else []
        needed = max((len(question.ids) + answers.TOKENS for question in self._questions), default=0)
        positions = source.inventory.longest(needed)
        if positions < needed:
            raise BitwrightError(f"--answers needs {needed} positions, and {source.name} has {positions}. Drop it.")
        generates = wants_answers or names or not all(item.answer for item in self._shown)
        self._form = self._fitting_form() if generates else Form.FLOAT32
        self._tasks = Tasks(names, limit) if names else None

    def check(self, artifact: Compared) -> None:
        """Refuse an artifact that cannot see the pictures."""
        if self._shown and not _has_vision(artifact.model):
            raise BitwrightError(f"{artifact.name} has no vision tower. Compare it without --images.")

    def add(self, artifacts: Sequence[Compared], scores: Sequence[Score]) -> None:
        """Run the further comparisons, and put their figures in each artifact's score."""
        if self._shown:
            self._add_pictures(artifacts, scores)
        if not self._questions and not self._tasks:
            return
        tokenizer = self._source.tokenizer
        # Each of these has the source's first, and then each artifact's.
        said = []
        results = []
        steps_per_model = bool(self._questions) + bool(self._tasks)
        with self._reporter.stage("Answering", (1 + len(artifacts)) * steps_per_model) as advance:
            for model in (self._source.model, *(artifact.for_generating() for artifact in artifacts)):
                with self._fully_loaded(model):
                    if self._questions:
                        said.append(answers.greedy(model, self._questions, tokenizer.stops, advance, answers.TOKENS))
                    if self._tasks:
                        results.append(self._tasks.run(model, tokenizer))
                        advance(1)
        for score, answered in zip(scores, said[1:], strict=False):
            score.answers = answers.judged(self._questions, said[0], answered, tokenizer, answers.TOKENS)
        for score, result in zip(scores, results[1:], strict=False):
            score.tasks = paired(results[0], result)

    def _add_pictures(self, artifacts: Sequence[Compared], scores: Sequence[Score]) -> None:
        source = self._source.model
        stops = self._source.tokenizer.stops
        with self._reporter.stage("Describing pictures", len(self._shown)) as advance:
            shown = pictures.answered(self._shown, source, partial(self._fully_loaded, source), stops, advance)
        with self._reporter.stage("Comparing on pictures", (1 + len(artifacts)) * source.inventory.layers) as advance:
            source_features = pictures.answer_features(source, shown, advance)
            for artifact, score in zip(artifacts, scores, strict=True):
                features = pictures.answer_features(artifact.model, shown, advance)
                score.kl_images = pictures.mean_kl(source, source_features, artifact.model, features)
                score.images = len(shown)

    def _read(self, path: Path, limit: int | None) -> list[pictures.Shown]:
        source = self._source
        if not _has_vision(source.model):
            raise BitwrightError(f"{source.name} has no vision tower. Drop --images.")
        checkpoint = source.checkpoint.on_disk(weights=False)
        memory = source.resources.memory
        count = limit or pictures.PICTURES
        return pictures.read_pictures(path, checkpoint, source.tokenizer, count, memory, self._reporter)

    def _fully_loaded(self, model: BlockModel) -> AbstractContextManager[None]:
        return resident(model, Holding(self._form))

    def _fitting_form(self) -> Form:
        """Return the form in which the models answer, or refuse models that are too large."""
        source = self._source
        capacity = source.resources.capacity()
        form = exact_form(source.inventory, capacity.spare)
        if form is Form.BFLOAT16:
            self._reporter.notice("The models answer in bfloat16, since float32 does not fit.")
        if form:
            return form
        needed = sum(resident_bytes(source.inventory, Form.BFLOAT16))
        raise BitwrightError(
            f"Answering holds the whole model, which takes {format_size(needed)}, and {capacity.device} has "
            f"{format_size(capacity.spare)} for that. Use a larger device, or drop --answers and --tasks, and give "
            "--images chats that have their answers."
        )


def _has_vision(model: BlockModel) -> bool:
    return any(weight.role is Role.VISION for weight in model.inventory.weights.values())
