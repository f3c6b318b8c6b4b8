"""Parse and format byte counts as people type and read them."""

import re
from decimal import Decimal

from bitwright.errors import BitwrightError

_SIZE = re.compile(r"(\d+(?:[.,]\d+)?|\.\d+)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def parse_size(text: str) -> int:
    """Read `700MB`, `4,5 GB` or `4500MiB` as bytes."""
    found = _SIZE.fullmatch(text.strip())
    if not found:
        raise BitwrightError(f"{text!r} is not a size. Write it like 700MB, 4.5GB or 4500MiB.")
    number, prefix, binary = found.groups()
    if re.fullmatch(r"[1-9]\d{0,2},\d{3}", number):
        raise BitwrightError(
            f"The comma in {text!r} could mark decimals or thousands. "
            f"Write {number.replace(',', '.')} or {number.replace(',', '')}."
        )
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    base = 1024 if binary else 1000
    return int(Decimal(number.replace(",", ".")) * base**power)


def format_size(count: float, *, up: bool = False) -> str:
    """Write a byte count in decimal units. Rounded `up`, it reads back as no less."""
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if count >= 1000**power:
            digits = 2 if power > 2 else 1
            if up:
                last_digit = 10 ** (3 * power - digits)
                count += -count % last_digit
            return f"{count / 1000**power:.{digits}f} {unit}"
    return f"{count:.0f} B"


def as_bytes(size: int | str | None) -> int | None:
    """Return an option's size in bytes, whether it was given as a number or as text."""
    return parse_size(size) if isinstance(size, str) else size
