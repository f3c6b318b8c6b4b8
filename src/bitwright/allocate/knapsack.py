"""The multiple-choice knapsack: choose one option per unit, for a small summed loss within a budget of bytes."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

#: The bytes and the loss of one way to store a unit.
Option = tuple[int, float]
#: The options of each unit.
Options = Sequence[Sequence[Option]]

#: How many departures from the greedy choice the dynamic program weighs.
_CORE_MOVES = 600
#: Its resolution in bytes is the span that those moves cover, divided by this.
_TABLE_CELLS = 20_000


class _Upgrade(NamedTuple):
    """A step from one option on a unit's convex hull to the next larger one."""

    #: The loss that it saves per byte.
    rate: float
    unit: int
    #: The index of the larger option.
    option: int
    extra_bytes: int
    saved_loss: float


class _Move(NamedTuple):
    """A change of one unit from its chosen option to any other."""

    #: The change in loss, with the change in bytes charged at the greedy choice's marginal rate.
    reduced_cost: float
    unit: int
    option: int
    extra_bytes: int


def choose(units: Options, budget: int) -> list[int]:
    """Return the index of each unit's option. The smallest options together must fit the budget.

    Buying the best loss per byte first is optimal until a step no longer fits. What that leaves unspent is settled by
    dynamic programming over the moves that are closest to paying for themselves.
    """
    chosen, rate = greedy(units, budget)
    _exchange(units, chosen, budget, rate)
    _spend_rest(units, chosen, budget)
    return chosen


def greedy(units: Options, budget: int) -> tuple[list[int], float]:
    """Buy upgrades in the order of their loss per byte, until one does not fit.

    Return the index of each unit's option, and the loss per byte of that upgrade, which is 0 if all of them fitted.
    """
    chosen, upgrades = _upgrades(units)
    spare = spare_bytes(units, chosen, budget)
    for upgrade in upgrades:
        spare -= upgrade.extra_bytes
        if spare < 0:
            return chosen, upgrade.rate
        chosen[upgrade.unit] = upgrade.option
    return chosen, 0.0


def frontier(units: Options, points: int) -> list[Option]:
    """Return the total bytes and loss of the best choices, at about so many sizes from the smallest to the largest."""
    smallest, upgrades = _upgrades(units)
    sizes = np.cumsum([_total_bytes(units, smallest), *(upgrade.extra_bytes for upgrade in upgrades)])
    # The losses are summed from the least one up, or else the small ones would be lost in rounding.
    least_loss = sum(min(loss for _, loss in options) for options in units)
    losses = np.cumsum([least_loss, *(upgrade.saved_loss for upgrade in reversed(upgrades))])[::-1]
    wanted_sizes = np.geomspace(max(1, sizes[0]), sizes[-1], points).round()
    shown = np.unique(np.searchsorted(sizes, wanted_sizes).clip(0, len(upgrades)))
    return [(int(sizes[index]), float(losses[index])) for index in shown]


def spare_bytes(units: Options, chosen: Sequence[int], budget: int) -> int:
    """Return what a choice leaves of the budget."""
    return budget - _total_bytes(units, chosen)


def _total_bytes(units: Options, chosen: Sequence[int]) -> int:
    return sum(options[index][0] for options, index in zip(units, chosen, strict=True))


def _rate(smaller: Option, larger: Option) -> float:
    """Return the loss that the larger option saves for each byte that it adds."""
    return (smaller[1] - larger[1]) / (larger[0] - smaller[0])


def _hull(options: Sequence[Option]) -> list[int]:
    """List the options on the lower convex hull, smallest first. Only they are worth their bytes at some rate."""
    hull: list[int] = []
    for index in sorted(range(len(options)), key=options.__getitem__):
        if hull and options[index][1] >= options[hull[-1]][1]:
            continue
        while len(hull) > 1 and _rate(options[hull[-2]], options[hull[-1]]) <= _rate(options[hull[-1]], options[index]):
            hull.pop()
        hull.append(index)
    return hull


def _upgrades(units: Options) -> tuple[list[int], list[_Upgrade]]:
    """Return the index of each unit's smallest option, and every upgrade from there, the best rate first."""
    smallest = []
    upgrades = []
    for unit, options in enumerate(units):
        hull = _hull(options)
        smallest.append(hull[0])
        for start, end in pairwise(hull):
            extra_bytes = options[end][0] - options[start][0]
            saved_loss = options[start][1] - options[end][1]
            upgrades.append(_Upgrade(saved_loss / extra_bytes, unit, end, extra_bytes, saved_loss))
    upgrades.sort(key=lambda upgrade: -upgrade.rate)
    return smallest, upgrades


def _core_moves(units: Options, chosen: list[int], rate: float) -> list[_Move]:
    """List the moves that come closest to paying for themselves when a byte costs `rate`."""
    moves = []
    for unit, (options, current) in enumerate(zip(units, chosen, strict=True)):
        current_size, current_loss = options[current]
        for index, (size, loss) in enumerate(options):
            if index != current:
                extra_bytes = size - current_size
                moves.append(_Move(loss - current_loss + rate * extra_bytes, unit, index, extra_bytes))
    return sorted(moves)[:_CORE_MOVES]


def _exchange(units: Options, chosen: list[int], budget: int, rate: float) -> None:
    """Improve `chosen` in place by the best set of core moves, at most one for each unit, that fits the budget."""
    moves = _core_moves(units, chosen, rate)
    if not rate or not moves:
        return
    moves_of: dict[int, list[_Move]] = {}
    for move in moves:
        moves_of.setdefault(move.unit, []).append(move)

    # Bytes are counted in grains, and the table spans twice the largest move on either side of the greedy choice.
    spare = spare_bytes(units, chosen, budget)
    reach = max(spare, *(abs(move.extra_bytes) for move in moves))
    grain = int(np.gcd.reduce([move.extra_bytes for move in moves])) or 1
    grain *= _divide_up(4 * reach, grain * _TABLE_CELLS) or 1
    middle = 2 * reach // grain + 1

    # best[middle + n] is the lowest change in loss for n more grains. Sizes round up, so the budget always holds.
    best: NDArray[np.float64] = np.full(2 * middle + 1, np.inf)
    best[middle] = 0.0
    trail = []
    for unit, unit_moves in moves_of.items():
        current_loss = units[unit][chosen[unit]][1]
        # Row 0 of the table leaves the unit as it is, and each other row makes one of its moves.
        shifts = [0, *(_divide_up(move.extra_bytes, grain) for move in unit_moves)]
        changes = [0.0, *(units[unit][move.option][1] - current_loss for move in unit_moves)]
        padded = np.pad(best, middle, constant_values=np.inf)
        table = np.stack(
            [padded[middle - shift :][: len(best)] + change for shift, change in zip(shifts, changes, strict=True)]
        )
        trail.append((unit, shifts, table.argmin(0).astype(np.int16)))
        best = table.min(0)

    # Walk back from the best cell that is within the budget.
    cell = int(best[: middle + spare // grain + 1].argmin())
    for unit, shifts, best_rows in reversed(trail):
        row = int(best_rows[cell])
        if row:
            chosen[unit] = moves_of[unit][row - 1].option
            cell -= shifts[row]


def _spend_rest(units: Options, chosen: list[int], budget: int) -> None:
    """Make the single change to `chosen` that saves the most loss and still fits, until no change saves any."""
    while True:
        spare = spare_bytes(units, chosen, budget)
        affordable = (
            (options[current][1] - loss, unit, index)
            for unit, (options, current) in enumerate(zip(units, chosen, strict=True))
            for index, (size, loss) in enumerate(options)
            if size - options[current][0] <= spare
        )
        saved_loss, unit, index = max(affordable, default=(0.0, 0, 0))
        if saved_loss <= 0:
            return
        chosen[unit] = index


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
