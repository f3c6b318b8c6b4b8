"""The arithmetic of the passes' matmuls. Whatever it is, their results are added up and factored in float32."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

PrecisionName = Literal["auto", "float32", "bfloat16"]
#: A model with a narrower residual stream gains nothing from matmuls in fewer bits.
WIDE = 512


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype = torch.float32
    #: Whether the device multiplies in that dtype. If not, operands and products are only rounded to it.
    native: bool = True

    @property
    def name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def exact(self) -> bool:
        return self.dtype == torch.float32

    def operand(self, x: Tensor) -> Tensor:
        return x.to(self.dtype) if self.native else self.rounded(x)

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).float()

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return self.rounded(self.operand(a) @ self.operand(b))

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.exact:
            return torch.nn.functional.linear(x, weight.float(), bias)
        product = self.matmul(x, weight.T)
        return product if bias is None else product + bias

    def add_product(self, total: Tensor, a: Tensor, b: Tensor) -> None:
        """Of two operands."""
        if self.exact:
            total.addmm_(a, b)
        else:
            total += (a @ b).to(self.dtype)
