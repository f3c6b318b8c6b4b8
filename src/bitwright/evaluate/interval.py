"""A 95% interval for the mean KL of text like that which was scored."""

import numpy as np
from numpy.typing import NDArray

MIN_WINDOWS = 7

_BATCHES, _DRAWS = 20, 100
#: A window that was not drawn is allowed for at these multiples of the lowest and the highest that were.
_UNSEEN = 0.5, 3.0


def mean_interval(kl: NDArray[np.float64], windows: NDArray[np.int64]) -> tuple[float, float] | None:
    """From each token's KL and id, [windows, length]. None where windows are too few, or share their text.

    Tokens of one window are far from independent, so whole windows are reweighted, by the Bayesian bootstrap. A few
    of them often miss the rare kind of text that is far worse, so each end takes one window more than was seen, as
    Gaffke's bound does.
    """
    if len(kl) < MIN_WINDOWS or _overlap(windows[0], windows[1]):
        return None
    means, draw = kl.mean(1), np.random.default_rng(0).dirichlet
    ends = np.stack([np.append(means, _UNSEEN[0] * means.min()), np.append(means, _UNSEEN[1] * means.max())])
    low, high = np.hstack([ends @ draw(np.ones(len(means) + 1), _DRAWS).T for _ in range(_BATCHES)])
    return float(np.quantile(low, 0.025)), float(np.quantile(high, 0.975))


def _overlap(first: NDArray[np.int64], second: NDArray[np.int64]) -> bool:
    """Whether one ends as the next begins, by more than chance. Windows are evenly spaced, so one pair tells."""
    length = len(first)
    starts = np.flatnonzero(first[: length - length // 16] == second[0])
    return any(np.array_equal(first[start:], second[: length - start]) for start in starts)
