"""The shifts of the down projections of a block's routed experts."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from bitwright.backend.threads import overlapped
from bitwright.measure.statistics import Accumulator
from bitwright.model.run.blocks import BlockModel, Stream
from bitwright.model.run.experts import Expert, Run
from bitwright.round.goal import Goal
from bitwright.round.regression import Products, Regression

#: Some of an expert's tokens, all from one half of the windows: that half, the tokens, and their weighted inputs.
Piece = tuple[int, Tensor, Tensor]


def expert_shifts(
    before: BlockModel, after: BlockModel, layer: int, stream: Stream, goal: Goal, take: Callable[[Tensor], None]
) -> None:
    """Hand over what to add to each down projection in turn. `before` has the experts in float, and `after` rounded.

    As in a linear, one part undoes the rounding of gate and up, and another takes up the errors of earlier sublayers.
    A token's experts share those errors, so each is fitted to what the experts before it have left.
    """
    experts, ahead = before.experts[layer], Stream(stream.chunks, list(stream.states))
    routing = before.advance(layer, ahead)
    assert routing
    route, length, weights = routing.route, stream.chunks[0].length, goal.weights.flatten(0, 1)
    # Earlier errors can be taken up only where the block simply adds the experts' output.
    left = torch.zeros_like(route.x)
    for chunk, output, aim in zip(stream.chunks, ahead.results(layer), goal.hidden, strict=True):
        if experts.traced.gain and not experts.traced.normed:
            left[chunk.tokens] = (aim - output).flatten(0, 1) * weights[chunk.tokens]
    del ahead, routing

    def own_part(exact: Expert, rounded: Expert, runs: list[Run]) -> tuple[Tensor, Regression, list[Piece]]:
        width, pieces = exact.down.shape[1], []
        inputs, products = Accumulator(1, width, before.backend), Products(width, width, left.device)
        for token, slot in runs:
            odd = token // length % 2
            order, even = odd.argsort(stable=True), len(odd) - int(odd.sum())
            token, slot = token[order], slot[order]
            x, gates = experts.inputs(route, (token, slot))
            scales = experts.multiplier * gates * weights[token]
            error, h = (
                experts.activate(nn.functional.linear(x, one.up, one.up_bias)).mul_(scales) for one in (exact, rounded)
            )
            error.sub_(h)
            inputs.add_vectors(h)
            for half, part in enumerate((slice(even), slice(even, None))):
                products.add(half, h[part], error[part])
                pieces.append((half, token[part], h[part]))
        regression = Regression(inputs)
        return regression.fit(products.through(exact.down)), regression, pieces

    each = zip(experts.load(), after.experts[layer].load(), experts.assignments(route.chosen), strict=True)
    with overlapped(own_part, each) as results:
        for own, regression, pieces in results:
            products = Products(own.shape[1], len(own), left.device)
            for half, token, h in pieces:
                products.add(half, h, left.index_select(0, token))
            shared = regression.fit(products)
            for _, token, h in pieces:
                left.index_add_(0, token, h @ -shared.T)
            take(own + shared)
