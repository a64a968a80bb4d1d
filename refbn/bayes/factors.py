"""Tables and rows as factors, and ln P(row) as a layer on them.

A variable that every row of a batch shows is looked up in the tables. An *unknown* one is an axis
of the factors, and has an indicator, which is 1 on the state that a row shows, or on all if none.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.batches import Batch, Mask, in_batches, shown_and_ancestors
from refbn.bayes.elimination import Factor, eliminate
from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows
from refbn.bayes.tables import Table
from refbn.bayes.wording import Place, row_number, spelled
from refbn.errors import InputError
from refbn.progress import Progress, steps

Tables: TypeAlias = Mapping[str, Table]


class Lookup(NamedTuple):
    """Where a factor's entries stand in its table."""

    cells: NDArray[np.int64]  # in the flattened table: (the unknown members' states, N)
    is_elsewhere: Mask  # (N,): the table holds a gap that another batch sums out


def as_factors(
    graph: Graph, log_tables: Tables, rows: Rows, batch: Batch
) -> tuple[list[Factor], list[Lookup]]:
    """A factor for each table of the batch, and then an indicator for each unknown variable."""
    rows, unknown = np.asfortranarray(rows[batch.places]), set(batch.order)
    factors, lookups = [], []
    for name in batch.tables:
        axes, lookup = _look_up(graph, rows, name, unknown)
        logs = log_tables[name].take(lookup.cells)
        logs[..., lookup.is_elsewhere] = 0
        factors.append(Factor(axes, logs))
        lookups.append(lookup)
    for name in batch.order:
        cells, states = rows[:, graph.column(name)], np.arange(len(graph.states[name]))
        allowed = (cells == states[:, None]) | (cells == MISSING)
        factors.append(Factor((name,), np.where(allowed, 0.0, -np.inf)))
    return factors, lookups


def _look_up(
    graph: Graph, rows: Rows, name: str, unknown: set[str]
) -> tuple[tuple[str, ...], Lookup]:
    """A cell's place in a flattened table is the sum of its states, each times its stride."""
    axes: tuple[str, ...] = ()
    by_axes, by_row, stride = np.zeros((), np.int64), np.zeros(len(rows), np.int64), 1
    is_elsewhere = np.zeros(len(rows), bool)
    for member in reversed((*graph.parents[name], name)):
        size, cells = len(graph.states[member]), rows[:, graph.column(member)]
        if member in unknown:
            axes, by_axes = (member, *axes), np.add.outer(stride * np.arange(size), by_axes)
        elif size > 1:  # a variable of one state is known, even where its cell is missing
            by_row += stride * cells
            is_elsewhere |= cells == MISSING
        stride *= size
    by_row[is_elsewhere] = 0
    return axes, Lookup(by_axes[..., None] + by_row, is_elsewhere)


def log_probability(
    graph: Graph, log_tables: Tables, rows: Rows, batch: Batch
) -> tuple[Table, Callable[[Table, Tables], None]]:
    """y = the batch's term of ln P(the cells that a row shows), for each of its rows.

    The gradient of sum(y) for the logarithm of a table is that table's expected counts. A batch
    may touch few cells of a large table, so backward(dy, counts) adds to the counts in place.
    """
    factors, lookups = as_factors(graph, log_tables, rows, batch)
    y, back_elimination = eliminate(factors, batch.order)

    def backward(dy: Table, counts: Tables) -> None:
        for name, lookup, d in zip(batch.tables, lookups, back_elimination(dy), strict=False):
            d = np.where(lookup.is_elsewhere, 0.0, d) if lookup.is_elsewhere.any() else d
            np.add.at(counts[name].reshape(-1), lookup.cells.ravel(), d.ravel())

    return y, backward


def log_probabilities(
    graph: Graph, tables: Tables, rows: Rows, progress: Progress | None, place: Place = row_number
) -> Table:
    """ln P(the cells that a row shows), with no backward pass.  (N, M) -> (N,)"""
    logs, log_tables = np.zeros(len(rows)), logarithms(tables)
    batches = in_batches(graph, rows, shown_and_ancestors(graph, rows), place=place)
    for batch in steps(batches, progress):
        logs[batch.places] += log_probability(graph, log_tables, rows, batch)[0]
    return logs


def logarithms(tables: Tables) -> dict[str, Table]:
    with np.errstate(divide="ignore"):
        return {name: np.log(table) for name, table in tables.items()}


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
