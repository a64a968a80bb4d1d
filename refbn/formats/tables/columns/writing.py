"""From states back to values, as the real column has them: numbers, dates and booleans."""

import re
from collections.abc import Callable, Sequence
from datetime import date, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.bins import Bins, Numbers, as_time
from refbn.bayes.rows import MISSING, Rows
from refbn.errors import listing, notify
from refbn.formats.tables.columns.column import Column
from refbn.formats.tables.columns.values import Scale
from refbn.formats.tables.spelling import MISSING_MARKS, written_number

Objects = NDArray[np.object_]
_TRUTH = {"true": True, "false": False}


def draw_numbers(
    column: Column, states: Rows, rng: np.random.Generator | None
) -> tuple[Numbers, Rows]:
    """(a number or date for each state that is a bin and NaN for the others, a real cell near it)

    A place is drawn evenly along the sorted real values of the bin. The number lies between the
    two values around that place, and is rounded to the column's precision. So a value that fills a
    bin alone stays as it is. Without `rng`, the place is the middle one.
    """
    numbers, near = np.full(len(states), np.nan), np.zeros(len(states), np.int64)
    if column.scale is None or column.bins is None:
        return numbers, near
    order = column.numbers.argsort()[: np.isfinite(column.numbers).sum()]
    unseen = []
    for position, state in enumerate(column.bins.states):
        if not len(rows := np.flatnonzero(states == state)):
            continue
        cells = order[column.indices[order] == state]
        cells = cells.repeat(column.values.counts[cells])
        real = column.numbers[cells]
        if not len(cells):
            unseen.append(column.states[state])
            real = _stand_ins(column.scale, column.bins, position, column.numbers[order])
            cells = order[:1].repeat(len(real))
        n = len(real)
        places = (
            np.full(len(rows), n // 2) if rng is None else rng.uniform(-0.5, n - 0.5, len(rows))
        )
        between = column.scale.rounded(np.interp(places, np.arange(n), real))
        numbers[rows] = between.clip(real[0], real[-1])
        near[rows] = cells[places.round().astype(int).clip(0, n - 1)]
    if unseen:
        notify(
            f"the column {column.values.name!r} has no value in {listing(unseen)}, so values are "
            "drawn evenly there, and near the end of a bin that has only one"
        )
    return numbers, near


def draw_texts(column: Column, states: Rows, rng: np.random.Generator | None) -> Objects:
    """The same numbers or dates, spelled as the column spells them; None for the other states."""
    numbers, near = draw_numbers(column, states, rng)
    texts = np.full(len(states), None)
    if column.scale is not None:
        real, spell = column.values.texts, column.scale.spell
        known = dict(zip(column.numbers.tolist(), real, strict=True))
        rows = np.flatnonzero(~np.isnan(numbers))
        distinct, first, which = np.unique(numbers[rows], return_index=True, return_inverse=True)
        pairs = zip(distinct.tolist(), near[rows][first], strict=True)
        texts[rows] = np.array([known.get(x) or spell(x, real[at]) for x, at in pairs], object)[
            which
        ]
    return texts


def draw_objects(column: Column, states: Rows, names: Objects, rng: np.random.Generator) -> Objects:
    """Python values of the column's own types. `names` is what each state is otherwise, and then
    what a missing cell is. A file declares no types, so its cells are taken for what they spell."""
    names, originals = names.copy(), column.values.originals
    if originals is None:
        names[:-1] = _as_spelled(names[:-1].tolist())
        numbers, _ = draw_numbers(column, states, rng)
        convert = _plain_type(column)
        drawn = [None if number != number else convert(number) for number in numbers.tolist()]
    else:
        first, declared = column.values.first_originals(), column.values.categories or {}
        names[:-1] = [declared.get(name, name) for name in names[:-1]]
        plain = np.flatnonzero(np.isnan(column.numbers) & (column.indices != MISSING))
        for at in plain[::-1].tolist():
            names[column.indices[at]] = first[at] if column.values.texts[at] else None
        parse = _own_type([first[at] for at in np.flatnonzero(~np.isnan(column.numbers))])
        drawn = [text and parse(text) for text in draw_texts(column, states, rng)]
    found = names[states]
    for row, value in enumerate(drawn):
        found[row] = found[row] if value is None else value
    return found


def _stand_ins(scale: Scale, bins: Bins, position: int, known: Numbers) -> Numbers:
    """Values to draw from, for a bin in which the column has none."""
    low, high = np.array([-np.inf, *bins.cuts, np.inf])[position : position + 2]
    ends = np.concatenate([bins.cuts, known])
    reach = max(np.ptp(ends) / (len(bins.states) + 1), 86_400e6 if scale.has_dates else 1)
    start, end = high - reach if low == -np.inf else low, low + reach if high == np.inf else high
    spread = np.linspace(start, end, 21)
    rounded = scale.rounded(spread)
    inside = np.unique(rounded[(low < rounded) & (rounded <= high)])
    return inside if len(inside) else spread[-1:]


def _as_spelled(names: Sequence[str | None]) -> Sequence[Any]:
    """Booleans or numbers if all the states are, apart from marks for a gap. 007 is a code."""
    words = [name for name in names if name is not None and name not in MISSING_MARKS]
    numbers = {word: written_number(word) for word in words if not re.match(r"[+-]?0\d", word)}
    known = {word: number for word, number in numbers.items() if number is not None}
    meanings: dict[Any, Any] = {}
    if all(word.casefold() in _TRUTH for word in words):
        meanings = {word: _TRUTH[word.casefold()] for word in words}
    elif len(known) == len(words):
        kind = int if all(number == int(number) for number in known.values()) else float
        meanings = {word: kind(number) for word, number in known.items()}
    return [meanings.get(name, name) for name in names]


def _plain_type(column: Column) -> Callable[[float], Any]:
    known = column.numbers[~np.isnan(column.numbers)]
    if column.scale is not None and column.scale.has_dates:
        return as_time if (known % 86_400e6).any() else lambda number: as_time(number).date()
    return float if (known % 1).any() else lambda number: number if number % 1 else int(number)


def _own_type(originals: Sequence[Any]) -> Callable[[str], Any]:
    """What undoes str for these values: int, float, Decimal, a date, a Timestamp, or str itself."""
    kinds = set(map(type, originals))
    if len(kinds) != 1 or kinds == {bytes}:
        return str if kinds & {str, bytes} or any(issubclass(k, date) for k in kinds) else float
    example = originals[0]
    kind: Any = type(example)
    if isinstance(example, datetime) and example.tzinfo:
        return lambda text: kind.fromisoformat(text).astimezone(example.tzinfo)
    return kind.fromisoformat if isinstance(example, date) else kind  # type: ignore[no-any-return]
