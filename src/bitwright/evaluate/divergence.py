"""How far an artifact's predictions are from its source's, computed block by block."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bitwright.errors import BitwrightError
from bitwright.evaluate.results import Score
from bitwright.progress import Advance
from bitwright.runner.memory import release_memory
from bitwright.runner.model import BlockModel, chunks
from bitwright.runner.routing import Route, watch_routing

_HEAD_TOKENS = 128
_RESAMPLES = 2000


@dataclass(frozen=True)
class Trace:
    """A pass through the blocks: the last one's output, and each routed layer's decisions."""

    hidden: Tensor
    routes: dict[int, list[Route]]


def work_units(source: BlockModel, artifacts: int) -> int:
    """What `trace` of the source and `score` of so many artifacts report in all."""
    layers = source.inventory.layers
    return layers + artifacts * (layers * (2 if source.inventory.experts else 1) + _head_units(source))


def _head_units(model: BlockModel) -> int:
    return 1 + model.inventory.layers // 2


@torch.no_grad()
def trace(model: BlockModel, windows: Tensor, advance: Advance, *forced: Trace) -> list[Trace]:
    """Run the model as it is, and once more under the routing of each of `forced`."""
    with model.loaded(None):
        entry = torch.cat([model.enter(windows[part]) for part in chunks(windows)])
    traces = [Trace(entry, {}), *(Trace(entry.clone(), {}) for _ in forced)]
    for layer in range(model.inventory.layers):
        with model.loaded(layer):
            for run, leader in zip(traces, (None, *forced), strict=True):
                with watch_routing(model, layer, leader.routes.get(layer) if leader else None) as routes:
                    for part in chunks(windows):
                        run.hidden[part] = model.run_block(layer, run.hidden[part])
                if routes:
                    run.routes[layer] = routes
                advance(1)
        release_memory()
    return traces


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
    free, *forced = trace(artifact, windows, advance, *([reference] if reference.routes else []))
    following = windows.roll(-1, 1).reshape(-1, 1)
    figures = torch.zeros(5, windows.numel(), dtype=torch.float64)
    with source.loaded(None), artifact.loaded(None):
        for part in _parts(windows.numel()):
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
    routing = {layer: _agreement(routes, free.routes[layer]) for layer, routes in reference.routes.items()}
    return Score(
        artifact=name,
        bytes=nbytes,
        bpw=8 * nbytes / source.inventory.parameters,
        kl=kl.mean(),
        kl_interval=_interval(kl.mean(1)),
        kl_median=np.median(kl),
        kl_p99=np.quantile(kl, 0.99),
        top1=top1.mean(),
        ppl=np.exp(surprise[:, :-1].mean()),
        ppl_source=np.exp(source_surprise[:, :-1].mean()),
        routing=sum(routing.values()) / len(routing) if routing else None,
        routing_by_layer=routing or None,
        kl_forced_routing=forced_kl.mean() if forced else None,
    )


def _parts(tokens: int) -> Iterator[slice]:
    return (slice(first, first + _HEAD_TOKENS) for first in range(0, tokens, _HEAD_TOKENS))


def _log_probabilities(model: BlockModel, run: Trace, part: slice) -> Tensor:
    return model.leave(run.hidden.flatten(0, 1)[None, part])[0].log_softmax(-1)


def _kl(p: Tensor, q: Tensor) -> Tensor:
    return (p - q).mul_(p.exp()).sum(-1).clamp_min_(0)


def _agreement(first: list[Route], second: list[Route]) -> float:
    """The mean share of a token's experts that both chose."""
    a, b = (torch.cat([route.chosen for route in routes]) for routes in (first, second))
    return float((a[:, :, None] == b[:, None, :]).any(-1).double().mean())


def _interval(means: np.typing.NDArray[np.float64]) -> tuple[float, float] | None:
    """Tokens of one window are far from independent, so whole windows are resampled."""
    if len(means) < 2:
        return None
    resampled = np.random.default_rng(0).choice(means, (_RESAMPLES, len(means))).mean(1)
    low, high = np.quantile(resampled, [0.025, 0.975])
    return float(low), float(high)
