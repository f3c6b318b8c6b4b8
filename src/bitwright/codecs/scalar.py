"""Types that give each weight a code of its own, which the solver's kernel searches."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bitwright.codecs.codec import Codec, Tensors, Tuning
from bitwright.codecs.floats import E2M1, encode_e2m1
from bitwright.codecs.packing import pack_bits, pack_trits
from bitwright.codecs.recovery import recover
from bitwright.codecs.scheme import TERNARY_BYTES, TERNARY_GROUP
from bitwright.solver.grid import Grid, QuantizedTensor, Storage
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.solver import solve

_MOST_TUNED_BITS = 6


class Scalar(Grid, Codec):
    """Affine integers or, with an anchor, symmetric ones. Other types differ in their levels and their bytes."""

    def nbytes(self, shape: tuple[int, ...]) -> int:
        return math.prod(shape) // self.group * self.group_bytes

    @property
    def group_bytes(self) -> int:
        return self.group * self.bits // 8 + self.dtype.itemsize * (2 if self.zero_point is None else 1)

    def search(
        self, W: Tensor, outer: Tensor, metric: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        return solve(W, metric, self, descents, trials)

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        parts = {"codes": pack_bits(rounded.codes, self.bits), "scales": rounded.scales.to(self.dtype)}
        return parts | ({"biases": rounded.biases.to(self.dtype)} if self.zero_point is None else {})

    @property
    def tuning(self) -> Tuning | None:
        gains = self.bits <= _MOST_TUNED_BITS and self.dtype.itemsize > 1
        return Tuning(self.group, self.zero_point is None) if gains else None

    def tuned(self, rounded: QuantizedTensor, gains: Tensor, offsets: Tensor | None = None) -> QuantizedTensor:
        scales = self.store(rounded.scales * gains)
        if self.zero_point is not None:
            return replace(rounded, scales=scales, biases=-self.zero_point * scales)
        middle = (rounded.biases + self.top / 2 * rounded.scales) * gains + (0 if offsets is None else offsets)
        return replace(rounded, scales=scales, biases=self.store(middle - self.top / 2 * scales))

    def recover(self, W: Tensor) -> QuantizedTensor | None:
        return None if self.unnested else recover(W, self)

    def holds(self, rounded: QuantizedTensor) -> bool:
        scales, codes = self.store(rounded.scales.clamp_min(self.storage().lowest)), rounded.codes
        biases = self.store(rounded.biases) if self.zero_point is None else -self.zero_point * scales
        same_grid = codes.shape[-1] == self.group * scales.shape[-1] and rounded.levels == self.levels
        same_lines = scales.equal(rounded.scales) and biases.equal(rounded.biases)
        return same_grid and same_lines and int(codes.max()) <= self.top and not self.unnested


@dataclass(frozen=True)
class Ternary(Scalar):
    zero_point: int = 1
    signed: bool = False
    size: int = 3

    @property
    def group_bytes(self) -> int:
        return TERNARY_BYTES + self.dtype.itemsize

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        return {"codes": pack_trits(rounded.codes), "scales": rounded.scales.to(self.dtype)}


@dataclass(frozen=True)
class Mxfp4(Scalar):
    """Four-bit floats, with scales that are powers of two."""

    bits: int = 4
    group: int = 32
    dtype: torch.dtype = torch.uint8
    levels: tuple[float, ...] = E2M1
    zero_point: int = 0
    signed: bool = False
    size: int = len(E2M1)

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        return {"codes": pack_bits(encode_e2m1(rounded.codes), self.bits), "scales": self.exponents(rounded)}

    def exponents(self, rounded: QuantizedTensor) -> Tensor:
        return (rounded.scales.log2().round() + 127).to(torch.uint8)

    def storage(self) -> Storage:
        return Storage(1, 2.0**-126, 2.0**-126, 2.0**126)

    def trials(self, count: int) -> Tensor:
        return torch.tensor([[1, 0], [0.5, 0], [2, 0]])

    def store(self, values: Tensor) -> Tensor:
        return values.clamp(2.0**-126, 2.0**126).log2().round().exp2()


def as_ternary(W: Tensor) -> QuantizedTensor | None:
    """W as codes 0, 1, 2 with bias −scale, if each of its groups holds exactly −s, 0 and s alone."""
    groups = W.float().unflatten(-1, (-1, TERNARY_GROUP))
    scales = groups.abs().amax(-1)
    if not (groups.sign() * scales[..., None]).equal(groups):
        return None
    return QuantizedTensor((W.sign() + 1).to(torch.uint8), scales, -scales)
