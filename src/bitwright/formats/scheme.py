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

    def __str__(self) -> str:
        return self.name or f"{self.bits}/{self.group}"


FLOAT = Scheme(0, 0, "float")
MXFP4 = Scheme(4, 32, "mxfp4")
TERNARY = Scheme(2, 128, "ternary")
#: The group of a scheme that was asked for by its bits alone.
ANY_GROUP = 0

_NAMED = {scheme.name: scheme for scheme in (FLOAT, MXFP4, TERNARY)} | {"16": FLOAT}


def parse_scheme(text: str) -> Scheme:
    """Read `BITS`, `BITS/GROUP`, or a name."""
    text = text.strip().lower()
    if text in _NAMED:
        return _NAMED[text]
    found = re.fullmatch(r"([1-9]\d?)(?:\s*/\s*([1-9]\d{0,5}))?", text)
    if not found:
        raise BitwrightError(f"{text!r} is not a scheme. Write bits and a group size, like 4 or 4/64, or write float.")
    return Scheme(int(found[1]), int(found[2]) if found[2] else ANY_GROUP)
