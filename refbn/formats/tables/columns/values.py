"""One column as it came, before anything is decided about its states."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn.errors import located
from refbn.formats.tables.cells import Cells, as_text
from refbn.formats.tables.columns.date_scale import DateScale
from refbn.formats.tables.columns.number_scale import NumberScale, read_number_scale
from refbn.formats.tables.spelling import MISSING_MARKS, guard, tidy

Scale: TypeAlias = NumberScale | DateScale


class Values:
    """Each different cell of a column is held once, and the arrays here have an entry for each.

    cells      as they were written
    texts      the same, without outer spaces or a spreadsheet's guard
    counts     how many rows have each
    originals  the column itself, if the table is in memory
    """

    def __init__(self, table: Cells, column: int, date_order: str | None = None) -> None:
        self.name, self.place = table.names[column], table.place
        self.originals: Iterable[Any] | None = table.originals[column] if table.originals else None
        self._table, self._codes, self._date_order = table, table.codes[:, column], date_order
        counts = np.bincount(self._codes)
        self._used = np.flatnonzero(counts)
        self.counts = counts[self._used]
        self.cells = [table.texts[code] for code in self._used.tolist()]
        self.texts = list(map(tidy, self.cells))

    def per_row(self, entries: NDArray[Any]) -> NDArray[Any]:
        """From an entry for each different cell to one for each row.  -> (N,)"""
        by_code = np.zeros(len(self._table.texts), entries.dtype)
        by_code[self._used] = entries
        return by_code.take(self._codes)

    def first_originals(self) -> list[Any]:
        """For a table in memory, the Python value behind each different cell."""
        originals = list(() if self.originals is None else self.originals)
        return [originals[row] for row in np.unique(self._codes, return_index=True)[1]]

    @cached_property
    def categories(self) -> dict[str, Any] | None:
        """The states that the user has declared with a pandas Categorical, and their values."""
        dtype: Any = getattr(self.originals, "dtype", None)
        if str(dtype) != "category":
            return None
        return {tidy(guard(as_text(each))): each for each in dtype.categories}

    @cached_property
    def is_gap(self) -> NDArray[np.bool_]:
        marks = set(MISSING_MARKS) - set(self.categories or ())
        return np.array([text in marks for text in self.texts], bool)

    @cached_property
    def as_numbers(self) -> NumberScale:
        return read_number_scale(self.name, self.texts, self._table.delimiter, self.is_text)

    @cached_property
    def as_dates(self) -> DateScale:
        """This refuses dates whose day and month could be swapped."""
        with located(f"the column {self.name!r}"):
            return DateScale(self.texts, self._date_order)

    def scale(self, has_dates: bool) -> Scale:
        return self.as_dates if has_dates else self.as_numbers

    def is_text(self) -> bool:
        """The float 1.234 is not a thousand, and the integer 20240101 is not a date."""
        if self.originals is None:
            return True
        return any(isinstance(value, str | bytes) for value in self.originals)
