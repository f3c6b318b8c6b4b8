"""Load an inventory's weights from wherever they are stored."""

import copy
from collections.abc import Callable, Iterable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from bitwright.backend.device import CPU, Backend
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.store.tensors import StoredSource, TensorSource


class Weights:
    def __init__(
        self, source: TensorSource, inventory: Inventory | None = None, backend: Backend | None = None
    ) -> None:
        self.source, self.backend = source, backend or Backend()
        self.inventory = inventory or take_inventory(source.config, source.tensors)
        self._stored = source if isinstance(source, StoredSource) else None

    @property
    def device(self) -> torch.device:
        return self.backend.device

    def at(self, dtype: torch.dtype) -> Self:
        """The same weights, to be multiplied in another precision."""
        other = copy.copy(self)
        other.backend = self.backend.at(dtype)
        return other

    def changes(self, weight: Weight) -> bool:
        """Whether `load` gives other values than the source has."""
        return False

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        """A weight as its source gives it, or a run of its first axis: experts of a stack, rows of a matrix."""
        return self.gather(weight, part, self.source.load)

    def upload(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        """The same on the device. The stored bytes travel, and are decoded and arranged there."""
        if not self._stored or self.device == CPU or self.changes(weight):
            return self.load(weight, part).to(self.device)
        return self.gather(weight, part, partial(self._stored.upload, self.device))

    def prefetch(self, weights: Iterable[Weight]) -> None:
        """Begin to read weights that will be needed next."""
        if self._stored:
            self._stored.prefetch([name for weight in weights for name in weight.sources], idle=self.device != CPU)

    def load_input_group(self, input_group: list[Weight], experts: slice) -> Tensor:
        """Stacks that share an input, one above the other: operands [matrices, rows, columns] on the device."""
        parts = [self.upload(weight, experts) for weight in input_group]
        return self.backend.precision.operand(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0].contiguous())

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
