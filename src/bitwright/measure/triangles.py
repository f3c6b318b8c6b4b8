"""Store a symmetric matrix as its lower triangle, row after row."""

from functools import lru_cache

import torch
from torch import Tensor


def pack_triangle(square: Tensor) -> Tensor:
    """Return the lower triangle of a matrix [n, n] as a new vector [n (n + 1) / 2]."""
    return square.flatten().index_select(0, _places_in_square(len(square), square.device))


def unpack_triangles(packed: Tensor) -> Tensor:
    """Return the symmetric matrices [matrices, n, n] whose lower triangles are the rows of `packed`."""
    size = int((2 * packed.shape[1]) ** 0.5)
    places = _places_in_triangle(size, packed.device)
    return torch.stack([triangle.index_select(0, places) for triangle in packed]).view(-1, size, size)


@lru_cache(maxsize=4)
def _places_in_square(size: int, device: torch.device) -> Tensor:
    """Return where each element of the packed triangle lies in the flattened square."""
    index = torch.arange(size, dtype=_index_dtype(size), device=device)
    # This is each row's place in the square, less its place in the triangle.
    offsets = index * size - index * (index + 1) // 2
    places = offsets.repeat_interleave(index + 1, output_size=size * (size + 1) // 2)
    return places.add_(torch.arange(len(places), dtype=places.dtype, device=device))


@lru_cache(maxsize=4)
def _places_in_triangle(size: int, device: torch.device) -> Tensor:
    """Return where each element of the flattened symmetric square lies in the packed triangle."""
    index = torch.arange(size, dtype=_index_dtype(size), device=device)
    lower = (index * (index + 1) // 2)[:, None] + index
    return lower.where(index[:, None] >= index, lower.T).flatten()


def _index_dtype(size: int) -> torch.dtype:
    return torch.int32 if size < 2**15 else torch.int64
