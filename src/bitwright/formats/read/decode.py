"""Decode the weights of any safetensors checkpoint, whichever tool packed them."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from bitwright.codecs.activations import Activations
from bitwright.codecs.floats import E2M1, E4M3, decode_e2m1, decode_e4m3, decode_e8m0
from bitwright.codecs.packing import unpack_bits, unpack_trits
from bitwright.codecs.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NVFP4, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.read.config import block_of
from bitwright.formats.read.layout import StoredLayout, StoredWeight
from bitwright.formats.read.lazy import LazyTensor, LazyTensors
from bitwright.solver.grid import QuantizedTensor
from bitwright.store.header import FLOAT_DTYPES, TensorInfo
from bitwright.store.tensors import StoredTensors

_CACHE_SCALE = re.compile(r"(.+?)(?:\.(?:[kv]_proj|qkv_proj|attn))?\.(k|v|kv)_scale")


@dataclass(frozen=True)
class _Asymmetric(Activations):
    """INT8 with a zero point: a stored one, or the one that each token's range gives."""

    zero: Tensor | None = field(default=None, compare=False)

    def __call__(self, x: Tensor) -> Tensor:
        if self.scale is None:
            low = x.amin(-1, keepdim=True).clamp_max(0)
            high = x.amax(-1, keepdim=True).clamp_min(0)
            scale = ((high - low) / 255).clamp_min(torch.finfo(x.dtype).tiny)
            zero = (-128 - low / scale).round()
        else:
            scale = self.scale.to(x)
            zero = x.new_zeros(()) if self.zero is None else self.zero.to(x)
        return ((x / scale + zero).round().clamp(-128, 127) - zero) * scale


def read_inputs(weight: StoredWeight, stored: StoredTensors) -> Activations:
    """Return how a runtime rounds a weight's inputs, with the scale and zero point that are stored for that."""
    assert weight.inputs
    values, scales, group, symmetric = weight.inputs
    scale = None
    if values not in ("e2m1", "e4m3", "int8"):
        raise BitwrightError(f"The inputs of {weight.name} are rounded to {values}, which Bitwright cannot reproduce.")
    if weight.inputs.is_calibrated:
        name = weight.input_scale
        if not name:
            raise BitwrightError(f"{weight.name} lacks the scale of its inputs. Fetch or export the model again.")
        scale = stored.load(name).float()
        scale = scale.view(weight.shape[0] if len(weight.shape) == 3 and scale.numel() > 1 else 1, -1).amax(1)
        if scales == "nvfp4" and "global" not in name:  # ModelOpt stores the reciprocal.
            scale = 1 / scale
    if symmetric:
        return Activations(values, scales, group, scale)  # type: ignore[arg-type]
    zero = next((stored.load(name) for name in weight.tensors if name.endswith(".input_zero_point")), None)
    return _Asymmetric("int8", scales, group, scale, zero)


def read_cache_scales(layout: StoredLayout) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the scales of an FP8 cache's keys and values, by attention module. Missing scales are 1, as in vLLM."""
    if not (layout.declaration and layout.declaration.fp8_cache):
        return {}
    stored = StoredTensors(layout.checkpoint)
    found: dict[str, dict[str, Tensor]] = {module: {} for module in layout.attentions}
    for name in stored.tensors:
        if match := _CACHE_SCALE.fullmatch(name):
            parent, letters = match.groups()
            candidates = name.rpartition(".")[0], f"{parent}.attn"
            module = next((candidate for candidate in candidates if candidate in found), parent)
            scale = stored.load(name).float()
            if scale.numel() == 1:
                scale = scale.view(1)
            found.setdefault(module, {}).update(dict.fromkeys(letters, scale))  # A `kv_scale` serves both.
    one = torch.ones(1)
    return {module: (scales.get("k", one), scales.get("v", one)) for module, scales in found.items()}


#: Where codes are unpacked, if not on the host.
Device = torch.device | None

_ALL = slice(None)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # This is where each of eight columns lies in its word.
_NVFP4_RANGE = 6 * 448
_USUAL_BLOCK = (128, 128)


def decode_entries(layout: StoredLayout) -> LazyTensors:
    """Return each weight as a float tensor. Nothing is read until one is loaded."""
    decoder = _Decoder(layout)
    return {name: decoder.entry(weight) for name, weight in layout.weights.items()}


class _Decoder:
    """Reads a checkpoint's weights. Each packing has a method, which gives a slice of a weight's codes and grids."""

    def __init__(self, layout: StoredLayout) -> None:
        self._layout = layout
        self._stored = StoredTensors(layout.checkpoint)
        self._settings = layout.declaration.settings if layout.declaration else {}
        self._declared = layout.declaration.blocks if layout.declaration else []
        self._blocks = self._declared or [_USUAL_BLOCK]
        in_float = (weight for weight in layout.weights.values() if weight.packing == "float")
        floats = {self._stored.tensors[weight.tensors[0]].dtype for weight in in_float}
        self._dtype = min(floats, key=FLOAT_DTYPES.index, default="BF16")

    def entry(self, weight: StoredWeight) -> LazyTensor:
        if not weight.quantized:
            load = partial(self._stored.load, weight.tensors[0])
            return LazyTensor(self._stored.tensors[weight.tensors[0]], weight.tensors, load, upload=load)
        readers: dict[str, Callable[..., QuantizedTensor]] = {
            "mlx": self._mlx,
            "ternary": self._ternary,
            "gptq": self._gptq,
            "awq": self._gptq,
            "compressed": self._compressed,
            "mxfp4": self._mxfp4,
            "nvfp4": self._nvfp4,
            "int8": self._int8,
            "fp8": self._fp8_rounded,
        }
        self._check(weight, weight.packing in readers)
        rounded = partial(readers[weight.packing], weight)
        scheme = self._scheme(weight)

        def values(part: slice, device: Device = None) -> Tensor:
            if weight.packing == "fp8":
                return self._fp8(weight, part, device)
            return rounded(part, device).map(lambda field: field.to(device)).decode()

        return LazyTensor(
            TensorInfo(self._dtype, weight.shape),
            weight.tensors,
            values,
            scheme,
            None if scheme is None and weight.packing in ("fp8", "mxfp4") else rounded,
            inputs=partial(read_inputs, weight, self._stored) if weight.inputs else None,
            upload=values,
        )

    def _check(self, weight: StoredWeight, readable: bool) -> None:
        fault = weight.fault if readable else "its packing is not one that Bitwright knows"
        if found := next((name for name in weight.tensors if name.endswith((".awq_scales", ".pre_quant_scale"))), None):
            fault = f"it has {found.rpartition('.')[2]}, which the usual loaders do not apply"
        if "float" in str(self._settings.get("format")) and weight.packing == "compressed":
            fault = "its codes are floats"
        if fault:
            name = self._layout.checkpoint.store.name
            raise BitwrightError(f"{weight.name} of {name} cannot be decoded: {fault}. Run `bitwright audit` on it.")

    def _scheme(self, weight: StoredWeight) -> Scheme | None:
        """Return the scheme that holds a weight as it is stored, or None if it can only be decoded."""
        scales = self._stored.tensors.get(weight.scales or f"{weight.module}.scales")
        if weight.packing == "fp8":
            return self._fp8_scheme(weight, scales) if scales else None
        if weight.packing == "mxfp4" and scales and scales.dtype in FLOAT_DTYPES:
            return None  # Its scales may not be powers of two.
        if weight.packing in ("mxfp4", "nvfp4") or (scales and scales.dtype == "U8"):
            named = (kind for kind in (MXFP4, NVFP4, MXFP8) if (kind.bits, kind.group) == (weight.bits, weight.group))
            return None if f"{weight.module}.global_scale" in weight.tensors else next(named, None)
        symmetric = f"{weight.module}.weight_zero_point" not in weight.tensors
        if weight.packing in ("int8", "compressed") and (weight.bits, weight.group) == (8, None) and symmetric:
            return INT8
        return Scheme(weight.bits, weight.group or weight.shape[-1])

    def _fp8_scheme(self, weight: StoredWeight, scales: TensorInfo) -> Scheme | None:
        """Return the FP8 scheme that holds these scales. One for a whole matrix is held exactly by one for each row."""
        *stack, rows, columns = (1, *weight.shape)
        grid = _grid(scales.shape)
        if self._stored.tensors[weight.tensors[0]].dtype != "F8_E4M3" or len(weight.shape) < 2:
            return None
        if (rows, columns) == _USUAL_BLOCK and scales.count == math.prod(stack) and _USUAL_BLOCK in self._declared:
            return FP8_BLOCK
        if scales.count == 1 or grid in (weight.shape[:-2], weight.shape[:-1], (*weight.shape[:-1], 1)):
            return FP8
        if scales.dtype in ("U8", "F8_E8M0") and grid == (*weight.shape[:-1], columns / MXFP8.group):
            return MXFP8
        blocks = (*stack[1:], -(-rows // FP8_BLOCK.group), columns / FP8_BLOCK.group)
        return FP8_BLOCK if grid == blocks and block_of(weight.shape, grid, self._blocks) == _USUAL_BLOCK else None

    def _side(self, weight: StoredWeight, ending: str, part: slice = _ALL) -> Tensor | None:
        """Load the tensor beside a weight's codes whose name ends so, if there is one."""
        name = next((name for name in weight.tensors[1:] if name.endswith(ending)), None)
        return None if name is None else self._stored.load(name, part)

    def _needed(self, weight: StoredWeight, ending: str, part: slice = _ALL) -> Tensor:
        found = self._side(weight, ending, part=part)
        if found is None:
            raise BitwrightError(f"{weight.name} lacks its {ending.strip('._')}. Fetch or export the model again.")
        return found

    def _mlx(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        codes = unpack_bits(self._stored.load(weight.tensors[0], part), weight.bits, device)
        scales = self._needed(weight, ".scales", part=part)
        if scales.is_floating_point():
            return QuantizedTensor(codes, scales.float(), self._needed(weight, ".biases", part=part).float())
        scales = decode_e4m3(scales) if weight.group == 16 else decode_e8m0(scales)
        whole = self._side(weight, ".global_scale")
        if whole is not None:
            whole = (whole[part] if whole.numel() > 1 else whole).float()
            scales = scales * whole.view(-1, *[1] * (scales.dim() - 1)) / _NVFP4_RANGE
        if weight.bits == 8:
            return QuantizedTensor(codes, scales, torch.zeros_like(scales), E4M3)
        return QuantizedTensor(decode_e2m1(codes), scales, torch.zeros_like(scales), E2M1)

    def _ternary(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        scales = self._needed(weight, ".scales", part=part).float()
        codes = unpack_trits(self._stored.load(weight.tensors[0], part), weight.name)
        return QuantizedTensor(codes.to(device), scales, -scales)

    def _scales(self, weight: StoredWeight, part: slice = _ALL) -> Tensor:
        scales = self._needed(weight, weight.scales or "_scales", part=part)
        return decode_e8m0(scales) if scales.dtype in (torch.uint8, torch.float8_e8m0fnu) else scales.float()

    def _mxfp4(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        stored = self._stored.load(weight.tensors[0], part).flatten(len(weight.shape) - 1)
        scales = self._scales(weight, part)
        return QuantizedTensor(decode_e2m1(unpack_bits(stored, 4, device)), scales, torch.zeros_like(scales), E2M1)

    def _nvfp4(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        """Read NVFP4. A fused stack may have a global scale g for each expert, or for each one's gate and up."""
        codes = decode_e2m1(unpack_bits(self._stored.load(weight.tensors[0], part), 4, device))
        name = weight.global_scale or ""
        stacked = len(weight.shape) == 3
        g = self._stored.load(name).float()
        g = g.view(weight.shape[0], -1, 1)[part] if stacked and g.numel() > 1 else g.view(-1, 1)[:1]
        g = (1 / g if name.endswith("_2") else g).repeat_interleave(codes.shape[-2] // g.shape[-2], -2)
        scales = decode_e4m3(self._needed(weight, weight.scales or "", part=part)) / g
        return QuantizedTensor(codes, scales, torch.zeros_like(scales), E2M1, g.expand(*codes.shape[:-1], 1))

    def _int8(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        def by_rows(values: Tensor) -> Tensor:
            return values.float().view(len(values) if values.numel() > 1 else 1, -1).expand(weight.shape[0], -1)[part]

        codes = self._stored.load(weight.tensors[0], part)
        zeros = self._side(weight, ".weight_zero_point")
        scales = by_rows(self._scales(weight))
        zero = 128 if zeros is None else 128 + by_rows(zeros)
        return QuantizedTensor(codes.view(torch.uint8).to(device) ^ 128, scales, -scales * zero)

    def _gptq(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        words = self._stored.load(weight.tensors[0])
        zeros = unpack_bits(self._needed(weight, ".qzeros"), weight.bits)
        if weight.packing == "awq":
            codes = _from_awq_order(unpack_bits(words, 4)).T[part]
            zeros = _from_awq_order(zeros)
        else:
            codes = unpack_bits(words.T[part], weight.bits, device)
            if self._zeros_are_less_one():
                zeros = (zeros.int() + 1) % (1 << weight.bits)
        scales = self._needed(weight, ".scales").T[part].float()
        order = self._side(weight, ".g_idx") if weight.packing == "gptq" else None
        return _grouped(weight, codes, scales, zeros.T[part], order)

    def _zeros_are_less_one(self) -> bool:
        """Return whether each stored zero point is one less than its value, as in GPTQ's first format."""
        default = "auto_round:auto_gptq" if self._settings.get("sym", True) else ""
        packing = str(self._settings.get("packing_format", default))
        if self._layout.declaration and self._layout.declaration.method == "auto-round":
            return "auto_gptq" in packing
        return "gptq_v2" not in (self._settings.get("checkpoint_format"), self._settings.get("format"))

    def _compressed(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        codes = unpack_bits(self._stored.load(weight.tensors[0], part), weight.bits, device)[..., : weight.shape[-1]]
        scales = self._needed(weight, ".weight_scale", part=part).float()
        zeros = self._side(weight, ".weight_zero_point")
        if zeros is None:
            zeros = torch.tensor(1 << (weight.bits - 1))
        else:
            zeros = unpack_bits(zeros.T, weight.bits).T[: weight.shape[0]][part]
        return _grouped(weight, codes, scales, zeros, self._side(weight, ".weight_g_idx"))

    def _fp8(self, weight: StoredWeight, part: slice, device: Device) -> Tensor:
        place = device if device and device.type == "cuda" else None
        stored = self._stored.load(weight.tensors[0], part, place)
        scales, wide = self._fp8_scales(weight, part)
        scales = scales.to(device)
        if stored.dtype == torch.float8_e4m3fn:
            values = decode_e4m3(stored.view(torch.uint8).to(device))  # It travels as bytes, since MPS lacks the dtype.
        else:
            values = stored.float().to(device)
        return values.mul_(scales if scales.shape[-1] == 1 else scales[..., torch.arange(weight.shape[-1]) // wide])

    def _fp8_rounded(self, weight: StoredWeight, part: slice) -> QuantizedTensor:
        codes = self._stored.load(weight.tensors[0], part).view(torch.uint8)
        scales = self._fp8_scales(weight, part)[0].expand(*codes.shape[:-1], -1)
        return QuantizedTensor(codes, scales, torch.zeros_like(scales), E4M3)

    def _fp8_scales(self, weight: StoredWeight, part: slice) -> tuple[Tensor, int]:
        """Return each row's scales, and the number of columns under one.

        A scale for a whole tensor, an expert or a row is taken as a block of that shape.
        """
        scales = self._scales(weight)
        if scales.numel() == 1:
            return scales.flatten(), 1
        grid = _grid(scales.shape)
        scales = scales.view(*grid, *[1] * (len(weight.shape) - len(grid)))
        if scales.shape == weight.shape:
            return scales[part], 1
        if len(weight.shape) == 3 and scales.shape[1:] == (weight.shape[2], 1) != (weight.shape[1], 1):
            scales = scales.mT  # FBGEMM holds experts transposed, but not the scales of their down projections.
        high, wide = self._block(weight, scales.shape)
        rows = torch.arange(weight.shape[-2])
        if len(weight.shape) == 2:
            return scales[rows[part] // high], wide
        return scales[part][..., rows // high, :], wide

    def _block(self, weight: StoredWeight, grid: torch.Size) -> tuple[int, int]:
        """Return the rows and columns under one scale.

        The configured size comes first: the shapes alone mislead where it does not divide them.
        """
        blocks = list(self._blocks)
        if len(grid) == len(weight.shape) > 1 and grid[:-2] == weight.shape[:-2] and grid.numel():
            blocks.append((max(1, weight.shape[-2] // grid[-2]), max(1, weight.shape[-1] // grid[-1])))
            if block := block_of(weight.shape, grid, blocks):
                return block
        high, wide = blocks[0]
        raise BitwrightError(f"The scales of {weight.name} do not fit blocks of {high} x {wide}. Restore config.json.")


def _grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the shape of some scales without the axis of length one that ModelOpt puts after each of a matrix's."""
    return shape[::2] if len(shape) == 4 and shape[1] == shape[3] == 1 else shape


def _from_awq_order(packed: Tensor) -> Tensor:
    ordered: Tensor = packed.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)
    return ordered


def _grouped(
    weight: StoredWeight, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None
) -> QuantizedTensor:
    """Return codes with their groups' grids. Where groups are reordered or ragged, each column gets its own grid."""
    biases = -scales * zeros
    columns = codes.shape[-1]
    plain = torch.arange(columns) // (weight.group or columns)
    order = plain if order is None or order.min() < 0 else order.long()
    if order.equal(plain) and columns % (weight.group or columns) == 0:
        return QuantizedTensor(codes, scales, biases)
    if len(order) != columns or order.max() >= scales.shape[-1]:
        raise BitwrightError(f"The g_idx of {weight.name} does not fit its groups. Fetch or export the model again.")
    return QuantizedTensor(codes, scales[..., order], biases[..., order])
