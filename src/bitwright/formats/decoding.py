"""Decode the weights of any safetensors checkpoint, whichever tool packed them."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from bitwright.codecs.floats import E2M1, E4M3, decode_e2m1, decode_e4m3, decode_e8m0
from bitwright.codecs.packing import unpack_bits, unpack_trits
from bitwright.codecs.scheme import MXFP4, Scheme
from bitwright.errors import BitwrightError
from bitwright.formats.declaration import block_of
from bitwright.formats.entry import Entries, Entry
from bitwright.formats.survey import Stored, Survey
from bitwright.solver.grid import Rounded
from bitwright.store.header import FLOAT_DTYPES, TensorInfo
from bitwright.store.tensors import StoredTensors

_ALL = slice(None)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of eight columns lies in its word
_NVFP4_RANGE = 6 * 448
_USUAL_BLOCK = (128, 128)


def decode_entries(survey: Survey) -> Entries:
    """Nothing is read until an entry is loaded."""
    decoder = _Decoder(survey)
    return {name: decoder.entry(weight) for name, weight in survey.weights.items()}


class _Decoder:
    def __init__(self, survey: Survey) -> None:
        self._survey, self._stored = survey, StoredTensors(survey.checkpoint)
        self._settings = survey.declaration.settings if survey.declaration else {}
        self._blocks = (survey.declaration.blocks if survey.declaration else []) or [_USUAL_BLOCK]
        floats = {self._stored.tensors[w.tensors[0]].dtype for w in survey.weights.values() if w.packing == "float"}
        self._dtype = min(floats, key=FLOAT_DTYPES.index, default="BF16")

    def entry(self, weight: Stored) -> Entry:
        if not weight.quantized:
            return Entry(
                self._stored.tensors[weight.tensors[0]], weight.tensors, partial(self._stored.load, weight.tensors[0])
            )
        readers: dict[str, Callable[[Stored, slice], Rounded]] = {
            "mlx": self._mlx,
            "ternary": self._ternary,
            "gptq": self._gptq,
            "awq": self._gptq,
            "compressed": self._compressed,
            "mxfp4": self._mxfp4,
        }
        self._check(weight, weight.packing == "fp8" or weight.packing in readers)
        info = TensorInfo(self._dtype, weight.shape)
        if weight.packing == "fp8":
            return Entry(info, weight.tensors, partial(self._fp8, weight), None)
        rounded = partial(readers[weight.packing], weight)
        if weight.packing == "mxfp4" and weight.scales and self._stored.tensors[weight.scales].dtype in FLOAT_DTYPES:
            return Entry(info, weight.tensors, lambda part: rounded(part).decode(), None)  # maybe not powers of two
        return Entry(info, weight.tensors, lambda part: rounded(part).decode(), self._scheme(weight), rounded)

    def _check(self, weight: Stored, readable: bool) -> None:
        fault = weight.fault if readable else "its packing is not one that Bitwright knows"
        if any(name.endswith(".awq_scales") for name in weight.tensors):
            fault = "it has awq_scales, which the usual loaders do not apply"
        if "float" in str(self._settings.get("format")) and weight.packing == "compressed":
            fault = "its codes are floats"
        if fault:
            name = self._survey.checkpoint.store.name
            raise BitwrightError(f"{weight.name} of {name} cannot be decoded: {fault}. Run `bitwright audit` on it.")

    def _scheme(self, weight: Stored) -> Scheme | None:
        scales = self._stored.tensors.get(f"{weight.module}.scales")
        if weight.packing == "mxfp4" or (scales and scales.dtype == "U8"):
            return MXFP4 if (weight.bits, weight.group) == (MXFP4.bits, MXFP4.group) else None
        return Scheme(weight.bits, weight.group or weight.shape[-1])

    def _side(self, weight: Stored, ending: str, part: slice = _ALL) -> Tensor | None:
        name = next((name for name in weight.tensors[1:] if name.endswith(ending)), None)
        return None if name is None else self._stored.load(name, part)

    def _needed(self, weight: Stored, ending: str, part: slice = _ALL) -> Tensor:
        found = self._side(weight, ending, part=part)
        if found is None:
            raise BitwrightError(f"{weight.name} lacks its {ending.strip('._')}. Fetch or export the model again.")
        return found

    def _mlx(self, weight: Stored, part: slice) -> Rounded:
        codes = unpack_bits(self._stored.load(weight.tensors[0], part), weight.bits)
        scales = self._needed(weight, ".scales", part=part)
        if scales.is_floating_point():
            return Rounded(codes, scales.float(), self._needed(weight, ".biases", part=part).float())
        scales = decode_e4m3(scales) if weight.group == 16 else decode_e8m0(scales)
        if (whole := self._side(weight, ".global_scale")) is not None:
            whole = (whole[part] if whole.numel() > 1 else whole).float()
            scales = scales * whole.view(-1, *[1] * (scales.dim() - 1)) / _NVFP4_RANGE
        codes, levels = (codes, E4M3) if weight.bits == 8 else (decode_e2m1(codes), E2M1)
        return Rounded(codes, scales, torch.zeros_like(scales), levels)

    def _ternary(self, weight: Stored, part: slice) -> Rounded:
        scales = self._needed(weight, ".scales", part=part).float()
        return Rounded(unpack_trits(self._stored.load(weight.tensors[0], part), weight.name), scales, -scales)

    def _scales(self, weight: Stored, part: slice = _ALL) -> Tensor:
        scales = self._needed(weight, weight.scales or "_scales", part=part)
        return decode_e8m0(scales) if scales.dtype in (torch.uint8, torch.float8_e8m0fnu) else scales.float()

    def _mxfp4(self, weight: Stored, part: slice) -> Rounded:
        stored = self._stored.load(weight.tensors[0], part).flatten(len(weight.shape) - 1)
        scales = self._scales(weight, part)
        return Rounded(decode_e2m1(unpack_bits(stored, 4)), scales, torch.zeros_like(scales), E2M1)

    def _gptq(self, weight: Stored, part: slice) -> Rounded:
        words, zeros = self._stored.load(weight.tensors[0]), unpack_bits(self._needed(weight, ".qzeros"), weight.bits)
        if weight.packing == "awq":
            codes, zeros = (x.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1) for x in (unpack_bits(words, 4), zeros))
            codes = codes.T[part]
        else:
            codes = unpack_bits(words.T[part], weight.bits)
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

    def _compressed(self, weight: Stored, part: slice) -> Rounded:
        codes = unpack_bits(self._stored.load(weight.tensors[0], part), weight.bits)[..., : weight.shape[-1]]
        scales = self._needed(weight, ".weight_scale", part=part).float()
        zeros = self._side(weight, ".weight_zero_point")
        if zeros is None:
            zeros = torch.tensor(1 << (weight.bits - 1))
        else:
            zeros = unpack_bits(zeros.T, weight.bits).T[: weight.shape[0]][part]
        return _grouped(weight, codes, scales, zeros, self._side(weight, ".weight_g_idx"))

    def _fp8(self, weight: Stored, part: slice) -> Tensor:
        """A scale for a tensor, an expert, a row or a group is a block of that shape."""
        stored, scales = self._stored.load(weight.tensors[0], part), self._scales(weight)
        values = decode_e4m3(stored) if stored.dtype == torch.float8_e4m3fn else stored.float()
        if scales.numel() == 1:
            return values.mul_(scales.flatten())
        scales = scales.view(*scales.shape, *[1] * (len(weight.shape) - scales.dim()))
        if scales.shape == weight.shape:
            return values.mul_(scales[part])
        if len(weight.shape) == 3 and scales.shape[1:] == (weight.shape[2], 1) != (weight.shape[1], 1):
            scales = scales.mT  # FBGEMM holds experts transposed, but not the scales of their down projections
        high, wide = self._block(weight, scales.shape)
        rows, columns = (torch.arange(length) for length in weight.shape[-2:])
        per_row = scales[rows[part] // high] if len(weight.shape) == 2 else scales[part][..., rows // high, :]
        return values.mul_(per_row if wide == len(columns) else per_row[..., columns // wide])

    def _block(self, weight: Stored, grid: torch.Size) -> tuple[int, int]:
        """The configured size comes first: the shapes alone mislead where it does not divide them."""
        blocks = list(self._blocks)
        if len(grid) == len(weight.shape) > 1 and grid[:-2] == weight.shape[:-2] and grid.numel():
            blocks.append((max(1, weight.shape[-2] // grid[-2]), max(1, weight.shape[-1] // grid[-1])))
            if block := block_of(weight.shape, grid, blocks):
                return block
        high, wide = blocks[0]
        raise BitwrightError(f"The scales of {weight.name} do not fit blocks of {high} x {wide}. Restore config.json.")


def _grouped(weight: Stored, codes: Tensor, scales: Tensor, zeros: Tensor, order: Tensor | None) -> Rounded:
    """Where groups are reordered or ragged, each column gets a grid of its own."""
    biases, columns = -scales * zeros, codes.shape[-1]
    plain = torch.arange(columns) // (weight.group or columns)
    order = plain if order is None or order.min() < 0 else order.long()
    if order.equal(plain) and columns % (weight.group or columns) == 0:
        return Rounded(codes, scales, biases)
    if len(order) != columns or order.max() >= scales.shape[-1]:
        raise BitwrightError(f"The g_idx of {weight.name} does not fit its groups. Fetch or export the model again.")
    return Rounded(codes, scales[..., order], biases[..., order])
