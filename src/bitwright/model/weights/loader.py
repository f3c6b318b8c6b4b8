"""Load a model's weights from their source, through a list of transforms.

A transform changes the values of some weights as they are read. No transformed model is ever stored.

| Transform | Where | What it does |
|---|---|---|
| `ResidualRotation` | model/weights/rotation.py | Folds a rotation of the residual stream into the weights |
| `ChannelSmoothing` | model/weights/smoothing.py | Moves channel scales from the activations into the weights |
| `RoundToNearest` | evaluate/plain.py | Gives the baseline that an output is compared with |
| `TypesByPosition` | formats/gguf/readout.py | Gives a cross-encoder as llama.cpp can run it |
| `PartlyRounded` | round/sequential.py | Gives the model as it has been rounded so far |
| `RoundedWeights` | round/kept.py | Gives the rounded model that distillation trains |

To add one that a whole job works on, subclass `Transform` and append it in `_job_transforms` in pipeline/source.py.

A LoRA adapter is merged before all of these, by the source (formats/read/merging.py). It can untie the embedding from
the head, so it decides which weights there are, and a transform can only change their values.
"""

import copy
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Protocol, Self, TypeVar

import torch
from torch import Tensor

from bitwright.backend.device import CPU, Backend
from bitwright.model.weights.binding import take_inventory
from bitwright.model.weights.inventory import Inventory
from bitwright.model.weights.weight import Weight
from bitwright.store.tensors import StoredSource, TensorSource


class Transform(Protocol):
    """A change to the values of some weights, which keeps their names and shapes.

    A transform that rounding reads through must pickle, because it is sent to the workers of a cluster.
    """

    #: Stands for a job's transform in the keys of saved work, so it must include any setting that changes values.
    name: str

    def changes(self, weight: Weight) -> bool:
        """Return whether the transform applies to this weight. The other methods are called only if it does."""

    def apply(self, weight: Weight, part: slice, before: "Weights") -> Tensor:
        """Return a slice of the weight's first axis, transformed, on the CPU.

        `before` loads any weight as the earlier transforms leave it, so most transforms begin with
        `before.load(weight, part)`. One that mixes rows must load them all, and slice its result.
        """

    def apply_on_device(self, weight: Weight, part: slice, before: "Weights") -> Tensor:
        """Return the same values on `before.device`. Override this to do the work there."""
        return self.apply(weight, part, before).to(before.device)


_Kind = TypeVar("_Kind", bound=Transform)


class Weights:
    """A source's tensors, arranged as the inventory's weights and passed through `transforms` in order."""

    def __init__(
        self,
        source: TensorSource,
        inventory: Inventory | None = None,
        backend: Backend | None = None,
        transforms: Sequence[Transform] = (),
    ) -> None:
        self.source = source
        self.backend = backend or Backend()
        self.inventory = inventory or take_inventory(source.config, source.tensors)
        self.transforms = tuple(transforms)
        self._stored = source if isinstance(source, StoredSource) else None

    @property
    def device(self) -> torch.device:
        """The device that `upload` puts weights on."""
        return self.backend.device

    def at(self, dtype: torch.dtype, *, integers: bool = False) -> Self:
        """Return the same weights, to be multiplied in another precision."""
        other = copy.copy(self)
        other.backend = self.backend.at(dtype, integers=integers)
        return other

    def then(self, transform: Transform) -> Self:
        """Return these weights with one more transform, which is applied last."""
        return self._with_transforms((*self.transforms, transform))

    def untransformed(self) -> Self:
        """Return the weights as the source gives them."""
        return self._with_transforms(())

    def find(self, kind: type[_Kind]) -> _Kind | None:
        """Return the first transform of this class, if there is one."""
        return next((transform for transform in self.transforms if isinstance(transform, kind)), None)

    def changes(self, weight: Weight) -> bool:
        """Return whether any transform applies to this weight."""
        return any(transform.changes(weight) for transform in self.transforms)

    def load(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        """Return a weight on the CPU, or a slice of its first axis: experts of a stack, or rows of a matrix."""
        if change := self._last_change(weight):
            transform, before = change
            return transform.apply(weight, part, before)
        return self.gather(weight, part, self.source.load)

    def upload(self, weight: Weight, part: slice = slice(None)) -> Tensor:
        """Return what `load` does, on the device. Where it can, it sends the stored bytes and decodes them there."""
        if not self._stored or self.device == CPU:
            return self.load(weight, part).to(self.device)
        if change := self._last_change(weight):
            transform, before = change
            return transform.apply_on_device(weight, part, before)
        return self.gather(weight, part, partial(self._stored.upload, self.device))

    def prefetch(self, weights: Iterable[Weight]) -> None:
        """Begin to read weights that will be needed next."""
        if self._stored:
            names = [name for weight in weights for name in weight.sources]
            self._stored.prefetch(names, idle=self.device != CPU)

    def load_input_group(self, input_group: list[Weight], experts: slice) -> Tensor:
        """Return stacks that share an input, one above the other, on the device: [experts, rows, columns]."""
        parts = [self.upload(weight, experts) for weight in input_group]
        return self.backend.precision.operand(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0].contiguous())

    def gather(self, weight: Weight, part: slice, read: Callable[[str, slice], Tensor]) -> Tensor:
        """Assemble a slice of a weight from what `read` gives for slices of its stored tensors.

        A stack's experts may be stored one by one, transposed, or with gate and up in one tensor.
        """
        if not weight.stacked:
            return read(weight.sources[0], part)
        stored_singly = len(self.source.tensors[weight.sources[0]].shape) == 2
        if stored_singly:
            stack = torch.stack([read(name, slice(None)) for name in weight.sources[part]])
        else:
            stack = read(weight.sources[0], part)
        if weight.transposed:
            stack = stack.mT
        return stack[:, weight.first_row :: weight.row_step][:, : weight.shape[1]]

    def _last_change(self, weight: Weight) -> tuple[Transform, Self] | None:
        """Return the last transform that applies to a weight, and the weights that come before that transform."""
        for index in reversed(range(len(self.transforms))):
            if self.transforms[index].changes(weight):
                return self.transforms[index], self._with_transforms(self.transforms[:index])
        return None

    def _with_transforms(self, transforms: tuple[Transform, ...]) -> Self:
        other = copy.copy(self)
        other.transforms = transforms
        return other
