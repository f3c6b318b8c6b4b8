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
from bitwright.model.attention import MatmulAttention
from bitwright.model.blocks import BlockModel, Chunk, Stream
from bitwright.model.experts import ExpertTap
from bitwright.model.weight import Weight
from bitwright.round.goal import Goal
from bitwright.round.regression import Products, Regression

_TOLERANCE = 1e-2  # relative, in telling whether one tensor is a multiple of another


class _Reached(Exception):
    """The linear has its input."""


def linear_shift(
    before: BlockModel, after: BlockModel, weight: Weight, stream: Stream, goal: Goal, *, ends_block: bool
) -> Tensor:
    """What to add to `weight`. `before` has the rest of its sublayer in float, and `after` has it rounded.

    One part undoes that rounding. In a linear that `ends_block`, another takes up the errors of all earlier sublayers.
    Those are far larger and far less predictable, so each part is fitted by itself.
    """
    layer, (rows, columns), device = weight.layer or 0, weight.shape, before.device
    name = before.family.memory_name(weight.module)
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

    def terms(chunk: Chunk) -> tuple[Chunk, Tensor, list[Tensor]]:
        """The linear's inputs in the rounded model, and each kind of error in its outputs."""
        own, weights, errors = noted[get_ident()], goal.weights[chunk.windows], []
        with suppress(_Reached):
            output = before.run_block(layer, stream, chunk, stream.hidden[chunk.windows])[0]
            errors.append((goal.hidden[chunk.windows] - output - chunk.additions.get(layer, 0)) * (weights / gain))
        with suppress(_Reached), MatmulAttention():
            args, kwargs = own.pop("sublayer")
            rounded_sublayer(*args, **kwargs)
        exact, x = (own.pop(key)[0][0].reshape(*weights.shape[:2], columns) for key in ("exact", "rounded"))
        return chunk, x * weights, [nn.functional.linear(exact - x, linear.weight).mul_(weights), *errors]

    with ExitStack() as stack:
        for model in (before, after):
            stack.enter_context(model.loaded(layer))
        stack.enter_context(before.standing_in(before.experts.get(layer), ExpertTap()))
        gain = _gain(before, layer, linear, stream) if ends_block else 0.0
        for module, key, stop in (
            (sublayer, "sublayer", False),
            (linear, "exact", not gain),
            (rounded_linear, "rounded", True),
        ):
            stack.enter_context(module.register_forward_pre_hook(note_input(key, stop=stop), with_kwargs=True))
        inputs = Accumulator(1, columns, device)
        kinds = [Products(columns, rows, device) for _ in range(2 if gain else 1)]
        for chunk, x, errors in stack.enter_context(overlapped(terms, zip(stream.chunks))):
            inputs.add_vectors(x.flatten(0, 1))
            for index in range(len(x)):
                for products, error in zip(kinds, errors, strict=True):
                    products.add((chunk.windows.start + index) % 2, x[index], error[index])
    regression = Regression(inputs)
    return torch.stack([regression.fit(products) for products in kinds]).sum(0)


def _gain(model: BlockModel, layer: int, linear: nn.Module, stream: Stream) -> float:
    """The multiple of a linear's output that the block adds to its own. 0 if it does more, such as normalize it."""
    chunk, outputs = stream.chunks[0], []

    def silence(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        outputs.append(output)
        return torch.zeros_like(output)

    with linear.register_forward_hook(silence):
        without = model.run_block(layer, stream, chunk, stream.hidden[chunk.windows])[0]
    added = model.run_block(layer, stream, chunk, stream.hidden[chunk.windows])[0] - without
    added, output = added.flatten(), outputs[0].flatten()
    if len(added) != len(output):
        return 0.0
    gain = (added * output).sum() / output.square().sum()
    return float(gain) if (added - gain * output).norm() < _TOLERANCE * added.norm() else 0.0
