"""A diagonal H for quick effort, from a few random tokens.

A few input channels are far larger than the rest, and they are the same ones on any text. So this needs no tokenizer
and no text, and tells quick effort which columns its grids must fit best.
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
from bitwright.recipe import current_recipe

_WINDOWS = 4
_LENGTH = 64
#: Every expert is run on this many tokens, whether or not they were routed to it.
_EXPERT_TOKENS = 32


@torch.no_grad()
def probe(model: BlockModel, advance: Advance) -> dict[str, Tensor]:
    """Return, by input group, the weight of each column's squared error [matrices, columns].

    An embedding that is only looked up has none.
    """
    inventory = model.inventory
    found: dict[str, Tensor] = {}

    def note_linear(input_group: str, _module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        found[input_group] = _weights_of(inputs[0])[None]

    def note_experts(layer: int, route: Route) -> None:
        experts = model.experts[layer]
        of_down = []
        for expert in experts.load():
            # The tokens that were routed to this expert come first.
            is_elsewhere = (route.chosen != expert.number).all(-1)
            x = route.x[is_elsewhere.int().argsort(stable=True)[:_EXPERT_TOKENS]]
            h = experts.activate(nn.functional.linear(x, expert.up, expert.up_bias))
            of_down.append(_weights_of(h))
        up_group, down_group = experts.input_groups
        found[up_group] = _weights_of(route.x).expand(len(of_down), -1)
        found[down_group] = torch.stack(of_down)

    with ExitStack() as hooks:
        for input_group, (weight, *_) in inventory.input_groups().items():
            if weight.writer and not weight.stacked:
                linear = model.module.get_submodule(weight.fills[0].removesuffix(".weight"))
                hooks.enter_context(linear.register_forward_pre_hook(partial(note_linear, input_group)))
        stream = model.start(model.record(random_tokens(inventory)))
        for layer in range(inventory.layers):
            model.advance(layer, stream, partial(note_experts, layer))
            release_memory()
            advance(1)
    if inventory.graph.head:
        found[head_input_group(inventory)] = _weights_of(model.leave(stream))[None]
    return found


def random_tokens(inventory: Inventory) -> Tensor:
    """Return the same few windows of random tokens each time.

    They are from the first half of the vocabulary, since its end holds padding and the places of images.
    """
    shape = _WINDOWS, inventory.longest(_LENGTH)
    return torch.randint(inventory.vocabulary // 2, shape, generator=torch.Generator().manual_seed(0))


def head_input_group(inventory: Inventory) -> str:
    """Return the name of the head's input group, which is the embedding's if the two are tied."""
    head = inventory.graph.head
    return inventory.filling[inventory.ties.get(head, head)][0].input_group


def _weights_of(x: Tensor) -> Tensor:
    return column_weights(x.flatten(0, -2).square().mean(0).cpu())


def column_weights(squares: Tensor) -> Tensor:
    """Return mean squares [..., columns], raised a little and scaled to a mean of 1. Without inputs, all are 1."""
    median = squares.median(-1, keepdim=True).values
    squares = squares + (current_recipe().probe_floor * median + 1e-6 * squares.mean(-1, keepdim=True))
    return (squares / squares.mean(-1, keepdim=True)).nan_to_num(1.0)
