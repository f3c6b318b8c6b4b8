"""How far an artifact's predictions are from its source's, computed block by block."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.backend.threads import overlapped
from bitwright.errors import NotFiniteError
from bitwright.evaluate.diagnosis import RuntimeFaultError
from bitwright.evaluate.interval import mean_interval
from bitwright.evaluate.results import Score
from bitwright.evaluate.text import KINDS
from bitwright.measure.objective import token_kl
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel, Images
from bitwright.model.run.examples import token_count
from bitwright.model.run.experts import Route
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Advance

#: The drift of the hidden states is taken at about so many tokens.
_DRIFT_TOKENS = 64
#: The KL is also given by position, and the first range has so many.
_FIRST_POSITIONS = 32
#: A stream that drifts by more than this after every block is in another basis, as a rotated one is.
_UNRELATED = 1.0


@dataclass(frozen=True)
class Trace:
    """A pass through the blocks: what `leave` gives, and each routed layer's experts and gates [tokens, k]."""

    features: Tensor
    routes: dict[int, tuple[Tensor, Tensor]]
    #: Each block's output for a few tokens, [tokens, hidden].
    samples: list[Tensor]


def work_units(source: BlockModel, artifacts: int) -> int:
    """Return the progress that one batch reports: for the source's `trace`, and `Tally.add` of so many artifacts."""
    layers = source.inventory.layers
    return layers + artifacts * (layers * (2 if source.experts and source.graph.head else 1) + _head_units(source))


def _head_units(model: BlockModel) -> int:
    return 1 + model.inventory.layers // 2 if model.graph.head else 0


def trace(
    model: BlockModel,
    windows: Tensor,
    advance: Advance,
    reference_routing: Trace | None = None,
    kept: slice = slice(0),
    images: Sequence[Images] = (),
) -> list[Trace]:
    """Run a model's blocks on windows [count, length], and return its trace.

    Given a `reference_routing`, the model also runs with the experts that were chosen there, and that trace comes
    second. `kept` selects the tokens whose hidden states are sampled.
    """
    for found in tracing(model, windows, reference_routing, kept, images):  # noqa: B007
        advance(2 if reference_routing else 1)
    return found


@torch.no_grad()
def tracing(
    model: BlockModel,
    windows: Tensor,
    reference_routing: Trace | None = None,
    kept: slice = slice(0),
    images: Sequence[Images] = (),
) -> Iterator[list[Trace]]:
    """Do what `trace` does, a block at a time. Yield an empty list after each block, and the traces after the last."""
    runs = 2 if reference_routing else 1
    tokens = token_count(windows)
    stream = model.start(model.record(windows.repeat(runs, 1), [*images] * runs))
    routes = {}
    samples = []

    def record_and_force(layer: int, route: Route) -> None:
        routes[layer] = route.chosen[:tokens].clone(), route.gates[:tokens].clone()
        if reference_routing:
            route.chosen[tokens:], route.gates[tokens:] = reference_routing.routes[layer]

    for layer in range(model.inventory.layers):
        model.advance(layer, stream, partial(record_and_force, layer))
        samples.append(
            torch.cat([result.flatten(0, 1) for result in stream.results(layer)])[:tokens][kept].cpu().clone()
        )
        release_memory()
        if layer + 1 < model.inventory.layers:
            yield []
    yield [Trace(features, routes, samples) for features in model.leave(stream).chunk(runs)]


class Tally:
    """One artifact's figures, as batches of the windows come in."""

    def __init__(
        self, source: BlockModel, artifact: BlockModel, windows: Tensor, *, force_routing: bool = True
    ) -> None:
        """Start a tally. Without `force_routing`, the KL under the source's routing is taken to be the plain KL."""
        self._source = source
        self._artifact = artifact
        self._windows = windows
        self._force_routing = force_routing
        #: The five figures of `_token_figures` for each token, [5, windows, length].
        self._figures = torch.zeros(5, *windows.shape, dtype=torch.float64)
        #: The first three again, through the artifact's runtime.
        self._served: Tensor | None = None
        self._drifts: list[Tensor] = []
        #: For each routed layer, the share of the source's choices of experts that the artifact also makes.
        self._agreeing = dict.fromkeys(source.experts, 0.0)

    @torch.no_grad()
    def add(self, batch: slice, reference: Trace, advance: Advance) -> None:
        """Run the artifact on a batch of the windows, and hold it against the source's trace of that batch."""
        source = self._source
        artifact = self._artifact
        windows = self._windows[batch]
        reference_routing = reference if reference.routes and self._force_routing else None
        free, *forced = trace(artifact, windows, advance, reference_routing, sampled(self._windows, batch))
        next_tokens = windows.roll(-1, 1).reshape(-1, 1).to(source.device)

        def score(part: slice) -> tuple[slice, Tensor]:
            logits = [_logits(source, reference, part)]
            logits += [_logits(artifact, run, part) for run in (free, *forced)]
            figures = [
                _token_figures(next_tokens[part][rows], *(each[rows] for each in logits))
                for rows in source.backend.cached_rows(logits[0])
            ]
            return part, torch.cat(figures, 1)

        chunks = self._token_chunks(windows)
        with source.loaded("head"), artifact.loaded("head"), overlapped(score, zip(chunks)) as results:
            for part, figures in results:
                self._figures[:, batch].flatten(1)[:, part] = figures.cpu()  # MPS cannot copy into float64.
                advance(_head_units(source) * figures.shape[1] / windows.numel())
        self._drifts.append(torch.stack(list(map(_drift, reference.samples, free.samples))))
        batch_share = len(windows) / len(self._windows)
        for layer, (chosen, _) in reference.routes.items():
            self._agreeing[layer] += _agreement(chosen, free.routes[layer][0]) * batch_share

    @torch.no_grad()
    def add_served(self, batch: slice, reference: Trace, runtime: str, read: Callable[[int], Tensor]) -> None:
        """Hold a runtime's logits for a batch against the source's. `read` gives those of the next so many tokens.

        The two may pad the vocabulary differently, so only the entries that both have are compared.
        """
        source = self._source
        windows = self._windows[batch]
        if self._served is None:
            self._served = torch.zeros_like(self._figures[:3])
        next_tokens = windows.roll(-1, 1).reshape(-1, 1)
        with source.loaded("head"):
            for part in self._token_chunks(windows):
                p = _logits(source, reference, part).cpu()
                q = read(len(p))[:, : p.shape[1]].log_softmax(-1)
                p = p[:, : q.shape[1]].log_softmax(-1)
                figures = [token_kl(p, q), _same_top_token(p, q), _nll(q, next_tokens[part])]
                self._served[:, batch].flatten(1)[:, part] = torch.stack(figures)
                if not self._drifts:  # The artifact was not decoded.
                    self._figures[3, batch].view(-1)[part] = _nll(p, next_tokens[part])
        if not self._served.isfinite().all():
            raise RuntimeFaultError(f"{runtime} gives NaN or infinite logits on these files.")

    def _token_chunks(self, windows: Tensor) -> Iterator[slice]:
        """Split the windows' tokens into chunks whose logits fit in one batch."""
        source = self._source
        return parts(windows.numel(), max(1, source.backend.batches.logits // source.inventory.vocabulary))

    def check_finite(self, name: str) -> None:
        """Raise unless all the figures so far, from the decoded files, are numbers."""
        if not self._figures.isfinite().all():
            raise NotFiniteError(f"{name} or its source gives NaN or infinite logits. Check their weights for damage.")

    def score(self, name: str, nbytes: int, kinds: Tensor | None = None, runtime: str | None = None) -> Score:
        """Sum up the figures. With a `runtime`, the KL, top tokens and perplexity are those of `add_served`."""
        kl, top1, nll, source_nll, forced_kl = self._figures.numpy()
        decoded_kl = kl.mean()
        if runtime and self._served is not None:
            kl, top1, nll = self._served.numpy()
        routing = self._agreeing if self._drifts else {}
        drifts = torch.cat(self._drifts, 1).mean(1) if self._drifts else torch.tensor([_UNRELATED])
        by_kind = None
        if kinds is not None:
            by_kind = {KINDS[kind]: kl[kinds.numpy() == kind].mean() for kind in kinds.unique().tolist()}
        windows = self._windows.cpu().numpy()
        intervals = {}
        for index, kind in enumerate(KINDS if kinds is not None else ()):
            of_kind = np.asarray(kinds == index).all(1)
            if interval := mean_interval(kl[of_kind], windows[of_kind]):
                intervals[kind] = interval
        return Score(
            artifact=name,
            **size_figures(self._source.inventory, self._artifact.inventory, nbytes),
            runtime=runtime,
            kl=kl.mean(),
            kl_decoded=decoded_kl if runtime and self._drifts else None,
            kl_interval=mean_interval(kl, windows),
            kl_median=np.median(kl),
            kl_p99=np.quantile(kl, 0.99),
            kl_p999=np.quantile(kl, 0.999),
            kl_by_position={f"{a}-{b - 1}": kl[:, a:b].mean() for a, b in pairwise(_position_bounds(kl.shape[1]))},
            kl_by_kind=by_kind,
            kl_interval_by_kind=intervals,
            kl_by_window=[float(f"{mean:.4g}") for mean in kl.mean(1)],
            top1=top1.mean(),
            ppl=np.exp(nll[:, :-1].mean()),
            ppl_source=np.exp(source_nll[:, :-1].mean()),
            quality_retention=np.exp((source_nll - nll)[:, :-1].mean()),
            drift_by_layer=[round(drift, 5) for drift in drifts.tolist()] if drifts.min() < _UNRELATED else [],
            routing=sum(routing.values()) / len(routing) if routing else None,
            routing_by_layer=routing or None,
            kl_forced_routing=forced_kl.mean() if routing else None,
        )


def _position_bounds(length: int) -> list[int]:
    """Return the bounds 0, 32, 64, 128 and so on, up to a window's length."""
    bounds = [0]
    bound = _FIRST_POSITIONS
    while bound < length:
        bounds.append(bound)
        bound *= 2
    return [*bounds, length]


def sampled(windows: Tensor, batch: slice) -> slice:
    """Return the tokens of a batch at which drift is taken. They are the same however the windows are batched."""
    step = -(-windows.numel() // _DRIFT_TOKENS) | 1  # An odd step does not land on the start of every window.
    first = (1 - batch.start * windows.shape[1]) % step if batch.start else 1
    return slice(first, None, step)


def size_figures(source: Inventory, artifact: Inventory, nbytes: int) -> dict[str, Any]:
    """Return the fields of a score that give its size. A tower or a drafting block that was dropped has no bits."""
    kept = {weight.role for weight in artifact.weights.values()} | {Role.HEAD}
    parameters = sum(weight.parameters for weight in source.weights.values() if weight.role in kept)
    uniform_bits = sum(weight.parameters * (4.5 if weight.quantizable else 16) for weight in source.weights.values())
    return {"bytes": nbytes, "bpw": 8 * nbytes / parameters, "size_ratio": 8 * nbytes / uniform_bits}


def parts(count: int, step: int) -> Iterator[slice]:
    """Split `count` items into slices of `step`."""
    return (slice(first, first + step) for first in range(0, count, step))


def _logits(model: BlockModel, run: Trace, part: slice) -> Tensor:
    return model.head(run.features.flatten(0, 1)[None, part])[1][0]


def _token_figures(next_tokens: Tensor, *logits: Tensor) -> Tensor:
    """Return five figures for each token, [5, tokens].

    They are the KL, whether the top token is the same, the artifact's and the source's negative log-likelihood, and
    the KL under the source's routing. The logits [tokens, vocabulary] are the source's, the artifact's and, if its
    routing was forced, those of that run.
    """
    p, q, *forced = (each.log_softmax(-1) for each in logits)
    kl = token_kl(p, q)
    forced_kl = token_kl(p, forced[0]) if forced else kl
    return torch.stack([kl, _same_top_token(p, q), _nll(q, next_tokens), _nll(p, next_tokens), forced_kl])


def _same_top_token(p: Tensor, q: Tensor) -> Tensor:
    return (p.argmax(-1) == q.argmax(-1)).float()


def _nll(log_probabilities: Tensor, next_tokens: Tensor) -> Tensor:
    return -log_probabilities.gather(1, next_tokens)[:, 0]


def _drift(source: Tensor, artifact: Tensor) -> Tensor:
    """Return ‖ĥ − h‖ / ‖h‖ for each token, from hidden states [tokens, hidden]."""
    drift: Tensor = (artifact - source).norm(dim=-1) / source.norm(dim=-1).clamp_min(1e-30)
    return drift


def _agreement(a: Tensor, b: Tensor) -> float:
    """Return the mean share of a token's experts that both runs chose, from their choices [tokens, k]."""
    return float((a[:, :, None] == b[:, None, :]).any(-1).cpu().double().mean())
