"""Error correction at max effort, after GPTAQ, Qronos and QEP.

The last matrix of a sublayer, which is an output or a down projection, can make up for errors before it. With x its
input in the rounded model and y an error in its output, a correction ΔW is fitted so that ΔW x ≈ y. Then W + ΔW is
rounded in place of W. There are two errors, and each is fitted by itself, since the second is far larger and far less
predictable:

1. y = W (x_exact − x), which is what rounding the rest of the sublayer did.
2. y = the source's hidden state − the rounded model's, where the block ends by adding this matrix's output.

Most of a rounding error cannot be predicted, and a plain fit to it does more harm than good. So the windows are split
in two. Along each principal direction of the inputs, the fit is shrunk to the share of it on which both halves agree.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from threading import get_ident
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bitwright.backend.threads import overlapped
from bitwright.measure.hessians import Accumulator
from bitwright.model.run.attention import MatmulAttention
from bitwright.model.run.blocks import BlockModel, Chunk, Stream
from bitwright.model.run.experts import Expert, Run
from bitwright.model.run.tape import State
from bitwright.model.weights.weight import Weight
from bitwright.recipe import current_recipe


@dataclass(frozen=True)
class TargetActivations:
    """What a block of the rounded model aims at."""

    #: For each chunk [windows, length, hidden]: the source's output of the block.
    hidden: list[Tensor]
    #: [windows, length, 1]: what each token's inputs and errors are multiplied by.
    token_weights: Tensor

    @classmethod
    def of(cls, hidden: list[Tensor]) -> "TargetActivations":
        """Weight each token inversely to the size of its hidden state, since later blocks normalize that."""
        sizes = torch.cat([torch.linalg.vector_norm(states, dim=-1, keepdim=True) for states in hidden])
        relative = sizes / sizes.median().clamp_min(1e-30)
        return cls(hidden, relative.clamp_min(current_recipe().correction_min_size).reciprocal())


class Products:
    """The sums Σ x yᵀ [columns, outputs] over tokens with inputs x and errors y, for each half of the windows."""

    def __init__(self, columns: int, outputs: int, device: torch.device) -> None:
        self.halves = torch.zeros(2, columns, outputs, device=device)

    def add(self, half: int, x: Tensor, y: Tensor) -> None:
        """Add tokens x [tokens, columns] and y [tokens, outputs] to half 0 or 1."""
        self.halves[half].addmm_(x.T, y)

    def project(self, matrix: Tensor) -> None:
        """Replace each error y by `matrix` y, for a matrix [new outputs, outputs]."""
        self.halves = self.halves @ matrix.T


class Regression:
    """Ridge regression on inputs whose Σ x xᵀ has been summed, which keeps only what both halves of the text show."""

    def __init__(self, inputs: Accumulator) -> None:
        recipe = current_recipe()
        activity = inputs.lower.diagonal()
        activity = torch.lerp(activity, activity.mean(), recipe.correction_flattening)
        scale = activity.clamp_min(1e-30).rsqrt()[:, None]
        correlations = (inputs.lower * scale * scale.T).nan_to_num(0.0, 0.0, 0.0)
        variances, directions = torch.linalg.eigh(correlations if inputs.backend.has_eigh else correlations.cpu())
        self._variances = variances.to(scale.device).clamp_min(0) + recipe.correction_ridge
        self._directions = directions.to(scale.device) * scale

    def fit(self, products: Products) -> Tensor:
        """Return the matrix [outputs, columns] that predicts the errors from the inputs.

        If a and b are the two halves' products along a principal direction, the fit there is
        trust · (a + b) / variance. The trust is 4 a·b / |a + b|², pooled over neighbouring directions and clamped
        to [0, 1].
        """
        window = current_recipe().correction_window
        a, b = (self._directions.T @ half for half in products.halves)
        both = a + b
        sums = torch.stack([4 * (a * b).sum(1), both.square().sum(1)]) / self._variances
        agreed, found = nn.functional.avg_pool1d(sums, window, 1, window // 2)
        trust = (agreed / found).nan_to_num(0.0).clamp(0, 1)
        fitted: Tensor = both.mul_((trust / self._variances)[:, None]).T @ self._directions.T
        return fitted.nan_to_num_(0.0, 0.0, 0.0)


class _InputReached(Exception):
    """Stops a forward pass once the linear has its input."""


def linear_correction(
    before: BlockModel, after: BlockModel, weight: Weight, stream: Stream, target: TargetActivations, gain: float | None
) -> Tensor:
    """Return ΔW [rows, columns] for the linear that ends a sublayer.

    `before` has the rest of that sublayer in float, and `after` has it rounded. `gain` is given where the block ends by
    adding that multiple of this linear's output, and then the errors of earlier sublayers are fitted too.
    """
    layer = weight.layer or 0
    rows, columns = weight.shape
    linear_name = weight.fills[0].removesuffix(".weight")
    sublayer_name = linear_name.rpartition(".")[0]
    linear = before.module.get_submodule(linear_name)
    sublayer = before.module.get_submodule(sublayer_name)
    rounded_linear = after.module.get_submodule(linear_name)
    rounded_sublayer = after.module.get_submodule(sublayer_name)
    # By thread, the arguments with which each hooked module was called.
    noted: dict[int, dict[nn.Module, Any]] = defaultdict(dict)

    def note_arguments(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        noted[get_ident()][module] = args, kwargs
        # The block's output is needed only for the second error.
        if module is rounded_linear or (module is linear and not gain):
            raise _InputReached

    def inputs_and_errors(chunk: Chunk, state: State, wanted: Tensor) -> tuple[Chunk, Tensor, list[Tensor]]:
        """Return a chunk's weighted x, and its weighted y for each kind of error."""
        arguments = noted[get_ident()]
        token_weights = target.token_weights[chunk.windows]
        earlier_errors = []
        with suppress(_InputReached):
            output = chunk.result(layer, before.run(layer, chunk, state))
            earlier_errors.append((wanted - output) * (token_weights / (gain or 1)))
        with suppress(_InputReached), MatmulAttention():
            args, kwargs = arguments.pop(sublayer)
            rounded_sublayer(*args, **kwargs)
        shape = *token_weights.shape[:2], columns
        exact_x = arguments.pop(linear)[0][0].reshape(shape)
        x = arguments.pop(rounded_linear)[0][0].reshape(shape)
        sublayer_error = nn.functional.linear(exact_x - x, linear.weight).mul_(token_weights)
        return chunk, x * token_weights, [sublayer_error, *earlier_errors]

    with before.loaded(layer), after.loaded(layer), ExitStack() as stack:
        for module in (sublayer, linear, rounded_linear):
            stack.enter_context(module.register_forward_pre_hook(note_arguments, with_kwargs=True))
        inputs = Accumulator(1, columns, before.backend)
        by_error = [Products(columns, rows, before.device) for _ in range(2 if gain else 1)]
        chunks = zip(stream.chunks, stream.states, target.hidden, strict=True)
        for chunk, x, errors in stack.enter_context(overlapped(inputs_and_errors, chunks)):
            inputs.add_vectors(x.flatten(0, 1))
            for window in range(len(x)):
                half = (chunk.windows.start + window) % 2
                for products, y in zip(by_error, errors, strict=True):
                    products.add(half, x[window], y[window])
    regression = Regression(inputs)
    return torch.stack([regression.fit(products) for products in by_error]).sum(0)


class _ExpertTokens(NamedTuple):
    """Some of an expert's tokens, all from one half of the windows."""

    half: int
    token: Tensor
    #: [tokens, width]: the weighted inputs of its down projection in the rounded model.
    h: Tensor


def expert_corrections(
    before: BlockModel,
    after: BlockModel,
    layer: int,
    stream: Stream,
    target: TargetActivations,
    take: Callable[[Tensor], None],
) -> None:
    """Give `take` the ΔW [hidden, width] of each routed expert's down projection in turn.

    `before` has the experts' gate and up in float, and `after` has them rounded. A token's experts share the errors of
    earlier sublayers, so each expert is fitted to what the experts before it have left of those.
    """
    experts = before.experts[layer]
    ahead = Stream(stream.chunks, list(stream.states))
    routing = before.advance(layer, ahead)
    assert routing
    route = routing.route
    length = stream.chunks[0].length
    token_weights = target.token_weights.flatten(0, 1)
    residual = torch.zeros_like(route.x)
    # Earlier errors can be taken up only where the block simply adds the experts' output.
    if experts.traced.gain and not experts.traced.normed:
        for chunk, output, wanted in zip(stream.chunks, ahead.results(layer), target.hidden, strict=True):
            residual[chunk.tokens] = (wanted - output).flatten(0, 1) * token_weights[chunk.tokens]
    del ahead, routing

    def activate(expert: Expert, x: Tensor) -> Tensor:
        return experts.activate(nn.functional.linear(x, expert.up, expert.up_bias))

    def fit_sublayer_error(
        exact: Expert, rounded: Expert, token_chunks: list[Run]
    ) -> tuple[Tensor, Regression, list[_ExpertTokens]]:
        """Return the ΔW that undoes the rounding of one expert's gate and up, and what the second fit needs."""
        width = exact.down.shape[1]
        inputs = Accumulator(1, width, before.backend)
        products = Products(width, width, residual.device)
        seen = []
        for token, slot in token_chunks:
            # The tokens of even windows go first, and make up half 0.
            is_odd = token // length % 2
            order = is_odd.argsort(stable=True)
            even_count = len(is_odd) - int(is_odd.sum())
            token = token[order]
            x, gates = experts.inputs(route, (token, slot[order]))
            scales = experts.multiplier * gates * token_weights[token]
            error = activate(exact, x).mul_(scales)
            h = activate(rounded, x).mul_(scales)
            error.sub_(h)
            inputs.add_vectors(h)
            for half, part in enumerate((slice(even_count), slice(even_count, None))):
                products.add(half, h[part], error[part])
                seen.append(_ExpertTokens(half, token[part], h[part]))
        regression = Regression(inputs)
        products.project(exact.down)
        return regression.fit(products), regression, seen

    pairs = zip(experts.load(), after.experts[layer].load(), experts.assignments(route.chosen), strict=True)
    with overlapped(fit_sublayer_error, pairs) as results:
        for for_sublayer, regression, seen in results:
            hidden, width = for_sublayer.shape
            products = Products(width, hidden, residual.device)
            for half, token, h in seen:
                products.add(half, h, residual.index_select(0, token))
            for_earlier = regression.fit(products)
            for _, token, h in seen:
                residual.index_add_(0, token, h @ -for_earlier.T)
            take(for_sublayer + for_earlier)
