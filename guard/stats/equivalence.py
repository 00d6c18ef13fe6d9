"""Showing that an effect is small, which failing to find one does not."""

import numpy as np
from numpy.typing import ArrayLike

from guard.stats.intervals import Statistic, resample

_ALPHA = 0.05


def equivalence_bound(
    effect: Statistic, clusters: ArrayLike, largest: float, draws: int = 1000
) -> float | None:
    """The smallest margin within which two one-sided tests at 5% both place the effect.

    That is the far end of its 90% interval. A bootstrap of clusters that all agree has no width,
    however few they are. So the bound is at least the share of clusters that could have gone
    unseen, times the `largest` effect that one can have.
    """
    names = np.asarray(clusters)
    if not len(names) or not len(values := resample(effect, names, draws)):
        return None
    unseen = 1 - _ALPHA ** (1 / len(np.unique(names)))
    return float(max(*np.abs(np.quantile(values, [_ALPHA, 1 - _ALPHA])), unseen * largest))
