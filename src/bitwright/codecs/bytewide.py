"""FP8 and INT8: a byte for each weight, and a scale for each row or each square block, fixed before rounding."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.floats import E4M3, E4M3_ASCENDING, E4M3_MAX, e4m3_bytes
from bitwright.solver.grid import Grid, QuantizedTensor, Storage
from bitwright.solver.hessian import BlockLDL
from bitwright.solver.solver import solve

_GROUP = 16


@dataclass(frozen=True)
class _Fixed(Grid):
    """Its scales are the units that it is given."""

    def storage(self) -> Storage:
        return super().storage()._replace(lowest=1, highest=1)

    def starts(self) -> Tensor:
        return torch.empty(0, 2)

    def trials(self, count: int) -> Tensor:
        return torch.empty(0, 2)


@dataclass(frozen=True)
class _Bytewide(Codec):
    #: Of the scales.
    dtype: torch.dtype
    #: The side of a block. Zero for a scale per row.
    block: int = 0
    group: int = _GROUP

    searches_grids = False

    @property
    @abstractmethod
    def _grid(self) -> Grid: ...

    @abstractmethod
    def _nearest(self, steps: Tensor, scales: Tensor) -> QuantizedTensor:
        """`steps` may be overwritten."""

    @abstractmethod
    def _found(self, places: Tensor, scales: Tensor) -> QuantizedTensor:
        """From the solver's codes."""

    def nbytes(self, shape: tuple[int, ...]) -> int:
        rows, columns = shape[-2:]
        scales = -(-rows // self.block) * (columns // self.block) if self.block else rows
        return math.prod(shape) + math.prod(shape[:-2]) * scales * self.dtype.itemsize

    def outer_scales(self, W: Tensor) -> Tensor:
        runs: Tensor = W.unflatten(-1, (-1, self.block or W.shape[-1]))
        largest = torch.maximum(runs.amax(-1), -runs.amin(-1)).float()
        if self.block:
            blocks = nn.functional.max_pool1d(largest.mT, self.block, ceil_mode=True).mT
            largest = blocks.repeat_interleave(self.block, 1)[:, : W.shape[1]]
        floats = torch.finfo(self.dtype)
        wanted = (largest / self._grid.ends[0]).clamp(max(floats.tiny * floats.eps, 2.0**-100), floats.max / 2)
        stored = wanted.to(self.dtype)
        return stored.where(stored >= wanted, stored.nextafter(2 * stored)).float()

    def search(
        self, W: Tensor, outer: Tensor, metric: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        if metric.forward:
            units = torch.stack([outer, torch.zeros_like(outer)], -1)
            rounded, loss = solve(W, metric, self._grid, descents, units=units)
            return self._found(rounded.codes, outer), loss
        steps = W.unflatten(-1, (outer.shape[-1], -1)) / outer.clamp_min(2.0**-100)[..., None]
        rounded = self._nearest(steps.flatten(-2), outer)
        return rounded, (rounded.decode().sub_(W).square_() @ metric.pivots.to(W.device)[..., None])[..., 0]

    def holds(self, rounded: QuantizedTensor) -> bool:
        scales, (rows, columns) = rounded.scales, rounded.codes.shape[-2:]
        firsts = torch.arange(rows) // (self.block or 1) * (self.block or 1)
        ours = self._found(rounded.codes[..., :0], scales[..., firsts, :].to(self.dtype).float())
        same_grid = rounded.levels == ours.levels and scales.shape[-1] * (self.block or columns) == columns
        return same_grid and ours.scales.equal(scales) and ours.biases.equal(rounded.biases)

    def _scales(self, rounded: QuantizedTensor) -> Tensor:
        return rounded.scales[..., :: self.block or 1, :].to(self.dtype).contiguous()


class Fp8(_Bytewide):
    """A code is the float's byte."""

    _grid = _Fixed(8, _GROUP, torch.float32, E4M3_ASCENDING, zero_point=0, size=len(E4M3_ASCENDING))

    def _nearest(self, steps: Tensor, scales: Tensor) -> QuantizedTensor:
        codes = steps.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        return QuantizedTensor(codes, scales, torch.zeros_like(scales), E4M3)

    def _found(self, places: Tensor, scales: Tensor) -> QuantizedTensor:
        return QuantizedTensor(e4m3_bytes(places), scales, torch.zeros_like(scales), E4M3)

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        return {"codes": rounded.codes.view(torch.float8_e4m3fn), "scales": self._scales(rounded)}


class Int8(_Bytewide):
    """A code is the integer plus 128. The search leaves out −128, which some kernels cannot negate."""

    _grid = _Fixed(8, _GROUP, torch.float32, zero_point=127, size=255)

    def _nearest(self, steps: Tensor, scales: Tensor) -> QuantizedTensor:
        return self._found(steps.round_().clamp_(-127, 127).add_(127).to(torch.uint8), scales)

    def _found(self, places: Tensor, scales: Tensor) -> QuantizedTensor:
        return QuantizedTensor(places + 1, scales, -128 * scales)

    def encode(self, rounded: QuantizedTensor) -> Tensors:
        return {"codes": (rounded.codes ^ 128).view(torch.int8), "scales": self._scales(rounded)}
