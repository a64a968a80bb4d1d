"""The distinct rows of a table, so that work on equal rows is done once."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.rows import MISSING, Rows

ROWS_AT_ONCE = 2**14


def merge(rows: Rows) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """(first, which) with rows[first][which] == rows, and no row twice in rows[first].

    rows[first] is sorted, so it does not depend on the order of the rows.  (N, M) -> (U,), (N,)
    """
    code, n_codes = np.zeros(len(rows), np.int64), 1  # a row's cells, as the digits of one number
    for column in rows.T:
        base = int(column.max(initial=0)) - MISSING + 1
        if n_codes * base >= 2**63:
            distinct, code = np.unique(code, return_inverse=True)
            n_codes = len(distinct)
        code = code * base + (column - MISSING)
        n_codes *= base
    narrow = code.astype(np.min_scalar_type(n_codes))  # NumPy sorts up to 16 bits in linear time
    _, first, which = np.unique(narrow, return_index=True, return_inverse=True)
    return first, which


def count_distinct(rows: Rows, columns: NDArray[np.int64]) -> tuple[Rows, NDArray[np.float64]]:
    """The distinct rows of rows[:, columns], and the copies of each.  -> (U, columns), (U,)"""

    def counted(cells: Rows, copies: Any = None) -> tuple[Rows, Any]:
        first, which = merge(cells)
        return cells[first], np.bincount(which, copies).astype(np.float64)

    starts = range(0, max(len(rows), 1), ROWS_AT_ONCE)
    parts = [counted(rows[start : start + ROWS_AT_ONCE, columns]) for start in starts]
    if len(parts) == 1:
        return parts[0]
    return counted(*map(np.concatenate, zip(*parts, strict=True)))
