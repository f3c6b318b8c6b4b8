"""Score several artifacts against one source on the same windows."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.evaluate.agreement import ExampleTally
from bitwright.evaluate.diagnosis import NotScoredError, RuntimeFaultError
from bitwright.evaluate.divergence import Tally, Trace, parts, sampled, trace, tracing, work_units
from bitwright.evaluate.results import Comparison, Score, loss_name
from bitwright.evaluate.runtimes import LLAMA_CPP, Scorer
from bitwright.evaluate.serving import imitating_arithmetic, round_as_served
from bitwright.evaluate.text import Scored
from bitwright.evaluate.traces import Traces
from bitwright.evaluate.verdict import is_far_above, is_ruinous
from bitwright.formats.read.model import Artifact
from bitwright.model.run.blocks import BlockModel
from bitwright.model.tiny import check_tiny_model
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.loader import Weights
from bitwright.progress import Advance, Quiet, Reporter
from bitwright.store.readout import Task

#: A runtime that nobody asked for gets so many times as long as the decoded files took, and so many seconds more.
PATIENCE = 3
GRACE = 15


@dataclass(frozen=True)
class Compared:
    """A checkpoint on disk in any readable format, ready to run."""

    name: str
    nbytes: int
    model: BlockModel
    #: Its checkpoint, which may say how activations are rounded.
    stored: Artifact | None = None
    #: The runtime that also runs it, if any does.
    scorer: Scorer | None = None
    #: Whether it is compared all the same if the runtime fails or is slow.
    scorer_is_optional: bool = False
    #: Whether it also runs under the source's routing.
    force_routing: bool = True
    #: Whether it runs only in its runtime, without the decoded figures that the checks need.
    is_only_served: bool = False

    @classmethod
    def of(
        cls,
        artifact: Artifact,
        name: str,
        source: Weights,
        llama_cpp: str | None = None,
        *,
        towers: bool = False,
        is_ours: bool = False,
    ) -> "Compared":
        """Open an artifact so that it runs as its runtime would. A GGUF is read with the help of its `source`."""
        local = artifact.beside(source, llama_cpp, towers=towers, is_ours=is_ours)
        model = BlockModel(Weights(local, backend=source.backend))
        round_as_served(model, local)
        return cls(name, artifact.nbytes, model, local)

    def for_generating(self) -> BlockModel:
        """Return the model with its cache in float, since generating must keep that from token to token."""
        model = BlockModel(self.model.weights)
        if self.stored:
            round_as_served(model, self.stored, cache=False)
        return model


def compare_models(
    source: Compared,
    artifacts: list[Compared],
    scored: Scored,
    reporter: Reporter,
    at_once: int = 0,
    traces: Traces | None = None,
) -> Comparison:
    """Run the source and each artifact on the same windows, and return each artifact's score.

    Args:
        at_once: How many windows go through the models together. By default they all do.
        traces: Keeps the source's side for the next comparison.
    """
    scored = _within_windows(scored, artifacts)
    windows, text, kinds, _ = scored
    check_tiny_model(source.model.inventory.config)
    for artifact in artifacts:
        check_same_model(source, artifact)
    tallies = [_tally(source, artifact, scored) for artifact in artifacts]
    # For each artifact, this is why its runtime gave no figures.
    unscored: list[NotScoredError | None] = [None] * len(artifacts)

    batches = list(parts(len(windows), at_once or len(windows)))
    with reporter.stage("Comparing", len(batches) * work_units(source.model, len(artifacts))) as advance:
        for batch in batches:
            reference = _reference(source.model, windows, batch, traces, advance)
            for index, (tally, artifact) in enumerate(zip(tallies, artifacts, strict=True)):
                start = time.monotonic()
                if not artifact.is_only_served:
                    tally.add(batch, reference, advance)
                    tally.check_finite(artifact.name)
                if not artifact.scorer or unscored[index]:
                    continue
                seconds = GRACE + PATIENCE * (time.monotonic() - start) if artifact.scorer_is_optional else None
                source.model.backend.release()  # The runtime may want the same GPU.
                try:
                    with artifact.scorer.logits(scored.for_runtime(batch), seconds) as read:
                        tally.add_served(batch, reference, artifact.scorer.name, read)
                except NotScoredError as error:
                    if not artifact.scorer_is_optional:
                        raise BitwrightError(
                            f"{artifact.name} was not scored in its runtime. {error} "
                            "Upgrade it, or compare without --runtime."
                        ) from error
                    unscored[index] = error
            del reference

    scores = []
    for tally, artifact, failure in zip(tallies, artifacts, unscored, strict=True):
        runtime = artifact.scorer.name if artifact.scorer and not failure else None
        score = tally.score(artifact.name, artifact.nbytes, kinds, runtime)
        problem = failure or _unexplained_loss(source, artifact, score, scored, at_once, traces)
        if problem and artifact.scorer:
            _report_problem(problem, artifact.scorer, score, reporter)
        scores.append(score)
    return Comparison(source=source.name, text=text, windows=len(windows), length=windows.shape[1], artifacts=scores)


def _tally(source: Compared, artifact: Compared, scored: Scored) -> Tally | ExampleTally:
    if scored.examples:
        return ExampleTally(source.model, artifact.model, scored)
    return Tally(source.model, artifact.model, scored.windows, force_routing=artifact.force_routing)


def _report_problem(problem: NotScoredError, scorer: Scorer, score: Score, reporter: Reporter) -> None:
    """Count a runtime's problem as a failure if the files are to blame, and otherwise give a notice."""
    if not isinstance(problem, RuntimeFaultError):
        reporter.notice(f"{score.artifact} was not scored in its runtime. {problem}")
    elif scorer.is_old():
        reporter.notice(f"{problem} That release is older than {score.artifact} needs, so try a later one.")
    else:
        score.failures.append(str(problem).removesuffix("."))


def _within_windows(scored: Scored, artifacts: list[Compared]) -> Scored:
    """Cut the text to any sliding window that a runtime ignores, since a file is not to be run beyond that."""
    if scored.examples:  # They are shorter than any such window.
        return scored
    limits = (artifact.scorer.needs.window for artifact in artifacts if artifact.scorer)
    length = min(filter(None, limits), default=None)
    kinds = None if scored.kinds is None else scored.kinds[:, :length].contiguous()
    return Scored(scored.windows[:, :length].contiguous(), scored.text, kinds)


def _reference(source: BlockModel, windows: Tensor, batch: slice, traces: Traces | None, advance: Advance) -> Trace:
    """Return the source's side of one batch, from `traces` if it is there."""
    reference = traces.get(batch, windows, source.device) if traces else None
    if reference:
        advance(source.inventory.layers)
        return reference
    (reference,) = trace(source, windows[batch], advance, kept=sampled(windows, batch))
    if traces:
        traces.put(batch, windows, reference)
    return reference


def _unexplained_loss(
    source: Compared, artifact: Compared, score: Score, scored: Scored, at_once: int, traces: Traces | None
) -> RuntimeFaultError | None:
    """Return the fault, if the runtime loses far more than the weights and its own arithmetic explain.

    That arithmetic alone can double the KL of a sound file. So a suspicious artifact is decoded once more, with its
    activations rounded as the runtime's are, and the runtime is held against that.
    """
    # llama.cpp tokenizes a few scripts otherwise whatever the file says, and that moves a few vectors far.
    usual_kl = score.kl_median if score.task is Task.EMBEDDING else score.kl
    if score.kl_decoded is None or not is_far_above(usual_kl, score.kl_decoded):
        return None
    if not is_ruinous(score.kl, score.kl_decoded):
        if artifact.scorer and artifact.scorer.has_mismatch:
            return None
        with imitating_arithmetic(artifact.model, wide_blocks=score.runtime == LLAMA_CPP):
            decoded = replace(artifact, scorer=None, force_routing=False)
            (imitated,) = compare_models(source, [decoded], scored, Quiet(), at_once, traces).artifacts
        if not is_far_above(score.kl, imitated.kl):
            return None
    return RuntimeFaultError(
        f"The {loss_name(score.task)} in {score.runtime} is {score.kl:.3g}, far above the {score.kl_decoded:.3g} "
        "of the decoded weights: the files' metadata may be wrong, or the runtime computes another function."
    )


def keep_trace(source: BlockModel, windows: Tensor, traces: Traces) -> Iterator[None]:
    """Put in `traces` what `compare_models` would for these windows. It pauses between blocks."""
    batch = slice(0, len(windows))
    for found in tracing(source, windows, kept=sampled(windows, batch)):
        for finished in found:
            traces.put(batch, windows, finished)
        yield


def check_same_model(source: Compared, artifact: Compared) -> None:
    """Refuse an artifact whose tensors have other shapes than the source's."""
    expected = _shapes(source.model.inventory)
    found = _shapes(artifact.model.inventory)
    if expected != found:
        odd = min(name for name in expected.keys() | found.keys() if expected.get(name) != found.get(name))
        raise BitwrightError(f"{artifact.name} differs from {source.name} in {odd}. Name the model it was made from.")


def _shapes(inventory: Inventory) -> dict[str, tuple[int, ...]]:
    """Return the shapes that an artifact must share with its source. The head is left out, since it may be tied."""
    graph = inventory.graph
    shapes: dict[str, tuple[int, ...]] = {name: graph.shapes[name] for name in graph.used - {graph.head}}
    return {"experts per token": (inventory.top_k,)} | shapes
