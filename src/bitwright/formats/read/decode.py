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
            low, high = x.amin(-1, keepdim=True).clamp_max(0), x.amax(-1, keepdim=True).clamp_min(0)
            scale = ((high - low) / 255).clamp_min(torch.finfo(x.dtype).tiny)
            zero = (-128 - low / scale).round()
        else:
            scale, zero = self.scale.to(x), x.new_zeros(()) if self.zero is None else self.zero.to(x)
        return ((x / scale + zero).round().clamp(-128, 127) - zero) * scale


def read_inputs(weight: StoredWeight, stored: StoredTensors) -> Activations:
    assert weight.inputs
    (values, scales, group, symmetric), scale = weight.inputs, None
    if values not in ("e2m1", "e4m3", "int8"):
        raise BitwrightError(f"The inputs of {weight.name} are rounded to {values}, which Bitwright cannot reproduce.")
    if weight.inputs.is_calibrated:
        if not (name := weight.input_scale):
            raise BitwrightError(f"{weight.name} lacks the scale of its inputs. Fetch or export the model again.")
        scale = stored.load(name).float()
        scale = scale.view(weight.shape[0] if len(weight.shape) == 3 and scale.numel() > 1 else 1, -1).amax(1)
        scale = 1 / scale if scales == "nvfp4" and "global" not in name else scale  # ModelOpt's multiplies
    if symmetric:
        return Activations(values, scales, group, scale)  # type: ignore[arg-type]
    zero = next((stored.load(name) for name in weight.tensors if name.endswith(".input_zero_point")), None)
    return _Asymmetric("int8", scales, group, scale, zero)


def read_cache_scales(survey: StoredLayout) -> dict[str, tuple[Tensor, Tensor]]:
    """An attention that stores none has scales of 1, as in vLLM."""
    if not (survey.declaration and survey.declaration.fp8_cache):
        return {}
    stored, one = StoredTensors(survey.checkpoint), torch.ones(1)
    found: dict[str, dict[str, Tensor]] = {module: {} for module in survey.attentions}
    for name in stored.tensors:
        if match := _CACHE_SCALE.fullmatch(name):
            module = next((own for own in (name.rpartition(".")[0], f"{match[1]}.attn") if own in found), match[1])
            scale = stored.load(name).float()
            found.setdefault(module, {}).update(dict.fromkeys(match[2], scale.view(1) if scale.numel() == 1 else scale))
    return {module: (own.get("k", one), own.get("v", one)) for module, own in found.items()}


#: Where codes are unpacked, if not on the host.
Device = torch.device | None

_ALL = slice(None)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its word
_NVFP4_RANGE = 6 * 448
_USUAL_BLOCK = (128, 128)


def decode_entries(survey: StoredLayout) -> LazyTensors:
    """Nothing is read until an entry is loaded."""
    decoder = _Decoder(survey)
    return {name: decoder.entry(weight) for name, weight in survey.weights.items()}


class _Decoder:
    def __init__(self, survey: StoredLayout) -> None:
        self._survey, self._stored = survey, StoredTensors(survey.checkpoint)
        self._settings = survey.declaration.settings if survey.declaration else {}
        self._declared = survey.declaration.blocks if survey.declaration else []
        self._blocks = self._declared or [_USUAL_BLOCK]
        floats = {self._stored.tensors[w.tensors[0]].dtype for w in survey.weights.values() if w.packing == "float"}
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
        rounded, scheme = partial(readers[weight.packing], weight), self._scheme(weight)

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
            name = self._survey.checkpoint.store.name
            raise BitwrightError(f"{weight.name} of {name} cannot be decoded: {fault}. Run `bitwright audit` on it.")

    def _scheme(self, weight: StoredWeight) -> Scheme | None:
        scales = self._stored.tensors.get(weight.scales or f"{weight.module}.scales")
        if weight.packing == "fp8":
            return self._fp8_scheme(weight, scales) if scales else None
        if weight.packing == "mxfp4" and scales and scales.dtype in FLOAT_DTYPES:
            return None  # they may not be powers of two
        if weight.packing in ("mxfp4", "nvfp4") or (scales and scales.dtype == "U8"):
            named = (s for s in (MXFP4, NVFP4, MXFP8) if (s.bits, s.group) == (weight.bits, weight.group))
            return None if f"{weight.module}.global_scale" in weight.tensors else next(named, None)
        symmetric = f"{weight.module}.weight_zero_point" not in weight.tensors
        if weight.packing in ("int8", "compressed") and (weight.bits, weight.group) == (8, None) and symmetric:
            return INT8
        return Scheme(weight.bits, weight.group or weight.shape[-1])

    def _fp8_scheme(self, weight: StoredWeight, scales: TensorInfo) -> Scheme | None:
        """A scale for a whole matrix is held exactly by one for each row."""
        (*stack, rows, columns), grid = (1, *weight.shape), _grid(scales.shape)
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
        if (whole := self._side(weight, ".global_scale")) is not None:
            whole = (whole[part] if whole.numel() > 1 else whole).float()
            scales = scales * whole.view(-1, *[1] * (scales.dim() - 1)) / _NVFP4_RANGE
        codes, levels = (codes, E4M3) if weight.bits == 8 else (decode_e2m1(codes), E2M1)
        return QuantizedTensor(codes, scales, torch.zeros_like(scales), levels)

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
        """A fused stack may have a global scale for each expert, or for each expert's gate and its up."""
        codes = decode_e2m1(unpack_bits(self._stored.load(weight.tensors[0], part), 4, device))
        name, stacked = weight.global_scale or "", len(weight.shape) == 3
        g = self._stored.load(name).float()
        g = g.view(weight.shape[0], -1, 1)[part] if stacked and g.numel() > 1 else g.view(-1, 1)[:1]
        g = (1 / g if name.endswith("_2") else g).repeat_interleave(codes.shape[-2] // g.shape[-2], -2)
        scales = decode_e4m3(self._needed(weight, weight.scales or "", part=part)) / g
        return QuantizedTensor(codes, scales, torch.zeros_like(scales), E2M1, g.expand(*codes.shape[:-1], 1))

    def _int8(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        def by_rows(values: Tensor) -> Tensor:
            return values.float().view(len(values) if values.numel() > 1 else 1, -1).expand(weight.shape[0], -1)[part]

        codes, zeros = self._stored.load(weight.tensors[0], part), self._side(weight, ".weight_zero_point")
        scales, zero = by_rows(self._scales(weight)), 128 if zeros is None else 128 + by_rows(zeros)
        return QuantizedTensor(codes.view(torch.uint8).to(device) ^ 128, scales, -scales * zero)

    def _gptq(self, weight: StoredWeight, part: slice, device: Device = None) -> QuantizedTensor:
        words, zeros = self._stored.load(weight.tensors[0]), unpack_bits(self._needed(weight, ".qzeros"), weight.bits)
        if weight.packing == "awq":
            codes, zeros = (x.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) for x in (unpack_bits(words, 4), zeros))
            codes = codes.T[part]
        else:
            codes = unpack_bits(words.T[part], weight.bits, device)
            if self._zeros_are_less_one():
                zeros = (zeros.int() + 1) % (1 << weight.bits)
        scales = self._needed(weight, ".scales").T[part].float()
        order = self._side(weight, ".g_idx") if weight.packing == "gptq" else None
        return _grouped(weight, codes, scales, zeros.T[part], order)

    def _zeros_are_less_one(self) -> bool:
        packing = str(
            self._settings.get("packing_format", "auto_round:auto_gptq" if self._settings.get("sym", True) else "")
        )
        if self._survey.declaration and self._survey.declaration.method == "auto-round":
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
        stored, (scales, wide) = self._stored.load(weight.tensors[0], part, place), self._fp8_scales(weight, part)
        usual, scales = stored.dtype == torch.float8_e4m3fn, scales.to(device)
        # As bytes, since MPS has no such dtype.
        values = decode_e4m3(stored.view(torch.uint8).to(device)) if usual else stored.float().to(device)
        return values.mul_(scales if scales.shape[-1] == 1 else scales[..., torch.arange(weight.shape[-1]) // wide])

    def _fp8_rounded(self, weight: StoredWeight, part: slice) -> QuantizedTensor:
        codes = self._stored.load(weight.tensors[0], part).view(torch.uint8)
        scales = self._fp8_scales(weight, part)[0].expand(*codes.shape[:-1], -1)
        return QuantizedTensor(codes, scales, torch.zeros_like(scales), E4M3)

    def _fp8_scales(self, weight: StoredWeight, part: slice) -> tuple[Tensor, int]:
        """Each row's, and the columns under one. A scale for a tensor, an expert or a row is a block of that shape."""
        scales = self._scales(weight)
        if scales.numel() == 1:
            return scales.flatten(), 1
        scales = scales.view(*(grid := _grid(scales.shape)), *[1] * (len(weight.shape) - len(grid)))
        if scales.shape == weight.shape:
            return scales[part], 1
        if len(weight.shape) == 3 and scales.shape[1:] == (weight.shape[2], 1) != (weight.shape[1], 1):
            scales = scales.mT  # FBGEMM holds experts transposed, but not the scales of their down projections
        high, wide = self._block(weight, scales.shape)
        rows = torch.arange(weight.shape[-2])
        return scales[rows[part] // high] if len(weight.shape) == 2 else scales[part][..., rows // high, :], wide

    def _block(self, weight: StoredWeight, grid: torch.Size) -> tuple[int, int]:
        """The configured size comes first: the shapes alone mislead where it does not divide them."""
        blocks = list(self._blocks)
        if len(grid) == len(weight.shape) > 1 and grid[:-2] == weight.shape[:-2] and grid.numel():
            blocks.append((max(1, weight.shape[-2] // grid[-2]), max(1, weight.shape[-1] // grid[-1])))
            if block := block_of(weight.shape, grid, blocks):
                return block
        high, wide = blocks[0]
        raise BitwrightError(f"The scales of {weight.name} do not fit blocks of {high} x {wide}. Restore config.json.")


def _grid(shape: tuple[int, ...]) -> tuple[int, ...]:
    """ModelOpt gives a matrix's block scales an axis of length one after each of theirs."""
    return shape[::2] if len(shape) == 4 and shape[1] == shape[3] == 1 else shape


def _grouped(
    weight: StoredWeight, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None
) -> QuantizedTensor:
    """Where groups are reordered or ragged, each column gets a grid of its own."""
    biases, columns = -scales * zeros, codes.shape[-1]
    plain = torch.arange(columns) // (weight.group or columns)
    order = plain if order is None or order.min() < 0 else order.long()
    if order.equal(plain) and columns % (weight.group or columns) == 0:
        return QuantizedTensor(codes, scales, biases)
    if len(order) != columns or order.max() >= scales.shape[-1]:
        raise BitwrightError(f"The g_idx of {weight.name} does not fit its groups. Fetch or export the model again.")
    return QuantizedTensor(codes, scales[..., order], biases[..., order])
