"""Bring a GGUF's speed on a CPU toward that of its size's preset, by adding a charge for time to each option's loss."""

from collections.abc import Sequence

import numpy as np

from bitwright.allocate.knapsack import Option, Options, choose, greedy, spare_bytes
from bitwright.allocate.units import Unit
from bitwright.codecs.scheme import Scheme
from bitwright.formats.gguf.format import Gguf
from bitwright.formats.gguf.presets import Times, no_time, preset_times, weight_times

#: The matrices may take this much of the preset's time, in reading a prompt and in generating, on each processor.
SLOWEST = 1.03
#: But the loss may be at most this multiple of the least: by default, and under `--hardware cpu`.
DEAREST = 1.03
DEAREST_FOR_CPU = 1.5

#: The first charge for all of the preset's time, as a share of the least loss.
_FIRST_CHARGE = 0.02
#: The factor by which a charge rises in each round while its time is too long.
_RISE = 1.12
_ROUNDS = 200
#: After so many rounds, each unit's charges vary at random by up to `_JITTER` of themselves.
_ROUNDS_WITHOUT_JITTER = 80
_JITTER = 0.3


def choose_with_speed(
    target: Gguf, units: Sequence[Unit], options: Options, budget: int, preset: str | None
) -> list[int]:
    """Return the index of each unit's option, as `knapsack.choose` does, but keep each time within the preset's.

    This is a Lagrangian relaxation. Each kind of time has a charge, which rises while that time is too long. The search
    ends when none is, or when the loss grows too large, and returns the choice whose worst time was the shortest.
    """
    limit = np.maximum(SLOWEST * preset_times(target.inventory, preset, budget), 1.0)
    # For each unit, the times of each of its schemes as shares of the limit.
    times = [np.array([_times(target, unit, scheme) for scheme in unit.schemes]) / limit for unit in units]
    # Where two times pull against each other, units that are alike would all flip together for ever.
    jitters = np.random.default_rng(0).uniform(-_JITTER, _JITTER, (len(units), *limit.shape))

    def with_charges(charges: Times, *, jittered: bool) -> list[list[Option]]:
        charged = []
        for unit_options, unit_times, jitter in zip(options, times, jitters, strict=True):
            costs = unit_times * charges
            if jittered:
                costs = costs * (1 + jitter)
            pairs = zip(unit_options, costs.sum((1, 2)), strict=True)
            charged.append([(size, loss + float(cost)) for (size, loss), cost in pairs])
        return charged

    def total_loss(chosen: Sequence[int]) -> float:
        return sum(unit_options[index][1] for unit_options, index in zip(options, chosen, strict=True))

    def total_times(chosen: Sequence[int]) -> Times:
        return sum((unit_times[index] for unit_times, index in zip(times, chosen, strict=True)), no_time())

    def worst_time(chosen: Sequence[int]) -> float:
        return float(total_times(chosen).max())

    chosen = choose(options, budget)
    least_loss = total_loss(chosen)
    most_loss = least_loss * (DEAREST_FOR_CPU if target.options.hardware == "cpu" else DEAREST)
    # With no loss to weigh it against, any charge decides.
    first_charge = _FIRST_CHARGE * (least_loss or 1e-9)
    charges = no_time()
    fastest = chosen
    for round_index in range(_ROUNDS):
        too_long = total_times(chosen) > 1
        if not too_long.any():
            break
        charges = np.maximum(charges * _RISE**too_long, first_charge * too_long)
        charged = with_charges(charges, jittered=round_index >= _ROUNDS_WITHOUT_JITTER)
        chosen, _ = greedy(charged, budget)
        # Only a choice that may be the last is worth the full search.
        if worst_time(chosen) <= 1 or total_loss(chosen) > most_loss:
            chosen = choose(charged, budget)
        if total_loss(chosen) > most_loss:
            break
        fastest = min(fastest, chosen, key=worst_time)
    return _with_tq2_for_tq1(units, options, fastest, budget)


def _with_tq2_for_tq1(units: Sequence[Unit], options: Options, chosen: Sequence[int], budget: int) -> list[int]:
    """Spend what is left of the budget on TQ2_0, which holds the same values as TQ1_0 and has a kernel on Metal."""
    chosen = list(chosen)
    spare = spare_bytes(options, chosen, budget)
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
    """Return the times that llama.cpp takes for a unit's weights in a scheme."""
    total = no_time()
    for weight in unit.weights:
        total = total + weight_times(target.inventory, weight, target.ggml_type(weight, scheme))
    return total
