"""Tables of probabilities. The last axis is a variable's states, and sums to one."""

from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Table: TypeAlias = NDArray[np.float64]


def total_variation(p: Table, q: Table) -> Table:
    """TV(p, q) = sum |p - q| / 2.  (..., R) -> (...)"""
    return np.asarray(abs(p - q).sum(axis=-1) / 2)


def as_distribution(weights: ArrayLike) -> Table:
    """Clip at zero and normalise; uniform if nothing is left.  (..., R) -> same"""
    weights = np.maximum(weights, 0)
    weights[weights.sum(axis=-1) == 0] = 1
    return np.asarray(weights / weights.sum(axis=-1, keepdims=True))
