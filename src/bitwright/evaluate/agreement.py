"""How far an embedder's, a reranker's or a classifier's outputs are from its source's, in the terms of its task."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitwright.errors import NotFiniteError
from bitwright.evaluate.diagnosis import RuntimeFaultError
from bitwright.evaluate.divergence import Trace, size_figures, trace
from bitwright.evaluate.interval import mean_interval
from bitwright.evaluate.results import Score
from bitwright.evaluate.text import Scored
from bitwright.measure.objective import objective_of
from bitwright.model.run.blocks import BlockModel
from bitwright.progress import Advance
from bitwright.store.readout import Task

#: The overlap of neighbours is that of so many, or of half the examples if they are fewer.
NEIGHBOURS = 10


class ExampleTally:
    """One artifact's outputs, as batches of the examples come in. It serves as `Tally` does for a language model."""

    def __init__(self, source: BlockModel, artifact: BlockModel, scored: Scored) -> None:
        self._source = source
        self._artifact = artifact
        self._windows = scored.windows
        self._groups = torch.tensor([example.group for example in scored.examples])
        self._objective = objective_of(source.weights)
        #: By a batch's first example: the source's outputs, the decoded artifact's, and its runtime's.
        self._expected: dict[int, Tensor] = {}
        self._decoded: dict[int, Tensor] = {}
        self._served: dict[int, Tensor] = {}

    @torch.no_grad()
    def add(self, batch: slice, reference: Trace, advance: Advance) -> None:
        """Run the artifact on a batch of the examples."""
        (found,) = trace(self._artifact, self._windows[batch], advance)
        self._expected[batch.start] = self._objective.outputs(reference.features.cpu())
        self._decoded[batch.start] = self._objective.outputs(found.features.cpu())

    def add_served(self, batch: slice, reference: Trace, runtime: str, read: Callable[[int], Tensor]) -> None:
        """Take a runtime's vectors or logits for a batch. `read` gives those of the next so many examples."""
        expected = self._expected[batch.start] = self._objective.outputs(reference.features.cpu())
        served = self._objective.served_outputs(read(len(expected)))
        if served.shape != expected.shape:
            raise RuntimeFaultError(
                f"{runtime} gives outputs of another width than the source's: the files lack a head."
            )
        if not served.isfinite().all():
            raise RuntimeFaultError(f"{runtime} gives NaN or infinite outputs on these files.")
        self._served[batch.start] = served

    def check_finite(self, name: str) -> None:
        """Raise unless all the outputs so far, from the decoded files, are numbers."""
        if not all(outputs.isfinite().all() for outputs in (*self._expected.values(), *self._decoded.values())):
            raise NotFiniteError(f"{name} or its source gives NaN or infinite outputs. Check their weights for damage.")

    def score(self, name: str, nbytes: int, kinds: Tensor | None = None, runtime: str | None = None) -> Score:
        """Sum up the outputs. With a `runtime`, the figures are those of `add_served`."""
        task = self._source.inventory.task
        expected = _joined(self._expected)
        found = _joined(self._served if runtime else self._decoded)
        losses = self._objective.divergence(expected, found).numpy()
        decoded = self._objective.divergence(expected, _joined(self._decoded)) if runtime and self._decoded else None
        # The pairs of one query are far from independent, so an interval takes them together.
        groups = [self._groups == group for group in self._groups.unique()]
        by_group = np.array([losses[group.numpy()].mean() for group in groups])
        figures: dict[str, Any]
        if task is Task.EMBEDDING:
            figures = {"cosine": 1 - losses.mean(), **_neighbours(expected, found)}
        elif task is Task.RANKING:
            figures = _rankings([expected[group, 0, 0] for group in groups], [found[group, 0, 0] for group in groups])
        else:
            figures = {"top1": float((expected.argmax(-1) == found.argmax(-1)).all(-1).double().mean())}
        return Score(
            artifact=name,
            task=task,
            runtime=runtime,
            kl=losses.mean(),
            kl_decoded=None if decoded is None else float(decoded.mean()),
            kl_interval=mean_interval(by_group[:, None], np.arange(len(groups))[:, None]),
            kl_median=np.median(losses),
            kl_p99=np.quantile(losses, 0.99),
            kl_by_window=[float(f"{mean:.4g}") for mean in by_group],
            **size_figures(self._source.inventory, self._artifact.inventory, nbytes),
            **figures,
        )


def _joined(batches: dict[int, Tensor]) -> Tensor:
    return torch.cat([batches[first] for first in sorted(batches)]).double()


def _neighbours(expected: Tensor, found: Tensor) -> dict[str, float]:
    """Search for each example among the others, by the source's and the artifact's unit vectors [examples, width]."""
    count = max(1, min(NEIGHBOURS, len(expected) // 2))

    def nearest(queries: Tensor, index: Tensor) -> Tensor:
        return (queries @ index.T).fill_diagonal_(-torch.inf).topk(count).indices

    def overlap(other: Tensor) -> float:
        return float((wanted[:, :, None] == other[:, None, :]).any(-1).double().mean())

    wanted = nearest(expected, expected)
    rebuilt = nearest(found, found)
    return {
        "top1": float((wanted[:, 0] == rebuilt[:, 0]).double().mean()),
        "neighbour_overlap": overlap(rebuilt),
        "source_index_overlap": overlap(nearest(found, expected)),
    }


def _rankings(expected: list[Tensor], found: list[Tensor]) -> dict[str, float]:
    """Compare the source's and the artifact's scores of each query's passages."""
    pairs = list(zip(expected, found, strict=True))
    same_order = torch.cat([(ours[:, None] > ours)[theirs[:, None] > theirs] for theirs, ours in pairs])
    return {
        "top1": float(np.mean([theirs.argmax() == ours.argmax() for theirs, ours in pairs])),
        "ranking_agreement": float(same_order.double().mean()) if len(same_order) else 1.0,
    }
