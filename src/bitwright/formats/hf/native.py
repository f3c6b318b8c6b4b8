"""How a compressed-tensors config states each scheme, and its rounding of activations."""

from typing import Any, NamedTuple

from bitwright.codecs.scheme import FP8, FP8_BLOCK, INT8, MXFP4, MXFP8, NVFP4, Scheme

PACKED = "pack-quantized"
FP8_CACHE = {"num_bits": 8, "type": "float", "symmetric": True, "strategy": "tensor", "dynamic": False}


class _Stated(NamedTuple):
    """The fields of a config group that differ between schemes."""

    format: str
    weights: dict[str, Any]
    inputs: dict[str, Any]


_ROWS = {"strategy": "channel"}
_TOKENS = {"strategy": "token"}
_MX = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
_NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}
_STATED = {
    FP8: _Stated("float-quantized", _ROWS, _TOKENS),
    FP8_BLOCK: _Stated(
        "float-quantized",
        {"strategy": "block", "block_structure": [FP8_BLOCK.group] * 2},
        {"strategy": "group", "group_size": FP8_BLOCK.group},
    ),
    INT8: _Stated("int-quantized", _ROWS, _TOKENS),
    NVFP4: _Stated("nvfp4-pack-quantized", _NV, _NV | {"dynamic": "local"}),
    MXFP4: _Stated("mxfp4-pack-quantized", _MX, _MX),
    MXFP8: _Stated("mxfp8-quantized", _MX, _MX),
}


def config_group(scheme: Scheme, *, rounds_inputs: bool) -> dict[str, Any]:
    """Return a scheme's entry in `config_groups`, without its targets."""
    stated = _STATED.get(scheme) or _Stated(PACKED, {"strategy": "group", "group_size": scheme.group}, {})
    is_integer = scheme == INT8 or not scheme.name
    common = {"num_bits": scheme.bits, "type": "int" if is_integer else "float", "symmetric": True}
    group: dict[str, Any] = {"format": stated.format, "weights": common | stated.weights}
    if rounds_inputs:
        group["input_activations"] = common | {"dynamic": True} | stated.inputs
    elif is_integer:
        group["format"] = PACKED  # Servers take integers with 16-bit activations only if they are packed in words.
    return group
