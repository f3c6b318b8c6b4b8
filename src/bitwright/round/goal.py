"""What a block of the rounded model aims at."""

from dataclasses import dataclass

import torch
from torch import Tensor

_LEAST = 0.5  # of the median size of a hidden state


@dataclass(frozen=True)
class Goal:
    #: For each chunk [windows, length, hidden]: the source's output of the block.
    hidden: list[Tensor]
    #: [windows, length, 1]: what each token's inputs and errors are multiplied by.
    weights: Tensor

    @classmethod
    def of(cls, hidden: list[Tensor]) -> "Goal":
        """Later blocks normalize a hidden state, so its error counts relative to its size."""
        sizes = torch.cat([torch.linalg.vector_norm(own, dim=-1, keepdim=True) for own in hidden])
        typical = sizes.median().clamp_min(1e-30)
        return cls(hidden, (sizes / typical).clamp_min(_LEAST).reciprocal())
