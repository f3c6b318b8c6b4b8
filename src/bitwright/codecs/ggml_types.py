"""The number and the block of each of ggml's types. This module needs no torch."""

from typing import NamedTuple

from gguf.constants import GGML_QUANT_SIZES


class GgmlType(NamedTuple):
    """A type's number in a file, and the weights and the bytes of one of its blocks."""

    number: int
    weights: int
    nbytes: int


#: The types by name. The gguf package lacks the newest.
GGML_TYPES = {"Q1_0": GgmlType(41, 128, 18), "Q2_0": GgmlType(42, 64, 18), "F8_E4M3": GgmlType(43, 1, 1)}
GGML_TYPES |= {kind.name: GgmlType(int(kind), *sizes) for kind, sizes in GGML_QUANT_SIZES.items()}
