"""How a runtime rounds a linear's inputs, or the keys and values in its cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from bitwright.codecs.floats import E4M3_MAX, binade, nearest_e2m1, nearest_e4m3
from bitwright.codecs.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NVFP4

_TINY = 1e-30
#: Per type: the level that a scale takes the extreme to, and its rounding.
_TYPES: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    "e2m1": (6.0, nearest_e2m1),
    "e4m3": (E4M3_MAX, nearest_e4m3),
    "int8": (127.0, lambda x: x.round().clamp_(-128, 127)),
}


@dataclass(frozen=True)
class Activations:
    """Calling it gives the values that the runtime multiplies."""

    values: Literal["e2m1", "e4m3", "int8"]
    #: How a scale follows from the extreme under it: as a float, as a power of two, or as an E4M3 over `scale`.
    #: A static one is `scale` itself.
    scales: Literal["float", "mx", "nvfp4", "static"] = "float"
    #: The channels under one scale. Zero for all of a token's.
    group: int = 0
    #: What a checkpoint stores, where `is_calibrated`.
    scale: Tensor | None = field(default=None, compare=False)

    @property
    def is_calibrated(self) -> bool:
        return self.scales in ("nvfp4", "static")

    def scale_for(self, largest: Tensor) -> Tensor:
        """The stored scale under which no larger magnitude is held."""
        top, largest = _TYPES[self.values][0], largest.clamp_min(_TINY)
        return E4M3_MAX * top / largest if self.scales == "nvfp4" else largest / top

    def __call__(self, x: Tensor) -> Tensor:
        top, nearest = _TYPES[self.values]
        stored = x.new_ones(()) if self.scale is None else self.scale.to(x)
        if self.scales == "static":
            return nearest(x / stored).mul_(stored)
        width = x.shape[-1]
        padded = torch.nn.functional.pad(x, (0, -width % self.group)) if width % (self.group or width) else x
        groups = padded.unflatten(-1, (-1, self.group or width))
        largest = groups.abs().amax(-1, keepdim=True)
        if self.scales == "mx":
            scales = binade(largest * (8 / 7)) / binade(x.new_tensor(top))
        elif self.scales == "nvfp4":
            scales = nearest_e4m3(largest / top * stored) / stored
        else:
            scales = largest / top
        return nearest(groups / scales.clamp_min(_TINY)).mul_(scales).flatten(-2)[..., :width]


#: The rounding that goes with each scheme of weights, unless a format leaves activations alone.
INPUTS = {
    FP8: Activations("e4m3"),
    FP8_BLOCK: Activations("e4m3", group=128),
    INT8: Activations("int8"),
    NVFP4: Activations("e2m1", "nvfp4", 16),
    MXFP4: Activations("e2m1", "mx", 32),
    MXFP8: Activations("e4m3", "mx", 32),
}
FP8_CACHE = Activations("e4m3", "static")
