"""FP8 and INT8: a byte for each weight, and a scale for each row or each square block.

The scales come from the largest weights and are fixed before rounding, so only the codes gain from GPTQ.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bitwright.codecs.codec import Codec, Tensors
from bitwright.codecs.floats import E4M3, E4M3_ASCENDING, E4M3_MAX, encode_e4m3
from bitwright.solver.gptq import gptq
from bitwright.solver.grid import Grid, QuantizedTensor, ScaleFormat
from bitwright.solver.hessian import BlockLDL

#: These types have no groups of their own, so this is only how many columns the kernel takes at a time.
_GROUP = 16
_LEAST_SCALE = 2.0**-100


@dataclass(frozen=True)
class _FixedGrid(Grid):
    """A grid with nothing to search: each group's scale is exactly one times the super-block scale that it is given."""

    def scale_format(self) -> ScaleFormat:
        return super().scale_format()._replace(lowest=1, highest=1)

    def starts(self) -> Tensor:
        return torch.empty(0, 2)

    def trials(self, count: int) -> Tensor:
        return torch.empty(0, 2)


@dataclass(frozen=True)
class _Bytewide(Codec):
    #: The dtype of the scales.
    dtype: torch.dtype
    #: The side of the square block that shares a scale, or zero for one scale per row.
    block: int = 0
    group: int = _GROUP

    searches_grids = False

    @property
    @abstractmethod
    def _grid(self) -> Grid: ...

    @abstractmethod
    def _round_to_nearest(self, scaled: Tensor, scales: Tensor) -> QuantizedTensor:
        """Quantize weights that have been divided by their scales. It may overwrite `scaled`."""

    @abstractmethod
    def _from_grid_codes(self, codes: Tensor, scales: Tensor) -> QuantizedTensor:
        """Turn the codes of `_grid`, which count its levels from the lowest, into those of the type."""

    @property
    def _rows_per_scale(self) -> int:
        return self.block or 1

    def nbytes(self, shape: tuple[int, ...]) -> int:
        rows, columns = shape[-2:]
        scales = math.ceil(rows / self.block) * (columns // self.block) if self.block else rows
        return math.prod(shape) + math.prod(shape[:-2]) * scales * self.dtype.itemsize

    def outer_scales(self, W: Tensor) -> Tensor:
        """Return the least storable scales [matrices, rows, blocks] under which no weight is clipped."""
        spans: Tensor = W.unflatten(-1, (-1, self.block or W.shape[-1]))
        largest = torch.maximum(spans.amax(-1), -spans.amin(-1)).float()
        if self.block:
            per_block = nn.functional.max_pool1d(largest.mT, self.block, ceil_mode=True).mT
            largest = per_block.repeat_interleave(self.block, 1)[:, : W.shape[1]]

        floats = torch.finfo(self.dtype)
        least = max(floats.tiny * floats.eps, _LEAST_SCALE)
        wanted = (largest / self._grid.extreme_levels[0]).clamp(least, floats.max / 2)
        nearest = wanted.to(self.dtype)
        return nearest.where(nearest >= wanted, nearest.nextafter(2 * nearest)).float()

    def search(
        self, W: Tensor, outer: Tensor, ldl: BlockLDL, descents: int = 0, trials: int = 0
    ) -> tuple[QuantizedTensor, Tensor]:
        if ldl.forward:
            super_scales = torch.stack([outer, torch.zeros_like(outer)], -1)
            quantized, loss = gptq(W, ldl, self._grid, descents, super_scales=super_scales)
            return self._from_grid_codes(quantized.codes, outer), loss

        # Without error feedback there is nothing sequential to do, so the kernel is not needed.
        scaled = W.unflatten(-1, (outer.shape[-1], -1)) / outer.clamp_min(_LEAST_SCALE)[..., None]
        quantized = self._round_to_nearest(scaled.flatten(-2), outer)
        squared_errors = quantized.decode().sub_(W).square_()
        loss = squared_errors @ ldl.pivots.to(W.device)[..., None]
        return quantized, loss[..., 0]

    def holds(self, quantized: QuantizedTensor) -> bool:
        rows, columns = quantized.codes.shape[-2:]
        first_row_of_block = torch.arange(rows) // self._rows_per_scale * self._rows_per_scale
        stored_scales = quantized.scales[..., first_row_of_block, :].to(self.dtype).float()
        stored = self._from_grid_codes(quantized.codes[..., :0], stored_scales)  # No codes are needed to compare.

        same_blocks = quantized.scales.shape[-1] * (self.block or columns) == columns
        if not (same_blocks and quantized.levels == stored.levels):
            return False
        return stored.scales.equal(quantized.scales) and stored.biases.equal(quantized.biases)

    def _stored_scales(self, quantized: QuantizedTensor) -> Tensor:
        return quantized.scales[..., :: self._rows_per_scale, :].to(self.dtype).contiguous()


class Fp8(_Bytewide):
    """Weights in E4M3. A code is the float's byte."""

    _grid = _FixedGrid(8, _GROUP, torch.float32, E4M3_ASCENDING, zero_point=0, size=len(E4M3_ASCENDING))

    def _round_to_nearest(self, scaled: Tensor, scales: Tensor) -> QuantizedTensor:
        codes = scaled.clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).view(torch.uint8)
        return QuantizedTensor(codes, scales, torch.zeros_like(scales), E4M3)

    def _from_grid_codes(self, codes: Tensor, scales: Tensor) -> QuantizedTensor:
        return QuantizedTensor(encode_e4m3(codes), scales, torch.zeros_like(scales), E4M3)

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        return {"codes": quantized.codes.view(torch.float8_e4m3fn), "scales": self._stored_scales(quantized)}


class Int8(_Bytewide):
    """Weights in int8. A code is the integer plus 128. The search leaves out −128, which some kernels cannot negate."""

    _grid = _FixedGrid(8, _GROUP, torch.float32, zero_point=127, size=255)

    def _round_to_nearest(self, scaled: Tensor, scales: Tensor) -> QuantizedTensor:
        codes = scaled.round_().clamp_(-127, 127).add_(127).to(torch.uint8)
        return self._from_grid_codes(codes, scales)

    def _from_grid_codes(self, codes: Tensor, scales: Tensor) -> QuantizedTensor:
        return QuantizedTensor(codes + 1, scales, -128 * scales)

    def encode(self, quantized: QuantizedTensor) -> Tensors:
        return {"codes": (quantized.codes ^ 128).view(torch.int8), "scales": self._stored_scales(quantized)}
