"""NVFP4 and MXFP8: small floats with a scale for each 16 or 32 of them. MXFP4 is in `scalar.py`."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitwright.codecs.codec import Tensors
from bitwright.codecs.floats import (
    E2M1,
    E4M3,
    E4M3_ASCENDING,
    E4M3_EPSILON,
    E4M3_LEAST,
    E4M3_MAX,
    encode_e2m1,
    encode_e4m3,
    encode_e8m0,
    nearest_e4m3,
)
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scalar import Mxfp4, Scalar
from bitwright.solver.gptq import gptq
from bitwright.solver.grid import QuantizedTensor, ScaleFormat
from bitwright.solver.hessian import BlockLDL

#: The global scale takes the largest weight to at most this, so that even that weight may sit on level 3.
_LARGEST_SCALED_WEIGHT = 3 * E4M3_MAX
#: Trial scales lie this factor apart. It is less than any step between two E4M3 values, so that none is missed.
_TRIAL_RATIO = 1.06


@dataclass(frozen=True)
class Nvfp4(Scalar):
    """Weights ŵ = level · scale / g, with levels in E2M1, scales in E4M3, and a global scale g for the matrix.

    `QuantizedTensor.scales` holds scale / g, and `outer` holds g. We choose a power of two for g, so that every ŵ is
    exact in bfloat16.
    """

    bits: int = 4
    group: int = 16
    dtype: torch.dtype = torch.float8_e4m3fn
    levels: tuple[float, ...] = E2M1
    zero_point: int = 0
    signed: bool = False
    size: int = len(E2M1)
    #: Whether each matrix stores a g. Otherwise g is 1.
    has_global_scale: bool = True

    def nbytes(self, shape: tuple[int, ...]) -> int:
        global_scales = math.prod(shape[:-2]) if self.has_global_scale else 0
        return super().nbytes(shape) + global_scales * torch.float32.itemsize

    def outer_scales(self, W: Tensor) -> Tensor:
        g = torch.ones(len(W), device=W.device)
        if self.has_global_scale:
            largest = torch.maximum(W.amax((1, 2)), -W.amin((1, 2))).float()
            g = (_LARGEST_SCALED_WEIGHT / largest).log2().floor().clamp(-40, 40).exp2()
        return g[:, None, None].expand(-1, W.shape[1], 1)

    def search(
        self, W: Tensor, outer: Tensor, ldl: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        g = outer.where(outer > 0, 1.0)
        quantized, loss = gptq(W * g, ldl, self, descents, trials)
        return replace(quantized, scales=quantized.scales / g, outer=g), loss / g[..., 0].square()

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        g = _global_scale(quantized)
        parts = {
            "codes": pack_bits(encode_e2m1(quantized.codes), self.bits),
            "scales": (quantized.scales * g).to(self.dtype),
        }
        if self.has_global_scale:
            parts["global_scale"] = g[..., 0, :].clone()
        return parts

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        return None if self.has_global_scale else super().recover(W)

    def holds(self, quantized: QuantizedTensor) -> bool:
        g = _global_scale(quantized)
        stored = nearest_e4m3(quantized.scales * g).abs() / g
        if not (self.has_layout_of(quantized, E2M1) and stored.equal(quantized.scales)):
            return False
        return self.has_global_scale or bool((g == 1).all())

    def scale_format(self) -> ScaleFormat:
        return ScaleFormat(epsilon=E4M3_EPSILON, least=E4M3_LEAST, lowest=E4M3_LEAST, highest=E4M3_MAX)

    def starts(self) -> Tensor:
        """Start from the one grid that puts a group's extreme on the highest level."""
        return torch.tensor([[E2M1[-1], 0]])

    def trials(self, count: int) -> Tensor:
        """Try every stored scale that puts a group's extreme between 3 and 8.5, or 12 if `count` is above 16."""
        lowest_power = -12 if count > 16 else -6
        powers = torch.tensor(sorted(range(lowest_power, 13), key=abs))
        return torch.stack([_TRIAL_RATIO**powers, torch.zeros(len(powers))], 1)

    def nearest_scales(self, values: Tensor) -> Tensor:
        return nearest_e4m3(values)


@dataclass(frozen=True)
class Mxfp8(Mxfp4):
    """Eight-bit floats (E4M3), with scales that are powers of two. Once searched, a code is the float's byte."""

    bits: int = 8
    levels: tuple[float, ...] = E4M3_ASCENDING
    size: int = len(E4M3_ASCENDING)

    def search(
        self, W: Tensor, outer: Tensor, ldl: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        quantized, loss = gptq(W, ldl, self, descents, trials)
        return replace(quantized, codes=encode_e4m3(quantized.codes), levels=E4M3), loss

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        return {"codes": quantized.codes.view(torch.float8_e4m3fn), "scales": encode_e8m0(quantized.scales)}

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        return None

    def holds(self, quantized: QuantizedTensor) -> bool:
        return self.has_layout_of(quantized, E4M3) and self.nearest_scales(quantized.scales).equal(quantized.scales)

    def starts(self) -> Tensor:
        """Start from the one grid that puts a group's extreme on the highest level."""
        return torch.tensor([[E4M3_MAX, 0]])

    def trials(self, count: int) -> Tensor:
        """Try the power of two that the search finds, which may clip the extreme, and the next one up."""
        return torch.tensor([[1.0, 0], [2, 0]])


def _global_scale(quantized: QuantizedTensor) -> Tensor:
    return torch.ones_like(quantized.scales[..., :1]) if quantized.outer is None else quantized.outer
