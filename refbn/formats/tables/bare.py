"""A table with no network: its own columns become the variables."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from refbn.bayes.bins import bin_names, interval
from refbn.bayes.graph import Graph
from refbn.errors import InputError, advice, excerpt, listing, notify
from refbn.formats.source import read_source
from refbn.formats.tables.cells import Cells, column_cells, headings
from refbn.formats.tables.columns import choosing
from refbn.formats.tables.columns.values import Values
from refbn.formats.tables.columns.wishes import Overrides
from refbn.formats.tables.dataset import Dataset, as_dataset, notice_odd_ends, values_of
from refbn.formats.tables.header import whole_sheet
from refbn.formats.tables.options import ReadOptions
from refbn.formats.tables.rows import (
    MAX_TABLE_BYTES,
    TALLIES,
    Data,
    as_columns,
    is_table,
    located_in,
    notice_tallies,
    notice_total,
)
from refbn.formats.tables.spelling import Speller, guard, tidy
from refbn.markup import plural


def read_bare(data: Data, options: ReadOptions) -> Dataset:
    """Its graph has no edges."""
    with located_in(data):
        cells = _all_cells(data, options, least=2)
        values = values_of(cells)
        bins, left_out = _choose(values, options.wishes.for_columns(cells.names))
        states = {name: choosing.states_of([values[name]], own) for name, own in bins.items()}
        if options.gaps_are_states:
            states = {v: choosing.with_gap_states(values[v], own) for v, own in states.items()}
        found = as_dataset(Graph(states), values, cells, new_bins=bins)
        notice_odd_ends(found, cells)
        found.notice_gaps()
        return replace(found, left_out=left_out)


def read_pair(real: Data, new: Data, options: ReadOptions) -> tuple[Dataset, Dataset]:
    """Their common columns, in common states. The real table decides what becomes of each, unless
    one table holds numbers and the other their bins."""
    with located_in(real):
        first = _all_cells(real, options, least=2)
        overrides = options.wishes.for_columns(first.names)
    with located_in(new):
        second = _all_cells(new, options, least=1, renames_all=False)
    shared = _shared_columns(first.names, second.names, overrides)
    ours, theirs = values_of(first.only(list(shared))), {}
    second = replace(second.only(list(shared.values())), names=list(shared))
    with located_in(real):
        named = {name: _bins_named([ours[name], each]) for name, each in values_of(second).items()}
        named = {name: own for name, own in named.items() if own and name not in overrides.ignore}
        bins, _ = _choose(ours, replace(overrides, keep=[*overrides.keep, *named]))
        bins |= named
        for name, own in bins.items():  # a few new dates may not show whether the day comes first
            order = ours[name].as_dates.order if choosing.are_dates(own) else None
            theirs[name] = Values(second, second.names.index(name), order)
        graph = Graph({v: choosing.states_of([ours[v], theirs[v]], own) for v, own in bins.items()})
        of_real = as_dataset(graph, ours, first)
    with located_in(new):
        return of_real, as_dataset(graph, theirs, second)


def _shared_columns(
    first: Sequence[str], second: Sequence[str], overrides: Overrides
) -> dict[str, str]:
    """The second table's spelling of each column that both have."""
    speller = Speller(second)
    shared = {name: second[found[1]] for name in first if (found := speller.find(name))}
    if not shared:
        raise InputError(
            f"the tables share no column: one has {listing(first, 6)}, and the other "
            f"{listing(second, 6)}"
        )
    alone = [name for name in second if name not in shared.values()]
    alone += [name for name in first if name not in shared and name not in overrides.ignore]
    if alone:
        notify(f"columns that only one table has are not compared: {listing(alone)}")
    return shared


def _all_cells(data: Data, options: ReadOptions, least: int, renames_all: bool = True) -> Cells:
    if not is_table(data := as_columns(None, data)):
        raise InputError(
            f"data must be a path, a mapping of columns or a DataFrame, not {type(data).__name__}; "
            "to_columns(graph, rows) makes one from an array of state indices"
        )
    if (keys := headings(data)) is not None:
        columns = _columns([guard(str(key)) for key in keys])
        cells = column_cells(data, list(columns), discrete=False)
    else:
        source = read_source(data, MAX_TABLE_BYTES, options.encoding)
        sheet = whole_sheet(source, options.header, list(options.renaming().values()))
        columns = _columns(sheet.header)
        notice_total(source)
        cells = sheet.cells(columns, discrete=False).without_repeats(list(columns))
        cells = sheet.with_empty_rows(cells) if options.gaps_are_states else cells
    if len(cells.codes) < least:
        raise InputError(
            f"the table needs at least {plural(least, 'row')}, but has {len(cells.codes)}"
        )
    if others := [name for name in columns if name.casefold() not in TALLIES - {"weight"}]:
        notice_tallies(cells.only(others) if len(others) < len(columns) else cells, list(columns))
    return replace(cells, names=options.variables(cells.names, renames_all))


def _columns(header: Sequence[str]) -> dict[str, int]:
    """Where each named one stands."""
    names, columns = list(map(tidy, header)), dict[str, int]()
    for at, name in enumerate(names):
        if name and columns.setdefault(name, at) != at:
            raise InputError(f"columns {columns[name] + 1} and {at + 1} are both {excerpt(name)}")
    if not columns:
        raise InputError("the table has no named column")
    if unnamed := [at + 1 for at in range(max(columns.values())) if not names[at]]:
        notify(f"columns with no heading are left out: {listing(unnamed)}")
    return columns


def _choose(
    columns: Mapping[str, Values], overrides: Overrides
) -> tuple[dict[str, list[str]], dict[str, str]]:
    """(the bins of each variable, which may be none; why each other column is left out)"""
    bins, left_out = {}, {}
    for name, values in columns.items():
        is_empty = bool(values.is_gap.all())
        if name in overrides.ignore:
            left_out[name] = "as asked"
        elif name in overrides.keep and not is_empty:
            bins[name] = list[str]()
        else:
            scale = choosing.measured(values)
            is_wanted = name in overrides.cuttings and not is_empty
            if not is_wanted and (why := choosing.why_left_out(values, scale)):
                left_out[name] = why
                remedy = advice(("--keep would use it", "keep= would use it")) * (not is_empty)
                notify(f"the column {name!r} is left out: {why}{remedy}")
            else:
                bins[name] = choosing.bins_for(values, scale, overrides)
    if not bins:
        reasons = "; ".join(f"{name!r}: {why}" for name, why in list(left_out.items())[:4])
        raise InputError(f"every column is left out ({reasons})")
    if cut := [name for name, own in bins.items() if own and name not in overrides.cuttings]:
        kinds = {"dates" if choosing.are_dates(bins[name]) else "numbers" for name in cut}
        notify(
            f"{' and '.join(sorted(kinds, reverse=True))} are cut into {overrides.bins} bins of "
            f"about equal counts in {listing(cut)}"
            + advice(("--bins or --keep would change that", "bins= or keep= would change that"))
        )
    return bins, left_out


def _bins_named(tables: Sequence[Values]) -> list[str]:
    """The bins between the ends that a column names, if it also holds numbers or dates."""
    named = list(filter(None, (interval(text) for values in tables for text in values.texts)))
    has_dates = any(each.has_dates for each in named)
    if not named or all(np.isnan(values.scale(has_dates).numbers).all() for values in tables):
        return []
    cuts = sorted({end for each in named for end in (each.low, each.high)} - {np.inf, -np.inf})
    return bin_names(cuts, has_dates) if cuts else []
