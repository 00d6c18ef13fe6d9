"""A rising curve through noisy points."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import isotonic_regression

from guard.core.arrays import Floats


def monotone_fit(x: ArrayLike, y: ArrayLike, bins: int = 5) -> tuple[Floats, Floats]:
    """The knots of an isotonic fit to the means of equally full bins of x.

    Fitted to single points, its first knot would be the lowest of many noisy means.
    """
    xs, ys = np.asarray(x, float), np.asarray(y, float)
    edges = np.quantile(xs, np.arange(1, bins) / bins, method="lower")
    _, bin_of_point, sizes = np.unique(
        np.searchsorted(edges, xs), return_inverse=True, return_counts=True
    )
    centres, means = (np.bincount(bin_of_point, values) / sizes for values in (xs, ys))
    return centres, isotonic_regression(means, weights=sizes).x


def limit_at_zero(x: ArrayLike, y: ArrayLike, bins: int = 5) -> float:
    """The monotone fit's first piece, carried on to x = 0. NaN when x hardly varies."""
    knots, values = monotone_fit(x, y, bins)
    if len(knots) < 2:
        return float("nan")
    return float(values[0] - knots[0] * (values[1] - values[0]) / (knots[1] - knots[0]))
