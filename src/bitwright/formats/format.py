"""What a format declares about itself."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from bitwright.checkpoint.header import DTYPE_BITS
from bitwright.families.inventory import Inventory
from bitwright.families.weight import Weight
from bitwright.formats.scheme import FLOAT, Scheme
from bitwright.rounding.grid import Grid, Rounded


class Format(ABC):
    """A format, applied to one model."""

    name: ClassVar[str]
    bit_widths: tuple[int, ...]
    group_sizes: tuple[int, ...]
    #: The group of `--bits` and `--set` when none is named.
    default_group: int
    #: The safetensors metadata that its loaders expect.
    metadata: ClassVar[dict[str, str]]

    def __init__(self, inventory: Inventory) -> None:
        self.inventory = inventory

    @property
    @abstractmethod
    def scale_dtype(self) -> torch.dtype: ...

    @abstractmethod
    def packed_bytes(self, weight: Weight, scheme: Scheme) -> int:
        """Exactly the bytes of what `pack` returns."""

    @abstractmethod
    def grid(self, scheme: Scheme) -> Grid: ...

    @abstractmethod
    def pack(self, weight: Weight, scheme: Scheme, rounded: Rounded) -> dict[str, Tensor]:
        """The stored tensors of a rounded weight."""

    @abstractmethod
    def keep(self, weight: Weight, values: Tensor) -> dict[str, Tensor]:
        """The stored tensors of a weight that stays in float."""

    @abstractmethod
    def config(self, schemes: Mapping[str, Scheme], architecture: Any) -> dict[str, Any]:
        """The output's config.json, given each weight's scheme and the config as Transformers resolved it."""

    def unit(self, weight: Weight) -> str:
        """Weights with the same unit must share a scheme, because the runtime fuses them."""
        return weight.name

    def schemes(self, weight: Weight) -> list[Scheme]:
        """The quantized schemes that the runtime accepts for a weight."""
        groups = [group for group in self.group_sizes if weight.quantizable and weight.shape[-1] % group == 0]
        return [Scheme(bits, group) for bits in self.bit_widths for group in groups]

    def why_float(self, weight: Weight) -> str:
        """Why a quantizable weight has no scheme."""
        return f"no group size ({', '.join(map(str, self.group_sizes))}) divides its width of {weight.shape[-1]}"

    def nbytes(self, weight: Weight, scheme: Scheme) -> int:
        if scheme == FLOAT:
            return weight.parameters * DTYPE_BITS[weight.dtype] // 8
        return self.packed_bytes(weight, scheme)
