"""A rounded matrix whose scales and biases can be learned, while its codes stay as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bitwright.backend.precision import Precision
from bitwright.codecs.codec import Tuning
from bitwright.model.run.lowbit import LowBitMatrix


class Tunable(LowBitMatrix):
    """The matrix gain · Ŵ + offset, with a gain and perhaps an offset for each span of a row's columns.

    The parameters start at zero and are in units of the matrix's rounding error, so one learning rate serves all.
    """

    def __init__(self, values: Tensor, tuning: Tuning, error: float, precision: Precision) -> None:
        """Wrap Ŵ = `values` [rows, columns], whose `error` is ‖W − Ŵ‖ / ‖W‖."""
        self.shape = values.shape
        self._values = values.unflatten(1, (-1, tuning.span))
        self._precision = precision
        row_sizes = torch.linalg.vector_norm(values.float(), dim=1, keepdim=True) / values.shape[1] ** 0.5
        self._gain_unit = error
        self._offset_unit = error * row_sizes
        count = 2 if tuning.offsets else 1
        self.parameters = [row_sizes.new_zeros(self._values.shape[:2]).requires_grad_() for _ in range(count)]

    def adjustments(self) -> list[Tensor]:
        """Return the gains [rows, spans], followed by the offsets if the matrix has them."""
        gains = 1 + self.parameters[0] * self._gain_unit
        if len(self.parameters) == 1:
            return [gains]
        return [gains, self.parameters[1] * self._offset_unit]

    def rows(self, which: slice | Tensor) -> Tensor:
        return _tuned(self._values[which], *(adjustment[which] for adjustment in self.adjustments()))

    def linear(self, x: Tensor) -> Tensor:
        product: Tensor = _Product.apply(self._precision, x.flatten(0, -2), self._values, *self.adjustments())
        return product.view(*x.shape[:-1], len(self._values))


class Joined(LowBitMatrix):
    """Several matrices, one above the other."""

    def __init__(self, parts: Sequence[LowBitMatrix]) -> None:
        self.shape = sum(part.shape[0] for part in parts), parts[0].shape[1]
        self._parts = parts

    def rows(self, which: slice | Tensor) -> Tensor:
        return torch.cat([part.rows(slice(None)) for part in self._parts])[which]

    def linear(self, x: Tensor) -> Tensor:
        return torch.cat([part.linear(x) for part in self._parts], -1)


def _tuned(values: Tensor, gains: Tensor, offsets: Tensor | None = None) -> Tensor:
    """Return gain · values + offset as [rows, columns], for values [rows, spans, span]."""
    tuned = values.float() * gains[..., None]
    if offsets is not None:
        tuned.add_(offsets[..., None])
    return tuned.flatten(-2)


class _Product(torch.autograd.Function):
    """Multiplies by a tuned matrix, which the backward pass makes again so that no second copy of the model is held."""

    @staticmethod
    def forward(ctx: Any, precision: Precision, x: Tensor, values: Tensor, *adjustments: Tensor) -> Tensor:
        x = precision.operand(x)
        ctx.precision = precision
        ctx.save_for_backward(x, values, *adjustments)
        return precision.linear(x, _tuned(values, *adjustments))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, values, *adjustments = ctx.saved_tensors
        g = ctx.precision.operand(gradients[0])
        dx = ctx.precision.matmul(g, _tuned(values, *adjustments)) if ctx.needs_input_grad[1] else None
        dW = ctx.precision.matmul(g.T, x).view(values.shape)
        doffsets = [dW.sum(-1)] if len(adjustments) > 1 else []
        dgains = dW.mul_(values).sum(-1)
        return None, dx, None, dgains, *doffsets
