"""The dates of one column: how they are read, how precise they are, and how they are spelled."""

import re
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np

from refbn.bayes.bins import Numbers, as_number, as_time, write_end
from refbn.errors import notify
from refbn.formats.tables.times import evident_order, written_time, year_digits

UNITS = ("Y", "M", "D", "h", "m", "s", "ms", "us")  # NumPy's, from the year down
# The codes of strftime that a run of digits or letters can stand for.
FIELDS = (
    *(["%Y%m%d"], ["%Y", "%y"], ["%m", "%b", "%B"], ["%d"], ["%a", "%A"]),
    *(["%H", "%I"], ["%M"], ["%S"], ["%f"], ["%p"]),
)
STYLES = (str, str.upper, str.lower, lambda text: text.removeprefix("0"), lambda text: text[:3])
REMEDY = "write the dates as YYYY-MM-DD"
EXAMPLES = 200  # of each layout, from which its fields are learned
_pieces = re.compile(r"(\d++|[^\W\d_]++)").split


class DateScale:
    """numbers[i] is the time in texts[i], or NaN. `order` is that of the day and the month."""

    has_dates = True

    def __init__(self, texts: Sequence[str], order: str | None) -> None:
        self.texts, self.order = texts, order or evident_order(texts, None, REMEDY)
        self.numbers: Numbers = np.array(list(map(self._read, texts)))

    def notice_short_years(self, name: str) -> None:
        known = np.flatnonzero(~np.isnan(self.numbers)).tolist()
        if short := [
            self.numbers[at] for at in known if year_digits(self.texts[at], self.order) == 2
        ]:
            first, last = as_time(min(short)).year, as_time(max(short)).year
            notify(
                f"in the column {name!r}, years of two digits are read as {first} to {last}, and "
                f"as standing last; if that is wrong, {REMEDY}"
            )

    def rounded(self, numbers: Numbers) -> Numbers:
        """To the column's precision, which is the largest of UNITS that no cell splits."""
        floor = _as_times(numbers).astype(self._unit)
        ends = floor, floor + np.ones((), self._unit.replace("datetime", "timedelta"))
        below, above = (end.astype("datetime64[us]").astype(np.float64) for end in ends)
        return np.asarray(np.where(numbers - below <= above - numbers, below, above))

    def spell(self, number: float, like: str) -> str:
        """The cell `like` with this time in its fields, or ISO 8601 if that would not read back."""
        pieces, time = _pieces(like), as_time(number)
        for at, (code, style) in self._layouts[len(pieces)].items():
            pieces[at] = style(time.strftime(code))
        text = "".join(pieces)
        return text if self._read(text) == number else write_end(number, is_date=True)

    def _read(self, text: str) -> float:
        time = written_time(text, self.order)
        is_version = time is not None and year_digits(text, self.order) == 1  # such as 1.13.3
        return np.nan if time is None or is_version else as_number(time)

    @cached_property
    def _unit(self) -> str:
        times = _as_times(self.numbers[~np.isnan(self.numbers)])
        units = (f"datetime64[{unit}]" for unit in UNITS)
        return next(unit for unit in units if (times.astype(unit) == times).all())

    @cached_property
    def _layouts(self) -> dict[int, dict[int, tuple[str, Any]]]:
        """By its number of pieces, each layout's fields: where they stand, and their spelling."""
        examples = defaultdict(list)
        for at in np.flatnonzero(~np.isnan(self.numbers)).tolist():
            pieces = _pieces(self.texts[at])
            examples[len(pieces)].append((as_time(self.numbers[at]), pieces))
        return {n: _fields(own[:: 1 + len(own) // EXAMPLES]) for n, own in examples.items()}


def _fields(examples: Sequence[tuple[datetime, list[str]]]) -> dict[int, tuple[str, Any]]:
    """A piece is the first unused field that gives it in every example. A zone is none."""
    found, unused = {}, list(FIELDS)
    for at in range(1, len(examples[0][1]), 2):
        ways = ((field, code, style) for field in unused for code in field for style in STYLES)
        for field, code, style in ways:
            if all(style(time.strftime(code)) == pieces[at] for time, pieces in examples):
                found[at] = code, style
                unused.remove(field)
                break
    return found


def _as_times(numbers: Numbers) -> Any:
    return numbers.round().astype(np.int64).astype("datetime64[us]")
