"""Choose one option per unit so that the summed loss is small and the bytes stay within a budget."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

Option = tuple[int, float]  # bytes, loss

_CORE_MOVES = 600  # how many departures from the greedy choice the exact search weighs
_STEPS = 20_000  # its resolution in bytes is the span that those moves cover, divided by this


def choose(units: Sequence[Sequence[Option]], budget: int) -> list[int]:
    """The index of each unit's option. The smallest options must fit.

    Buying the best loss per byte first is optimal until a step no longer fits. What that leaves unspent is settled by
    dynamic programming over the moves that are closest to paying for themselves.
    """
    chosen, rate = greedy(units, budget)
    _exchange(units, chosen, budget, rate)
    _spend_rest(units, chosen, budget)
    return chosen


def frontier(units: Sequence[Sequence[Option]], points: int) -> list[Option]:
    """The total bytes and loss of the best choices, at about so many sizes from the smallest to the largest."""
    chosen, steps = _steps(units)
    start = [options[index] for options, index in zip(units, chosen, strict=True)]
    sizes = np.cumsum([sum(size for size, _ in start), *(units[u][b][0] - units[u][a][0] for _, u, a, b in steps)])
    # Summed from the small end, where the losses would otherwise be lost in rounding.
    gains = [units[u][a][1] - units[u][b][1] for _, u, a, b in steps]
    losses = np.cumsum([sum(min(loss for _, loss in options) for options in units), *reversed(gains)])[::-1]
    shown = np.unique(
        np.searchsorted(sizes, np.geomspace(max(1, sizes[0]), sizes[-1], points).round()).clip(0, len(steps))
    )
    return [(int(sizes[i]), float(losses[i])) for i in shown]


def _spare(units: Sequence[Sequence[Option]], chosen: list[int], budget: int) -> int:
    return budget - sum(options[index][0] for options, index in zip(units, chosen, strict=True))


def _rate(smaller: Option, larger: Option) -> float:
    return (smaller[1] - larger[1]) / (larger[0] - smaller[0])


def _hull(options: Sequence[Option]) -> list[int]:
    """The options worth their bytes at some price, smallest first."""
    hull: list[int] = []
    for index in sorted(range(len(options)), key=options.__getitem__):
        if hull and options[index][1] >= options[hull[-1]][1]:
            continue
        while len(hull) > 1 and _rate(options[hull[-2]], options[hull[-1]]) <= _rate(options[hull[-1]], options[index]):
            hull.pop()
        hull.append(index)
    return hull


def _steps(units: Sequence[Sequence[Option]]) -> tuple[list[int], list[tuple[float, int, int, int]]]:
    """Each unit's smallest option, and every step up from there, best first: its rate, unit, start and end."""
    hulls = [_hull(options) for options in units]
    steps = [(_rate(units[u][a], units[u][b]), u, a, b) for u, hull in enumerate(hulls) for a, b in pairwise(hull)]
    return [hull[0] for hull in hulls], sorted(steps, key=lambda step: -step[0])


def greedy(units: Sequence[Sequence[Option]], budget: int) -> tuple[list[int], float]:
    """Also returns the loss per byte of the first step that did not fit."""
    chosen, steps = _steps(units)
    spare = _spare(units, chosen, budget)
    for rate, unit, smaller, larger in steps:
        spare -= units[unit][larger][0] - units[unit][smaller][0]
        if spare < 0:
            return chosen, rate
        chosen[unit] = larger
    return chosen, 0.0


def _exchange(units: Sequence[Sequence[Option]], chosen: list[int], budget: int, rate: float) -> None:
    moves = sorted(
        (loss - options[held][1] + rate * (size - options[held][0]), unit, index, size - options[held][0])
        for unit, (options, held) in enumerate(zip(units, chosen, strict=True))
        for index, (size, loss) in enumerate(options)
        if index != held
    )[:_CORE_MOVES]
    if not rate or not moves:
        return
    by_unit: dict[int, list[tuple[int, int]]] = {}
    for _, unit, index, extra in moves:
        by_unit.setdefault(unit, []).append((index, extra))
    spare = _spare(units, chosen, budget)
    reach = max(spare, *(abs(move[3]) for move in moves))
    grain = int(np.gcd.reduce([move[3] for move in moves])) or 1
    grain *= -(-4 * reach // (grain * _STEPS)) or 1
    middle = 2 * reach // grain + 1
    # best[middle + n]: the lowest change in loss for n more grains. Sizes round up, so the budget always holds.
    best: NDArray[np.float64] = np.full(2 * middle + 1, np.inf)
    best[middle] = 0.0
    trail = []
    for unit, options in by_unit.items():
        held = units[unit][chosen[unit]][1]
        shifts = [0, *(-(-extra // grain) for _, extra in options)]
        changes = [0.0, *(units[unit][index][1] - held for index, _ in options)]
        padded = np.pad(best, middle, constant_values=np.inf)
        table = np.stack([padded[middle - s :][: len(best)] + c for s, c in zip(shifts, changes, strict=True)])
        trail.append((unit, shifts, table.argmin(0).astype(np.int16)))
        best = table.min(0)
    place = int(best[: middle + spare // grain + 1].argmin())
    for unit, shifts, picks in reversed(trail):
        if pick := int(picks[place]):
            chosen[unit] = by_unit[unit][pick - 1][0]
            place -= shifts[pick]


def _spend_rest(units: Sequence[Sequence[Option]], chosen: list[int], budget: int) -> None:
    while True:
        spare = _spare(units, chosen, budget)
        gain, unit, index = max(
            (
                (options[held][1] - loss, unit, index)
                for unit, (options, held) in enumerate(zip(units, chosen, strict=True))
                for index, (size, loss) in enumerate(options)
                if size - options[held][0] <= spare
            ),
            default=(0.0, 0, 0),
        )
        if gain <= 0:
            return
        chosen[unit] = index
