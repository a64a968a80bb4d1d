"""A table as rows of a graph: from a file, or from columns in memory."""

import functools
import itertools
import os
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from refbn.bayes.bins import bins_among
from refbn.bayes.checking import as_rows
from refbn.bayes.graph import Graph
from refbn.bayes.labels import is_named_row
from refbn.bayes.names import NO_VALUE
from refbn.bayes.rows import Rows
from refbn.errors import InputError, advice, listing, located, notify
from refbn.formats.source import MEGABYTE, Source, label, read_source
from refbn.formats.tables.cells import Cells, column_cells, headings, match_columns, no_column
from refbn.formats.tables.dataset import Dataset, Declared, for_graph, variables_of
from refbn.formats.tables.header import whole_sheet
from refbn.formats.tables.options import ReadOptions
from refbn.formats.tables.reader import DELIMITERS, Sheet, find_sheet, top_records
from refbn.formats.tables.records import filled, is_decoration
from refbn.formats.tables.spelling import Speller, guard, tidy

Data: TypeAlias = Any  # a path, "-", a mapping of columns or a DataFrame
MAX_TABLE_BYTES = 1024 * MEGABYTE
TALLIES = {"freq", "count", "counts", "frequency", "n", "weight"}
_TOTAL = re.compile(rb'[\r\n][",;\t]*+((?:grand )?totals?|sum)[":]*+[,;\t|][^\r\n]*+\s*+\Z', re.I)


def is_table(data: object) -> bool:
    return isinstance(data, str | os.PathLike) or headings(data) is not None


def as_columns(graph: Graph | None, data: Any) -> Any:
    """A list of named rows as a mapping of columns. Anything else stays as it is."""
    if not (isinstance(data, list | tuple) and data and is_named_row(graph, data[0])):
        return data
    if not all(is_named_row(graph, row) for row in data):
        raise InputError(
            "if one row names its variables, all must; give every row as a mapping from variables "
            "to states, or give none that way"
        )
    keys = dict.fromkeys(key for row in data for key in list(row.keys()))
    return {key: [row.get(key) for row in data] for key in keys}


def rows_from(graph: Graph, data: Any) -> Rows:
    """From a table of state names, or from an array of state indices."""
    data = as_columns(graph, data)
    return read_rows(graph, data) if is_table(data) else as_rows(graph, data)


def read_rows(graph: Graph, data: Data, options: ReadOptions | None = None) -> Rows:
    """A table's rows, by the graph's declared states."""
    return read_table(graph, data, options or ReadOptions()).rows


def read_table(
    declared: Declared,
    data: Data,
    options: ReadOptions,
    states_from_data: bool = False,
    usual: Sequence[str] = (),
) -> Dataset:
    """The graph and the rows from one reading of the table, which is all that a pipe allows.

    Without declared states, or with `states_from_data`, the graph gets those that the table shows.
    """
    if not is_table(data):
        kind = type(data).__name__
        raise InputError(f"data must be a path, a mapping of columns or a DataFrame, not {kind}")
    names = options.observed(variables_of(declared))
    variable = dict(zip(options.headings(names), names, strict=True))  # by its column's heading
    states = declared.states if isinstance(declared, Graph) and not states_from_data else {}
    # A column that falls into bins may hold any number of different values.
    discrete = not (options.wishes.asks_for_bins or any(map(bins_among, states.values())))
    wanted, sheet = list(variable), None
    with located_in(data):
        if (keys := headings(data)) is not None:
            header = [guard(str(key)) for key in keys]
            cells = column_cells(data, _present(header, wanted, options.is_partial), discrete)
        else:
            source = read_source(data, MAX_TABLE_BYTES, options.encoding)
            cells, sheet = read_cells(source, wanted, options.header, discrete, options.is_partial)
            header = sheet.header
            if not all(Speller(states.get(variable[each], ())).find(each) for each in cells.names):
                cells = cells.without_repeats(cells.names)
            has_gap_states = options.gaps_are_states or any(NO_VALUE in s for s in states.values())
            if options.keeps_empty_rows or has_gap_states:
                cells = sheet.with_empty_rows(cells)
        notice_tallies(cells, header)
        cells = replace(cells, names=[variable[heading] for heading in cells.names])
        return replace(for_graph(cells, declared, options, states_from_data, usual), sheet=sheet)


def located_in(data: Data) -> AbstractContextManager[None]:
    """Messages about a file begin with its name."""
    is_file = is_table(data) and headings(data) is None
    return located(label(data)) if is_file else nullcontext()


def read_cells(
    source: Source,
    names: Sequence[str],
    has_header: bool = True,
    discrete: bool = True,
    is_partial: bool = False,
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
    names = _present(sheet.header, names, is_partial)
    columns = dict(zip(names, match_columns(sheet.header, names), strict=True))
    notice_total(source)
    return sheet.cells(columns, discrete=discrete), sheet


def _present(header: Sequence[str], names: Sequence[str], is_partial: bool) -> Sequence[str]:
    """The names that must have a column. If the header has none of them, that is still an error."""
    found = {each[1] for each in map(Speller(names).find, header) if each} if is_partial else ()
    return [names[at] for at in sorted(found)] or names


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
            f"is {listing(above[0])}, the columns need other names"
            + advice(("give --rename COLUMN=VARIABLE", "give rename={COLUMN: VARIABLE}"))
        )


def notice_tallies(cells: Cells, header: Sequence[str]) -> None:
    """R's table() and pandas' value_counts() give each different row once, with its count."""
    others = {text.strip().casefold() for text in header} - set(map(str.casefold, cells.names))
    for name in sorted(others & TALLIES):
        n = len(cells.codes)
        if name == "freq" or (1 < n < 10**4 and len(np.unique(cells.codes, axis=0)) == n):
            notify(f"each row counts once; if {name!r} holds counts, repeat the rows by it first")
