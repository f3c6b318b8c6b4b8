"""A 95% interval for the mean KL of text like that which was scored."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

MIN_WINDOWS = 7

#: The bootstrap makes its draws in rounds, to bound its memory.
_ROUNDS = 20
_DRAWS = 100
#: A window that was not drawn is allowed for at these multiples of the lowest and the highest that were.
_UNSEEN = 0.5, 3.0


def mean_interval(kl: NDArray[np.float64], windows: NDArray[np.int64]) -> tuple[float, float] | None:
    """Return a 95% interval for the mean, from each token's KL and id, [windows, length].

    There is none where the windows are too few, or share their text.

    Tokens of one window are far from independent, so whole windows are reweighted, by the Bayesian bootstrap. A few
    of them often miss the rare kind of text that is far worse, so each end takes one window more than was seen, as
    Gaffke's bound does.
    """
    if len(kl) < MIN_WINDOWS or _overlap(windows[0], windows[1]):
        return None
    means = kl.mean(1)
    with_low = np.append(means, _UNSEEN[0] * means.min())
    with_high = np.append(means, _UNSEEN[1] * means.max())
    ends = np.stack([with_low, with_high])
    generator = np.random.default_rng(0)
    flat_prior = np.ones(len(means) + 1)
    low, high = np.hstack([ends @ generator.dirichlet(flat_prior, _DRAWS).T for _ in range(_ROUNDS)])
    return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))


def ratio_interval(first: Sequence[float], second: Sequence[float]) -> tuple[float, float] | None:
    """Return a 95% interval for the ratio of two models' mean KLs, from their KLs on each of the same windows.

    A window that is hard for one model is hard for both, so the ratio is far surer than either mean.
    """
    if len(first) < MIN_WINDOWS or not any(second):
        return None
    weights = np.random.default_rng(0).dirichlet(np.ones(len(first)), _ROUNDS * _DRAWS)
    low, high = np.quantile(weights @ np.array(first) / (weights @ np.array(second)), [0.025, 0.975])
    return float(low), float(high)


def _overlap(first: NDArray[np.int64], second: NDArray[np.int64]) -> bool:
    """Return whether a window ends as the next begins, by more than chance. Even spacing makes one pair enough."""
    length = len(first)
    starts = np.flatnonzero(first[: length - length // 16] == second[0])
    return any(np.array_equal(first[start:], second[: length - start]) for start in starts)
