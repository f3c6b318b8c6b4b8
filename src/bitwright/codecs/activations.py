"""Imitate how a runtime rounds a linear's inputs, or the keys and values in its cache."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from bitwright.codecs.floats import E4M3_MAX, binade, nearest_e2m1, nearest_e4m3
from bitwright.codecs.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NVFP4

_TINY = 1e-30
#: The highest level of each type, and the function that rounds to its levels.
_TYPES: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    "e2m1": (6.0, nearest_e2m1),
    "e4m3": (E4M3_MAX, nearest_e4m3),
    "int8": (127.0, lambda x: x.round().clamp_(-128, 127)),
}


@dataclass(frozen=True)
class Activations:
    """One way of rounding activations. Calling it on x [..., channels] gives the values that the runtime multiplies."""

    values: Literal["e2m1", "e4m3", "int8"]
    #: How the scale of a group is found. "float" takes the group's largest magnitude to the highest level, "mx" is a
    #: power of two, and "nvfp4" is an E4M3 value divided by `scale`. "static" is `scale` itself, for all tokens.
    scales: Literal["float", "mx", "nvfp4", "static"] = "float"
    #: This many channels share a scale. Zero stands for all channels of a token.
    group: int = 0
    #: The scale that a checkpoint stores, where `is_calibrated`.
    scale: Tensor | None = field(default=None, compare=False)

    @property
    def is_calibrated(self) -> bool:
        """Whether the runtime needs a stored `scale`, which calibration must find."""
        return self.scales in ("nvfp4", "static")

    def scale_for(self, largest: Tensor) -> Tensor:
        """Return the stored scale under which this magnitude is the largest that is not clipped."""
        highest_level, _ = _TYPES[self.values]
        largest = largest.clamp_min(_TINY)
        if self.scales == "nvfp4":
            return E4M3_MAX * highest_level / largest
        return largest / highest_level

    def __call__(self, x: Tensor) -> Tensor:
        highest_level, nearest = _TYPES[self.values]
        stored = x.new_ones(()) if self.scale is None else self.scale.to(x)
        if self.scales == "static":
            return nearest(x / stored).mul_(stored)

        channels = x.shape[-1]
        group = self.group or channels
        padding = -channels % group
        padded = torch.nn.functional.pad(x, (0, padding)) if padding else x
        groups = padded.unflatten(-1, (-1, group))
        largest = groups.abs().amax(-1, keepdim=True)
        if self.scales == "mx":
            # The factor 8/7 takes an extreme whose mantissa is 1.75 or more to the next power of two.
            scales = binade(largest * (8 / 7)) / binade(x.new_tensor(highest_level))
        elif self.scales == "nvfp4":
            scales = nearest_e4m3(largest / highest_level * stored) / stored
        else:
            scales = largest / highest_level
        rounded = nearest(groups / scales.clamp_min(_TINY)).mul_(scales)
        return rounded.flatten(-2)[..., :channels]


#: Each scheme of weights has its inputs rounded in this way, unless a format leaves activations alone.
INPUTS = {
    FP8: Activations("e4m3"),
    FP8_BLOCK: Activations("e4m3", group=128),
    INT8: Activations("int8"),
    NVFP4: Activations("e2m1", "nvfp4", 16),
    MXFP4: Activations("e2m1", "mx", 32),
    MXFP8: Activations("e4m3", "mx", 32),
}
#: Keys and values are rounded in this way in an FP8 cache.
FP8_CACHE = Activations("e4m3", "static")
