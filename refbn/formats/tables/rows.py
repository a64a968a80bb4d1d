"""A table as rows of a graph: from a file, or from columns in memory."""

import functools
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.bins import bins_among
from refbn.bayes.checking import as_rows
from refbn.bayes.graph import Graph
from refbn.bayes.labels import is_named_row
from refbn.bayes.names import distinct_names
from refbn.bayes.rows import Rows
from refbn.errors import InputError, excerpt, listing, located, nearest, notify, require_count
from refbn.formats.source import MEGABYTE, Path, Source, label, read_source
from refbn.formats.tables.cells import Cells, column_cells, headings, match_columns, no_column
from refbn.formats.tables.header import whole_sheet
from refbn.formats.tables.reader import DELIMITERS, Sheet, find_sheet, top_records
from refbn.formats.tables.records import filled, is_decoration
from refbn.formats.tables.spelling import Speller, tidy
from refbn.formats.tables.states import MAX_FOUND_STATES, states_in, to_rows

Data: TypeAlias = Any  # a path, "-", a mapping of columns or a DataFrame
Latent: TypeAlias = Sequence[str] | Mapping[str, int | None] | None
States: TypeAlias = Mapping[str, Sequence[str]]
Declared: TypeAlias = (
    Graph | Mapping[str, Sequence[str]]
)  # a graph, or just each variable's parents
MAX_TABLE_BYTES = 1024 * MEGABYTE
TALLIES = {"freq", "count", "counts", "frequency", "n", "weight"}
_TOTAL = re.compile(rb'[\r\n][",;\t]*+((?:grand )?totals?|sum)[":]*+[,;\t|][^\r\n]*+\s*+\Z', re.I)


@dataclass(frozen=True)
class ReadOptions:
    """What the user says about the inputs. `rename` maps a column's heading to its variable.

    `latent` names the variables that have no column, or maps them to their numbers of states.
    """

    encoding: str | None = None
    rename: Mapping[str, str] | None = None
    latent: Latent = None
    header: bool = True  # without one, the columns are V1, V2 and so on

    def __post_init__(self) -> None:
        if not isinstance(self.header, bool | np.bool_):  # in pandas, 0 means that there is one
            raise InputError(f"header must be True or False, not {excerpt(self.header)}")

    def renaming(self) -> dict[str, str]:
        if not isinstance(rename := self.rename or {}, Mapping):
            raise InputError(f"rename must map columns to variables, not be {excerpt(rename)}")
        return {str(heading): name for heading, name in rename.items()}

    def variables(self, header: Sequence[str], renames_all: bool) -> tuple[str, ...]:
        """The variable of each column, where no network names them."""
        rename = self.renaming()
        if renames_all and (unknown := [heading for heading in rename if heading not in header]):
            hint = nearest(unknown[0], header)
            raise InputError(f"there is no column {unknown[0]!r} to rename; {hint}")
        return distinct_names([rename.get(each, each) for each in header], "the renamed columns")

    def latent_sizes(self) -> dict[str, int | None]:
        if isinstance(self.latent, Mapping):
            return dict(self.latent)
        return dict.fromkeys(distinct_names(self.latent or (), "the latent variables"))

    def observed(self, names: Sequence[str]) -> list[str]:
        latent = self.latent_sizes()
        if unknown := [name for name in latent if name not in names]:
            raise InputError(
                f"unknown latent variable {unknown[0]!r}; {nearest(unknown[0], names)}"
            )
        if len(latent) == len(names):
            raise InputError("every variable is said to be latent, so there is no column to read")
        return [name for name in names if name not in latent]

    def latent_states(self, declared: States) -> States:
        """Their declared states, or else the numbers from 0: two of them, unless it says."""
        states = {}
        for name, size in self.latent_sizes().items():
            if size is not None:
                require_count(f"the states of {name!r}", size, least=1, most=MAX_FOUND_STATES)
            states[name] = declared.get(name) or list(map(str, range(size or 2)))
            if size not in (None, len(states[name])):
                raise InputError(
                    f"the network gives {name!r} {len(states[name])} states, not {size}"
                )
        return states

    def headings(self, names: Sequence[str]) -> list[str]:
        """The column of each variable."""
        rename = self.renaming()
        if unknown := [name for name in rename.values() if name not in names]:
            raise InputError(
                f"a column is renamed to {unknown[0]!r}, which is no variable; write "
                f"COLUMN=VARIABLE; {nearest(unknown[0], names)}"
            )
        column = {name: heading for heading, name in rename.items()}
        wanted = [column.get(name, name) for name in names]
        if len(column) < len(rename) or len(set(wanted)) < len(wanted):
            raise InputError("after renaming, each variable must have one column of its own")
        return wanted


def is_table(data: object) -> bool:
    return isinstance(data, str | os.PathLike) or headings(data) is not None


def as_columns(graph: Graph | None, data: Any) -> Any:
    """A list of named rows as a mapping of columns. Anything else stays as it is."""
    if not (isinstance(data, list | tuple) and data and is_named_row(graph, data[0])):
        return data
    if not all(is_named_row(graph, row) for row in data):
        raise InputError("if one row names its variables, all must")
    keys = dict.fromkeys(key for row in data for key in list(row.keys()))
    return {key: [row.get(key) for row in data] for key in keys}


def rows_from(graph: Graph, data: Any) -> Rows:
    """From a table of state names, or from an array of state indices."""
    data = as_columns(graph, data)
    return read_rows(graph, data) if is_table(data) else as_rows(graph, data)


def read_rows(graph: Graph, data: Data, options: ReadOptions | None = None) -> Rows:
    """A table's rows, by the graph's declared states."""
    return read_graph_and_rows(graph, data, options or ReadOptions())[1]


def read_graph_and_rows(
    declared: Declared,
    data: Data,
    options: ReadOptions,
    states_from_data: bool = False,
    usual: Sequence[str] = (),
) -> tuple[Graph, Rows]:
    """Both from one reading of the table, which is all that standard input allows.

    Without declared states, or with `states_from_data`, the graph gets those that the table shows.
    """
    if not is_table(data):
        kind = type(data).__name__
        raise InputError(f"data must be a path, a mapping of columns or a DataFrame, not {kind}")
    names = options.observed(_names(declared))
    wanted = options.headings(names)
    if (keys := headings(data)) is None:
        with located(label(data)):
            return read_sheet(data, options, declared, states_from_data, usual)[:2]
    cells = column_cells(data, wanted, _is_discrete(declared))
    notice_tallies(cells, list(map(str, keys)))
    cells = replace(cells, names=names)
    return _as_graph_and_rows(cells, declared, options, states_from_data, usual)


def read_sheet(
    path: Path,
    options: ReadOptions,
    declared: Declared,
    states_from_data: bool = False,
    usual: Sequence[str] = (),
) -> tuple[Graph, Rows, Sheet, NDArray[np.integer]]:
    """The same for a file, with its layout, and the line on which each row starts."""
    names = options.observed(_names(declared))
    wanted = options.headings(names)
    source = read_source(path, MAX_TABLE_BYTES, options.encoding)
    cells, sheet = read_cells(source, wanted, options.header, _is_discrete(declared))
    states = declared.states if isinstance(declared, Graph) and not states_from_data else {}
    pairs = zip(names, wanted, strict=True)
    if not all(Speller(states.get(name, ())).find(heading) for name, heading in pairs):
        cells = cells.without_repeats(wanted)
    notice_tallies(cells, sheet.header)
    cells = replace(cells, names=names)
    return (
        *_as_graph_and_rows(cells, declared, options, states_from_data, usual),
        sheet,
        cells.lines,
    )


def _names(declared: Declared) -> Sequence[str]:
    return declared.names if isinstance(declared, Graph) else list(declared)


def _is_discrete(declared: Declared) -> bool:
    """A column that falls into bins may hold any number of different values."""
    return not (isinstance(declared, Graph) and any(map(bins_among, declared.states.values())))


def _as_graph_and_rows(
    cells: Cells, declared: Declared, options: ReadOptions, from_data: bool, usual: Sequence[str]
) -> tuple[Graph, Rows]:
    latent = options.latent_states(declared.states if isinstance(declared, Graph) else {})
    if from_data or not isinstance(declared, Graph):
        parents = declared.parents if isinstance(declared, Graph) else declared
        states = {**states_in(cells, usual), **latent}
        declared = Graph({name: states[name] for name in parents}, parents)
    return declared, to_rows(cells, declared)


def read_cells(
    source: Source, names: Sequence[str], has_header: bool = True, discrete: bool = True
) -> tuple[Cells, Sheet]:
    """The columns with these names. The header is the record near the top that has most."""
    find = functools.cache(Speller(names).find)

    def score(cells: list[str]) -> int:
        return len({found[1] for found in map(find, cells) if found})

    sheet = find_sheet(source, score) if has_header else whole_sheet(source, has_header=False)
    if sheet is None:  # the widest first line gives the most helpful message
        firsts = [r.cells for d in DELIMITERS[:-1] for r in top_records(source, d)[:1]]
        raise no_column(names, max(firsts, key=len, default=[]), are_all=True)
    _doubt_header(sheet, names, [bool(find(cell)) for cell in sheet.header])
    columns = dict(zip(names, match_columns(sheet.header, names), strict=True))
    notice_total(source)
    return sheet.cells(columns, discrete=discrete), sheet


def notice_total(source: Source) -> None:
    if last := _TOTAL.search(source.data[-4096:]):
        notify(
            f"the last line begins with {last[1].decode()!r}, and is read as a row like the rest"
        )


def _doubt_header(sheet: Sheet, names: Sequence[str], is_wanted: list[bool]) -> None:
    """A row of the grades A and B is no header for the variables A and B. That shows where a line
    above it is as wide, and the same words are values in other rows."""
    least = filled(sheet.header)
    wide = [r for r in sheet.above if filled(r.cells) >= least and not r.is_comment]
    above = [record.cells for record in wide if not is_decoration(record.text)]
    rows = [*above[1:], *(record.cells for record in sheet.top if record.cells != sheet.header)]
    values = {tidy(cell) for row in rows for cell in itertools.compress(row, is_wanted)}
    recurs = values & set(map(tidy, itertools.compress(sheet.header, is_wanted)))
    if above and recurs:
        raise no_column(names, above[0], are_all=True)
    if above and least > 1 and any(r.line == wide[-1].line + 2 for r in sheet.top[:1]):
        notify(
            f"the header is taken to be {listing(sheet.header)}; if that is a row, and the header "
            f"is {listing(above[0])}, give --rename COLUMN=VARIABLE"
        )


def notice_tallies(cells: Cells, header: Sequence[str]) -> None:
    """R's table() and pandas' value_counts() give each different row once, with its count."""
    others = {text.strip().casefold() for text in header} - set(map(str.casefold, cells.names))
    for name in sorted(others & TALLIES):
        n = len(cells.codes)
        if name == "freq" or (1 < n < 10**4 and len(np.unique(cells.codes, axis=0)) == n):
            notify(f"each row counts once; if {name!r} holds counts, repeat the rows by it first")
