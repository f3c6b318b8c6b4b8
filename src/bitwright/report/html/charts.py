"""Lay out charts of points and lines for the SVG template."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

WIDTH, HEIGHT = 560, 320
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 16, 30, 44
_LEGEND_ROW, _LEGEND_CHARACTERS = 18, 36
_TICKS = 6


@dataclass(frozen=True)
class Series:
    """A series is one named set of points, drawn as a line, as dots or as both."""

    name: str
    points: Sequence[tuple[float, float]]
    line: bool = True
    dots: bool = False
    #: Written beside the points, in their order.
    labels: Sequence[str] = ()


class Axis:
    """An axis maps values to the pixels between `start` and `end`, with a small margin around the values."""

    def __init__(self, values: Sequence[float], start: float, end: float, *, log: bool, whole: bool = False) -> None:
        self.start = start
        self.end = end
        self._log = log
        #: Whether ticks fall only on whole numbers.
        self._whole = whole
        low, high = self._scaled(min(values)), self._scaled(max(values))
        margin = 0.04 * (high - low) or (0.3 if log else 0.05 * abs(low) or 0.5)
        self._low, self._high = low - margin, high + margin

    def place(self, value: float) -> float:
        """Return the pixel of a value."""
        return round(self.start + (self.end - self.start) * self._share(value), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """Return the pixel and the label of each tick, at round values."""
        if self._log and self._high - self._low > 1:
            powers = range(math.floor(self._low), math.ceil(self._high) + 1)
            values = [m * 10.0**p for p in powers for m in ((1, 2, 5) if self._high - self._low < 3 else (1,))]
        else:
            low, high = (10**end if self._log else end for end in (self._low, self._high))
            least = max((high - low) / _TICKS, self._whole)
            step = next(s for m in (1, 2, 5, 10) if (s := m * 10.0 ** math.floor(math.log10(least))) >= least)
            values = [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
        return [(self.place(value), f"{value:,.6g}") for value in values if 0 <= self._share(value) <= 1]

    def _scaled(self, value: float) -> float:
        return math.log10(value) if self._log else value

    def _share(self, value: float) -> float:
        return (self._scaled(value) - self._low) / (self._high - self._low)


@dataclass(frozen=True)
class Chart:
    """A chart draws its series on shared axes. With `log`, the vertical one is logarithmic."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    log: bool = False
    kind = "chart"
    width = WIDTH

    @cached_property
    def axes(self) -> tuple[Axis, Axis]:
        xs, ys = zip(*(point for series in self.series for point in series.points), strict=True)
        return (
            Axis(xs, _LEFT, WIDTH - _RIGHT, log=False, whole=all(isinstance(x, int) for x in xs)),
            Axis(ys, HEIGHT - _BOTTOM, _TOP, log=self.log and min(ys) > 0),
        )

    @property
    def legend(self) -> list[tuple[int, int, str]]:
        """Return where each series is named, below the chart. A long name keeps its end, where names differ."""
        names = [
            s.name if len(s.name) <= _LEGEND_CHARACTERS else f"…{s.name[1 - _LEGEND_CHARACTERS :]}" for s in self.series
        ]
        return [
            (_LEFT + i % 2 * (WIDTH - _LEFT) // 2, HEIGHT + 8 + i // 2 * _LEGEND_ROW, name)
            for i, name in enumerate(names)
            if name
        ]

    @property
    def height(self) -> int:
        return max((y + _LEGEND_ROW for _, y, _ in self.legend), default=HEIGHT)


def chart(title: str, x_label: str, y_label: str, series: Sequence[Series], *, log: bool = False) -> Chart | None:
    """Return a chart of the series that have points, or None if none has."""
    drawn = [one for one in series if one.points]
    return Chart(title, x_label, y_label, drawn, log) if drawn else None
