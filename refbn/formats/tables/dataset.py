"""A table that has been read for a graph: its rows, and the description of each of its columns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.graph import Graph
from refbn.bayes.rows import Rows, blank_rows
from refbn.bayes.wording import Place, row_number
from refbn.errors import listing, notify
from refbn.formats.tables.cells import Cells
from refbn.formats.tables.columns import choosing
from refbn.formats.tables.columns.column import Column, read_column
from refbn.formats.tables.columns.gaps import notice_gaps
from refbn.formats.tables.columns.values import Values
from refbn.formats.tables.options import ReadOptions, States
from refbn.formats.tables.reader import Sheet
from refbn.markup import plural

# A graph, or just each variable's parents
Declared: TypeAlias = Graph | Mapping[str, Sequence[str]]


@dataclass(frozen=True, eq=False)
class Dataset:
    graph: Graph
    rows: Rows
    columns: Mapping[str, Column]  # of the variables that have one
    lines: NDArray[np.integer]  # where each row starts in the file
    sheet: Sheet | None = None  # the file's layout
    left_out: Mapping[str, str] = field(default_factory=dict)  # why, for columns of a bare table

    @property
    def place(self) -> Place:
        return row_number if self.sheet is None else lambda row: f"line {self.lines[row]}"

    def notice_gaps(self) -> None:
        notice_gaps(self.columns)


def variables_of(declared: Declared) -> Sequence[str]:
    return declared.names if isinstance(declared, Graph) else list(declared)


def values_of(cells: Cells) -> dict[str, Values]:
    return {name: Values(cells, column) for column, name in enumerate(cells.names)}


def for_graph(
    cells: Cells, declared: Declared, options: ReadOptions, from_data: bool, usual: Sequence[str]
) -> Dataset:
    """A variable keeps its declared states, unless it has none or the user asks for others."""
    own = declared.states if isinstance(declared, Graph) else {}
    latent, kept = options.latent_states(own), {} if from_data else dict(own)
    values = {name: each for name, each in values_of(cells).items() if name not in options.unread}
    bins = _asked_bins(values, kept, options)
    found = {name: choosing.states_of([values[name]], names) for name, names in bins.items()}
    for name in values:
        if name not in kept and name not in found:
            found[name] = choosing.states_in_graph(values[name], usual, options.gaps_are_states)
    states = {**kept, **found, **latent}
    if options.gaps_are_states:
        states |= {name: choosing.with_gap_states(values[name], states[name]) for name in values}
    graph = declared
    if not isinstance(graph, Graph) or states != own:
        parents = declared.parents if isinstance(declared, Graph) else declared
        seen = declared.ranges if isinstance(declared, Graph) else {}
        ranges = {name: ends for name, ends in seen.items() if name not in found}
        graph = Graph({name: states[name] for name in parents}, parents, ranges=ranges)
    table = as_dataset(graph, values, cells, bins, options.unknown)
    if not kept:
        notice_odd_ends(table, cells)
    return table


def as_dataset(
    graph: Graph,
    values: Mapping[str, Values],
    cells: Cells,
    new_bins: Collection[str] = (),
    unknown: str = "refuse",
) -> Dataset:
    """For the variables in `new_bins`, the graph records the range that their columns cover."""
    names = [name for name in values if name in graph.states]
    columns = {name: read_column(values[name], graph.states[name]) for name in names}
    rows = blank_rows(graph, len(cells.codes))
    for name, column in columns.items():
        if unknown == "refuse":
            column.require_known()
        rows[:, graph.column(name)] = column.rows()
    _notice_unknown(columns)
    _notice_far(columns, graph.ranges)
    if ranges := {name: ends for name in new_bins if (ends := columns[name].range())}:
        graph = Graph(graph.states, graph.parents, ranges={**graph.ranges, **ranges})
    return Dataset(graph, rows, columns, cells.lines)


def notice_odd_ends(table: Dataset, cells: Cells) -> None:
    """Where the states come from the table, a line of descriptions or totals would add to them."""
    columns = [table.rows[:, table.graph.column(name)] for name in table.columns]
    if len(columns) > 1 and len(table.rows) > 5 * max(table.graph.sizes):
        for row in 0, len(table.rows) - 1:
            if all((column == column[row]).sum() == 1 for column in columns):
                notify(
                    f"{cells.place(row)} shares no value with any other row; if it holds "
                    "descriptions, units or totals, delete it"
                )


def _asked_bins(values: Mapping[str, Values], kept: States, options: ReadOptions) -> States:
    """Bins for one column change no declared states of another. A number of bins is for all."""
    if not (wishes := options.wishes).asks_for_bins:
        return {}
    overrides, is_for_all = wishes.for_columns(list(values)), wishes.bins_for_all is not None
    bins = {
        name: choosing.bins_for(each, choosing.measured(each), overrides)
        for name, each in values.items()
        if is_for_all or name in overrides.cuttings or name not in kept
    }
    return {name: own for name, own in bins.items() if own}


def _notice_unknown(columns: Mapping[str, Column]) -> None:
    found = {name: column for name, column in columns.items() if column.is_unknown.any()}
    if found:
        n = sum(int(column.values.counts[column.is_unknown].sum()) for column in found.values())
        cells = (
            f"{name}={column.values.texts[at]}"
            for name, column in found.items()
            for at in np.flatnonzero(column.is_unknown)
        )
        notify(
            f"states that the graph lacks are read as missing, in {plural(n, 'cell')}: "
            + listing(cells)
        )


def _notice_far(columns: Mapping[str, Column], ranges: Mapping[str, tuple[str, str]]) -> None:
    counts = {v: columns[v].count_far_outside(ends) for v, ends in ranges.items() if v in columns}
    said = [f"{n:,} of {v!r} (from {' to '.join(ranges[v])})" for v, n in counts.items() if n]
    if said:
        notify(
            "some values lie far outside all that the bins were made from, and go to the outer "
            f"bins all the same: {', '.join(said)}"
        )
