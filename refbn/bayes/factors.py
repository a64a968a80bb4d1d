"""Tables and rows as factors, and ln P(row) as a layer on them.

A variable that every row shows is looked up in the tables. Any other is *unknown*: it is an axis of
the factors, and has an indicator, which is 1 on the state that a row shows, or on all if none.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.elimination import Factor, eliminate
from refbn.bayes.elimination_order import Plan, plan_elimination
from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows, cell_index
from refbn.bayes.tables import Table
from refbn.bayes.wording import row_number, spelled
from refbn.errors import InputError
from refbn.progress import Progress, steps

Tables: TypeAlias = Mapping[str, Table]
Place: TypeAlias = Callable[[int], str]  # words for where a row stands

CELLS_AT_ONCE = 2**21  # 16 MB


class Batch(NamedTuple):
    places: NDArray[np.int64]  # some of the rows
    order: tuple[str, ...]  # their unknown variables, in the order of elimination


def as_factors(
    graph: Graph, log_tables: Tables, rows: Rows, unknown: Sequence[str]
) -> tuple[list[Factor], Callable[[Sequence[Table]], dict[str, Table]]]:
    """A factor for each table, and then an indicator for each unknown variable.

    A table is used by every row, so backward adds the rows' gradients, into the table's shape.
    """
    is_unknown = set(unknown)
    known = np.maximum(rows, 0)  # a variable of one state may be missing, and is known all the same
    factors = []
    lookups: dict[str, Any] = {}
    for name, table in log_tables.items():
        family = (*graph.parents[name], name)
        axes = [axis for axis, member in enumerate(family) if member in is_unknown]
        place = np.moveaxis(
            np.arange(table.size).reshape(table.shape), axes, range(len(axes))
        ).reshape(*(table.shape[axis] for axis in axes), -1)
        shown = cell_index(graph, known, [member for member in family if member not in is_unknown])
        lookups[name] = place.take(shown, axis=-1)  # (the unknown members' states, N)
        factors.append(Factor(tuple(family[axis] for axis in axes), table.take(lookups[name])))
    for name in unknown:
        cells, states = rows[:, graph.column(name)], np.arange(len(graph.states[name]))
        allowed = (cells == states[:, None]) | (cells == MISSING)
        factors.append(Factor((name,), np.where(allowed, 0.0, -np.inf)))

    def backward(gradients: Sequence[Table]) -> dict[str, Table]:
        return {
            name: np.bincount(lookups[name].ravel(), d.ravel(), table.size)
            .reshape(table.shape)
            .astype(np.float64)
            for (name, table), d in zip(log_tables.items(), gradients, strict=False)
        }

    return factors, backward


def log_probability(
    graph: Graph, log_tables: Tables, rows: Rows, order: Sequence[str]
) -> tuple[Table, Callable[[Table], dict[str, Table]]]:
    """y = ln P(the cells that a row shows).  (N, M) -> (N,)

    The gradient of sum(y) for the logarithm of a table is that table's expected counts.
    """
    factors, back_factors = as_factors(graph, log_tables, rows, order)
    y, back_elimination = eliminate(factors, order)
    return y, lambda dy: back_factors(back_elimination(dy))


def log_probabilities(graph: Graph, tables: Tables, rows: Rows, progress: Progress | None) -> Table:
    """log_probability for any number of rows, without its backward pass.  (N, M) -> (N,)"""
    logs = np.zeros(len(rows))
    if not (is_shown := rows.max(axis=0, initial=MISSING) > MISSING).any():
        return logs
    part = graph.with_ancestors(itertools.compress(graph.names, is_shown))
    if part != graph:
        rows = rows[:, [graph.column(name) for name in part.names]]
    log_tables = logarithms({name: tables[name] for name in part.names})
    for places, order in steps(in_batches(part, rows), progress):
        logs[places], _ = log_probability(part, log_tables, rows[places], order)
    return logs


def logarithms(tables: Tables) -> dict[str, Table]:
    with np.errstate(divide="ignore"):
        return {name: np.log(table) for name, table in tables.items()}


def plan_for(graph: Graph, rows: Rows, jointly: Collection[str] = ()) -> Plan:
    """For the variables that some row lacks, and those whose joint posterior is wanted."""
    lacking = rows.min(axis=0, initial=0) == MISSING
    sizes = {
        name: size
        for name, size, lacks in zip(graph.names, graph.sizes, lacking, strict=True)
        if size > 1 and (lacks or name in jointly)
    }
    scopes = [jointly, *((*parents, name) for name, parents in graph.parents.items())]
    return plan_elimination(([v for v in scope if v in sizes] for scope in scopes), sizes)


def in_batches(graph: Graph, rows: Rows) -> list[Batch]:
    """Few enough rows at a time to fit in memory. Whole rows go apart: they need no elimination."""
    plan, is_whole = plan_for(graph, rows), rows.min(axis=1) > MISSING

    def pieces(places: NDArray[np.int64], order: tuple[str, ...], cells: int) -> Iterator[Batch]:
        size = math.ceil(CELLS_AT_ONCE / (cells + len(graph.names)))
        return (Batch(places[at : at + size], order) for at in range(0, len(places), size))

    return [
        *pieces(np.flatnonzero(is_whole), (), 0),
        *pieces(np.flatnonzero(~is_whole), plan.order, plan.cells),
    ]


def require_possible(
    graph: Graph, rows: Rows, logs: Table, place: Place = row_number, under: str = "the network"
) -> None:
    """`logs` is ln P of each row."""
    if (impossible := np.flatnonzero(logs == -np.inf)).size:
        first = int(impossible[0])
        more = f" So do {len(impossible) - 1:,} more." if len(impossible) > 1 else ""
        raise InputError(
            f"{place(first)} has probability zero under {under}: {spelled(graph, rows[first])}."
            f"{more} Tables that were fitted with a prior allow every row"
        )
