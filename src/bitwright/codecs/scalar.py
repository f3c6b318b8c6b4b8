"""Scalar types, which give each weight a code: affine and symmetric integers, ternary weights and MXFP4."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors, Tuning
from bitwright.codecs.floats import E2M1, encode_e2m1, encode_e8m0
from bitwright.codecs.packing import pack_bits, pack_trits
from bitwright.codecs.recovery import recover
from bitwright.codecs.scheme import TERNARY_BYTES, TERNARY_GROUP
from bitwright.recipe import current_recipe
from bitwright.solver.gptq import gptq
from bitwright.solver.grid import Grid, QuantizedTensor, ScaleFormat
from bitwright.solver.hessian import BlockLDL

_LEAST_MX_SCALE = 2.0**-126
_LARGEST_MX_SCALE = 2.0**126


class Scalar(Grid, Codec):
    """Affine integers or, with a zero point, symmetric ones. Subclasses change the levels, the scales or the bytes."""

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.group * self.group_bytes

    @property
    def group_bytes(self) -> int:
        """The size of one group's codes, scale and bias."""
        floats = 2 if self.zero_point is None else 1
        return self.group * self.bits // 8 + self.dtype.itemsize * floats

    def search(
        self, W: Tensor, outer: Tensor, ldl: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        return gptq(W, ldl, self, descents, trials)

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        parts = {"codes": pack_bits(quantized.codes, self.bits), "scales": quantized.scales.to(self.dtype)}
        if self.zero_point is None:
            parts["biases"] = quantized.biases.to(self.dtype)
        return parts

    @property
    def tuning(self) -> Tuning | None:
        if self.bits > current_recipe().max_tuned_bits or self.dtype.itemsize == 1:
            return None
        return Tuning(self.group, offsets=self.zero_point is None)

    def tuned(self, quantized: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        scales = self.nearest_scales(quantized.scales * gains)
        if self.zero_point is not None:
            return replace(quantized, scales=scales, biases=-self.zero_point * scales)
        # The bias is set from the middle of the grid, where the rounding of the scale then does the least harm.
        middle = quantized.biases + self.maxq / 2 * quantized.scales
        middle = middle * gains + (0 if offsets is None else offsets)
        return replace(quantized, scales=scales, biases=self.nearest_scales(middle - self.maxq / 2 * scales))

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        if self.float_grid:  # Super-block scales are not recovered.
            return None
        return recover(W, self)

    def holds(self, quantized: QuantizedTensor) -> bool:
        if self.float_grid or not self.has_layout_of(quantized, self.levels):
            return False
        scales = self.nearest_scales(quantized.scales.clamp_min(self.scale_format().lowest))
        biases = self.nearest_scales(quantized.biases) if self.zero_point is None else -self.zero_point * scales
        if not (scales.equal(quantized.scales) and biases.equal(quantized.biases)):
            return False
        return int(quantized.codes.max()) <= self.maxq

    def has_layout_of(self, quantized: QuantizedTensor, levels: tuple[float, ...] | None) -> bool:
        """Return whether a quantized tensor has this type's size of group, and these levels."""
        same_group = quantized.codes.shape[-1] == self.group * quantized.scales.shape[-1]
        return same_group and quantized.levels == levels


@dataclass(frozen=True)
class Ternary(Scalar):
    """Weights of −scale, 0 or scale, packed five to a byte."""

    zero_point: int = 1
    signed: bool = False
    size: int = 3

    @property
    def group_bytes(self) -> int:
        return TERNARY_BYTES + self.dtype.itemsize

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        return {"codes": pack_trits(quantized.codes), "scales": quantized.scales.to(self.dtype)}


@dataclass(frozen=True)
class Mxfp4(Scalar):
    """Four-bit floats (E2M1), with scales that are powers of two (E8M0)."""

    bits: int = 4
    group: int = 32
    dtype: torch.dtype = torch.uint8
    levels: tuple[float, ...] = E2M1
    zero_point: int = 0
    signed: bool = False
    size: int = len(E2M1)

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        return {"codes": pack_bits(encode_e2m1(quantized.codes), self.bits), "scales": encode_e8m0(quantized.scales)}

    def scale_format(self) -> ScaleFormat:
        return ScaleFormat(epsilon=1, least=_LEAST_MX_SCALE, lowest=_LEAST_MX_SCALE, highest=_LARGEST_MX_SCALE)

    def trials(self, count: int) -> Tensor:
        """Try the scale that the search finds, and the powers of two on either side."""
        return torch.tensor([[1, 0], [0.5, 0], [2, 0]])

    def nearest_scales(self, values: Tensor) -> Tensor:
        return values.clamp(_LEAST_MX_SCALE, _LARGEST_MX_SCALE).log2().round().exp2()


def as_ternary(W: Tensor) -> QuantizedTensor | None:
    """Return W as codes 0, 1 and 2 with bias = −scale, if each of its groups holds only −scale, 0 and scale."""
    groups = W.float().unflatten(-1, (-1, TERNARY_GROUP))
    scales = groups.abs().amax(-1)
    if not (groups.sign() * scales[..., None]).equal(groups):
        return None
    return QuantizedTensor((W.sign() + 1).to(torch.uint8), scales, -scales)
