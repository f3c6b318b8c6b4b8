"""Gradient-weighted Hessians: H = Σ |g|² x xᵀ over tokens, for a matrix with input x and output gradient g.

The weighting follows GuidedQuant (arXiv 2505.07004).
"""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from bitwright.errors import BitwrightError

_STRIP = 128  # H is symmetric, so only strips up to the diagonal are computed


class Accumulator:
    """One matrix's sums."""

    def __init__(self, rows: int, columns: int) -> None:
        self.lower = torch.zeros(columns, columns)  # valid on and below the diagonal
        self.energy = torch.zeros(rows)
        self.tokens = 0

    def add(self, x: Tensor, g: Tensor) -> None:
        """Add tokens with inputs x [..., columns] and output gradients g [..., rows]."""
        energy = g.flatten(0, -2).square()
        self.add_vectors(x.flatten(0, -2) * energy.sum(-1, keepdim=True).sqrt())
        self.energy += energy.sum(0)
        self.tokens += len(energy)

    def add_vectors(self, v: Tensor) -> None:
        """Add vᵀ v to H."""
        for start in range(0, v.shape[1], _STRIP):
            end = start + _STRIP
            self.lower[start:end, :end].addmm_(v[:, start:end].T, v[:, :end])

    def finish(self, total_tokens: int) -> dict[str, Tensor]:
        """What is kept. H is scaled so that Σ share · e H eᵀ over the rows predicts the KL per token."""
        return {
            "hessian": self.lower.flatten()[_triangle(len(self.lower))] / (2 * total_tokens),
            "shares": self.energy / self.energy.sum() if self.energy.sum() > 0 else self.energy + 1 / len(self.energy),
            "tokens": torch.tensor(self.tokens),
        }


@dataclass(frozen=True)
class Statistics:
    """A run of the matrices at one site."""

    H: Tensor  # [matrices, columns, columns]
    shares: Tensor  # [matrices, rows]: each row's part of its matrix's gradient energy
    tokens: Tensor  # [matrices]

    @property
    def magnitude(self) -> Tensor:
        """The mean diagonal [matrices], which regularizing divides out."""
        return self.H.diagonal(dim1=-2, dim2=-1).mean(-1)


class Measurements:
    """The statistics of every site, one file each."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def save(self, site: str, matrices: list[dict[str, Tensor]]) -> None:
        tensors = {key: torch.stack([matrix[key] for matrix in matrices]) for key in matrices[0]}
        if not tensors["hessian"].sum(0).isfinite().all():
            raise BitwrightError(f"The activations or gradients at {site} overflow float32. Check that the model runs.")
        save_atomically(tensors, self._path(site))

    def load(self, site: str, part: slice = slice(None)) -> Statistics:
        with safe_open(self._path(site), "pt") as file:
            packed, shares, tokens = (file.get_slice(key)[part].clone() for key in ("hessian", "shares", "tokens"))
        return Statistics(_symmetric(packed), shares, tokens)

    def pooled(self, site: str) -> Tensor:
        """The sum of a stack's Hessians."""
        with safe_open(self._path(site), "pt") as file:
            return _symmetric(file.get_tensor("hessian").sum(0, keepdim=True))[0]

    def _path(self, site: str) -> Path:
        return self.folder / f"{site}.safetensors"


def save_atomically(tensors: dict[str, Tensor], path: Path) -> None:
    partial = path.with_suffix(".partial")
    save_file(tensors, partial)
    partial.replace(path)


@lru_cache(maxsize=4)
def _triangle(size: int) -> Tensor:
    """Where the lower triangle lies in a flattened square."""
    rows, columns = torch.tril_indices(size, size).unbind()
    return rows * size + columns


@lru_cache(maxsize=4)
def _mirror(size: int) -> Tensor:
    """Where each element of a flattened symmetric square lies in its packed lower triangle."""
    index = torch.arange(size, dtype=torch.int32 if size < 2**15 else torch.int64)
    row, column = torch.maximum(index[:, None], index), torch.minimum(index[:, None], index)
    return (row * (row + 1) // 2 + column).flatten()


def _symmetric(packed: Tensor) -> Tensor:
    size = int((2 * packed.shape[1]) ** 0.5)
    return torch.stack([row.index_select(0, _mirror(size)) for row in packed]).view(-1, size, size)
