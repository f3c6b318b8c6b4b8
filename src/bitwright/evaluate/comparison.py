"""Score several artifacts against one source on the same windows."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.evaluate.divergence import Tally, Trace, parts, sampled, trace, tracing, work_units
from bitwright.evaluate.results import Comparison
from bitwright.evaluate.serving import round_as_served
from bitwright.evaluate.text import Scored
from bitwright.formats.artifact import Artifact
from bitwright.formats.gguf.container import GgufModel
from bitwright.formats.gguf.reading import read_beside
from bitwright.model.blocks import BlockModel
from bitwright.model.twin import check_twin
from bitwright.model.weights import Weights
from bitwright.progress import Reporter


@dataclass(frozen=True)
class Compared:
    """A checkpoint on disk in any readable format, ready to run."""

    name: str
    nbytes: int
    model: BlockModel

    @classmethod
    def of(cls, artifact: Artifact | GgufModel, name: str, source: Weights, llama_cpp: str | None = None) -> "Compared":
        if isinstance(artifact, GgufModel):
            tensors = read_beside(artifact, source, llama_cpp)
            return cls(name, artifact.nbytes, BlockModel(Weights(tensors, backend=source.backend)))
        model = BlockModel(Weights(local := artifact.on_disk(), backend=source.backend))
        round_as_served(model, local)
        return cls(name, artifact.checkpoint.nbytes, model)


def compare_models(
    source: Compared,
    artifacts: list[Compared],
    scored: Scored,
    reporter: Reporter,
    at_once: int = 0,
    traces: dict[str, Trace] | None = None,
) -> Comparison:
    """`at_once` windows go through the models together; by default, all. `traces` keeps the source's for next time."""
    windows, text, kinds = scored
    check_twin(source.model.inventory.config)
    for artifact in artifacts:
        _check_same_model(source, artifact)
    tallies = [Tally(source.model, artifact.model, windows) for artifact in artifacts]
    batches = list(parts(len(windows), at_once or len(windows)))
    with reporter.stage("Comparing", len(batches) * work_units(source.model, len(artifacts))) as advance:
        for batch in batches:
            key = _key(batch, windows) if traces is not None else ""
            if traces and (reference := traces.get(key)):
                advance(source.model.inventory.layers)
            else:
                (reference,) = trace(source.model, windows[batch], advance, kept=sampled(windows, batch))
            if traces is not None:
                traces[key] = reference
            for tally in tallies:
                tally.add(batch, reference, advance)
            del reference
    scores = [tally.score(a.name, a.nbytes, kinds) for tally, a in zip(tallies, artifacts, strict=True)]
    return Comparison(source=source.name, text=text, windows=len(windows), length=windows.shape[1], artifacts=scores)


def keep_trace(source: BlockModel, windows: Tensor, traces: dict[str, Trace]) -> Iterator[None]:
    """Put in `traces` what `compare_models` would for these windows. It pauses between blocks."""
    batch = slice(0, len(windows))
    for found in tracing(source, windows, kept=sampled(windows, batch)):
        traces.update({_key(batch, windows): own for own in found})
        yield


def _key(batch: slice, windows: Tensor) -> str:
    return repr((batch, windows.tolist()))


def _check_same_model(source: Compared, artifact: Compared) -> None:
    ours, theirs = (
        {"experts per token": (inventory.top_k,)}
        | {name: inventory.graph.shapes[name] for name in inventory.graph.used - {inventory.graph.head}}
        for inventory in (source.model.inventory, artifact.model.inventory)
    )
    if ours != theirs:
        odd = min(name for name in ours.keys() | theirs.keys() if ours.get(name) != theirs.get(name))
        raise BitwrightError(f"{artifact.name} differs from {source.name} in {odd}. Name the model it was made from.")
