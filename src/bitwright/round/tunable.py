"""A rounded matrix whose scales and biases can be learned, while its codes stay as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bitwright.backend.precision import Precision
from bitwright.codecs.codec import Tuning
from bitwright.model.run.lowbit import LowBitMatrix


class Tunable(LowBitMatrix):
    """Each run of columns has a gain and perhaps an offset. Both are in units of the matrix's rounding error."""

    def __init__(self, values: Tensor, tuning: Tuning, error: float, precision: Precision) -> None:
        """`error` is relative to the weights."""
        self.shape, self._values, self._precision = values.shape, values.unflatten(1, (-1, tuning.span)), precision
        sizes = torch.linalg.vector_norm(values.float(), dim=1, keepdim=True) / values.shape[1] ** 0.5
        self._units = error, error * sizes
        self.parameters = [sizes.new_zeros(self._values.shape[:2]).requires_grad_() for _ in range(1 + tuning.offsets)]

    def lines(self) -> list[Tensor]:
        """The gains [rows, runs], and the offsets if it has them."""
        gains, *offsets = (own * unit for own, unit in zip(self.parameters, self._units, strict=False))
        return [1 + gains, *offsets]

    def rows(self, which: slice | Tensor) -> Tensor:
        return _tuned(self._values[which], *(own[which] for own in self.lines()))

    def linear(self, x: Tensor) -> Tensor:
        product: Tensor = _Product.apply(self._precision, x.flatten(0, -2), self._values, *self.lines())
        return product.view(*x.shape[:-1], len(self._values))


class Joined(LowBitMatrix):
    """Matrices one above the other."""

    def __init__(self, parts: Sequence[LowBitMatrix]) -> None:
        self.shape, self._parts = (sum(part.shape[0] for part in parts), parts[0].shape[1]), parts

    def rows(self, which: slice | Tensor) -> Tensor:
        return torch.cat([part.rows(slice(None)) for part in self._parts])[which]

    def linear(self, x: Tensor) -> Tensor:
        return torch.cat([part.linear(x) for part in self._parts], -1)


def _tuned(values: Tensor, gains: Tensor, offsets: Tensor | None = None) -> Tensor:
    scaled = values.float() * gains[..., None]
    return (scaled if offsets is None else scaled.add_(offsets[..., None])).flatten(-2)


class _Product(torch.autograd.Function):
    """The tuned matrix is made again for the backward pass, so that no second copy of the model waits for it."""

    @staticmethod
    def forward(ctx: Any, precision: Precision, x: Tensor, values: Tensor, *lines: Tensor) -> Tensor:
        ctx.precision = precision
        ctx.save_for_backward(x := precision.operand(x), values, *lines)
        return precision.linear(x, _tuned(values, *lines))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (x, values, *lines), g = ctx.saved_tensors, ctx.precision.operand(gradients[0])
        dx = ctx.precision.matmul(g, _tuned(values, *lines)) if ctx.needs_input_grad[1] else None
        dW = ctx.precision.matmul(g.T, x).view(values.shape)
        offsets = [dW.sum(-1) for _ in lines[1:]]
        return None, dx, None, dW.mul_(values).sum(-1), *offsets
