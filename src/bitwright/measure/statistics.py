"""Gradient-weighted Hessians: H = Σ |g|² x xᵀ over tokens, for a matrix with input x and output gradient g.

The weighting follows GuidedQuant (arXiv 2505.07004).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from bitwright.backend.device import Backend
from bitwright.errors import BitwrightError
from bitwright.model.weights.weight import Weight

TILE_ROWS = 2048
#: An expert sees few tokens, and a tenth of them would carry its H. So its weights |g|² are raised to this power.
TEMPERING = 0.75

_NARROW_STRIP = 256  # in bfloat16, each strip's operands are packed anew
_NOISE = 1e-3  # of the median gradient: one far below it, as of a window's first query, is rounding noise


class Accumulator:
    """One matrix's sums. With a `power`, tokens are weighted by that power of |g|², scaled to the same total."""

    def __init__(self, rows: int, columns: int, backend: Backend, *, hessian: bool = True, power: float = 1.0) -> None:
        size, device, self.backend = columns if hessian else 0, backend.device, backend
        self.lower = torch.zeros(size, size, device=device)  # valid on and below the diagonal
        self.energy = torch.zeros(rows, device=device)
        self.tokens = 0
        self._power, self._weight = power, torch.zeros((), device=device)

    def add(self, x: Tensor, g: Tensor, *, overwrite: bool = False) -> Tensor:
        """Add tokens with inputs x [..., columns] and output gradients g [..., rows]. Returns each one's |g|².

        With `overwrite`, both are overwritten, which saves copying them.
        """
        x, g = x.flatten(0, -2), g.flatten(0, -2)
        energy = torch.mul(g, g, out=g if overwrite else None)
        per_token = energy.sum(-1)
        if len(self.lower):
            weights = per_token**self._power
            self.add_vectors(torch.mul(x, weights.sqrt()[:, None], out=x if overwrite else None))
            self._weight += weights.sum()
        self.energy += energy.reshape(-1, len(self.energy)).sum(0)  # a grouped linear has an input for each run of rows
        self.tokens += len(energy)
        return per_token

    def add_lookups(self, ids: Tensor, g: Tensor) -> None:
        """Add the gradients g [..., columns] of a table's rows. A row's error meets them directly, so H is Σ g gᵀ."""
        ids, g = ids.flatten(), g.flatten(0, -2)
        inside = (ids >= 0) & (ids < len(self.energy))
        ids, g = ids[inside], g[inside]
        self.add_vectors(g)
        # On the host, since a GPU adds the terms of one row in any order.
        self.energy.copy_(self.energy.cpu().index_add_(0, ids.cpu(), g.square().sum(-1).cpu()))
        self.tokens += len(g)

    def add_vectors(self, v: Tensor) -> None:
        """Add vᵀ v to H. It is symmetric, so only strips up to the diagonal are computed."""
        precision, strip = self.backend.precision, self.backend.batches.strip
        v, strip = precision.operand(v), strip if precision.exact else max(_NARROW_STRIP, strip)
        for start in range(0, v.shape[1], strip):
            end = start + strip
            precision.add_product(self.lower[start:end, :end], v[:, start:end].T, v[:, :end])

    def finish(self, total_tokens: int) -> dict[str, Tensor]:
        """What is kept. H is scaled so that Σ share · e H eᵀ over the rows predicts the KL per token."""
        energy, triangle = self.energy.cpu(), _triangle(len(self.lower), self.lower.device)
        scale = float(energy.sum()) / float(self._weight) if self._power != 1 and self._weight else 1.0
        return {
            "hessian": self.lower.flatten().index_select(0, triangle).div_(2 * total_tokens / scale),
            "shares": energy / energy.sum() if energy.sum() > 0 else energy + 1 / len(energy),
            "tokens": torch.tensor(self.tokens),
        }


def row_tiles(weight: Weight) -> list[int]:
    """The runs of rows whose errors are weighed together. None where that gains nothing.

    The gate leaves the gradients of an MLP's channels all but uncorrelated, and a table has too many rows.
    """
    if not weight.writer or weight.input_group != weight.module or (weight.stacked and not weight.writes_residual):
        return []
    rows = weight.shape[-2]
    count = -(-rows // TILE_ROWS)
    return [rows * (tile + 1) // count - rows * tile // count for tile in range(count)]


class OutputHessian:
    """G = Σ g gᵀ / |g|² for each of a weight's tiles. Tokens count alike, or a few would decide it."""

    def __init__(self, weight: Weight, backend: Backend) -> None:
        self._sizes = row_tiles(weight)
        self.tiles = [Accumulator(1, size, backend) for size in self._sizes]

    def add(self, g: Tensor) -> None:
        if self.tiles:
            g = g.reshape(-1, sum(self._sizes))
            norms = torch.linalg.vector_norm(g, dim=-1, keepdim=True)
            unit = g / norms.clamp_min(_NOISE * norms.median() + 1e-30)
            for tile, part in zip(self.tiles, unit.split(self._sizes, dim=1), strict=True):
                tile.add_vectors(part)
                tile.tokens += len(part)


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


def stacked(input_group: str, matrices: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The finished sums of a run of matrices, as they are saved."""
    tensors = {key: torch.stack([matrix[key] for matrix in matrices]) for key in matrices[0]}
    if not tensors["hessian"].sum(0).isfinite().all():
        raise BitwrightError(
            f"The activations or gradients at {input_group} overflow float32. Check that the model runs."
        )
    return tensors


@lru_cache(maxsize=4)
def _triangle(size: int, device: torch.device) -> Tensor:
    """Where the lower triangle lies in a flattened square."""
    index = torch.arange(size, dtype=_index_dtype(size), device=device)
    starts = index * size - index * (index + 1) // 2  # a row's place in the square, less its place in the triangle
    places = starts.repeat_interleave(index + 1, output_size=size * (size + 1) // 2)
    return places.add_(torch.arange(len(places), dtype=places.dtype, device=device))


@lru_cache(maxsize=4)
def _mirror(size: int, device: torch.device) -> Tensor:
    """Where each element of a flattened symmetric square lies in its packed lower triangle."""
    index = torch.arange(size, dtype=_index_dtype(size), device=device)
    lower = (index * (index + 1) // 2)[:, None] + index
    return lower.where(index[:, None] >= index, lower.T).flatten()


def _index_dtype(size: int) -> torch.dtype:
    return torch.int32 if size < 2**15 else torch.int64


def symmetric(packed: Tensor) -> Tensor:
    size = int((2 * packed.shape[1]) ** 0.5)
    return torch.stack([row.index_select(0, _mirror(size, packed.device)) for row in packed]).view(-1, size, size)
