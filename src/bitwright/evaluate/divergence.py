"""How far an artifact's predictions are from its source's, computed block by block."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from bitwright.backend.memory import release_memory
from bitwright.errors import BitwrightError
from bitwright.evaluate.interval import mean_interval
from bitwright.evaluate.results import Score
from bitwright.model.blocks import BlockModel
from bitwright.model.experts import Route
from bitwright.model.inventory import Inventory
from bitwright.model.roles import Role
from bitwright.progress import Advance

_HEAD_LOGITS = 8_000_000
_DRIFT_TOKENS = 64


@dataclass(frozen=True)
class Trace:
    """A pass through the blocks: the head's input, and each routed layer's experts and gates [tokens, k]."""

    features: Tensor
    routes: dict[int, tuple[Tensor, Tensor]]
    #: Each block's output for a few tokens, [tokens, hidden].
    samples: list[Tensor]


def work_units(source: BlockModel, artifacts: int) -> int:
    """What `trace` of the source and `score` of so many artifacts report in all."""
    layers = source.inventory.layers
    return layers + artifacts * (layers * (2 if source.experts else 1) + _head_units(source))


def _head_units(model: BlockModel) -> int:
    return 1 + model.inventory.layers // 2


@torch.no_grad()
def trace(model: BlockModel, windows: Tensor, advance: Advance, leader: Trace | None = None) -> list[Trace]:
    """Run the model as it is and, given a `leader`, once more under that one's routing."""
    runs, tokens = 2 if leader else 1, windows.numel()
    stream = model.start(model.record(windows.repeat(runs, 1)))
    routes, step = {}, -(-tokens // _DRIFT_TOKENS) | 1  # odd, so as not to land on the start of every window
    samples = []

    def steer(layer: int, route: Route) -> None:
        routes[layer] = route.chosen[:tokens].clone(), route.gates[:tokens].clone()
        if leader:
            route.chosen[tokens:], route.gates[tokens:] = leader.routes[layer]

    for layer in range(model.inventory.layers):
        model.advance(layer, stream, partial(steer, layer))
        samples.append(torch.cat(stream.results(layer)).flatten(0, 1)[1:tokens:step].cpu().clone())
        release_memory()
        advance(runs)
    return [Trace(features, routes, samples) for features in model.leave(stream).chunk(runs)]


@torch.no_grad()
def score(
    source: BlockModel,
    reference: Trace,
    artifact: BlockModel,
    windows: Tensor,
    name: str,
    nbytes: int,
    advance: Advance,
) -> Score:
    free, *forced = trace(artifact, windows, advance, reference if reference.routes else None)
    following = windows.roll(-1, 1).reshape(-1, 1).to(source.device)
    figures = torch.zeros(5, windows.numel(), dtype=torch.float64)
    with source.loaded("head"), artifact.loaded("head"):
        for part in _parts(windows.numel(), _HEAD_LOGITS // source.inventory.vocabulary):
            p = _log_probabilities(source, reference, part)
            q, *others = (_log_probabilities(artifact, run, part) for run in (free, *forced))
            figures[0, part] = _kl(p, q)
            figures[1, part] = p.argmax(-1) == q.argmax(-1)
            figures[2, part], figures[3, part] = (-x.gather(1, following[part])[:, 0] for x in (q, p))
            figures[4, part] = _kl(p, others[0]) if others else 0.0
            advance(_head_units(source) * len(p) / windows.numel())
    if not figures.isfinite().all():
        raise BitwrightError(f"{name} or its source gives NaN or infinite logits. Check their weights for damage.")
    kl, top1, surprise, source_surprise, forced_kl = figures.view(5, *windows.shape).numpy()
    routing = {layer: _agreement(chosen, free.routes[layer][0]) for layer, (chosen, _) in reference.routes.items()}
    return Score(
        artifact=name,
        bytes=nbytes,
        bpw=8 * nbytes / _parameters(source.inventory, artifact.inventory),
        kl=kl.mean(),
        kl_interval=mean_interval(kl, windows.cpu().numpy()),
        kl_median=np.median(kl),
        kl_p99=np.quantile(kl, 0.99),
        top1=top1.mean(),
        ppl=np.exp(surprise[:, :-1].mean()),
        ppl_source=np.exp(source_surprise[:, :-1].mean()),
        quality_retention=np.exp((source_surprise - surprise)[:, :-1].mean()),
        size_ratio=8
        * nbytes
        / sum(w.parameters * (4.5 if w.quantizable else 16) for w in source.inventory.weights.values()),
        drift_by_layer=[_drift(*pair) for pair in zip(reference.samples, free.samples, strict=True)],
        routing=sum(routing.values()) / len(routing) if routing else None,
        routing_by_layer=routing or None,
        kl_forced_routing=forced_kl.mean() if forced else None,
    )


def _parameters(source: Inventory, artifact: Inventory) -> int:
    """The source's parameters, less any tower or multi-token-prediction block that the artifact has dropped."""
    kept = {weight.role for weight in artifact.weights.values()} | {Role.HEAD}
    return sum(weight.parameters for weight in source.weights.values() if weight.role in kept)


def _parts(tokens: int, step: int) -> Iterator[slice]:
    return (slice(first, first + step) for first in range(0, tokens, step))


def _log_probabilities(model: BlockModel, run: Trace, part: slice) -> Tensor:
    return model.head(run.features.flatten(0, 1)[None, part])[1][0].log_softmax(-1)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p - q).mul_(p.exp()).sum(-1).clamp_min_(0)


def _drift(source: Tensor, artifact: Tensor) -> float:
    return round(float(((artifact - source).norm(dim=-1) / source.norm(dim=-1).clamp_min(1e-30)).mean()), 5)


def _agreement(a: Tensor, b: Tensor) -> float:
    """The mean share of a token's experts that both chose."""
    return float((a[:, :, None] == b[:, None, :]).any(-1).cpu().double().mean())
