"""Find from headers alone which stored tensors make up each weight, and how it is packed."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from bitwright.codecs.scheme import MXFP4, NVFP4, TERNARY_BYTES, TERNARY_GROUP, Scheme
from bitwright.formats.jang.schema import JANG_CONFIG
from bitwright.formats.read.config import WHOLE_ROW, DeclaredInputs, QuantizationConfig, Rule, declaration_of
from bitwright.formats.read.patterns import ModuleNames
from bitwright.model.graph.roles import TOWERS, role_of
from bitwright.store.header import DTYPE_BITS, FLOAT_DTYPES, TensorInfo
from bitwright.store.layout import Checkpoint

Packing = Literal[
    "float", "integer", "fp8", "int8", "mlx", "ternary", "gptq", "awq", "compressed", "mxfp4", "nvfp4", "other"
]
MODELOPT_CONFIG = "hf_quant_config.json"
KEY_PARTS = ("k_proj", "qkv_proj", "query_key_value", "wqkv", "Wqkv")

_NO_GLOBAL = "it has no global scale"
_MAIN_LEAVES = ("weight", "qweight", "weight_packed")
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "scale_weight", "qscale_weight")
_INPUT_SCALES = (
    "input_scale",
    "input_zero_point",
    "input_global_scale",
    "activation_scale",
    "scale_input",
    "qscale_act",
)
_SIDE_LEAVES = frozenset(
    (
        *_SCALES,
        *_INPUT_SCALES,
        *("scales", "biases", "qzeros", "g_idx", "signs", "awq_scales", "global_scale", "SCB", "weight_format"),
        *("weight_shape", "weight_zero_point", "weight_g_idx", "weight_scale_2", "weight_global_scale"),
        "pre_quant_scale",
    )
)
# Fused experts are bare parameters, so the names of their scales are joined to their own.
_JOINED = re.compile(r"(.+?)(?:_weight|(_input|_activation))?_scale(?:_inv|s|(_2))?")
_ACTIVATION_SCALE = re.compile(rf"(?:[qkv]|kv|prob|output)_(?:scale|zero_point)|{'|'.join(_INPUT_SCALES)}")


@dataclass(frozen=True, slots=True)
class StoredWeight:
    """One parameter of the model, with every tensor that it is stored in. The first holds the codes or values."""

    name: str
    tensors: tuple[str, ...]
    #: As the model sees it, unpacked.
    shape: tuple[int, ...]
    packing: Packing
    bits: int
    group: int | None
    nbytes: int
    #: Why no loader could decode it, if so.
    fault: str | None = None
    #: Of FP8, INT8 and FP4: the tensor that holds the weight's scales.
    scales: str | None = None
    inputs: DeclaredInputs | None = None

    @property
    def input_scale(self) -> str | None:
        """The tensor that holds the scale of its inputs, if there is one."""
        sides = (name for name in self.tensors[1:] if name.startswith(self.module) and "zero" not in name[-10:])
        return next((name for name in sides if name.endswith(_INPUT_SCALES)), None)

    @property
    def global_scale(self) -> str | None:
        """The tensor that holds NVFP4's second scale, if there is one."""
        return next((name for name in self.tensors if name.endswith(("weight_global_scale", "_scale_2"))), None)

    @property
    def module(self) -> str:
        """The name of the module that holds it."""
        return self.name.removesuffix(".weight")

    @property
    def quantized(self) -> bool:
        """Whether it must be decoded to give its values."""
        return self.packing not in ("float", "integer")

    @property
    def parameters(self) -> int:
        """The number of its values once they are unpacked."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class StoredLayout:
    """A checkpoint's weights as they are packed, and what its config declares about them."""

    checkpoint: Checkpoint
    declaration: QuantizationConfig | None
    weights: dict[str, StoredWeight]
    #: The names of the modules that hold a matrix or a stack of them.
    matrices: ModuleNames
    #: The governing rule of each module that has one.
    rules: dict[str, Rule]

    def declared(self, module: str) -> Scheme | None:
        """Return the scheme that the config gives a module, if it gives one."""
        return _declared(self.declaration, self.rules, module)

    @property
    def attentions(self) -> list[str]:
        """The modules of the language model that compute keys."""
        modules = (weight.module.rpartition(".") for weight in self.weights.values() if len(weight.shape) == 2)
        return [parent for parent, _, part in modules if part in KEY_PARTS and role_of(parent) not in TOWERS]

    def label(self, weight: StoredWeight) -> str:
        """Return a short name for a weight's storage, such as `BF16` or `4-bit/64`."""
        if weight.packing in ("float", "integer", "fp8", "int8"):
            return self.checkpoint.tensors[weight.tensors[0]].dtype
        if weight.packing == "nvfp4":
            return str(NVFP4)
        width = "ternary" if weight.packing == "ternary" else f"{weight.bits}-bit"
        return f"{width}/{weight.group}" if weight.group else width


def read_stored_layout(checkpoint: Checkpoint) -> StoredLayout:
    """Group a checkpoint's tensors into weights, and work out the packing of each from its shapes and the config."""
    tensors = checkpoint.tensors
    declaration = _declaration(checkpoint)
    groups, activation_scales = _group_tensors(tensors, is_declared=declaration is not None)
    names = {main: _logical_name(main, members) for main, members in groups.items()}
    matrices = ModuleNames(name.removesuffix(".weight") for main, name in names.items() if len(tensors[main].shape) > 1)
    rules = declaration.resolve(matrices) if declaration else {}
    weights = {}
    for main, members in groups.items():
        name = names[main]
        module = name.removesuffix(".weight")
        declared = _declared(declaration, rules, module)
        sides = {member.rpartition(".")[2]: tensors[member] for member in members[1:]}
        if declaration and declaration.guesses and declared and module not in rules:
            declared = _guessed(tensors[main], sides.get("scales"), declared)
        scales = next(filter(_is_weight_scale, members[1:]), None)
        shape, packing, bits, group, fault = _unpack(main, tensors[main], sides, scales, declared)
        nbytes = sum(tensors[member].nbytes for member in members)
        governing = rules.get(module, declaration)
        inputs = governing.inputs if governing and packing not in ("float", "integer") else None
        weights[name] = StoredWeight(name, tuple(members), shape, packing, bits, group, nbytes, fault, scales, inputs)
    _attach(activation_scales, weights, tensors)
    return StoredLayout(checkpoint, declaration, weights, matrices, rules)


def _declaration(checkpoint: Checkpoint) -> QuantizationConfig | None:
    # ModelOpt's file is looked for only if the tensors could be its own, which spares other models a request.
    could_be_modelopt = any(info.dtype in ("F8_E4M3", "I8") for info in checkpoint.tensors.values())
    modelopt = None
    if could_be_modelopt and not checkpoint.config.get("quantization_config"):
        modelopt = checkpoint.side_object(MODELOPT_CONFIG)
    return declaration_of(checkpoint.config, checkpoint.side_object(JANG_CONFIG), modelopt)


def _group_tensors(tensors: Mapping[str, TensorInfo], *, is_declared: bool) -> tuple[dict[str, list[str]], list[str]]:
    """Return each weight's tensors under its main one, and the scales of activations that belong to no weight."""
    groups: dict[str, list[str]] = {}
    activation_scales = []
    quantized = is_declared or any(info.dtype.startswith("F8") for info in tensors.values())
    for name in tensors:
        owner = _owner(name, tensors)
        if quantized and owner == name and _ACTIVATION_SCALE.fullmatch(name.rpartition(".")[2]):
            activation_scales.append(name)
            continue
        members = groups.setdefault(owner, [owner])
        if name != owner:
            members.append(name)
    return groups, activation_scales


def _attach(scales: list[str], weights: dict[str, StoredWeight], tensors: Mapping[str, TensorInfo]) -> None:
    """Count each scale of the cache or of activations with the nearest matrix. Only the source's kernels use it."""
    if not scales:
        return
    under = {parent: name for name, weight in weights.items() if len(weight.shape) > 1 for parent in _parents(name)}
    for scale in scales:
        if name := next((under[parent] for parent in _parents(scale) if parent in under), None):
            weight = weights[name]
            weights[name] = replace(
                weight, tensors=(*weight.tensors, scale), nbytes=weight.nbytes + tensors[scale].nbytes
            )


def _parents(name: str) -> Iterator[str]:
    """Yield the modules around a tensor, from its own out to the model, whose name is empty."""
    while name:
        name = name.rpartition(".")[0]
        yield name


def _declared(declaration: QuantizationConfig | None, rules: dict[str, Rule], module: str) -> Scheme | None:
    if module in rules:
        return rules[module].scheme
    return declaration.default if declaration and module.startswith(declaration.scope) else None


def _guessed(codes: TensorInfo, scales: TensorInfo | None, default: Scheme) -> Scheme:
    """Return the scheme whose bits fit these shapes, at the default group size."""
    if not scales or not scales.count or not scales.shape or not codes.shape:
        return default
    return Scheme(max(1, 32 * codes.shape[-1] // (scales.shape[-1] * default.group)), default.group)


def _owner(name: str, tensors: Mapping[str, TensorInfo]) -> str:
    """Return the tensor of codes that a scale or the like belongs to. Any other tensor is its own owner."""
    module, _, leaf = name.rpartition(".")
    if leaf in _SIDE_LEAVES:
        owners = [f"{module}.{main}" for main in _MAIN_LEAVES]
    elif "_scale" in leaf and (joined := _JOINED.fullmatch(leaf)):
        owners = [f"{module}.{joined[1]}{ending}" for ending in ("", "_weight", "_blocks")]
    elif ".weight." in name:  # bitsandbytes
        owners = [name.partition(".weight.")[0] + ".weight"]
    else:
        return name
    return next((owner for owner in owners if owner in tensors and tensors[owner].dtype not in FLOAT_DTYPES), name)


def _is_weight_scale(name: str) -> bool:
    """Return whether a tensor holds a weight's scales, and not those of its inputs or a global scale."""
    leaf = name.rpartition(".")[2]
    if leaf in _SIDE_LEAVES:
        return leaf in _SCALES
    joined = _JOINED.fullmatch(leaf)
    return joined is not None and not any(joined.groups()[1:])


def _logical_name(main: str, members: list[str]) -> str:
    module, _, leaf = main.rpartition(".")
    if leaf in _MAIN_LEAVES[1:]:
        return f"{module}.weight"
    return main.removesuffix("_blocks") if len(members) > 1 else main


#: The `shape`, `packing`, `bits`, `group` and `fault` of a `StoredWeight`.
_Unpacked = tuple[tuple[int, ...], Packing, int, int | None, str | None]


def _unpack(
    name: str, main: TensorInfo, sides: dict[str, TensorInfo], scales: str | None, declared: Scheme | None
) -> _Unpacked:
    """Recognize a weight's packing from its main tensor and its `sides`, which are given by their names' last parts."""
    bits = DTYPE_BITS[main.dtype]
    leaf = name.rpartition(".")[2]
    if main.dtype in FLOAT_DTYPES:
        return main.shape, "float", bits, None, None
    if main.dtype.startswith("F8") and leaf not in _SIDE_LEAVES:
        return main.shape, "fp8", bits, None, None if scales else "it has no scale"
    if len(main.shape) < 2 or not main.count or (not sides and leaf not in _MAIN_LEAVES):
        return main.shape, "integer", bits, None, None
    if leaf == "qweight":
        return _gptq(main, sides)
    if leaf == "weight_packed" and main.dtype == "I32":
        return _by_rows("compressed", main, sides.get("weight_scale"), declared)
    if main.dtype == "U32":
        return _by_rows("mlx", main, sides.get("scales"), declared)
    if main.dtype == "U8" and "scales" in sides and main.shape[-1] % TERNARY_BYTES == 0:
        groups = (*main.shape[:-1], main.shape[-1] // TERNARY_BYTES)
        fault = None if sides["scales"].shape == groups else "its scales do not match its codes"
        return (*groups[:-1], groups[-1] * TERNARY_GROUP), "ternary", 2, TERNARY_GROUP, fault
    if leaf.endswith("_blocks"):
        return (*main.shape[:-2], 2 * main.shape[-2] * main.shape[-1]), "mxfp4", 4, 2 * main.shape[-1], None
    if scales and _is_mxfp4(main, sides[scales.rpartition(".")[2]], scales):
        return (*main.shape[:-1], 2 * main.shape[-1]), "mxfp4", MXFP4.bits, MXFP4.group, None
    grid = sides[scales.rpartition(".")[2]] if scales else TensorInfo("", ())
    if (main.dtype, grid.dtype) == ("U8", "F8_E4M3") and grid.shape == (*main.shape[:-1], main.shape[-1] / 8):
        fault = None if any(side.endswith(("weight_global_scale", "_scale_2")) for side in sides) else _NO_GLOBAL
        return (*main.shape[:-1], 2 * main.shape[-1]), "nvfp4", NVFP4.bits, NVFP4.group, fault
    if main.dtype == "I8" and len(main.shape) == 2 and grid.dtype in FLOAT_DTYPES:
        if grid.count == 1 or grid.shape in (main.shape[:1], (main.shape[0], 1)):
            return main.shape, "int8", bits, None, None
        if declared and declared.group > 0 and grid.shape == (main.shape[0], main.shape[1] / declared.group):
            return main.shape, "int8", bits, declared.group, None
    if main.dtype == "U8" and sides:  # There are two codes to a byte, as in bitsandbytes.
        return (*main.shape[:-1], 2 * main.shape[-1]), "other", 4, None, None
    return main.shape, "other", bits, None, None if sides else "it has no scale"


def _is_mxfp4(codes: TensorInfo, scales: TensorInfo, name: str) -> bool:
    """Return whether the tensors are MXFP4, with two codes to a byte.

    Float scales mean integer codes, except under the name that only FP8 loaders use.
    """
    fits = scales.shape == (*codes.shape[:-1], 2 * codes.shape[-1] / MXFP4.group)
    return fits and codes.dtype in ("U8", "I8") and (scales.dtype in ("U8", "F8_E8M0") or name.endswith("_scale_inv"))


def _by_rows(packing: Packing, codes: TensorInfo, scales: TensorInfo | None, declared: Scheme | None) -> _Unpacked:
    """Describe rows that are packed into 32-bit words. Shapes alone cannot tell 4/32 from 2/64, so the config must."""
    row_bits = 32 * codes.shape[-1]
    bits = declared.bits if declared and declared.bits else 4
    shape = (*codes.shape[:-1], row_bits // bits)
    if scales is None or not scales.count:
        return shape, packing, bits, None, "it has no scales"
    if not declared or not declared.bits:
        return shape, packing, bits, None, "the config gives it no bit width"
    if declared.group == WHOLE_ROW:
        return shape, packing, bits, None, None
    columns = scales.shape[-1] * declared.group if scales.shape else 0
    fits = scales.shape[:-1] == codes.shape[:-1] and -(-columns * bits // 32) == codes.shape[-1]
    fault = None if fits else f"its shapes do not match the declared {bits} bits and group {declared.group}"
    return (*codes.shape[:-1], columns) if fits else shape, packing, bits, declared.group, fault


def _gptq(codes: TensorInfo, sides: dict[str, TensorInfo]) -> _Unpacked:
    """Describe GPTQ, which packs along the input, or AWQ, which packs along the output.

    In both, the width of the zero points tells the bits.
    """
    scales = sides.get("scales")
    zeros = sides.get("qzeros")
    if not scales or not zeros or any(len(info.shape) != 2 or not info.count for info in (codes, scales, zeros)):
        return codes.shape, "gptq", 4, None, "it lacks scales or zero points"
    groups, rows = scales.shape
    bits = max(1, 32 * zeros.shape[1] // rows)
    awq = codes.shape[1] != rows
    columns = codes.shape[0] if awq else 32 * codes.shape[0] // bits
    group = columns // groups if columns % groups == 0 else 1 << (columns // groups).bit_length()
    fits = zeros.shape[0] == groups and bits <= 8 and (not awq or codes.shape[1] == zeros.shape[1])
    return (rows, columns), "awq" if awq else "gptq", bits, group, None if fits else "its tensors' shapes disagree"
