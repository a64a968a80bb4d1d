"""A table with no network: its own columns become the variables."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from refbn.bayes.bins import bin_names, interval
from refbn.bayes.graph import Graph
from refbn.bayes.names import distinct_names
from refbn.bayes.rows import Rows
from refbn.errors import InputError, excerpt, listing, located, nearest, notify, require_count
from refbn.formats.source import label, read_source
from refbn.formats.tables.cells import Cells, column_cells, headings
from refbn.formats.tables.column_types import (
    BINS,
    BinsWanted,
    Overrides,
    Treatment,
    as_cutting,
    treat,
)
from refbn.formats.tables.header import whole_sheet
from refbn.formats.tables.numbers import column_numbers
from refbn.formats.tables.rows import (
    MAX_TABLE_BYTES,
    TALLIES,
    Data,
    ReadOptions,
    as_columns,
    is_table,
    notice_tallies,
    notice_total,
)
from refbn.formats.tables.spelling import Speller, guard, tidy
from refbn.formats.tables.states import MAX_FOUND_STATES, distinct_states, notice_odd_ends, to_rows
from refbn.markup import plural


class BareTable(NamedTuple):
    graph: Graph  # with no edges
    rows: Rows
    left_out: dict[str, str]  # why, for each column that is no variable


@dataclass(frozen=True)
class Wishes:
    """What the user says about the columns, as it was given."""

    ignore: Sequence[str] | None = None
    keep: Sequence[str] | None = None
    bins: BinsWanted = None
    other_bins: int = BINS  # where `bins` is a mapping

    def for_columns(self, names: Sequence[str]) -> Overrides:
        speller = Speller(names)

        def columns(given: object, what: str) -> list[str]:
            found = {each: speller.find(each) for each in distinct_names(_listed(given), what)}
            if unknown := [each for each in found if not found[each]]:
                hint = nearest(unknown[0], names)
                raise InputError(f"{what} names {unknown[0]!r}, which is no column; {hint}")
            return [names[each[1]] for each in found.values() if each]

        own = self.bins if isinstance(self.bins, Mapping) else {}
        n = self.other_bins if self.bins is None or isinstance(self.bins, Mapping) else self.bins
        require_count("bins", n, least=2, most=MAX_FOUND_STATES)
        ignore, keep = columns(self.ignore, "ignore"), columns(self.keep, "keep")
        cut = columns(list(own), "bins")
        if twice := [name for name, times in Counter([*ignore, *keep, *cut]).items() if times > 1]:
            raise InputError(f"{twice[0]!r} can be in only one of ignore, keep and bins")
        pairs = zip(cut, own.values(), strict=True)
        return Overrides(ignore, keep, {c: as_cutting(how, repr(c)) for c, how in pairs}, int(n))


def read_bare(data: Data, options: ReadOptions, wishes: Wishes) -> BareTable:
    with _located(data):
        cells = _all_cells(data, options, least=2)
        treatments = _treatments(cells, wishes.for_columns(cells.names))
        states = _states([cells], treatments)
        cells = cells.only(list(states))
        notice_odd_ends(cells, states)
        left_out = {name: how.left_out for name, how in treatments.items() if how.left_out}
        return BareTable(graph := Graph(states), to_rows(cells, graph), left_out)


def read_pair(
    real: Data, new: Data, options: ReadOptions, wishes: Wishes
) -> tuple[Graph, Rows, Rows]:
    """Their common columns, in common states. The real table decides what becomes of each, unless
    one table holds numbers and the other their bins."""
    with _located(real):
        first = _all_cells(real, options, least=2)
        overrides = wishes.for_columns(first.names)
    with _located(new):
        second = _all_cells(new, options, least=1, renames_all=False)
    found = {name: Speller(second.names).find(name) for name in first.names}
    places = {name: each[1] for name, each in found.items() if each}
    if not places:
        raise InputError(
            f"the tables share no column: one has {listing(first.names, 6)}, and the other "
            f"{listing(second.names, 6)}"
        )
    alone = [name for at, name in enumerate(second.names) if at not in places.values()]
    alone += [name for name in first.names if name not in places and name not in overrides.ignore]
    if alone:
        notify(f"columns that only one table has are not compared: {listing(alone)}")
    first = first.only(list(places))
    second = replace(second, names=list(places), codes=second.codes[:, list(places.values())])
    shown = {name: _cuts_shown([first, second], column) for column, name in enumerate(places)}
    shown = {name: cuts for name, cuts in shown.items() if cuts and name not in overrides.ignore}
    with _located(real):
        treatments = _treatments(first, replace(overrides, keep=[*overrides.keep, *shown]))
        treatments |= {name: Treatment(cuts=cuts) for name, cuts in shown.items()}
        graph = Graph(_states([first, second], treatments))
        real_rows = to_rows(first.only(graph.names), graph)
    with _located(new):
        return graph, real_rows, to_rows(second.only(graph.names), graph)


def _located(data: Data) -> AbstractContextManager[None]:
    is_file = is_table(data) and headings(data) is None
    return located(label(data)) if is_file else nullcontext()


def _listed(names: object) -> object:
    """DataFrames may have numbers for headings."""
    if names is None or isinstance(names, str):
        return [names] if names else []
    return list(map(str, names)) if isinstance(names, Iterable) else names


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


def _treatments(cells: Cells, overrides: Overrides) -> dict[str, Treatment]:
    treatments = {}
    for column, name in enumerate(cells.names):
        if name in overrides.ignore:
            treatments[name] = Treatment("as asked")
            continue
        treatments[name] = how = treat(cells, column, overrides)
        if how.left_out:
            remedy = "; --keep would use it" if cells.values(column) else ""
            notify(f"the column {name!r} is left out: {how.left_out}{remedy}")
    if all(how.left_out for how in treatments.values()):
        reasons = "; ".join(
            f"{name!r}: {how.left_out}" for name, how in list(treatments.items())[:4]
        )
        raise InputError(f"every column is left out ({reasons})")
    if cut := [n for n, how in treatments.items() if how.cuts and n not in overrides.cuttings]:
        notify(
            f"numbers are cut into {overrides.bins} bins of about equal counts in {listing(cut)}; "
            "--bins or --keep would change that"
        )
    return treatments


def _states(tables: Sequence[Cells], treatments: Mapping[str, Treatment]) -> dict[str, list[str]]:
    states = {}
    for column, (name, (left_out, cuts)) in enumerate(treatments.items()):
        if left_out:
            continue
        bins, values = [] if cuts is None else bin_names(cuts), set[str]()
        for cells in tables:
            own = cells.values(column)
            if bins:
                is_word = np.isnan(column_numbers(cells, column))
                own = {c: text for c, text in own.items() if is_word[c] and not interval(text)}
            values.update(own.values())
        if len(values) > MAX_FOUND_STATES:
            raise InputError(
                f"the column {name!r} has {len(values):,} different values, and the limit is "
                f"{MAX_FOUND_STATES:,} states; group them, or leave it out with --ignore"
            )
        if bins and values:
            notify(
                f"in the column {name!r}, {listing(sorted(values))} is no number, and counts as a "
                "state; if it is none, use NA"
            )
        states[name] = bins + (sorted(values) if bins else distinct_states(name, values))
    return states


def _cuts_shown(tables: Sequence[Cells], column: int) -> list[float]:
    """The ends of the bins that a column names, if it also holds numbers."""
    texts = (text for cells in tables for text in cells.values(column).values())
    ends = {float(end) for found in map(interval, texts) if found for end in found.groups()}
    if ends and any(np.isfinite(column_numbers(cells, column)).any() for cells in tables):
        return sorted(ends - {np.inf, -np.inf})
    return []
