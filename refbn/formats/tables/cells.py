"""A table's wanted columns as text, and how a heading is matched to a variable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from refbn.errors import InputError, listing, nearest, notify_skipped
from refbn.formats.tables.spelling import MISSING_MARKS, Speller, tidy

MAX_TEXTS = 2_000_000  # in columns of states


class Codes(dict[str, int]):
    """Gives each new text the next number."""

    def __init__(self, discrete: bool = True) -> None:
        self._most = MAX_TEXTS if discrete else None

    def __missing__(self, text: str) -> int:
        if len(self) == self._most:
            raise InputError(
                f"the columns in use have more than {MAX_TEXTS:,} different values, which is the "
                "limit; leave out identifiers and measurements"
            )
        return self.setdefault(text, len(self))


@dataclass(frozen=True)
class Cells:
    """Row r of the column names[c] holds texts[codes[r, c]], so each spelling is judged once."""

    names: Sequence[str]
    texts: list[str]
    codes: NDArray[np.integer]  # (N, len(names))
    lines: NDArray[np.integer]  # (N,): where each row stands in the source
    unit: str = "line"
    delimiter: str = ","  # which hints at the decimal mark

    def place(self, row: int) -> str:
        return f"{self.unit} {self.lines[row]}"

    def used(self, column: int) -> list[int]:
        """The codes that occur in a column."""
        return np.flatnonzero(np.bincount(self.codes[:, column])).tolist()

    def values(self, column: int) -> dict[int, str]:
        """The texts that occur in a column, by code, without the marks for a missing cell."""
        texts = {code: tidy(self.texts[code]) for code in self.used(column)}
        return {code: text for code, text in texts.items() if text not in MISSING_MARKS}

    def column(self, name: str) -> list[str]:
        return [self.texts[code].strip() for code in self.codes[:, self.names.index(name)]]

    def only(self, names: Sequence[str]) -> "Cells":
        codes = self.codes[:, [self.names.index(name) for name in names]]
        return replace(self, names=names, codes=codes)

    def where(self, test: Callable[[str], object]) -> NDArray[np.bool_]:
        """Which cells pass a test.  -> (N, len(names))"""
        return np.array([bool(test(text)) for text in self.texts], bool).take(self.codes)

    def without(self, rows: NDArray[np.bool_], what: str) -> "Cells":
        if not rows.any():
            return self
        notify_skipped(what, int(rows.sum()), self.place(int(rows.argmax())))
        return replace(self, codes=self.codes[~rows], lines=self.lines[~rows])

    def without_repeats(self, headings: Sequence[str]) -> "Cells":
        """Files joined end to end repeat their header. A row is a true one if the same words are
        values elsewhere, as in pandas' columns 0 and 1."""
        repeats = np.ones(len(self.codes), bool)
        words = np.array([tidy(text).casefold() for text in self.texts], object)
        headings = [tidy(heading).casefold() for heading in headings]
        for column, heading in enumerate(headings):
            if not (repeats := repeats & (words == heading)[self.codes[:, column]]).any():
                return self
        elsewhere = np.isin(words, headings)[self.codes[~repeats]].any()
        if elsewhere or len(headings) == 1 or all(map(str.isdecimal, headings)):
            return self
        return self.without(repeats, "repeats of the header")


def match_columns(header: Sequence[str], names: Sequence[str]) -> list[int]:
    """The position of each name in the header. The closest spelling wins, and a tie is an error."""
    speller = Speller(names)
    candidates: list[list[tuple[int, int]]] = [[] for _ in names]
    for position, heading in enumerate(header):
        if found := speller.find(heading):
            candidates[found[1]].append((found[0], position))
    if absent := [name for name, found in zip(names, candidates, strict=True) if not found]:
        taken = {position for found in candidates for _, position in found}
        others = [text for at, text in enumerate(header) if at not in taken]
        raise no_column(absent, others, are_all=len(absent) == len(names))
    for name, ranked in zip(names, map(sorted, candidates), strict=True):
        if len(ranked) > 1 and ranked[0][0] == ranked[1][0]:
            raise InputError(f"columns {ranked[0][1] + 1} and {ranked[1][1] + 1} are both {name!r}")
    return [min(ranked)[1] for ranked in candidates]


def no_column(absent: Sequence[str], others: Sequence[str], are_all: bool) -> InputError:
    rule = "A header row must name the variables as the network does; if" if are_all else "If"
    return InputError(
        f"no column for {listing(absent)}; among the other columns, "
        f"{nearest(absent[0], filter(str.strip, others))}. {rule} a column has another name, "
        "give --rename COLUMN=VARIABLE"
        + (
            "; if there is no header, --no-header"
            if are_all
            else "; if a variable is never observed, --latent VARIABLE"
        )
    )
