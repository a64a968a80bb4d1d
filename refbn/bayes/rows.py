"""Observations: an (N, M) array of state indices, one column per variable, -1 where missing."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from refbn.bayes.graph import Graph
from refbn.errors import InputError, require_count

Rows: TypeAlias = NDArray[np.int64]
MISSING = -1
MAX_ROW_CELLS = 1_000_000_000  # 8 GB


def blank_rows(graph: Graph, n: int) -> Rows:
    """n rows with every cell missing. Stored by column, since work goes a variable at a time."""
    require_count("the number of rows", n)
    if int(n) * len(graph.names) > MAX_ROW_CELLS:
        raise InputError(
            f"{n:,} rows of {len(graph.names):,} variables are too many to hold; "
            f"the limit is {MAX_ROW_CELLS:,} cells"
        )
    return np.full((n, len(graph.names)), MISSING, dtype=np.int64, order="F")


def as_rows(graph: Graph, rows: ArrayLike, what: str = "rows") -> Rows:
    """Check that an array holds rows of this graph."""
    if hasattr(rows, "columns"):  # its numbers are state names, and its columns go by name
        raise InputError(f"{what} must be state indices; convert a DataFrame with load_rows")
    width = len(graph.names)
    try:
        array = np.asarray(rows)
        if isinstance(rows, np.ma.MaskedArray):
            array = np.where(np.ma.getmaskarray(rows), np.int64(MISSING), array)
    except ValueError:
        raise InputError(f"{what} must all have {width} cells") from None
    if array.ndim == 0:
        raise InputError(f"{what} must be an array of state indices, not a {type(rows).__name__}")
    if array.shape == (0,):
        array = array.reshape(0, width)
    if array.ndim != 2 or array.shape[1] != width:
        raise InputError(f"{what} must have shape (N, {width}), not {array.shape}")
    whole = array.dtype.kind in "iub" or (
        array.dtype.kind == "f" and (array == array.round()).all()
    )
    if not whole:
        raise InputError(
            f"{what} must be whole state indices, with -1 for missing, not names, fractions or NaN"
        )
    sizes = np.array(graph.sizes)
    if array.min(initial=0) < MISSING or (array.max(axis=0, initial=0) >= sizes).any():
        row, column = np.argwhere((array < MISSING) | (array >= sizes))[0]
        raise InputError(
            f"{what}[{row}] gives {graph.names[column]!r} the state {array[row, column]}, "
            f"but its states are 0 to {sizes[column] - 1}, or -1 for missing"
        )
    return array.astype(np.int64, copy=False)


def cell_index(
    graph: Graph, rows: Rows, names: Sequence[str], dtype: DTypeLike = np.int64
) -> NDArray[np.int64]:
    """Where each row falls in a flattened table with these variables as axes.  (..., M) -> (...)"""
    if not names:
        return np.zeros(rows.shape[:-1], dtype=dtype)
    index = rows[..., graph.column(names[0])].astype(dtype)
    for name in names[1:]:
        index *= len(graph.states[name])
        index += rows[..., graph.column(name)]
    return index


def configurations(graph: Graph, names: Sequence[str], part: slice = slice(None)) -> Rows:
    """Every combination of these variables' states, in table order, with the rest missing.

    This undoes cell_index. `part` takes a piece of a long list.
    """
    total = math.prod(len(graph.states[name]) for name in names)
    index = np.arange(*part.indices(total))
    rows = blank_rows(graph, len(index))
    for name in reversed(names):
        index, rows[:, graph.column(name)] = np.divmod(index, len(graph.states[name]))
    return rows
