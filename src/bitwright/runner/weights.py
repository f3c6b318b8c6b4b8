"""Load an inventory's weights from wherever they are stored."""

import torch
from torch import Tensor

from bitwright.checkpoint.tensors import TensorSource
from bitwright.families.inventory import Inventory, take_inventory
from bitwright.families.weight import Weight


class Weights:
    def __init__(self, source: TensorSource, inventory: Inventory | None = None) -> None:
        self.source = source
        self.inventory = inventory or take_inventory(source.config, source.tensors)

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        """A weight in its stored dtype, or a run of its first axis: experts of a stack, rows of a matrix."""
        if not weight.stacked:
            return self.source.load(weight.sources[0], part)
        if len(self.source.tensors[weight.sources[0]].shape) == 2:
            stack = torch.stack([self.source.load(name) for name in weight.sources[part]])
        else:
            stack = self.source.load(weight.sources[0], part)
        stack = stack.mT if weight.transposed else stack
        return stack[:, weight.first_row : weight.first_row + weight.shape[1]]

    def load_site(self, site: list[Weight], experts: slice) -> Tensor:
        """Weights that share an input, one above the other: float32 [matrices, rows, columns]."""
        parts = [self.load(weight, experts) if weight.stacked else self.load(weight)[None] for weight in site]
        return torch.cat(parts, dim=1).float()
