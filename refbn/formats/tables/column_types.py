"""What becomes of a column when no network says: it is left out, cut into bins, or kept."""

import math
import numbers
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refbn.bayes.bins import equal_cuts
from refbn.errors import InputError, excerpt, require_count
from refbn.formats.tables.cells import Cells
from refbn.formats.tables.numbers import column_numbers
from refbn.formats.tables.states import FEW, MAX_FOUND_STATES

Cutting: TypeAlias = int | Sequence[float]  # a number of bins, or the cuts
BinsWanted: TypeAlias = int | Mapping[str, Cutting] | None
BINS, FEW_NUMBERS = 5, 10  # a column with no more numbers than the second keeps them as states
MOSTLY = 0.9
_ID_HEADING = re.compile(
    r"(?i:(?:.*[\W_])?(?:id|uuid|key|zip|zipcode|postcode|phone)|id[\W_].*|index|row[\W_]?names?"
    r"|unnamed: \d+)|.*[a-z]I[dD]"
).fullmatch
_LEADING_ZERO = re.compile(r"0[0-9]++").fullmatch


class Treatment(NamedTuple):
    left_out: str | None = None  # why
    cuts: Sequence[float] | None = None


@dataclass(frozen=True)
class Overrides:
    ignore: Collection[str]
    keep: Collection[str]  # with each value as a state
    cuttings: Mapping[str, Cutting]
    bins: int  # for the other columns of numbers


def as_cutting(value: Any, name: str) -> Cutting:
    if isinstance(value, numbers.Integral):
        require_count(f"the bins of {name}", value, least=2, most=MAX_FOUND_STATES)
        return int(value)
    cuts = list(value) if isinstance(value, Iterable) and not isinstance(value, Mapping) else []
    are_numbers = all(isinstance(cut, numbers.Real) and math.isfinite(cut) for cut in cuts)
    if not (0 < len(cuts) < MAX_FOUND_STATES and are_numbers and cuts == sorted(set(cuts))):
        raise InputError(
            f"the bins of {name} must be a whole number, or a list of finite cuts that rise, not "
            f"{excerpt(value)}"
        )
    return [float(cut) for cut in cuts]


def treat(cells: Cells, column: int, overrides: Overrides) -> Treatment:
    name, values = cells.names[column], cells.values(column)
    if not values:
        return Treatment("it is empty")
    if name in overrides.keep:
        return Treatment()
    codes = cells.codes[:, column]
    n_cells, n_values = int(np.isin(codes, list(values)).sum()), len(set(values.values()))
    if n_values <= 2 and name not in overrides.cuttings:
        return Treatment()
    sizes = column_numbers(cells, column)[codes]
    sizes = sizes[~np.isnan(sizes)]
    if (cutting := overrides.cuttings.get(name)) is not None:
        if not len(sizes):
            raise InputError(f"the column {name!r} holds no number to cut into bins")
        return Treatment(cuts=equal_cuts(sizes, cutting) if isinstance(cutting, int) else cutting)

    all_differ, are_whole = n_values == n_cells, bool((sizes == sizes.round()).all())
    if _ID_HEADING(name) and are_whole and (all_differ or n_values > FEW):
        return Treatment("an identifier, by its heading")
    are_codes = sum(bool(_LEADING_ZERO(text)) for text in values.values()) > FEW / 2
    if len(sizes) >= MOSTLY * n_cells and not are_codes:
        counts_up = np.ptp(sizes) == n_cells - 1 or (np.diff(sizes) > 0).all()
        if all_differ and are_whole and counts_up and n_cells > FEW_NUMBERS:
            return Treatment("it numbers the rows")
        is_few = len(np.unique(sizes)) <= max(FEW_NUMBERS, overrides.bins)
        return Treatment(cuts=None if is_few else equal_cuts(sizes, overrides.bins))
    is_varied = n_values > FEW and n_values > min(n_cells / 2, MAX_FOUND_STATES)
    if is_varied or (all_differ and n_cells > FEW_NUMBERS):
        return Treatment(
            f"an identifier or free text, with {n_values:,} values in {n_cells:,} cells"
        )
    return Treatment()
