"""Which rows are worked on together, so that a row costs about what its own gaps need.

The cells that a row shows cut the network apart. Gaps that share no table, even by way of other
gaps, are independent given those cells. So P(row) is a product, with one term for each *cluster* of
linked gaps and one for the tables that hold no gap. Rows that have the same cluster form a batch.

Python takes a fixed time for each batch. In a small network with many different clusters it is
faster to treat all the rows' gaps as one cluster, so that is done whenever it costs less.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refbn.bayes.distinct import merge
from refbn.bayes.elimination_order import Plan, plan_elimination
from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows
from refbn.bayes.wording import Place, row_number
from refbn.errors import InputError, located

Mask: TypeAlias = NDArray[np.bool_]
Places: TypeAlias = NDArray[np.int64]  # the indices of some rows

CELLS_AT_ONCE = 2**21  # 16 MB
# Costs are in the time that one cell of a factor takes. These two were measured.
TABLE_COST = 5_000  # of one table in one batch
GAP_COST = 300  # of finding the cluster of one gap


class Batch(NamedTuple):
    places: Places
    tables: Sequence[str]  # the variables whose tables are multiplied
    order: tuple[str, ...]  # the unknown variables, in the order of elimination


class Cluster(NamedTuple):
    gaps: frozenset[str]
    tables: frozenset[str]  # those of the gaps and of their children


def in_batches(
    graph: Graph,
    rows: Rows,
    needed: Mask | None = None,
    jointly: Collection[str] = (),
    place: Place = row_number,
    passes: int = 1,
) -> list[Batch]:
    """Batches that fit in memory. The logarithms of those that hold a row add up to ln P(row).

    `needed` says which tables count for each row; by default all do. `jointly` names variables
    that every row lacks, and whose joint posterior is wanted. The batches are to be used `passes`
    times.
    """
    needed = np.ones(rows.shape, bool) if needed is None else needed
    is_gap = (rows == MISSING) & needed & (np.array(graph.sizes) > 1)
    has_gaps = is_gap.any(axis=1)
    with_gaps, tables = np.flatnonzero(has_gaps), _names(graph, needed.any(axis=0))

    def pieces(places: Places, tables: Sequence[str], plan: Plan) -> list[Batch]:
        size = math.ceil(CELLS_AT_ONCE / (plan.cells + len(graph.names)))
        starts = range(0, len(places) if tables else 0, size)
        return [Batch(places[at : at + size], tables, plan.order) for at in starts]

    together, budget, lookups = [], math.inf, Plan((), 0, ())
    with suppress(InputError):  # all the gaps together may be too wide, where no row's are
        lacking = set(_names(graph, (rows == MISSING)[with_gaps].any(axis=0))) & set(tables)
        plan = plan_for(graph, lacking, tables, jointly)
        together = pieces(with_gaps, tables, plan)
        budget = len(with_gaps) * plan.cells + len(together) * len(tables) * TABLE_COST
        budget -= int(is_gap.sum()) * GAP_COST / passes

    places: dict[Cluster, list[Places]] = defaultdict(list)
    for cluster, own in _clusters(graph, is_gap, needed, jointly):
        budget -= 0 if cluster in places else len(cluster.tables) * TABLE_COST
        if budget <= 0:
            return pieces(np.flatnonzero(~has_gaps), tables, lookups) + together
        places[cluster].append(own)

    batches = pieces(np.arange(len(rows)), tables, lookups)
    for cluster, parts in places.items():
        own, names = np.concatenate(parts), sorted(cluster.tables, key=graph.column)
        with located(place(int(own.min()))):
            plan = plan_for(graph, cluster.gaps, names, cluster.gaps.intersection(jointly))
        batches += pieces(own, names, plan)
    return batches


def plan_for(
    graph: Graph, unknown: Collection[str], tables: Iterable[str], jointly: Collection[str] = ()
) -> Plan:
    """An order in which to sum the unknown variables out of the product of these tables."""
    names = sorted({*unknown, *jointly}, key=graph.column)
    sizes = {name: size for name in names if (size := len(graph.states[name])) > 1}
    scopes = [jointly, *((*graph.parents[name], name) for name in tables)]
    return plan_elimination(([v for v in scope if v in sizes] for scope in scopes), sizes)


def shown_and_ancestors(graph: Graph, rows: Rows, targets: Iterable[str] = ()) -> Mask:
    """The tables that matter to each row's cells and to the targets. The others sum to 1."""
    needed = np.asfortranarray(rows != MISSING)
    needed[:, [graph.column(name) for name in targets]] = True
    for name in reversed(graph.order):
        for parent in graph.parents[name]:
            needed[:, graph.column(parent)] |= needed[:, graph.column(name)]
    return needed


def _clusters(
    graph: Graph, is_gap: Mask, needed: Mask, jointly: Collection[str]
) -> Iterator[tuple[Cluster, Places]]:
    """Each cluster of each different pattern of gaps, with the rows that have that pattern."""
    holding = {name: [name] for name in graph.names}  # the tables in which a variable is a member
    for name, parents in graph.parents.items():
        for parent in parents:
            holding[parent].append(name)
    places = np.flatnonzero(is_gap.any(axis=1))
    first, which = merge(np.add(is_gap[places], needed[places], dtype=np.int8))
    by_pattern, ends = places[which.argsort(kind="stable")], np.bincount(which).cumsum()
    for row, (start, end) in zip(places[first], itertools.pairwise([0, *ends]), strict=True):
        left = dict.fromkeys(_names(graph, is_gap[row]))
        while left:
            gaps, tables = [left.popitem()[0]], set[str]()
            for gap in gaps:  # which grows, as linked gaps are found
                own = [name for name in holding[gap] if needed[row, graph.column(name)]]
                tables.update(own)
                linked = [member for name in own for member in (*graph.parents[name], name)]
                for other in (*linked, *(jointly if gap in jointly else ())):
                    if other in left:
                        gaps.append(other)
                        del left[other]
            yield Cluster(frozenset(gaps), frozenset(tables)), by_pattern[start:end]


def _names(graph: Graph, chosen: ArrayLike) -> list[str]:
    return [graph.names[column] for column in np.flatnonzero(chosen)]
