"""States that stand for ranges of a number or a date. Their names say which ranges.

The cuts 20 and 28 give the bins (-inf, 20], (20, 28] and (28, inf). Dates are written as in
(2023-03-05, 2023-06-01], and held as microseconds since 1970, so that they are cut as numbers are.
"""

import itertools
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from decimal import ROUND_CEILING, Decimal
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

Numbers: TypeAlias = NDArray[np.float64]

EPOCH, MICROSECOND = datetime(1970, 1, 1), timedelta(microseconds=1)
_NUMBER = r"-?(?:inf|[0-9]++(?:\.[0-9]++)?(?:e[+-]?[0-9]{1,3})?)"
_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}(?: [0-9:.]{8,15})?"
_INTERVAL = re.compile(rf"\(({_DATE}|{_NUMBER}), ({_DATE}|{_NUMBER})(?:\]|(?<=inf)\))")


class Interval(NamedTuple):
    low: float
    high: float
    has_dates: bool


class Bins(NamedTuple):
    cuts: Numbers
    states: NDArray[np.int64]  # each bin's place among the variable's states
    has_dates: bool

    def find(self, numbers: ArrayLike) -> NDArray[np.int64]:
        return np.asarray(self.states[self.cuts.searchsorted(np.asarray(numbers))])


def as_number(time: datetime) -> float:
    """The time as its own clock shows it: a zone is not applied."""
    return (time.replace(tzinfo=None) - EPOCH) / MICROSECOND


def as_time(number: float) -> datetime:
    return EPOCH + round(number) * MICROSECOND


def write_end(number: float, is_date: bool) -> str:
    if is_date and math.isfinite(number):
        return str(as_time(number)).removesuffix(" 00:00:00")
    return repr(float(number) + 0.0).removesuffix(".0")


def read_end(text: str, is_date: bool) -> float:
    """The inverse of write_end. It gives NaN if the text is no such number or date."""
    with suppress(ValueError):
        is_open = text in ("inf", "-inf")
        return as_number(datetime.fromisoformat(text)) if is_date and not is_open else float(text)
    return math.nan


def interval(name: str) -> Interval | None:
    if not (found := _INTERVAL.fullmatch(name)):
        return None
    has_dates = bool(re.search(_DATE, name))
    low, high = (read_end(end, has_dates) for end in found.groups())
    return None if math.isnan(low) or math.isnan(high) else Interval(low, high, has_dates)


def bin_names(cuts: Sequence[float], has_dates: bool = False) -> list[str]:
    ends = ["-inf", *(write_end(cut, has_dates) for cut in cuts)]
    return [*(f"({low}, {high}]" for low, high in itertools.pairwise(ends)), f"({ends[-1]}, inf)"]


def bins_among(states: Sequence[str]) -> Bins | None:
    """None, unless every number or date falls in exactly one of the states. Others may be words."""
    found = sorted((*ends, at) for at, ends in enumerate(map(interval, states)) if ends)
    lows, highs, dated, places = zip(*found, strict=True) if found else ((), (), (), ())
    if len(set(dated)) != 1 or (*lows, np.inf) != (-np.inf, *highs):
        return None
    return Bins(np.array(lows[1:]), np.array(places), dated[0])


def equal_cuts(numbers: Numbers, n_bins: int, has_dates: bool = False) -> list[float]:
    """Cuts for at most so many bins, with counts that are as equal as ties allow.

    A value that would fill a bin by itself gets one. The stretches between such values share the
    other bins, each of which goes to the stretch that is most crowded so far.
    """
    values, counts = np.unique(numbers, return_counts=True)
    n_bins = min(n_bins, len(values))
    stretches = np.split(counts, _stretch_starts(counts, n_bins))
    rows, room = np.array([[each.sum(), len(each)] for each in stretches]).T
    shares = np.ones(len(stretches), int)
    for _ in range(n_bins - len(stretches)):
        shares[np.where(shares < room, rows / shares, 0).argmax()] += 1
    widths = [n for each in zip(stretches, shares, strict=True) for n in _even_widths(*each)]
    pairs = [(float(values[end - 1]), float(values[end])) for end in np.cumsum(widths)[:-1]]
    return [low if has_dates else roundest(low, high) for low, high in pairs]


def _stretch_starts(counts: NDArray[np.int64], n_bins: int) -> list[int]:
    """The places just before and after each value that gets a bin to itself."""
    starts, rows_left = set[int](), counts.sum()
    for taken, at in enumerate(np.argsort(-counts, kind="stable")[: n_bins - 1].tolist()):
        more = (starts | {at, at + 1}) - {0, len(counts)}
        if counts[at] * (n_bins - taken) < rows_left or len(more) >= n_bins:
            break
        starts, rows_left = more, rows_left - counts[at]
    return sorted(starts)


def _even_widths(counts: NDArray[np.int64], n_bins: int) -> list[int]:
    """How many values go in each bin, so that it has about its share of the rows that remain."""
    totals, ends, used = counts.cumsum(), [0], 0
    for bins_left in range(n_bins, 1, -1):
        wanted = used + (totals[-1] - used) / bins_left
        reachable = totals[ends[-1] : len(counts) - bins_left + 1]
        ends.append(ends[-1] + int(abs(reachable - wanted).argmin()) + 1)
        used = totals[ends[-1] - 1]
    return np.diff([*ends, len(counts)]).tolist()  # type: ignore[no-any-return]


def roundest(low: float, high: float) -> float:
    """A number with the fewest digits, at least `low` and below `high`."""
    if low <= 0 < high:
        return 0.0
    exact = Decimal(repr(low))
    units = (Decimal(1).scaleb(exact.adjusted() + 1 - digits) for digits in range(18))
    rounded = (float(exact.quantize(unit, ROUND_CEILING)) for unit in units)
    return next(cut for cut in rounded if cut < high)
