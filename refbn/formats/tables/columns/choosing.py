"""The states of a column where no network declares them: bins, or a state for each value."""

import re
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

import numpy as np

from refbn.bayes.bins import Numbers, bin_names, equal_cuts, interval
from refbn.bayes.names import NO_VALUE
from refbn.errors import InputError, advice, listing, notify
from refbn.formats.tables.columns.values import Scale, Values
from refbn.formats.tables.columns.wishes import MAX_FOUND_STATES, Overrides
from refbn.formats.tables.spelling import Speller, likeness, looks_missing, number, written_number

FEW = 20  # a column with no more values than this is discrete, whatever they look like
FEW_NUMBERS = 10  # a column with no more numbers or dates than this keeps them as states
MOSTLY = 0.9  # of its cells must be numbers or dates, for a column to be one of those
_ID_HEADING = re.compile(
    r"(?i:(?:.*[\W_])?(?:id|uuid|key|zip|zipcode|postcode|phone)|id[\W_].*|index|row[\W_]?names?"
    r"|unnamed: \d+)|.*[a-z]I[dD]"
).fullmatch
_LEADING_ZERO = re.compile(r"0[0-9]++").fullmatch
_COMPACT_DATE = re.compile(r"(?:19|20)[0-9]{2}(?:0[1-9]|1[0-2])[0-3][0-9]").fullmatch


def measured(values: Values) -> Scale | None:
    """The column as numbers or as dates, if nearly all its cells are, and no type is declared."""
    words = _words(values)
    if values.categories is not None or len(words) <= 2:
        return None
    may_be_gap = values.is_gap | np.array([bool(looks_missing(text)) for text in values.texts])

    def if_mostly(scale: Scale) -> Scale | None:
        n_read = values.counts[~np.isnan(scale.numbers)].sum()
        return scale if n_read >= max(1, MOSTLY * values.counts[~may_be_gap].sum()) else None

    are_codes = sum(bool(_LEADING_ZERO(word)) for word in words) > FEW / 2
    are_compact = all(map(_COMPACT_DATE, words)) and values.is_text()
    if not are_codes and not are_compact and (scale := if_mostly(values.as_numbers)):
        return scale
    if len(words) <= FEW_NUMBERS or sum(bool(re.search(r"\d", w)) for w in words) < len(words) / 2:
        return None
    try:
        return if_mostly(values.as_dates)
    except InputError as error:
        notify(f"{error}. Until then the column is read as text")
        return None


def why_left_out(values: Values, scale: Scale | None) -> str | None:
    """The reason why a column can be no variable, if there is one."""
    n_cells, n_values = int(values.counts[~values.is_gap].sum()), len(_words(values))
    if not n_cells:
        return "it is empty"
    if values.categories is not None or n_values <= 2 or (scale and scale.has_dates):
        return None
    numbers = values.per_row(values.as_numbers.numbers)
    numbers = numbers[~np.isnan(numbers)]
    all_differ, are_whole = n_values == n_cells, bool((numbers == numbers.round()).all())
    if _ID_HEADING(values.name) and are_whole and (all_differ or n_values > FEW):
        return "an identifier, by its heading"
    is_long = all_differ and n_cells > FEW_NUMBERS
    if scale:
        return "it numbers the rows" if is_long and are_whole and _counts_up(numbers) else None
    if is_long or (n_values > FEW and n_values > min(n_cells / 2, MAX_FOUND_STATES)):
        return f"an identifier or free text, with {n_values:,} values in {n_cells:,} cells"
    return None


def bins_for(values: Values, scale: Scale | None, overrides: Overrides) -> list[str]:
    """The names of the column's bins, or none if each of its values is to be a state."""
    cutting = overrides.cuttings.get(values.name)
    if cutting is None:
        n_numbers = len(np.unique(scale.numbers[~np.isnan(scale.numbers)])) if scale else 0
        if n_numbers <= max(FEW_NUMBERS, overrides.bins):
            return []
        cutting = overrides.bins
    if not isinstance(cutting, int):
        scale = values.scale(are_dates(cutting))
    elif scale is None:
        scale = values.scale(has_dates=bool(np.isnan(values.as_numbers.numbers).all()))
    if not (is_known := ~np.isnan(scale.numbers)).any():
        what = "number" if isinstance(cutting, int) or not scale.has_dates else "date"
        raise InputError(f"the column {values.name!r} holds no {what} to cut into bins")
    if not isinstance(cutting, int):
        return cutting
    numbers = scale.numbers[is_known].repeat(values.counts[is_known])
    return bin_names(equal_cuts(numbers, cutting, scale.has_dates), scale.has_dates)


def are_dates(bins: Sequence[str]) -> bool:
    return any(ends and ends.has_dates for ends in map(interval, bins))


def states_of(tables: Sequence[Values], bins: Sequence[str] = ()) -> list[str]:
    """The bins, and then the other values that this column has in any of the tables.

    Declared categories keep their order. Other values are sorted: by size if they are all numbers,
    and otherwise as text.
    """
    name, words = tables[0].name, set[str]()
    has_dates = are_dates(bins)
    for values in tables:
        own = _words(values)
        if bins:
            is_word = np.isnan(values.scale(has_dates).numbers)
            own &= {values.texts[at] for at in np.flatnonzero(is_word)}
            own = {word for word in own if not interval(word) and not looks_missing(word)}
        words |= own
    declared = [] if bins else list(tables[0].categories or ())
    if (n_states := len(words.union(declared))) > MAX_FOUND_STATES:
        raise InputError(
            f"the column {name!r} has {n_states:,} different values, and the limit is "
            f"{MAX_FOUND_STATES:,} states"
            + advice("group them", ("leave it out with --ignore", "leave it out"))
        )
    if declared:
        speller = Speller(declared)
        others = sorted(word for word in words if not speller.find(word))
        return [state or NO_VALUE for state in (*declared, *others)]
    if bins and words:
        notify(
            f"in the column {name!r}, {listing(sorted(words))} is not a "
            f"{'date' if has_dates else 'number'}, and counts as a state; if it means a missing "
            "cell, write NA in its place"
        )
    return [*bins, *sorted(words)] if bins else _distinct_states(name, words)


def states_in_graph(values: Values, usual: Sequence[str], gaps_are_states: bool) -> list[str]:
    """For a variable of a given graph, which cannot be left out, and is cut only on request.

    A column that shows only some of the `usual` states still has them all.
    """
    name, words, speller = values.name, _words(values), Speller(usual)
    found = [speller.find(word) for word in words]
    if all(found) and len({each[1] for each in found if each}) < len(usual):
        return list(usual)
    if any(found) and not all(found):  # as 0 beside a mistyped 1 would be
        notify(f"the column {name!r} has the states {listing(sorted(words))}, not {listing(usual)}")
    if not (words or values.categories or (gaps_are_states and values.texts)):
        raise InputError(
            f"the column {name!r} has no values to take its states from"
            + advice(
                (
                    f"if it is never observed, give --latent {name}=2, or another number of states",
                    f"if it is never observed, give load_graph latent={{{name!r}: 2}}",
                )
            )
        )
    if len(words) > FEW and values.categories is None:
        _require_discrete(name, words, int(values.counts[~values.is_gap].sum()))
    return states_of([values])


def with_gap_states(values: Values, states: Sequence[str]) -> list[str]:
    """These states, and one for each way in which the column spells a gap."""
    has_bins = any(map(interval, states))
    marks = {
        text or NO_VALUE
        for text, is_gap in zip(values.texts, values.is_gap, strict=True)
        if is_gap or (has_bins and looks_missing(text))
    }
    return [*states, *sorted(marks - set(states))]


def _words(values: Values) -> set[str]:
    return {values.texts[at] for at in np.flatnonzero(~values.is_gap).tolist()}


def _counts_up(numbers: Numbers) -> bool:
    """Row numbers are a whole run in any order, or they rise in small steps: even ones, or ones
    of 1 with some rows left out."""
    steps = np.diff(numbers)
    are_small = steps.mean() <= 2 or (np.ptp(steps) == 0 and steps[0] <= 10)
    return bool(np.ptp(numbers) == len(numbers) - 1 or (steps.min() > 0 and are_small))


def _distinct_states(name: str, words: set[str]) -> list[str]:
    """1 and 1.0 are one number. Other look-alikes stay apart: AA and Aa may be two genotypes."""
    alike: dict[Decimal | str, list[str]] = defaultdict(list)
    for word in sorted(words, key=lambda word: (len(word), word)):
        size = written_number(word)
        alike[likeness(word) if size is None else size].append(word)
    for key, group in alike.items():
        if len(group) > 1:
            outcome = "one state" if isinstance(key, Decimal) else "different states"
            notify(f"in the column {name!r}, {listing(group)} are read as {outcome}")
    numbers = [alike[size][0] for size in sorted(k for k in alike if isinstance(k, Decimal))]
    others = [word for key, group in alike.items() if isinstance(key, str) for word in group]
    odd = [word for word in others if looks_missing(word) and not (word == "-" and "+" in words)]
    odd = others if len(others) < len(numbers) else odd
    if odd:
        notify(
            f"in the column {name!r}, {listing(odd)} counts as a state; if it means a missing "
            "cell, write NA in its place"
        )
    return sorted(numbers + others) if others else numbers


def _require_discrete(name: str, words: set[str], n_cells: int) -> None:
    sizes = [number(word.replace(",", ".")) for word in words]
    fractional = [size for size in sizes if size is not None and size != size.to_integral_value()]
    what = f"the column {name!r} has {len(words):,} different values in {n_cells:,} cells"
    cut = "give --bins 5 to cut numbers and dates into bins", "give load_graph bins=5"
    if fractional and sizes.count(None) < len(sizes) / 10:
        raise InputError(
            f"{what} and looks continuous" + advice(cut, "cut it into a few intervals first")
        )
    if len(words) > n_cells / 2:
        remedies = "leave it out of the graph, group its values, or declare its states in a file"
        raise InputError(
            f"{what} and looks like an identifier or a measurement" + advice(cut, remedies)
        )
    if len(words) > MAX_FOUND_STATES:
        raise InputError(
            f"{what}, and the limit is {MAX_FOUND_STATES:,} states"
            + advice(cut, "group them first")
        )
    if None not in sizes:
        notify(f"{what} and looks continuous, but each value is taken as a state" + advice(cut))
