"""The scores of all small sets of variables at once. Every family's score is a difference of two.

A set is a row of column numbers, in rising order and padded with -1 in front. Its *rank* is its
place in the list of all sets: by size, and then by their last member, their last but one and so on.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from refbn.bayes.bdeu import log_rising
from refbn.bayes.distinct import merge
from refbn.bayes.rows import Rows
from refbn.bayes.tables import Table
from refbn.progress import Progress, steps

LogRising: TypeAlias = Callable[[float, Rows], Table]
NO_MEMBER = -1
CELLS_AT_ONCE = 2**17


def count_sets(n_variables: int, largest: int) -> int:
    return sum(math.comb(n_variables, size) for size in range(min(largest, n_variables) + 1))


def all_sets(n_variables: int, largest: int) -> Rows:
    """Those with at most `largest` members, by rank.  -> (sets, largest)"""
    falling = range(n_variables - 1, -1, -1)
    sets = [
        (NO_MEMBER,) * (largest - size) + members[::-1]
        for size in range(largest + 1)
        for members in reversed(list(itertools.combinations(falling, size)))
    ]
    return np.array(sets, np.int64).reshape(len(sets), largest)


def rank(sets: Rows, n_variables: int) -> Rows:
    """The number of smaller sets, plus C(c_1, 1) + C(c_2, 2) + ... for the members c_1 < c_2 < ...

    The members may come in any order.  (sets, any width) -> (sets,)
    """
    sets = np.sort(sets, axis=1)
    choose = _binomials(n_variables, sets.shape[1])
    is_member = sets != NO_MEMBER
    smaller = np.cumsum([0, *choose[n_variables]])[is_member.sum(axis=1)]
    return np.asarray(smaller + (choose[sets, is_member.cumsum(axis=1)] * is_member).sum(axis=1))


def set_scores(
    sizes: Sequence[int],
    rows: Rows,
    largest: int,
    ess: float,
    rising: LogRising = log_rising,
    progress: Progress | None = None,
) -> Table:
    """bdeu.set_score of each of all_sets(M, largest), for whole rows.

    Sets that differ in their first member alone have consecutive ranks, and share one histogram.
    """
    first, which = merge(rows)
    columns, copies = np.ascontiguousarray(rows[first].T), np.bincount(which).astype(np.float64)
    at_once = max(1, CELLS_AT_ONCE // max(len(first), 1))
    weights = np.tile(copies, min(at_once, len(sizes)))
    scores = [float(rising(ess, np.array([len(rows)]))[0])]
    for padded in steps(all_sets(len(sizes), largest - 1).tolist(), progress):
        others = [column for column in padded if column != NO_MEMBER]
        if not (n_first := min(others, default=len(sizes))):
            continue
        group, n_groups = _groups(columns, sizes, others)
        share = ess / math.prod(sizes[column] for column in others)
        for start in range(0, n_first, at_once):
            own = np.array(sizes[start : min(start + at_once, n_first)])
            # Each set gets a stretch of the histogram: its first member's states, times the groups.
            ends = own.cumsum() * n_groups
            cells = columns[start : start + len(own)] * n_groups + group
            cells += (ends - own * n_groups)[:, None]
            filled, counts = _histogram(cells.ravel(), weights[: cells.size], ends[-1])
            owner, terms = ends.searchsorted(filled, "right"), np.empty(len(filled))
            for size in set(own.tolist()):
                alike = own[owner] == size
                terms[alike] = rising(share / size, counts[alike])
            scores += np.bincount(owner, terms, len(own)).tolist()
    return np.array(scores)


def _groups(columns: Rows, sizes: Sequence[int], members: list[int]) -> tuple[Rows, int]:
    """A number for each row's configuration of these columns, and one more than the largest."""
    group, n_groups = np.zeros(columns.shape[1], np.int64), 1
    for column in members:
        group, n_groups = group * sizes[column] + columns[column], n_groups * sizes[column]
        if n_groups > len(group):
            seen, group = np.unique(group, return_inverse=True)
            n_groups = len(seen)
    return group, n_groups


def _histogram(cells: Rows, weights: Table, size: int) -> tuple[Rows, Rows]:
    """The cells that occur, and the weight of each."""
    if size > 16 * len(cells):
        filled, cells = np.unique(cells, return_inverse=True)
        return filled, np.bincount(cells, weights).astype(np.int64)
    counts = np.bincount(cells, weights)
    filled = np.flatnonzero(counts)
    return filled, counts[filled].astype(np.int64)


@functools.cache
def _binomials(n: int, k: int) -> Rows:
    return np.array([[math.comb(i, j) for j in range(k + 1)] for i in range(n + 1)])
