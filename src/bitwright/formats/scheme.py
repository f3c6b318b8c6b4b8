"""How one tensor is stored."""

import re
from dataclasses import dataclass

from bitwright.errors import BitwrightError


@dataclass(frozen=True, order=True)
class Scheme:
    """`bits` per weight with a scale for each `group` of columns; written `4/64`. FLOAT keeps the source's values."""

    bits: int
    group: int

    def __str__(self) -> str:
        return "float" if self == FLOAT else f"{self.bits}/{self.group}"


FLOAT = Scheme(0, 0)


def parse_scheme(text: str) -> tuple[int, int | None]:
    """Read `BITS`, `BITS/GROUP`, or `float` (also spelled `16`), as bits and the group if one is given."""
    text = text.strip().lower()
    if text in ("float", "16"):
        return FLOAT.bits, FLOAT.group
    found = re.fullmatch(r"([1-9]\d?)(?:\s*/\s*([1-9]\d{0,5}))?", text)
    if not found:
        raise BitwrightError(f"{text!r} is not a scheme. Write bits and a group size, like 4 or 4/64, or write float.")
    return int(found[1]), int(found[2]) if found[2] else None
