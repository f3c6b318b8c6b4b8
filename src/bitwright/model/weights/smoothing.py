"""Where a block's channels can be rescaled without changing what it computes.

A norm's weight or a linear's rows are divided, and the columns of the linears that read those channels are multiplied.
Each likely place is tried on a few tokens, so no family needs a rule of its own.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitwright.model.graph.roles import Role
from bitwright.model.run.blocks import BlockModel, Chunk
from bitwright.model.run.tape import State

_TOLERANCE = 1e-4
_OCTAVES = 6  # so that a clamp on the way shows


class SmoothingMapping(NamedTuple):
    """Names are those of weights."""

    readers: tuple[str, ...]
    #: The weight that gives the channels, then its bias if it has one.
    divided: tuple[str, ...]
    #: What a norm adds to its weight.
    offset: float = 0.0

    def divide(self, name: str, values: Tensor, scales: Tensor) -> Tensor:
        offset, scales = self.offset * (name == self.divided[0]), scales.view(-1, *[1] * (values.dim() - 1))
        return (values.float() + offset) / scales - offset


def find_smoothing_mappings(model: BlockModel, layer: int, chunk: Chunk, state: State) -> list[SmoothingMapping]:
    """Needs `loaded(layer)`. Routers and indexers are never changed, so what they read is left alone."""
    inventory, graph, seen = model.inventory, model.graph, dict[str, tuple[Tensor, Tensor]]()
    shared = {*graph.ties, *graph.ties.values(), *inventory.conversions}
    plain = {
        name: own[0]
        for name, own in inventory.filling.items()
        if graph.layer_of(name) == layer and len(own) == 1 and own[0].fills == (name,) and name not in shared
    }
    held = dict(model.module.named_parameters())
    plain = {name: w for name, w in plain.items() if name in held and (len(w.shape) == 1 or name in graph.linears)}
    parameters = {weight.name: held[name] for name, weight in plain.items()}

    def note(name: str, _module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
            seen[name] = args[0].flatten().clone(), output.flatten().clone()

    def results() -> list[Tensor]:
        given = [*model.run(layer, chunk, state).values()]
        given += model.experts[layer].noted.route if layer in model.experts else ()
        return [tensor.clone() for tensor in given if tensor.is_floating_point() and tensor.numel()]

    def with_bias(name: str) -> tuple[str, ...]:
        return tuple(plain[own].name for own in (name, name.removesuffix("weight") + "bias") if own in plain)

    def candidates() -> Iterator[list[SmoothingMapping]]:
        """Of each list, at most one can be right."""
        linears = [name for name in seen if name in graph.linears]
        indexed = any(role is Role.INDEXER and graph.layer_of(name) == layer for name, role in graph.choosers.items())
        for norm in (name for name in seen if len(plain[name].shape) == 1 and not indexed):
            readers = [plain[name] for name in linears if seen[name][0].equal(seen[norm][1])]
            if readers and readers[0].shape[1:] == plain[norm].shape:
                yield [
                    SmoothingMapping(tuple(w.name for w in readers), with_bias(norm), offset) for offset in (0.0, 1.0)
                ]
        for down in linears:
            pair = [name for name in linears if graph.linears[name].pair and graph.linears[name].writer == down]
            pair = [name for name in pair if plain[name].shape[0] == plain[down].shape[1]]
            yield [SmoothingMapping((plain[down].name,), with_bias(name)) for name in reversed(pair)]

    def holds(fold: SmoothingMapping) -> bool:
        width, kept = len(parameters[fold.divided[0]]), {n: parameters[n].data for n in (*fold.readers, *fold.divided)}
        scales = torch.randint(-_OCTAVES, _OCTAVES + 1, (width,), generator=torch.Generator().manual_seed(0))
        scales = scales.to(model.device).float().exp2()
        try:
            for name, values in kept.items():
                parameters[name].data = values * scales if name in fold.readers else fold.divide(name, values, scales)
            pairs = zip(results(), expected, strict=True)
            return all((found - own).abs().mean() <= _TOLERANCE * own.abs().median() for found, own in pairs)
        finally:
            for name, values in kept.items():
                parameters[name].data = values

    with ExitStack() as hooks:
        for name in (name for name in plain if name.endswith(".weight")):
            module = model.module.get_submodule(name.removesuffix(".weight"))
            hooks.enter_context(module.register_forward_hook(partial(note, name)))
        expected = results()
    return [fold for likely in candidates() if (fold := next(filter(holds, likely), None))]
