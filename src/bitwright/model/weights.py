"""Load an inventory's weights from wherever they are stored."""

from collections.abc import Callable

import torch
from torch import Tensor

from bitwright.model.binding import take_inventory
from bitwright.model.inventory import Inventory
from bitwright.model.skeleton import CPU
from bitwright.model.weight import Weight
from bitwright.store.tensors import TensorSource


class Weights:
    def __init__(self, source: TensorSource, inventory: Inventory | None = None, device: torch.device = CPU) -> None:
        self.source, self.device = source, device
        self.inventory = inventory or take_inventory(source.config, source.tensors)

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        """A weight as its source gives it, or a run of its first axis: experts of a stack, rows of a matrix."""
        return self.gather(weight, part, self.source.load)

    def load_site(self, site: list[Weight], experts: slice) -> Tensor:
        """Weights that share an input, one above the other: float32 [matrices, rows, columns] on the device."""
        parts = [self.load(weight, experts) if weight.stacked else self.load(weight)[None] for weight in site]
        return (torch.cat(parts, dim=1) if len(parts) > 1 else parts[0].contiguous()).to(self.device).float()

    def gather(self, weight: Weight, part: slice, read: Callable[[str, slice], Tensor]) -> Tensor:
        """Arrange what `read` gives for the weight's stored tensors as the weight's own rows are arranged."""
        if not weight.stacked:
            return read(weight.sources[0], part)
        if len(self.source.tensors[weight.sources[0]].shape) == 2:
            stack = torch.stack([read(name, slice(None)) for name in weight.sources[part]])
        else:
            stack = read(weight.sources[0], part)
        stack = stack.mT if weight.transposed else stack
        return stack[:, weight.first_row :: weight.row_step][:, : weight.shape[1]]
