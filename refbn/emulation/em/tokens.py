"""Rows with gaps become tokens: one for each *completion*, a way to fill in a row's gaps.

A prompt is a start token, the completions of each row in turn, and then the query. Its slices are

    values  R_all a one-hot block for each variable
    row     2 B   the number of the completion's row in binary, each bit one-hot
    joint   1     ln P(completion) under the tables that EM starts from
    start   1     1 in the start token, which has nothing else
    flag    1     1 in the query
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import MISSING, Rows, show_only
from refbn.emulation.prompt import value_meanings
from refbn.emulation.transformer import Weights
from refbn.emulation.wiring import Layout
from refbn.errors import InputError
from refbn.nn.layer import Array

ROW_BITS = 15
MAX_COMPLETIONS = 20_000  # so no row's number needs more bits
LEAST_PROBABILITY = 1e-250  # of a row; the sum circuit needs room below it
MAX_CELLS = 50_000_000  # tokens times the widest layer that is computed for them all at once
IMPOSSIBLE = -1e4  # stands for ln 0, which a matrix product cannot take; its exp is exactly 0
USE_PLAIN_EM = (
    "`refbn fit --missing em` runs the same EM without a transformer, and has no such limit"
)


class Completions(NamedTuple):
    cells: Rows  # (C, M), with none missing
    row: NDArray[np.int64]  # (C,): the row that each completes, in rising order


def most_tokens(weights: Weights) -> int:
    heads = [block.attention for block in weights.blocks]
    widest = max(max(*each.key.weight.shape, *each.value.weight.shape) for each in heads)
    return min(MAX_COMPLETIONS, MAX_CELLS // int(widest))


def complete(graph: Graph, rows: Rows, most: int = MAX_COMPLETIONS) -> Completions:
    choices = np.where(rows == MISSING, graph.sizes, 1)  # (N, M)
    with np.errstate(over="ignore"):
        each = choices.prod(axis=1, dtype=np.float64)
        total = each.sum()
    if total > most:
        shown = f"{total:,.0f}" if total < 1e15 else "more than 1e15"
        raise InputError(
            f"the transformer needs a token for each way to fill in a row's missing cells: these "
            f"rows have {shown} such completions, and the limit is {most:,}. {USE_PLAIN_EM}"
        )
    row = np.repeat(np.arange(len(rows)), each.astype(np.int64))
    cells, index = rows[row].clip(0), np.arange(len(row)) - row.searchsorted(row)
    for column in reversed(range(len(graph.names))):
        index, state = np.divmod(index, choices[row, column])
        cells[:, column] += state
    return Completions(cells, row)


def token_widths(graph: Graph) -> dict[str, int]:
    return {"values": sum(graph.sizes), "row": 2 * ROW_BITS, "joint": 1, "start": 1, "flag": 1}


def stream_layout(graph: Graph) -> Layout:
    """The prompt's slices, and those that weights.py adds."""
    s = sum(graph.sizes)
    added = {"one": 1, "other_values": s, "other_row": 2 * ROW_BITS, "total": 1, "log_weight": 1}
    return Layout("stream", **token_widths(graph), **added, probabilities=s)


def encode_context(start: Network, completions: Completions) -> Array:
    """The start token and the completions.  -> (1 + C, width)"""
    token, prompt = _with_values(start.graph, completions.cells)
    bits = completions.row[:, None] >> np.arange(ROW_BITS) & 1
    prompt[:, token.slices["row"]] = np.eye(2)[bits].reshape(len(bits), 2 * ROW_BITS)
    joint = start.log_probabilities(completions.cells)
    prompt[:, token.slices["joint"]] = np.maximum(joint, IMPOSSIBLE)[:, None]
    return np.vstack([np.eye(1, token.width, token.slices["start"].start), prompt])


def encode_queries(graph: Graph, queries: Rows, target: str) -> Array:
    """(Q, M) -> (Q, width)"""
    token, prompt = _with_values(graph, show_only(graph, queries, graph.earlier(target)))
    prompt[:, token.slices["flag"]] = 1
    return prompt


def _with_values(graph: Graph, cells: Rows) -> tuple[Layout, Array]:
    token = Layout("prompt", **token_widths(graph))
    variable, state = value_meanings(graph.sizes)
    prompt = np.zeros((len(cells), token.width))
    prompt[:, token.slices["values"]] = cells[:, variable] == state
    return token, prompt
