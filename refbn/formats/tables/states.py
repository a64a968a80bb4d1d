"""From cells to state indices: by a graph's declared states, or by those found in the data."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from decimal import Decimal

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.bins import Bins, bins_among
from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows, blank_rows
from refbn.errors import InputError, excerpt, listing, notify
from refbn.formats.tables.cells import Cells
from refbn.formats.tables.numbers import column_numbers
from refbn.formats.tables.spelling import (
    MISSING_MARKS,
    Speller,
    likeness,
    looks_missing,
    number,
    tidy,
    written_number,
)

MAX_FOUND_STATES = 1_000
FEW = 20  # a column with no more values than this is discrete, whatever they look like


def to_rows(cells: Cells, graph: Graph) -> Rows:
    rows = blank_rows(graph, len(cells.codes))
    for column, name in enumerate(cells.names):
        speller, codes = Speller(graph.states[name]), cells.codes[:, column]
        state, unknown = np.full(len(cells.texts), MISSING), []
        named = cells.used(column)
        if bins := bins_among(graph.states[name]):
            numbers = column_numbers(cells, column)
            is_number = ~np.isnan(numbers)
            state[is_number] = bins.find(numbers[is_number])
            _doubt_indices(name, numbers[is_number], bins)
            named = [code for code in named if not is_number[code]]
        for code in named:
            found = speller.find(cells.texts[code])
            if found and found[0] < Speller.LOOSE:
                state[code] = found[1]
            elif tidy(cells.texts[code]) in MISSING_MARKS:  # before case is ignored: NA is not Na
                continue
            elif found:
                state[code] = found[1]
            else:
                unknown.append(code)
        if unknown:
            row = int(np.isin(codes, unknown).argmax())
            raise InputError(
                f"{cells.place(row)}: {excerpt(cells.texts[codes[row]])} is not a state of "
                f"{name!r}, which has {listing(graph.states[name])}. A table holds names, not "
                "indices. To use the table's own values, give --states-from-data, or "
                "train with --data (in Python, load_graph's states_from_data)"
            )
        rows[:, graph.column(name)] = state[codes]
    return rows


def _doubt_indices(name: str, numbers: NDArray[np.float64], bins: Bins) -> None:
    are_indices = len(numbers) > 2 and np.isin(numbers, bins.states).all()
    if are_indices and len(set(bins.find(numbers))) == 1:
        notify(f"the column {name!r} is read as numbers, all in one bin, and not as bins' indices")


def states_in(cells: Cells, usual: Sequence[str] = ()) -> dict[str, list[str]]:
    """Each column's values, sorted: by size if they are all numbers, and otherwise as text.

    A column that shows only some of the `usual` states still has them all.
    """
    states, speller = {}, Speller(usual)
    for column, name in enumerate(cells.names):
        by_code = cells.values(column)
        values = set(by_code.values())
        found = [speller.find(value) for value in values]
        if all(found) and len({each[1] for each in found if each}) < len(usual):
            states[name] = list(usual)
            continue
        if any(found) and not all(found):  # as 0 beside a mistyped 1 would be
            shown = listing(sorted(values))
            notify(f"the column {name!r} has the states {shown}, not {listing(usual)}")
        if not values:
            raise InputError(
                f"the column {name!r} has no values to take its states from; if it is never "
                f"observed, give --latent {name}=2, or another number of states"
            )
        if len(values) > FEW:
            n_cells = int(np.isin(cells.codes[:, column], list(by_code)).sum())
            _require_discrete(name, values, n_cells)
        states[name] = distinct_states(name, values)
    notice_odd_ends(cells, states)
    return states


def notice_odd_ends(cells: Cells, states: Mapping[str, Sequence[str]]) -> None:
    if len(states) > 1 and len(cells.codes) > 5 * max(map(len, states.values())):
        for row in 0, len(cells.codes) - 1:
            if all((column == column[row]).sum() == 1 for column in cells.codes.T):
                notify(
                    f"{cells.place(row)} shares no value with any other row; if it holds "
                    "descriptions, units or totals, delete it"
                )


def distinct_states(name: str, values: set[str]) -> list[str]:
    """1 and 1.0 are one number. Other look-alikes stay apart: AA and Aa may be two genotypes."""
    alike: dict[Decimal | str, list[str]] = defaultdict(list)
    for value in sorted(values, key=lambda value: (len(value), value)):
        size = written_number(value)
        alike[likeness(value) if size is None else size].append(value)
    for key, group in alike.items():
        if len(group) > 1:
            outcome = "one state" if isinstance(key, Decimal) else "different states"
            notify(f"in the column {name!r}, {listing(group)} are read as {outcome}")
    numbers = [alike[size][0] for size in sorted(k for k in alike if isinstance(k, Decimal))]
    words = [value for key, group in alike.items() if isinstance(key, str) for value in group]
    odd = [word for word in words if looks_missing(word) and not (word == "-" and "+" in values)]
    odd = words if len(words) < len(numbers) else odd
    if odd:
        notify(f"in the column {name!r}, {listing(odd)} counts as a state; if it is none, use NA")
    return sorted(numbers + words) if words else numbers


def _require_discrete(name: str, values: set[str], n_cells: int) -> None:
    sizes = [number(value.replace(",", ".")) for value in values]
    fractional = [size for size in sizes if size is not None and size != size.to_integral_value()]
    what = f"the column {name!r} has {len(values):,} different values in {n_cells:,} cells"
    if fractional and sizes.count(None) < len(sizes) / 10:
        raise InputError(f"{what} and looks continuous; cut it into a few intervals first")
    if len(values) > n_cells / 2:
        raise InputError(
            f"{what} and looks like an identifier or a measurement; leave it out of the graph, "
            "group its values, or declare its states in a network file"
        )
    if len(values) > MAX_FOUND_STATES:
        raise InputError(f"{what}, and the limit is {MAX_FOUND_STATES:,} states; group them first")
    if None not in sizes:
        notify(f"{what} and looks continuous; each value is taken as a state")
