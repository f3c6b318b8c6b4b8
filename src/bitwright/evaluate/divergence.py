"""How far an artifact's predictions are from its source's, computed block by block."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count, pairwise, takewhile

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
from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel, Images
from bitwright.model.run.experts import Route
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Advance

_DRIFT_TOKENS = 64
_FIRST_POSITIONS = 32
_UNRELATED = 1.0  # a stream that drifts by more after every block is in another basis, as a rotated one is


@dataclass(frozen=True)
class Trace:
    """A pass through the blocks: the head's input, and each routed layer's experts and gates [tokens, k]."""

    features: Tensor
    routes: dict[int, tuple[Tensor, Tensor]]
    #: Each block's output for a few tokens, [tokens, hidden].
    samples: list[Tensor]


def work_units(source: BlockModel, artifacts: int) -> int:
    """What `trace` of the source and `Tally.add` of so many artifacts report for one batch."""
    layers = source.inventory.layers
    return layers + artifacts * (layers * (2 if source.experts else 1) + _head_units(source))


def _head_units(model: BlockModel) -> int:
    return 1 + model.inventory.layers // 2


def trace(
    model: BlockModel,
    windows: Tensor,
    advance: Advance,
    reference_routing: Trace | None = None,
    kept: slice = slice(0),
    images: Sequence[Images] = (),
) -> list[Trace]:
    """Run the model as it is and, given a `reference_routing`, once more under that one's routing."""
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
    """Yields after each block, and with the last gives the traces."""
    runs, tokens = 2 if reference_routing else 1, windows.numel()
    stream = model.start(model.record(windows.repeat(runs, 1), [*images] * runs))
    routes, samples = {}, []

    def steer(layer: int, route: Route) -> None:
        routes[layer] = route.chosen[:tokens].clone(), route.gates[:tokens].clone()
        if reference_routing:
            route.chosen[tokens:], route.gates[tokens:] = reference_routing.routes[layer]

    for layer in range(model.inventory.layers):
        model.advance(layer, stream, partial(steer, layer))
        samples.append(torch.cat(stream.results(layer)).flatten(0, 1)[:tokens][kept].cpu().clone())
        release_memory()
        if layer + 1 < model.inventory.layers:
            yield []
    yield [Trace(features, routes, samples) for features in model.leave(stream).chunk(runs)]


class Tally:
    """One artifact's figures, as batches of the windows come in."""

    def __init__(
        self, source: BlockModel, artifact: BlockModel, windows: Tensor, *, force_routing: bool = True
    ) -> None:
        """Unless it `force_routing` the source's routing too, that figure is the plain KL."""
        self._source, self._artifact, self._windows, self._forces = source, artifact, windows, force_routing
        #: Per token: KL, whether the top token is the same, both surprises, and KL under the source's routing.
        self._figures = torch.zeros(5, *windows.shape, dtype=torch.float64)
        #: The first three again, through the artifact's runtime.
        self._served: Tensor | None = None
        self._drifts: list[Tensor] = []
        self._agreeing = dict.fromkeys(source.experts, 0.0)

    @torch.no_grad()
    def add(self, batch: slice, reference: Trace, advance: Advance) -> None:
        source, artifact, windows = self._source, self._artifact, self._windows[batch]
        reference_routing = reference if reference.routes and self._forces else None
        free, *forced = trace(artifact, windows, advance, reference_routing, sampled(self._windows, batch))
        following = windows.roll(-1, 1).reshape(-1, 1).to(source.device)

        def score(part: slice) -> tuple[slice, Tensor]:
            logits = [_logits(source, reference, part), *(_logits(artifact, run, part) for run in (free, *forced))]
            each = source.backend.cached_rows(logits[0])
            return part, torch.cat([_figures(following[part][rows], *(x[rows] for x in logits)) for rows in each], 1)

        each = parts(windows.numel(), max(1, source.backend.batches.logits // source.inventory.vocabulary))
        with source.loaded("head"), artifact.loaded("head"), overlapped(score, zip(each)) as results:
            for part, figures in results:
                self._figures[:, batch].flatten(1)[:, part] = figures.cpu()  # MPS cannot copy into float64
                advance(_head_units(source) * figures.shape[1] / windows.numel())
        self._drifts.append(torch.stack(list(map(_drift, reference.samples, free.samples))))
        for layer, (chosen, _) in reference.routes.items():
            self._agreeing[layer] += _agreement(chosen, free.routes[layer][0]) * (len(windows) / len(self._windows))

    @torch.no_grad()
    def add_served(self, batch: slice, reference: Trace, runtime: str, read: Callable[[int], Tensor]) -> None:
        """`read` gives a runtime's logits of the batch's next tokens. Its padding rows may differ from the source's."""
        source, windows = self._source, self._windows[batch]
        self._served = torch.zeros_like(self._figures[:3]) if self._served is None else self._served
        following = windows.roll(-1, 1).reshape(-1, 1)
        with source.loaded("head"):
            for part in parts(windows.numel(), max(1, source.backend.batches.logits // source.inventory.vocabulary)):
                p = _logits(source, reference, part).cpu()
                q = read(len(p))[:, : p.shape[1]].log_softmax(-1)
                p = p[:, : q.shape[1]].log_softmax(-1)
                figures = token_kl(p, q), (p.argmax(-1) == q.argmax(-1)).float(), -q.gather(1, following[part])[:, 0]
                self._served[:, batch].flatten(1)[:, part] = torch.stack(figures)
        if not self._served.isfinite().all():
            raise RuntimeFaultError(f"{runtime} gives NaN or infinite logits on these files.")

    def check_finite(self, name: str) -> None:
        """Raise unless all the figures so far, from the decoded files, are numbers."""
        if not self._figures.isfinite().all():
            raise NotFiniteError(f"{name} or its source gives NaN or infinite logits. Check their weights for damage.")

    def score(self, name: str, nbytes: int, kinds: Tensor | None = None, runtime: str | None = None) -> Score:
        """With a `runtime`, from what `add_served` was given."""
        kl, top1, surprise, source_surprise, forced_kl = self._figures.numpy()
        decoded = kl.mean()
        if runtime and self._served is not None:
            kl, top1, surprise = self._served.numpy()
        inventory, routing = self._source.inventory, self._agreeing
        uniform = sum(w.parameters * (4.5 if w.quantizable else 16) for w in inventory.weights.values())
        drifts = torch.cat(self._drifts, 1).mean(1)
        return Score(
            artifact=name,
            bytes=nbytes,
            bpw=8 * nbytes / _parameters(inventory, self._artifact.inventory),
            runtime=runtime,
            kl=kl.mean(),
            kl_decoded=decoded if runtime else None,
            kl_interval=mean_interval(kl, self._windows.cpu().numpy()),
            kl_median=np.median(kl),
            kl_p99=np.quantile(kl, 0.99),
            kl_p999=np.quantile(kl, 0.999),
            kl_by_position={f"{a}-{b - 1}": kl[:, a:b].mean() for a, b in pairwise(_position_bounds(kl.shape[1]))},
            kl_by_kind=None
            if kinds is None
            else {KINDS[k]: kl[kinds.numpy() == k].mean() for k in kinds.unique().tolist()},
            top1=top1.mean(),
            ppl=np.exp(surprise[:, :-1].mean()),
            ppl_source=np.exp(source_surprise[:, :-1].mean()),
            quality_retention=np.exp((source_surprise - surprise)[:, :-1].mean()),
            size_ratio=8 * nbytes / uniform,
            drift_by_layer=[round(drift, 5) for drift in drifts.tolist()] if drifts.min() < _UNRELATED else [],
            routing=sum(routing.values()) / len(routing) if routing else None,
            routing_by_layer=routing or None,
            kl_forced_routing=forced_kl.mean() if routing else None,
        )


def _position_bounds(length: int) -> list[int]:
    """Each range is twice as long as the one before."""
    return [0, *takewhile(length.__gt__, (_FIRST_POSITIONS << power for power in count())), length]


def sampled(windows: Tensor, batch: slice) -> slice:
    """Which of a batch's tokens drift is taken at. They are the same however the windows are batched."""
    step = -(-windows.numel() // _DRIFT_TOKENS) | 1  # odd, so as not to land on the start of every window
    return slice((1 - batch.start * windows.shape[1]) % step if batch.start else 1, None, step)


def _parameters(source: Inventory, artifact: Inventory) -> int:
    """The source's parameters, less any tower or multi-token-prediction block that the artifact has dropped."""
    kept = {weight.role for weight in artifact.weights.values()} | {Role.HEAD}
    return sum(weight.parameters for weight in source.weights.values() if weight.role in kept)


def parts(count: int, step: int) -> Iterator[slice]:
    return (slice(first, first + step) for first in range(0, count, step))


def _logits(model: BlockModel, run: Trace, part: slice) -> Tensor:
    return model.head(run.features.flatten(0, 1)[None, part])[1][0]


def _figures(following: Tensor, *logits: Tensor) -> Tensor:
    """Those of a `Tally`, from the logits of the source, of the artifact and, if it was forced, of that run."""
    p, q, *forced = (own.log_softmax(-1) for own in logits)
    kl, same = token_kl(p, q), (p.argmax(-1) == q.argmax(-1)).float()
    surprises = (-x.gather(1, following)[:, 0] for x in (q, p))
    return torch.stack([kl, same, *surprises, token_kl(p, forced[0]) if forced else kl])


def token_kl(p: Tensor, q: Tensor) -> Tensor:
    return (p - q).mul_(p.exp()).sum(-1).clamp_min_(0)


def _drift(source: Tensor, artifact: Tensor) -> Tensor:
    drift: Tensor = (artifact - source).norm(dim=-1) / source.norm(dim=-1).clamp_min(1e-30)
    return drift


def _agreement(a: Tensor, b: Tensor) -> float:
    """The mean share of a token's experts that both chose."""
    return float((a[:, :, None] == b[:, None, :]).any(-1).cpu().double().mean())
