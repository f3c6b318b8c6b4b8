"""Choose the dtype of the passes' matmuls. Their results are always summed and factored in float32."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

PrecisionName = Literal["auto", "float32", "bfloat16"]
#: A model with a narrower residual stream gains nothing from matmuls in fewer bits.
WIDE = 512


@dataclass(frozen=True)
class Precision:
    """A precision multiplies matrices in one dtype, and returns the products as float32."""

    dtype: torch.dtype = torch.float32
    #: Whether the device multiplies in that dtype. If not, operands and products are only rounded to it.
    native: bool = True
    #: Whether the tokens that get no gradients are multiplied in 8-bit integers instead.
    integers: bool = False

    @property
    def name(self) -> str:
        """Return the dtype as `--precision` spells it."""
        return str(self.dtype).removeprefix("torch.")

    @property
    def exact(self) -> bool:
        """Return whether the matmuls are in float32."""
        return self.dtype == torch.float32

    def operand(self, x: Tensor) -> Tensor:
        """Round `x` to the dtype, and return it in the form that the device multiplies."""
        return x.to(self.dtype) if self.native else self.rounded(x)

    def rounded(self, x: Tensor) -> Tensor:
        """Round `x` to the dtype, and return it as float32."""
        return x.to(self.dtype).float()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        """Return a @ b as float32, with both operands and the product rounded to the dtype."""
        if a.dim() > 2 == b.dim():  # For some strides of a, torch would copy b for each matrix of the batch.
            return self.matmul(a.flatten(0, -2), b).view(*a.shape[:-1], b.shape[1])
        return self.rounded(self.operand(a) @ self.operand(b))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return x Wᵀ + bias for `x` [..., in] and `weight` [out, in]. The bias is added in float32."""
        if self.exact:
            return torch.nn.functional.linear(x, weight.float(), bias)
        product = self.matmul(x, weight.T)
        return product if bias is None else product + bias

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """Add a @ b to the float32 `total` in place. Both `a` and `b` must come from `operand`."""
        if self.exact:
            total.addmm_(a, b)
        else:
            total += (a @ b).to(self.dtype)


#: Matmuls in float32.
EXACT = Precision()
