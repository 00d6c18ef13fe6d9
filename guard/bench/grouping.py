"""Sorting trials into groups, and a group's mean."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from guard.core.estimate import Estimate
from guard.stats.intervals import bootstrap

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> defaultdict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def mean_estimate(values: ArrayLike) -> Estimate | None:
    """The mean of independent values."""
    array = np.asarray(values, dtype=float)
    return bootstrap(lambda rows: float(array[rows].mean()), range(len(array)))
