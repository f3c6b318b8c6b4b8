"""Match module names against patterns from a stranger's config, as the loaders do, in bounded time."""

import fnmatch
import math
import time
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import regex

from bitwright.errors import BitwrightError

MAX_PATTERN_LENGTH = 2_000
MAX_REPEATS = 100_000  # This limits the product of a pattern's counted repeats, which compiling unrolls.
MATCH_SECONDS = 10.0  # This is for all of a config's patterns together.

_PLAIN = regex.compile(r"[\w.]+", regex.ASCII)


@dataclass(frozen=True)
class Pattern:
    """A pattern from a config, with the way in which that config's loader matches it."""

    text: str
    #: exact; search: a regex found anywhere; start: a regex at the start; parts: a regex that ends on a dot, or a
    #: suffix; within: a substring; glob.
    style: Literal["exact", "search", "start", "parts", "within", "glob"]

    def __str__(self) -> str:
        return self.text


class BadPatternError(BitwrightError):
    """A pattern that no loader could compile."""


class ModuleNames:
    """Module names, prepared so that thousands of patterns can be tried on a hundred thousand of them."""

    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(name for name in names if "\n" not in name)
        self._seconds_left = MATCH_SECONDS

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def matching(self, pattern: Pattern) -> list[str]:
        """Return the names that a pattern matches. All calls share one limit on their time."""
        if pattern.style == "exact":
            return [pattern.text] if pattern.text in self._names else []
        start = time.monotonic()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            return list(dict.fromkeys(self._matching(pattern, start + self._seconds_left)))
        except TimeoutError as error:
            raise BitwrightError(
                f"The config's patterns take over {MATCH_SECONDS:.0f} seconds to match, the last being "
                f"{pattern.text[:80]!r}. They would hang a loader too: simplify them."
            ) from error
        finally:
            self._seconds_left -= time.monotonic() - start

    @cached_property
    def _lines(self) -> str:
        return "\n" + "\n".join(self._names) + "\n"

    @cached_property
    def _forwards(self) -> list[str]:
        return sorted(self._names)

    @cached_property
    def _backwards(self) -> list[str]:
        return sorted(name[::-1] for name in self._names)

    def _matching(self, pattern: Pattern, deadline: float) -> Iterator[str]:
        text = pattern.text
        if pattern.style == "within":
            yield from self._containing(text)
        elif pattern.style == "parts":
            yield from (name[::-1] for name in _starting(self._backwards, text[::-1]))
            if _PLAIN.fullmatch(text):
                yield from _starting(self._forwards, f"{text.removesuffix('.')}.")
            else:
                yield from self._found(pattern, rf"^(?:{text})(?:(?<=\.)|(?=\.|$))", deadline)
        elif pattern.style == "glob":
            yield from self._found(pattern, f"^{fnmatch.translate(text)}", deadline)
        elif text.startswith(".*") and not text.startswith((".*?", ".*+")) and "|" not in text:
            yield from self._found(pattern, text[2:], deadline)  # It matches the same, without a quadratic search.
        else:
            yield from self._found(pattern, text if pattern.style == "search" else f"^(?:{text})", deadline)

    def _containing(self, text: str) -> Iterator[str]:
        position = 0
        while text.strip() and (found := self._lines.find(text, position)) >= 0:
            name, position = self._line_at(found + 1)
            yield name

    def _found(self, pattern: Pattern, expression: str, deadline: float) -> Iterator[str]:
        compiled = _compile(pattern, expression)
        # One search over all the names finds the candidates, unless the pattern could look across a line's end.
        looks_around = regex.search(r"\(\?<?!|\\[AZz]|\(\?>|[*+?}]\+", expression)
        for name in self._names if looks_around else self._candidates(compiled, deadline):
            if compiled.search(name, timeout=max(0.0, deadline - time.monotonic())):
                yield name

    def _candidates(self, compiled: "regex.Pattern[str]", deadline: float) -> Iterator[str]:
        position = 1
        while position < len(self._lines):
            found = compiled.search(self._lines, position, timeout=max(0.0, deadline - time.monotonic()))
            if not found or found.start() >= len(self._lines):
                return
            name, end = self._line_at(found.start())
            position = end + 1
            yield name

    def _line_at(self, position: int) -> tuple[str, int]:
        """Return the name that holds this position or ends at it, and where it ends."""
        end = self._lines.index("\n", position)
        return self._lines[self._lines.rindex("\n", 0, position) + 1 : end], end


def _starting(ordered: list[str], start: str) -> list[str]:
    return ordered[bisect_left(ordered, start) : bisect_left(ordered, f"{start}\U0010ffff")] if start else []


def _compile(pattern: Pattern, expression: str) -> "regex.Pattern[str]":
    if len(pattern.text) > MAX_PATTERN_LENGTH or _repeats(pattern.text) > MAX_REPEATS:
        raise BitwrightError(f"The config's pattern {pattern.text[:80]!r} is too large to be genuine. Simplify it.")
    try:
        return regex.compile(expression, regex.MULTILINE)
    except (regex.error, RecursionError, OverflowError) as error:
        raise BadPatternError(f"{pattern.text!r} is not a valid regular expression ({error}). Correct it.") from error


def _repeats(text: str) -> int:
    return math.prod(max(1, int(number)) for number in regex.findall(r"\{\s*(\d+)", text))
