"""A change of basis along a matrix's columns, in which some formats store their weights."""

from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

#: A larger Hadamard matrix is applied as a Kronecker product, in far fewer operations.
_WIDEST_DENSE = 64


@dataclass(frozen=True, eq=False)
class Basis:
    """The change of basis W′ = (W ⊙ s) R, where R is applied to each consecutive block of columns."""

    #: [columns], or [matrices, 1, columns]: a factor for each column, such as a random sign.
    s: Tensor
    #: [block, block], orthogonal.
    R: Tensor
    #: If this orthogonal matrix is given, the blocks are so many times wider, and their rotation is outer ⊗ R.
    outer: Tensor | None = None

    @property
    def block(self) -> int:
        """The number of columns that are rotated together."""
        return len(self.R) * (1 if self.outer is None else len(self.outer))

    def __getitem__(self, matrix: int | slice | Tensor) -> "Basis":
        return Basis(self.s[matrix], self.R, self.outer) if self.s.dim() > 1 else self

    def forward(self, W: Tensor) -> Tensor:
        """Return W′ for W [..., columns]."""
        return self._rotate(W * self.s.to(W.device))

    def backward(self, rotated: Tensor) -> Tensor:
        """Return W for W′ [..., columns]."""
        return self._rotate(rotated, back=True).div_(self.s.to(rotated.device))

    def hessian(self, H: Tensor) -> Tensor:
        """Return H′ = Rᵀ S⁻¹ H S⁻¹ R with S = diag(s), under which an error in W′ costs what it would in W."""
        s = self.s.to(H.device)
        return self._rotate(self._rotate(H / s).mT.contiguous().div_(s))

    def _rotate(self, W: Tensor, *, back: bool = False) -> Tensor:
        R = self.R.to(W.device)
        rotated = W.reshape(-1, len(R)) @ (R.T if back else R)
        if self.outer is not None:
            outer = self.outer.to(W.device)
            rotated = (outer if back else outer.T) @ rotated.view(-1, len(outer), len(R))
        return rotated.view(W.shape)


def hadamard_basis(signs: Tensor, block: int) -> Basis:
    """Return the basis of these signs [columns] and of Sylvester's matrix for blocks of a power of two."""
    if block <= _WIDEST_DENSE:
        return Basis(signs, hadamard(block))
    return Basis(signs, hadamard(_WIDEST_DENSE), hadamard(block // _WIDEST_DENSE))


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
