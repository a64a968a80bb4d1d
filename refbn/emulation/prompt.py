"""Rows become tokens.

A prompt is N context rows and then one query row. Every token has three slices:

    values  S = all states   a one-hot block for each variable; all zeros where it is missing
    target  M = variables    one-hot: the variable to predict, the same in every token
    flag    1                1 in the query, 0 in the context

Weights that serve any graph read one more:

    parents M                1 for each parent of the target, the same in every token
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows
from refbn.nn.layer import Array, Mask


def lay_out(**widths: int) -> dict[str, slice]:
    """Name consecutive slices of a vector.

    >>> lay_out(a=2, b=3)
    {'a': slice(0, 2, None), 'b': slice(2, 5, None)}
    """
    slices, start = {}, 0
    for name, width in widths.items():
        slices[name] = slice(start, start + width)
        start += width
    return slices


def prompt_widths(graph: Graph, mark_parents: bool = False) -> dict[str, int]:
    widths = {"values": sum(graph.sizes), "target": len(graph.names), "flag": 1}
    return {**widths, "parents": len(graph.names)} if mark_parents else widths


def value_meanings(graph: Graph) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Entry i of the values slice says that column variable[i] is in state[i].  -> (S,), (S,)"""
    sizes = np.array(graph.sizes)
    variable = np.repeat(np.arange(len(sizes)), sizes)
    return variable, np.arange(len(variable)) - (sizes.cumsum() - sizes)[variable]


def encode(
    graph: Graph, rows: Rows, target: str, *, query: bool, mark_parents: bool = False
) -> Array:
    """One token for each row, whole.  (N, M) -> (N, S + M + 1)

    A query shows only the variables before the target: when generating, the rest do not exist yet.
    """
    widths = prompt_widths(graph, mark_parents)
    slices = lay_out(**widths)
    variable, state = value_meanings(graph)
    if query:
        rows = show_only(graph, rows, earlier(graph, target))
    # Stored by column, which is how a product with a sparse weight reads its input.
    tokens = np.zeros((len(rows), sum(widths.values())), order="F")
    tokens[:, slices["values"]] = rows[:, variable] == state
    tokens[:, slices["target"].start + graph.column(target)] = 1
    tokens[:, slices["flag"]] = query
    if mark_parents:
        for parent in graph.parents[target]:
            tokens[:, slices["parents"].start + graph.column(parent)] = 1
    return tokens


def earlier(graph: Graph, target: str) -> tuple[str, ...]:
    """The variables that are generated before the target. Its parents are among them."""
    return graph.order[: graph.order.index(target)]


def show_only(graph: Graph, rows: Rows, names: Sequence[str]) -> Rows:
    """A copy in which every other variable is missing."""
    columns = [graph.column(name) for name in names]
    shown = np.full_like(rows, MISSING)
    shown[:, columns] = rows[:, columns]
    return shown


def prompt_mask(n_context: int, n_queries: int, *, queries_only: bool = False) -> Mask:
    """Every token sees the context and itself, so nothing sees another query.

    -> (N + Q, N + Q), or only its last Q rows
    """
    keys = np.arange(n_context + n_queries)
    lookers = keys[n_context:] if queries_only else keys
    mask: Mask = (keys < n_context) | (keys == lookers[:, None])
    return mask
