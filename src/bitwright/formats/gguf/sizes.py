"""The bytes of GGUF's types."""

from gguf.constants import GGML_QUANT_SIZES, GGMLQuantizationType


def fits(kind: str, shape: tuple[int, ...]) -> bool:
    return shape[-1] % int(GGML_QUANT_SIZES[GGMLQuantizationType[kind]][0]) == 0


def type_bytes(kind: str, parameters: int) -> int:
    block, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    return int(parameters // block * size)
