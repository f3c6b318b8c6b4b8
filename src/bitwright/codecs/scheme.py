"""How one tensor is stored."""

import re
from dataclasses import dataclass

from bitwright.errors import BitwrightError


@dataclass(frozen=True, order=True)
class Scheme:
    """`bits` per weight with a scale for each `group` of columns; written `4/64`. FLOAT keeps the source's values."""

    bits: int
    group: int
    #: The name of a scheme that is not the format's ordinary grid.
    name: str = ""

    @property
    def is_coarse(self) -> bool:
        return self.name in (*CODEBOOKS, "Q2_K") and self.bits <= 2

    def __str__(self) -> str:
        return self.name or f"{self.bits}/{self.group}"


FLOAT = Scheme(0, 0, "float")
MXFP4, MXFP8, NVFP4 = Scheme(4, 32, "mxfp4"), Scheme(8, 32, "mxfp8"), Scheme(4, 16, "nvfp4")
#: These have a scale for each row, or for each square block.
FP8, INT8, FP8_BLOCK = Scheme(8, 0, "fp8"), Scheme(8, 0, "int8"), Scheme(8, 128, "fp8-block")
#: Those that GPUs multiply as they are, with inputs rounded likewise.
NATIVE = (FP8, FP8_BLOCK, INT8, NVFP4, MXFP4, MXFP8)
TERNARY_GROUP, TERNARY_BYTES = 128, 26
TERNARY = Scheme(2, TERNARY_GROUP, "ternary")
CODEBOOKS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")
#: Of two with the same bits and group, `--bits` takes the first.
GGUF_TYPES = (
    *(Scheme(bits, 32 if bits in (4, 5) else 16, f"Q{bits}_K") for bits in range(2, 7)),
    *(Scheme(4, 32, name) for name in ("IQ4_XS", "IQ4_NL", "Q4_0", "Q4_1")),
    *(Scheme(int(name[1]), 32, name) for name in ("Q5_0", "Q5_1", "Q8_0")),
    *(Scheme(int(name[2]), 256, name) for name in CODEBOOKS),
    *(Scheme(2, 256, name) for name in ("TQ2_0", "TQ1_0")),
    Scheme(1, 128, "Q1_0"),
    MXFP4,
    NVFP4,
)
#: The group of a scheme that was asked for by its bits alone.
ANY_GROUP = 0

_NAMED = {scheme.name.lower(): scheme for scheme in (FLOAT, *NATIVE, TERNARY, *GGUF_TYPES)} | {"16": FLOAT}


def parse_scheme(text: str) -> Scheme:
    """Read `BITS`, `BITS/GROUP`, or a name."""
    text = text.strip().lower()
    if text in _NAMED:
        return _NAMED[text]
    found = re.fullmatch(r"([1-9]\d?)(?:\s*/\s*([1-9]\d{0,5}))?", text)
    if not found:
        raise BitwrightError(f"{text!r} is not a scheme. Write bits and a group size, like 4 or 4/64, or write float.")
    return Scheme(int(found[1]), int(found[2]) if found[2] else ANY_GROUP)
