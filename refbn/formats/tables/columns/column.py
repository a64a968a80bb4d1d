"""The one description of a column, which reading, discover, impute, generate and compare share."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.bins import Bins, Numbers, bins_among, read_end, write_end
from refbn.bayes.names import NO_VALUE
from refbn.bayes.rows import MISSING, Rows
from refbn.errors import InputError, advice, excerpt, listing, notify
from refbn.formats.tables.columns.values import Scale, Values
from refbn.formats.tables.spelling import MISSING_MARKS, Speller, looks_missing

FAR = 0.5  # a value is far outside a range if it misses it by this share of its width


@dataclass(frozen=True, eq=False)
class Column:
    values: Values
    states: Sequence[str]
    bins: Bins | None  # if some of the states are ranges
    scale: Scale | None  # if there are bins, and numbers or dates to go in them
    indices: Rows  # the state of each different cell, or MISSING
    is_unknown: NDArray[np.bool_]  # for each different cell: it is neither a state nor a gap

    def rows(self) -> Rows:
        """Each row's state.  -> (N,)"""
        return self.values.per_row(self.indices)

    @cached_property
    def numbers(self) -> Numbers:
        """The number or date in each different cell, or NaN."""
        return np.full(len(self.indices), np.nan) if self.scale is None else self.scale.numbers

    def range(self) -> tuple[str, str] | None:
        """The least and the greatest number or date."""
        if self.scale is None:
            return None
        low, high = np.nanmin(self.numbers), np.nanmax(self.numbers)
        return write_end(low, self.scale.has_dates), write_end(high, self.scale.has_dates)

    def count_far_outside(self, seen: tuple[str, str]) -> int:
        if self.scale is None:
            return 0
        low, high = (read_end(end, self.scale.has_dates) for end in seen)
        margin = FAR * (high - low)
        is_far = (self.numbers < low - margin) | (self.numbers > high + margin)
        return int(self.values.counts[is_far].sum())

    def require_known(self) -> None:
        if self.is_unknown.any():
            row = int(self.values.per_row(self.is_unknown).argmax())
            cell = self.values.cells[self.values.per_row(np.arange(len(self.indices)))[row]]
            raise InputError(
                f"{self.values.place(row)}: {excerpt(cell)} is not a state of "
                f"{self.values.name!r}, which has {listing(self.states)}. A table holds names, "
                "not indices"
                + advice(
                    (
                        "give --states-from-data to use the table's own values",
                        "give load_graph states_from_data=True to use the table's own values",
                    ),
                    (
                        "give --unknown missing to read such cells as gaps",
                        'give load_rows unknown="missing" to read such cells as gaps',
                    ),
                )
            )


def read_column(values: Values, states: Sequence[str]) -> Column:
    """A number or a date goes to its bin, and any other cell to the state that it names."""
    indices, is_unknown = np.full(len(values.cells), MISSING), np.zeros(len(values.cells), bool)
    bins, scale = bins_among(states), None
    if bins and not np.isnan(numbers := values.scale(bins.has_dates).numbers).all():
        scale, is_number = values.scale(bins.has_dates), ~np.isnan(numbers)
        indices[is_number] = bins.find(numbers[is_number])
        _doubt_indices(values.name, numbers[is_number], bins)
        if bins.has_dates:
            values.as_dates.notice_short_years(values.name)
    speller, marks = Speller(states), []
    for at in np.flatnonzero(indices == MISSING).tolist():
        text = values.texts[at]
        found = speller.find(values.cells[at] if text else NO_VALUE)
        is_mark = text in MISSING_MARKS  # which comes before case is ignored: NA is not Na
        if found and (found[0] < Speller.LOOSE or not is_mark):
            indices[at] = found[1]
        elif bins and not is_mark and looks_missing(text):
            marks.append(text)
        else:
            is_unknown[at] = not is_mark
    if marks:
        notify(f"in the column {values.name!r}, {listing(marks)} is read as a missing cell")
    return Column(values, states, bins, scale, indices, is_unknown)


def _doubt_indices(name: str, numbers: Numbers, bins: Bins) -> None:
    are_indices = len(numbers) > 2 and np.isin(numbers, bins.states).all()
    if are_indices and len(set(bins.find(numbers))) == 1:
        notify(
            f"the column {name!r} is read as numbers, all in one bin; if they are the indices of "
            "bins, write the bins' names in their place"
        )
