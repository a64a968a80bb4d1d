"""What the user says about single columns: leave it out, keep its values, or cut it so."""

import math
import numbers
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from refbn.bayes.bins import bin_names, read_end
from refbn.bayes.names import distinct_names
from refbn.errors import InputError, excerpt, nearest, require_count
from refbn.formats.tables.spelling import Speller

Cutting: TypeAlias = int | Sequence[Any]  # a number of bins, or the cuts: numbers or dates
BinsWanted: TypeAlias = int | Mapping[str, Cutting] | None
BINS = 5
MAX_FOUND_STATES = 1_000


@dataclass(frozen=True)
class Overrides:
    """Wishes, checked, and under the table's own spelling of each column."""

    ignore: Collection[str]
    keep: Collection[str]  # with each value as a state
    cuttings: Mapping[str, int | list[str]]  # a number of bins, or their names
    bins: int  # for the other columns of numbers or dates


@dataclass(frozen=True)
class Wishes:
    ignore: Sequence[str] | None = None
    keep: Sequence[str] | None = None
    bins: BinsWanted = None
    other_bins: int | None = None  # where `bins` is a mapping

    @property
    def bins_for_all(self) -> int | None:
        return self.other_bins if self.bins is None or isinstance(self.bins, Mapping) else self.bins

    @property
    def asks_for_bins(self) -> bool:
        return self.bins_for_all is not None or bool(self.bins)

    def for_columns(self, names: Sequence[str]) -> Overrides:
        speller = Speller(names)

        def columns(given: object, what: str) -> list[str]:
            found = {each: speller.find(each) for each in distinct_names(_listed(given), what)}
            if unknown := [each for each in found if not found[each]]:
                hint = nearest(unknown[0], names)
                raise InputError(f"{what} names {unknown[0]!r}, which is no column; {hint}")
            return [names[each[1]] for each in found.values() if each]

        own = self.bins if isinstance(self.bins, Mapping) else {}
        n = BINS if self.bins_for_all is None else self.bins_for_all
        require_count("bins", n, least=2, most=MAX_FOUND_STATES)
        ignore, keep = columns(self.ignore, "ignore"), columns(self.keep, "keep")
        cut = columns(list(own), "bins")
        if twice := [name for name, times in Counter([*ignore, *keep, *cut]).items() if times > 1]:
            raise InputError(f"{twice[0]!r} can be in only one of ignore, keep and bins")
        pairs = zip(cut, own.values(), strict=True)
        return Overrides(ignore, keep, {c: _cutting(how, repr(c)) for c, how in pairs}, int(n))


def _listed(names: object) -> object:
    """DataFrames may have numbers for headings."""
    if names is None or isinstance(names, str):
        return [names] if names else []
    return list(map(str, names)) if isinstance(names, Iterable) else names


def _cutting(value: Any, name: str) -> int | list[str]:
    if isinstance(value, numbers.Integral):
        require_count(f"the bins of {name}", value, least=2, most=MAX_FOUND_STATES)
        return int(value)
    given = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else []
    are_dates = not all(isinstance(cut, numbers.Real) for cut in given)
    cuts = [read_end(str(cut), is_date=True) if are_dates else float(cut) for cut in given]
    are_finite = all(map(math.isfinite, cuts))
    if not (0 < len(cuts) < MAX_FOUND_STATES and are_finite and cuts == sorted(set(cuts))):
        raise InputError(
            f"the bins of {name} must be a whole number, or a list of finite cuts that rise, as "
            f"numbers or as dates such as 2024-01-31, not {excerpt(value)}"
        )
    return bin_names(cuts, are_dates)
