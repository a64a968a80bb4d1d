"""A search over orders (Teyssier and Koller, 2005), for more variables than the exact one takes.

In a given order each variable takes its best parents from those before it. A *climb* moves one
variable at a time to its best place, until no move helps. Then a few are moved at random, and it
climbs again. All this is restarted a few times, and a restart ends early if it arrives at the best
score of the earlier ones. Nothing says that the best order is found.
"""

from collections.abc import Sequence

import numpy as np

from refbn.bayes.rows import Rows
from refbn.bayes.tables import Table
from refbn.discovery.families import Families
from refbn.progress import Progress, steps

RESTARTS, CLIMBS, SHAKEN = 4, 25, 0.25  # climbs in each restart; the share of variables moved
BUDGET = 50_000_000  # climbs times variables times families; a larger problem gets fewer climbs


class Orders:
    """All variables' families in one list."""

    def __init__(self, families: Sequence[Families]) -> None:
        lengths = [len(own.scores) for own in families]
        self.n_variables, self.n_families = len(families), sum(lengths)
        self._starts = np.cumsum([0, *lengths])
        self._lengths = np.array(lengths)
        parents = np.vstack([own.parents for own in families]).T
        self._parents = np.ascontiguousarray(parents % (len(families) + 1))  # padding is last
        self._scores = np.concatenate([own.scores for own in families])
        columns = range(len(families))
        self._having = [np.flatnonzero((self._parents == v).any(axis=0)) for v in columns]

    def insertions(self, others: Rows, moved: int) -> Table:
        """The score of the order with `moved` at each place among the others.  (M - 1,) -> (M,)"""
        turn = np.full(self.n_variables + 1, -1, np.int16)  # the moved one and padding come first
        turn[others] = np.arange(len(others))
        last_parent = turn.take(self._parents).max(axis=0, initial=-1)
        possible = np.where(last_parent < turn[:-1].repeat(self._lengths), self._scores, -np.inf)
        after = np.maximum.reduceat(possible, self._starts[:-1])[others]
        possible[self._having[moved]] = -np.inf
        before = np.maximum.reduceat(possible, self._starts[:-1])[others]
        own, mine = np.full(self.n_variables, -np.inf), slice(*self._starts[moved : moved + 2])
        np.maximum.at(own, last_parent[mine] + 1, self._scores[mine])
        scores = np.maximum.accumulate(own)
        scores[1:] += before.cumsum()
        scores[:-1] += after[::-1].cumsum()[::-1]
        return scores

    def climb(self, order: Rows, rng: np.random.Generator) -> tuple[Rows, float]:
        """Among equally good places it takes any, which turns edges that the rows leave open."""
        score, before = -np.inf, None
        while score != before:
            before = score
            for moved in rng.permutation(self.n_variables):
                scores = self.insertions(others := order[order != moved], moved)
                score = scores.max()
                order = _insert(others, moved, (scores == score).nonzero()[0], rng)
        return order, score

    def shake(self, order: Rows, share: float, rng: np.random.Generator) -> Rows:
        """Move some variables to any place that the required edges allow."""
        for moved in rng.permutation(self.n_variables)[: max(2, round(share * len(order)))]:
            scores = self.insertions(others := order[order != moved], moved)
            order = _insert(others, moved, np.flatnonzero(scores > -np.inf), rng)
        return order


def good_order(
    families: Sequence[Families],
    start: Sequence[int],
    rng: np.random.Generator,
    progress: Progress | None = None,
) -> list[int]:
    """The best order found. In `start`, each variable must have some family."""
    orders = Orders(families)
    affordable = BUDGET // (orders.n_variables * orders.n_families * RESTARTS)
    climbs = min(max(affordable, 1), CLIMBS)
    best = current = np.array(start), -np.inf
    to_beat, is_confirmed = -np.inf, False
    for number in steps(range(RESTARTS * climbs), progress):
        if is_restart := number % climbs == 0:
            to_beat = best[1]
        elif is_confirmed:
            continue
        found = orders.climb(orders.shake(current[0], 1 if is_restart else SHAKEN, rng), rng)
        if is_restart or found[1] >= current[1]:
            current = found
        if found[1] > best[1]:
            best = found
        is_confirmed = found[1] == to_beat == best[1]
    return [int(column) for column in best[0]]


def _insert(others: Rows, moved: int, places: Rows, rng: np.random.Generator) -> Rows:
    place = places[rng.integers(len(places)) if len(places) > 1 else 0]
    return np.concatenate([others[:place], [moved], others[place:]])
