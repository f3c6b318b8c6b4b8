"""Format the small pieces of text that every kind of report needs."""

from collections.abc import Iterable


def printable(value: object) -> str:
    """Spell out a value's control and direction characters, since names may come from a stranger's checkpoint."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in str(value))


def fold_numbers(numbers: Iterable[int]) -> str:
    """Join numbers into ranges, so that 0, 1, 2 and 5 become `0-2,5`."""
    runs: list[list[int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
