"""Small floats with a scale for each 16 or 32 of them: NVFP4 and MXFP8."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitwright.codecs.codec import Tensors
from bitwright.codecs.floats import E2M1, E4M3, E4M3_ASCENDING, E4M3_MAX, e4m3_bytes, encode_e2m1, nearest_e4m3
from bitwright.codecs.packing import pack_bits
from bitwright.codecs.scalar import Mxfp4, Scalar
from bitwright.solver.grid import QuantizedTensor, Storage
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.solver import solve

_LEAST_SCALE = 2.0**-9
_HEADROOM = 3 * E4M3_MAX  # so that even the largest weight may sit on level 3
_STRETCH = 1.06  # less than any step between two stored scales


@dataclass(frozen=True)
class Nvfp4(Scalar):
    """w = level · scale / g, with scales in E4M3. `Rounded.scales` are scale / g, and `outer` is g.

    The search takes a power of two for g, so that every value is exact in bfloat16.
    """

    bits: int = 4
    group: int = 16
    dtype: torch.dtype = torch.float8_e4m3fn
    levels: tuple[float, ...] = E2M1
    zero_point: int = 0
    signed: bool = False
    size: int = len(E2M1)
    #: Whether each matrix stores a g. Otherwise it is 1.
    has_global_scale: bool = True

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return super().nbytes(shape) + 4 * math.prod(shape[:-2]) * self.has_global_scale

    def outer_scales(self, W: Tensor) -> Tensor:
        g = torch.ones(len(W), device=W.device)
        if self.has_global_scale:
            largest = torch.maximum(W.amax((1, 2)), -W.amin((1, 2))).float()
            g = (_HEADROOM / largest).log2().floor().clamp(-40, 40).exp2()
        return g[:, None, None].expand(-1, W.shape[1], 1)

    def search(
        self, W: Tensor, outer: Tensor, metric: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        g = outer.where(outer > 0, 1.0)
        rounded, loss = solve(W * g, metric, self, descents, trials)
        return replace(rounded, scales=rounded.scales / g, outer=g), loss / g[..., 0].square()

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        g = _global_scale(rounded)
        parts = {
            "codes": pack_bits(encode_e2m1(rounded.codes), self.bits),
            "scales": (rounded.scales * g).to(self.dtype),
        }
        return parts | ({"global_scale": g[..., 0, :].clone()} if self.has_global_scale else {})

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        return None if self.has_global_scale else super().recover(W)

    def holds(self, rounded: QuantizedTensor) -> bool:
        g, scales = _global_scale(rounded), rounded.scales
        same_grid = rounded.levels == E2M1 and rounded.codes.shape[-1] == self.group * scales.shape[-1]
        stored = nearest_e4m3(scales * g).abs() / g
        return same_grid and stored.equal(scales) and (self.has_global_scale or bool((g == 1).all()))

    def storage(self) -> Storage:
        return Storage(2.0**-3, _LEAST_SCALE, _LEAST_SCALE, E4M3_MAX)

    def starts(self) -> Tensor:
        return torch.tensor([[E2M1[-1], 0]])

    def trials(self, count: int) -> Tensor:
        """Every stored scale that puts a group's extreme between 3 and 8.5, or with many trials, 12."""
        powers = torch.tensor(sorted(range(-12 if count > 16 else -6, 13), key=abs))
        return torch.stack([_STRETCH**powers, torch.zeros(len(powers))], 1)

    def store(self, values: Tensor) -> Tensor:
        return nearest_e4m3(values)


@dataclass(frozen=True)
class Mxfp8(Mxfp4):
    """Eight-bit floats, with scales that are powers of two. A code is the float's byte."""

    bits: int = 8
    levels: tuple[float, ...] = E4M3_ASCENDING
    size: int = len(E4M3_ASCENDING)

    def search(
        self, W: Tensor, outer: Tensor, metric: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        rounded, loss = solve(W, metric, self, descents, trials)
        return replace(rounded, codes=e4m3_bytes(rounded.codes), levels=E4M3), loss

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        return {"codes": rounded.codes.view(torch.float8_e4m3fn), "scales": self.exponents(rounded)}

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        return None

    def holds(self, rounded: QuantizedTensor) -> bool:
        same_grid = rounded.levels == E4M3 and rounded.codes.shape[-1] == self.group * rounded.scales.shape[-1]
        return same_grid and self.store(rounded.scales).equal(rounded.scales)

    def starts(self) -> Tensor:
        return torch.tensor([[E4M3_MAX, 0]])

    def trials(self, count: int) -> Tensor:
        return torch.tensor([[1.0, 0], [2, 0]])


def _global_scale(rounded: QuantizedTensor) -> Tensor:
    return torch.ones_like(rounded.scales[..., :1]) if rounded.outer is None else rounded.outer
