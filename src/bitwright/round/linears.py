"""The shift of the linear that ends a sublayer: an attention's output projection, or an MLP's down projection."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn

from bitwright.backend.threads import overlapped
from bitwright.measure.statistics import Accumulator
from bitwright.model.run.attention import MatmulAttention
from bitwright.model.run.blocks import BlockModel, Chunk, Stream
from bitwright.model.run.tape import State
from bitwright.model.weights.weight import Weight
from bitwright.round.goal import Goal
from bitwright.round.regression import Products, Regression


class _Reached(Exception):
    """The linear has its input."""


def linear_shift(
    before: BlockModel, after: BlockModel, weight: Weight, stream: Stream, goal: Goal, gain: float | None
) -> Tensor:
    """What to add to `weight`. `before` has the rest of its sublayer in float, and `after` has it rounded.

    One part undoes that rounding. Where the block ends by adding `gain` times this linear's output, another takes up
    the errors of all earlier sublayers. Those are far larger and far less predictable, so each is fitted by itself.
    """
    layer, (rows, columns), device = weight.layer or 0, weight.shape, before.device
    name = weight.fills[0].removesuffix(".weight")
    (linear, sublayer), (rounded_linear, rounded_sublayer) = (
        (model.module.get_submodule(name), model.module.get_submodule(name.rpartition(".")[0]))
        for model in (before, after)
    )
    noted: dict[int, dict[str, Any]] = defaultdict(dict)  # per thread

    def note_input(key: str, *, stop: bool) -> Callable[..., None]:
        def hook(_module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            noted[get_ident()][key] = args, kwargs
            if stop:
                raise _Reached

        return hook

    def terms(chunk: Chunk, state: State, aim: Tensor) -> tuple[Chunk, Tensor, list[Tensor]]:
        """The linear's inputs in the rounded model, and each kind of error in its outputs."""
        own, weights, errors = noted[get_ident()], goal.weights[chunk.windows], []
        with suppress(_Reached):
            output = chunk.result(layer, before.run(layer, chunk, state))
            errors.append((aim - output) * (weights / (gain or 1)))
        with suppress(_Reached), MatmulAttention():
            args, kwargs = own.pop("sublayer")
            rounded_sublayer(*args, **kwargs)
        exact, x = (own.pop(key)[0][0].reshape(*weights.shape[:2], columns) for key in ("exact", "rounded"))
        return chunk, x * weights, [nn.functional.linear(exact - x, linear.weight).mul_(weights), *errors]

    with ExitStack() as stack:
        for model in (before, after):
            stack.enter_context(model.loaded(layer))
        for module, key, stop in (
            (sublayer, "sublayer", False),
            (linear, "exact", not gain),
            (rounded_linear, "rounded", True),
        ):
            stack.enter_context(module.register_forward_pre_hook(note_input(key, stop=stop), with_kwargs=True))
        inputs = Accumulator(1, columns, before.backend)
        kinds = [Products(columns, rows, device) for _ in range(2 if gain else 1)]
        each = zip(stream.chunks, stream.states, goal.hidden, strict=True)
        for chunk, x, errors in stack.enter_context(overlapped(terms, each)):
            inputs.add_vectors(x.flatten(0, 1))
            for index in range(len(x)):
                for products, error in zip(kinds, errors, strict=True):
                    products.add((chunk.windows.start + index) % 2, x[index], error[index])
    regression = Regression(inputs)
    return torch.stack([regression.fit(products) for products in kinds]).sum(0)
