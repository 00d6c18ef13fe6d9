"""Correlation between predicted and measured rates, and how high noise lets it go."""

import numpy as np
from numpy.typing import ArrayLike

from guard.core.arrays import Floats

_FLAT = 1e-9  # a spread this small is rounding error, which would correlate at random


def pearson(x: ArrayLike, y: ArrayLike) -> float:
    """Pearson's r, and 0 where either side is constant: a constant ranks nothing."""
    left, right = _centred(x), _centred(y)
    if _is_flat(left) or _is_flat(right):
        return 0.0
    return float(np.clip(left @ right / np.sqrt((left @ left) * (right @ right)), -1, 1))


def partial_correlation(x: ArrayLike, y: ArrayLike, control: ArrayLike) -> float:
    """Pearson's r between what `control` leaves unexplained of each. NaN if it leaves nothing."""
    left, right = _residual(x, control), _residual(y, control)
    return float("nan") if _is_flat(left) or _is_flat(right) else pearson(left, right)


def reliability(
    rates: Floats, samples: ArrayLike, errors: Floats, draws: int = 300, seed: int = 0
) -> float:
    """The mean correlation between two resamples of `rates` [conditions].

    A rate is redrawn from the binomial of its `samples`, or from a normal distribution where
    `errors` holds its standard error and not NaN. The square root is the noise ceiling.
    """
    random, counts = np.random.default_rng(seed), np.asarray(samples)
    shape = (draws, 2, len(rates))
    binomial = random.binomial(counts, np.clip(rates, 0, 1), shape) / counts
    normal = random.normal(rates, np.nan_to_num(errors), shape)
    return float(np.mean([pearson(*pair) for pair in np.where(np.isnan(errors), binomial, normal)]))


def ratio_error(numerators: Floats, denominators: Floats) -> float:
    """The standard error of sum(numerators) / sum(denominators) over two or more [items]."""
    total, items = denominators.sum(), len(denominators)
    residuals = numerators - denominators * numerators.sum() / total
    return float(np.sqrt(residuals @ residuals * items / (items - 1)) / total)


def _centred(values: ArrayLike) -> Floats:
    array = np.asarray(values, dtype=float)
    centred: Floats = array - array.mean()
    return centred


def _is_flat(centred: Floats) -> bool:
    return bool(np.abs(centred).max() < _FLAT)


def _residual(values: ArrayLike, control: ArrayLike) -> Floats:
    target, basis = _centred(values), _centred(control)
    return target if _is_flat(basis) else target - basis * (basis @ target) / (basis @ basis)
