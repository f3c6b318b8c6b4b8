"""Score several artifacts against one source on the same windows."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.evaluate.divergence import Tally, parts, sampled, trace, tracing, work_units
from bitwright.evaluate.results import Comparison
from bitwright.evaluate.runtimes import NotScoredError, Scorer
from bitwright.evaluate.serving import round_as_served
from bitwright.evaluate.text import Scored
from bitwright.evaluate.traces import Traces
from bitwright.formats.artifact import Artifact
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.reading import read_beside
from bitwright.model.blocks import BlockModel
from bitwright.model.twin import check_twin
from bitwright.model.weights import Weights
from bitwright.progress import Reporter

#: A runtime that nobody asked for gets so many times as long as the decoded files took, and so many seconds more.
PATIENCE, GRACE = 3, 15


@dataclass(frozen=True)
class Compared:
    """A checkpoint on disk in any readable format, ready to run."""

    name: str
    nbytes: int
    model: BlockModel
    #: Its checkpoint, which may say how activations are rounded.
    stored: Artifact | None = None
    scorer: Scorer | None = None
    #: Whether it is compared all the same if that fails or is slow.
    scorer_is_optional: bool = False
    #: Whether it also runs under the source's routing.
    forces: bool = True

    @classmethod
    def of(
        cls,
        artifact: Artifact | GgufModel,
        name: str,
        source: Weights,
        llama_cpp: str | None = None,
        *,
        towers: bool = False,
    ) -> "Compared":
        if isinstance(artifact, GgufModel):
            tensors = read_beside(artifact, source, llama_cpp, towers=towers)
            return cls(name, artifact.nbytes, BlockModel(Weights(tensors, backend=source.backend)))
        model = BlockModel(Weights(local := artifact.on_disk(), backend=source.backend))
        round_as_served(model, local)
        return cls(name, artifact.checkpoint.nbytes, model, local)

    def for_generating(self) -> BlockModel:
        """Its cache stays in float, since the model must keep it from token to token."""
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
    """`at_once` windows go through the models together; by default, all. `traces` keeps the source's for next time."""
    windows, text, kinds = scored
    check_twin(source.model.inventory.config)
    for artifact in artifacts:
        _check_same_model(source, artifact)
    tallies = [Tally(source.model, own.model, windows, forces=own.forces) for own in artifacts]
    scorers = [artifact.scorer for artifact in artifacts]
    batches = list(parts(len(windows), at_once or len(windows)))
    with reporter.stage("Comparing", len(batches) * work_units(source.model, len(artifacts))) as advance:
        for batch in batches:
            if traces and (reference := traces.get(batch, windows, source.model.device)):
                advance(source.model.inventory.layers)
            else:
                (reference,) = trace(source.model, windows[batch], advance, kept=sampled(windows, batch))
                if traces:
                    traces.put(batch, windows, reference)
            for index, (tally, artifact) in enumerate(zip(tallies, artifacts, strict=True)):
                start = time.monotonic()
                tally.add(batch, reference, advance)
                seconds = GRACE + PATIENCE * (time.monotonic() - start) if artifact.scorer_is_optional else None
                try:
                    if scorer := scorers[index]:
                        with scorer.logits(windows[batch], seconds) as read:
                            tally.add_served(batch, reference, read)
                except NotScoredError as error:
                    failed, scorers[index] = f"{artifact.name} was not scored in its runtime. {error}", None
                    if not artifact.scorer_is_optional:
                        raise BitwrightError(f"{failed} Upgrade it, or compare without --runtime.") from error
                    reporter.notice(failed)
            del reference
    each = zip(tallies, artifacts, scorers, strict=True)
    scores = [tally.score(own.name, own.nbytes, kinds, scorer.name if scorer else None) for tally, own, scorer in each]
    return Comparison(source=source.name, text=text, windows=len(windows), length=windows.shape[1], artifacts=scores)


def keep_trace(source: BlockModel, windows: Tensor, traces: Traces) -> Iterator[None]:
    """Put in `traces` what `compare_models` would for these windows. It pauses between blocks."""
    batch = slice(0, len(windows))
    for found in tracing(source, windows, kept=sampled(windows, batch)):
        for own in found:
            traces.put(batch, windows, own)
        yield


def _check_same_model(source: Compared, artifact: Compared) -> None:
    ours, theirs = (
        {"experts per token": (inventory.top_k,)}
        | {name: inventory.graph.shapes[name] for name in inventory.graph.used - {inventory.graph.head}}
        for inventory in (source.model.inventory, artifact.model.inventory)
    )
    if ours != theirs:
        odd = min(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
        raise BitwrightError(f"{artifact.name} differs from {source.name} in {odd}. Name the model it was made from.")
