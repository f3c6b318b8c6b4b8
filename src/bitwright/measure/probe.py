"""How large each matrix's inputs are, from a few random tokens.

A few channels are far larger than the rest, and they are the same ones on any text. So this needs no tokenizer and no
text, and tells quick effort which columns its grids must fit best.
"""

from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from bitwright.backend.memory import release_memory
from bitwright.model.run.blocks import BlockModel
from bitwright.model.run.experts import Route
from bitwright.model.weights.inventory import Inventory
from bitwright.progress import Advance

_WINDOWS, _LENGTH = 4, 64
_EXPERT_TOKENS = 32
_FLOOR = 0.3  # of the median, for channels that only real text wakes


def random_tokens(inventory: Inventory) -> Tensor:
    """The end of a vocabulary holds padding, and the places of images, so it is left out."""
    shape = _WINDOWS, inventory.longest(_LENGTH)
    return torch.randint(inventory.vocabulary // 2, shape, generator=torch.Generator().manual_seed(0))


@torch.no_grad()
def probe(model: BlockModel, advance: Advance) -> dict[str, Tensor]:
    """Per site, the weight of each column's squared error [matrices, columns]. A mere lookup table has none."""
    inventory, graph, found = model.inventory, model.graph, dict[str, Tensor]()

    def note(input_group: str, _module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        found[input_group] = _weights(inputs[0])[None]

    def note_experts(layer: int, route: Route) -> None:
        experts, inner = model.experts[layer], []
        for expert in experts.load():
            others = (route.chosen != expert.number).all(-1)
            x = route.x[others.int().argsort(stable=True)[:_EXPERT_TOKENS]]  # its own tokens first
            inner.append(_weights(experts.activate(nn.functional.linear(x, expert.up, expert.up_bias))))
        found.update(
            zip(experts.input_groups, (_weights(route.x).expand(len(inner), -1), torch.stack(inner)), strict=True)
        )

    with ExitStack() as hooks:
        for input_group, (weight, *_) in inventory.input_groups().items():
            if weight.writer and not weight.stacked:
                linear = model.module.get_submodule(weight.fills[0].removesuffix(".weight"))
                hooks.enter_context(linear.register_forward_pre_hook(partial(note, input_group)))
        stream = model.start(model.record(random_tokens(inventory)))
        for layer in range(inventory.layers):
            model.advance(layer, stream, partial(note_experts, layer))
            release_memory()
            advance(1)
    head = inventory.filling[inventory.ties.get(graph.head, graph.head)][0]
    return found | {head.input_group: _weights(model.leave(stream))[None]}


def _weights(x: Tensor) -> Tensor:
    """Each channel's mean square, raised a little, with a mean of one. They are even if nothing was seen."""
    squares = x.flatten(0, -2).square().mean(0).cpu()
    squares += _FLOOR * squares.median() + 1e-6 * squares.mean()
    return (squares / squares.mean()).nan_to_num(1.0)
