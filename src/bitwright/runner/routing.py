"""See, or dictate, which experts a block's tokens go to."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from torch import Tensor, nn

from bitwright.runner.model import BlockModel


class Route(NamedTuple):
    chosen: Tensor  # [tokens, k]
    gates: Tensor  # [tokens, k]


@contextmanager
def watch_routing(model: BlockModel, layer: int, forced: list[Route] | None = None) -> Iterator[list[Route]]:
    """Yield a list that gains the router's decision at each call. With `forced`, the experts follow those instead."""
    routes: list[Route] = []
    name = model.experts_name(layer)
    if name is None:
        yield routes
        return

    def intercept(_module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        routes.append(Route(*inputs[1:]))
        return (inputs[0], *forced[len(routes) - 1]) if forced else inputs

    with model.module.get_submodule(name).register_forward_pre_hook(intercept):
        yield routes
