"""The families that a search may choose from: each variable's parent sets, with their scores."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from refbn.bayes.fast_bdeu import NO_MEMBER, all_sets, rank, subset_ranks
from refbn.bayes.graph import MAX_CELLS
from refbn.bayes.rows import Rows
from refbn.bayes.tables import Table
from refbn.discovery.constraints import Constraints
from refbn.nn.layer import Mask

# On a grid, sums are exact. So graphs that must tie do tie, and the same one wins whether the
# scores were counted or came from the transformer.
GRID = 2.0**-20


class Families(NamedTuple):
    """Of one variable, with smaller sets first."""

    parents: Rows  # (sets, max_parents), padded with -1
    scores: Table  # (sets,)

    def within(self, variables: Mask) -> Mask:
        """Which have no parent but these.  (M,) -> (sets,)"""
        return np.asarray(np.append(variables, True)[self.parents].all(axis=1))

    def having(self, n_variables: int) -> Mask:
        """Whether a set has each variable.  -> (sets, M)"""
        has = np.zeros((len(self.parents), n_variables + 1), bool)
        np.put_along_axis(has, self.parents, True, axis=1)
        return has[:, :-1]

    def only(self, chosen: Mask) -> "Families":
        return Families(self.parents[chosen], self.scores[chosen])


def on_grid(set_scores: Table) -> Table:
    return np.round(set_scores / GRID) * GRID


def candidates(
    sizes: Sequence[int], set_scores: Table, max_parents: int, constraints: Constraints
) -> list[Families]:
    """Those that meet the constraints. A table may take its share of the cells of a network."""
    n = len(sizes)
    sets = all_sets(n, max_parents)
    every = Families(sets, set_scores[: len(sets)])
    cells = np.append(sizes, 1.0)[sets].prod(axis=1)
    found = []
    for child, (allowed, required) in enumerate(
        zip(constraints.allowed.T, constraints.required.T, strict=True)
    ):
        has_required = np.append(required, False)[sets].sum(axis=1) == required.sum()
        room = min(MAX_CELLS / n / sizes[child], constraints.max_configurations)
        room = max(room, math.prod(np.compress(required, sizes).tolist()))
        own = every.only(every.within(allowed) & has_required & (cells <= room))
        with_child = np.column_stack([own.parents, np.full(len(own.parents), child)])
        found.append(Families(own.parents, set_scores[rank(with_child, n)] - own.scores))
    return found


def undominated(families: Families, n_variables: int) -> Families:
    """Those that beat all their subsets. A best graph needs no other: fewer edges make no cycle."""
    parents, scores = families
    ranks = rank(parents, n_variables)
    best = np.full(ranks.max() + 1, -np.inf)  # of a set and all its subsets
    below = np.full(len(ranks), -np.inf)
    n_parents, width = (parents != NO_MEMBER).sum(axis=1), parents.shape[1]
    for size in range(width + 1):
        at = np.flatnonzero(n_parents == size)
        subsets = subset_ranks(n_variables, width)[ranks[at], width - size :]
        below[at] = best[subsets].max(axis=1, initial=-np.inf)
        best[ranks[at]] = np.maximum(below[at], scores[at])
    return families.only(scores > below)


def best_in_order(families: Sequence[Families], order: Sequence[int]) -> list[list[int]]:
    """The parents of each variable in the best graph whose edges all go forward in this order."""
    turn, chosen = np.argsort(order), []
    for child, own in enumerate(families):
        possible = own.only(own.within(turn < turn[child]))
        best = possible.parents[possible.scores.argmax()]
        chosen.append(best[best != NO_MEMBER].tolist())
    return chosen
