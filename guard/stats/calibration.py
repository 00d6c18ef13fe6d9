"""Thresholds at a false positive rate, and how well scores serve as probabilities."""

import math

import numpy as np
from numpy.typing import ArrayLike


def examples_needed(rate: float) -> int:
    """With fewer benign scores than this, not even the highest is a threshold for `rate`."""
    return math.ceil(round(1 / rate, 9)) - 1


def threshold_at(benign: ArrayLike, rate: float) -> float:
    """The lowest benign score that a new one exceeds with a chance of at most `rate`.

    A new score is as likely to take any of n + 1 ranks, so this is the conformal quantile; the
    plain one flags more than it promises. With too few scores it is the highest.
    """
    ordered = np.sort(np.asarray(benign, float))
    rank = math.ceil(round((len(ordered) + 1) * (1 - rate), 9))
    return float(ordered[min(rank, len(ordered)) - 1])


def brier(labels: ArrayLike, probabilities: ArrayLike) -> float:
    return float(np.mean((np.asarray(probabilities, float) - np.asarray(labels, float)) ** 2))


def expected_calibration_error(
    labels: ArrayLike, probabilities: ArrayLike, bins: int = 10
) -> float:
    """The mean gap between probability and frequency, over bins of equal width."""
    truth, claimed = np.asarray(labels, float), np.asarray(probabilities, float)
    bin_of_row = np.minimum((claimed * bins).astype(int), bins - 1)
    return float(np.abs(np.bincount(bin_of_row, claimed - truth)).sum() / len(truth))
