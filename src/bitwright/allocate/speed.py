"""Keep a GGUF about as fast as llama.cpp's preset of its size, by adding a price for time to each option's loss."""

from collections.abc import Sequence

import numpy as np

from bitwright.allocate.knapsack import Option, choose, greedy
from bitwright.allocate.units import Unit
from bitwright.codecs.scheme import FLOAT, Scheme
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.presets import Times, no_time, preset_times, weight_times

#: The matrices may take this much of the preset's time, in reading a prompt and in generating, on each processor.
SLOWEST = 1.03
#: But no more than this much of the least loss is paid for that.
DEAREST = 1.5

_FIRST_PRICE = 0.02  # as a share of the loss, for all of the preset's time
_RISE = 1.12
_PLAIN_ROUNDS, _ROUNDS, _SPREAD = 80, 200, 0.3


def choose_with_speed(
    target: Gguf, units: Sequence[Unit], options: Sequence[Sequence[Option]], budget: int, preset: str | None
) -> list[int]:
    """As `knapsack.choose`. The price of whichever time is too long rises, until none is."""
    limit = np.maximum(SLOWEST * preset_times(target.inventory, preset, budget), 1.0)
    times = [np.array([_times(target, unit, scheme) for scheme in unit.schemes]) / limit for unit in units]

    # Where two times pull against each other, units that are alike would all flip together for ever.
    unlike = np.random.default_rng(0).uniform(-_SPREAD, _SPREAD, (len(units), *limit.shape))

    def charged(prices: Times, spread: float) -> list[list[Option]]:
        extras = ((own * prices * (1 + spread * odd)).sum((1, 2)) for own, odd in zip(times, unlike, strict=True))
        return [
            [(size, loss + float(extra)) for (size, loss), extra in zip(own, more, strict=True)]
            for own, more in zip(options, extras, strict=True)
        ]

    def loss(chosen: Sequence[int]) -> float:
        return sum(own[index][1] for own, index in zip(options, chosen, strict=True))

    def slowness(chosen: Sequence[int]) -> Times:
        return sum((own[index] for own, index in zip(times, chosen, strict=True)), no_time())

    prices, chosen = no_time(), choose(options, budget)
    least, best = loss(greedy(options, budget)[0]), chosen
    for turn in range(_ROUNDS):
        if not (long := slowness(chosen) > 1).any():
            break
        # With no loss to weigh it against, any price decides.
        prices = np.maximum(prices * _RISE**long, _FIRST_PRICE * (least or 1e-9) * long)
        priced = charged(prices, turn >= _PLAIN_ROUNDS)
        if loss(tried := greedy(priced, budget)[0]) > DEAREST * least:
            break
        chosen = tried if slowness(tried).max() > 1 else choose(priced, budget)
        best = min(best, chosen, key=lambda own: float(slowness(own).max()))
    return _with_tq2_for_tq1(units, options, best, budget)


def _with_tq2_for_tq1(
    units: Sequence[Unit], options: Sequence[Sequence[Option]], chosen: Sequence[int], budget: int
) -> list[int]:
    """Spend what is left of the budget on TQ2_0, which holds the same values as TQ1_0 and has a kernel on Metal."""
    chosen = list(chosen)
    spare = budget - sum(choices[index][0] for choices, index in zip(options, chosen, strict=True))
    for number, unit in enumerate(units):
        names = [scheme.name for scheme in unit.schemes]
        if names[chosen[number]] == "TQ1_0" and "TQ2_0" in names:
            wider = names.index("TQ2_0")
            extra = options[number][wider][0] - options[number][chosen[number]][0]
            if extra <= spare:
                chosen[number] = wider
                spare -= extra
    return chosen


def _times(target: Gguf, unit: Unit, scheme: Scheme) -> Times:
    kinds = ((w, target.float_dtype(w) if scheme == FLOAT else scheme.name.upper()) for w in unit.weights)
    return sum((weight_times(target.inventory, weight, kind) for weight, kind in kinds), no_time())
