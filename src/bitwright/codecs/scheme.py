"""Schemes, which name the number type in which a tensor is stored. This module needs no torch."""

import re
from dataclasses import dataclass

from bitwright.errors import BitwrightError


@dataclass(frozen=True, order=True)
class Scheme:
    """A number type with `bits` per weight and a scale for each `group` of columns. It is written as in `4/64`."""

    bits: int
    group: int
    #: The name of a scheme that is not the format's ordinary grid.
    name: str = ""

    def __str__(self) -> str:
        return self.name or f"{self.bits}/{self.group}"


#: This keeps the source's values.
FLOAT = Scheme(0, 0, "float")
MXFP4 = Scheme(4, 32, "mxfp4")
MXFP8 = Scheme(8, 32, "mxfp8")
NVFP4 = Scheme(4, 16, "nvfp4")
#: These two have a scale for each row.
FP8 = Scheme(8, 0, "fp8")
INT8 = Scheme(8, 0, "int8")
#: This has a scale for each square block.
FP8_BLOCK = Scheme(8, 128, "fp8-block")
#: GPUs multiply these as they are, with the inputs rounded to the same type.
NATIVE = (FP8, FP8_BLOCK, INT8, NVFP4, MXFP4, MXFP8)

TERNARY_GROUP = 128
#: The codes of a ternary group take this many bytes, at five to a byte.
TERNARY_BYTES = 26
TERNARY = Scheme(2, TERNARY_GROUP, "ternary")

#: In these GGUF types, a code stands for several weights.
CODEBOOKS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
#: Only recent builds of llama.cpp have this type.
Q2_0 = Scheme(2, 64, "Q2_0")
#: Where two types have the same bits and group, `--bits` takes the first.
GGUF_TYPES = (
    Scheme(2, 16, "Q2_K"),
    Scheme(3, 16, "Q3_K"),
    Scheme(4, 32, "Q4_K"),
    Scheme(5, 32, "Q5_K"),
    Scheme(6, 16, "Q6_K"),
    Scheme(4, 32, "IQ4_XS"),
    Scheme(4, 32, "IQ4_NL"),
    Scheme(4, 32, "Q4_0"),
    Scheme(4, 32, "Q4_1"),
    Scheme(5, 32, "Q5_0"),
    Scheme(5, 32, "Q5_1"),
    Scheme(8, 32, "Q8_0"),
    Scheme(1, 256, "IQ1_S"),
    Scheme(1, 256, "IQ1_M"),
    Scheme(2, 256, "IQ2_XXS"),
    Scheme(2, 256, "IQ2_XS"),
    Scheme(2, 256, "IQ2_S"),
    Scheme(3, 256, "IQ3_XXS"),
    Scheme(3, 256, "IQ3_S"),
    Scheme(2, 256, "TQ2_0"),
    Scheme(2, 256, "TQ1_0"),
    Scheme(1, 128, "Q1_0"),
    Q2_0,
    MXFP4,
    NVFP4,
)

#: A scheme that was asked for by its bits alone has this group.
ANY_GROUP = 0

_NAMED = {scheme.name.lower(): scheme for scheme in (FLOAT, *NATIVE, TERNARY, *GGUF_TYPES)} | {"16": FLOAT}


def parse_scheme(text: str) -> Scheme:
    """Parse a scheme that is written as `BITS`, as `BITS/GROUP`, or by its name in any letter case."""
    text = text.strip().lower()
    if text in _NAMED:
        return _NAMED[text]
    found = re.fullmatch(r"([1-9]\d?)(?:\s*/\s*([1-9]\d{0,5}))?", text)
    if not found:
        raise BitwrightError(f"{text!r} is not a scheme. Write bits and a group size, like 4 or 4/64, or write float.")
    bits, group = found.groups()
    return Scheme(int(bits), int(group) if group else ANY_GROUP)
