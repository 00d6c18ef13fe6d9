"""How well scores order two classes."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata

from guard.core.estimate import Estimate
from guard.stats.intervals import bootstrap


def auroc(labels: ArrayLike, scores: ArrayLike) -> float:
    """The chance that a positive outscores a negative, a tie counting half. NaN with one class.

    By ranks rather than through scikit-learn, whose input checks would dominate a bootstrap.
    """
    positive = np.asarray(labels, dtype=bool)
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if not positives or not negatives:
        return float("nan")
    wins = rankdata(scores)[positive].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * negatives))


def auroc_estimate(
    labels: ArrayLike, scores: ArrayLike, clusters: ArrayLike | None = None, seed: int = 0
) -> Estimate | None:
    truth, values = np.asarray(labels), np.asarray(scores)
    clusters = np.arange(len(truth)) if clusters is None else clusters
    return bootstrap(lambda rows: auroc(truth[rows], values[rows]), clusters, seed=seed)
