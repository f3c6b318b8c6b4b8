"""A change of basis along a matrix's columns, in which some formats store their weights."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor


@dataclass(frozen=True)
class Basis:
    """The change of basis W′ = (W ⊙ s) R, where R is applied to each consecutive block of columns."""

    #: [columns], or [matrices, 1, columns]: a factor for each column, such as a random sign.
    s: Tensor
    #: [block, block], orthogonal.
    R: Tensor

    def __getitem__(self, matrix: int | slice | Tensor) -> "Basis":
        return Basis(self.s[matrix], self.R) if self.s.dim() > 1 else self

    def forward(self, W: Tensor) -> Tensor:
        """Return W′ for W [..., columns]."""
        return _rotate(W * self.s.to(W.device), self.R)

    def backward(self, rotated: Tensor) -> Tensor:
        """Return W for W′ [..., columns]."""
        return _rotate(rotated, self.R.T) / self.s.to(rotated.device)

    def hessian(self, H: Tensor) -> Tensor:
        """Return H′ = Rᵀ S⁻¹ H S⁻¹ R with S = diag(s), under which an error in W′ costs what it would in W."""
        s = self.s.to(H.device)
        return _rotate(_rotate(H / s, self.R).mT / s, self.R)


@lru_cache(maxsize=4)
def hadamard(size: int) -> Tensor:
    """Return Sylvester's Hadamard matrix for a power of two, normalized so that it is its own inverse."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return matrix * float(size**-0.5)


def random_signs(size: int, seed: int = 0) -> Tensor:
    """Return [size] values of ±1, which depend only on the size and the seed."""
    generator = torch.Generator().manual_seed(size + seed)
    return torch.randint(2, (size,), generator=generator) * 2.0 - 1


def _rotate(W: Tensor, R: Tensor) -> Tensor:
    return (W.reshape(-1, len(R)) @ R.to(W.device)).view(W.shape)
