"""Equal tokens as one.

Without positions, equal tokens stay equal. Keep one, and add ln(copies) to its score as a key,
because copies * exp(s) = exp(s + ln(copies)).
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from refbn import nn
from refbn.emulation.prompt import prompt_mask
from refbn.nn.block_tail import block_tail
from refbn.nn.layer import Array, Output

MAX_TOKENS = 4096  # different ones, where they attend to each other at a cost of the square


def merged_blocks(
    blocks: Sequence[nn.Block], x: Array, copies: Array, attend: Callable[..., Any]
) -> Output[tuple[tuple[nn.Block, ...], Array]]:
    """The blocks, on U context tokens that stand for `copies` rows each and then Q queries.

    x (..., U + Q, D), copies (..., U) -> (..., Q, D).  A token with no copies is padding.
    """
    n_context, n_queries = copies.shape[-1], x.shape[-2] - copies.shape[-1]
    with np.errstate(divide="ignore"):
        logs = np.concatenate([np.log(copies), np.zeros_like(x[..., n_context:, 0])], axis=-1)
    attend = partial(attend, bias=logs[..., None, None, :])  # the same for every head and query
    backs = []
    for block in blocks[:-1]:
        x, back = nn.block(block, x, attend=partial(attend, mask=prompt_mask(n_context, n_queries)))
        backs.append(back)
    askers = prompt_mask(n_context, n_queries, queries_only=True)
    x, back_tail = block_tail(blocks[-1], x, n_queries, partial(attend, mask=askers))

    def backward(dx: Array) -> tuple[tuple[nn.Block, ...], Array]:
        d_blocks: list[nn.Block] = []
        for back in reversed([*backs, back_tail]):
            d_block, dx = back(dx)
            d_blocks.insert(0, d_block)
        return tuple(d_blocks), dx

    return x, backward


def merge(tokens: Array) -> tuple[Array, Array]:
    """(distinct, which) with distinct[which] == tokens.  (n, D) -> (U, D), (n,)"""
    varying = tokens[:, (tokens != tokens[:1]).any(axis=0)]  # no other column can tell them apart
    order = np.lexsort(varying.T) if varying.size else np.arange(len(tokens))
    ordered = varying[order]
    first = np.ones(len(tokens), dtype=bool)
    first[1:] = (ordered[1:] != ordered[:-1]).any(axis=1)
    which = np.empty(len(tokens), dtype=np.int64)
    which[order] = first.cumsum() - 1
    return tokens[order[first]], which


def merge_all(chunks: Iterator[Array], width: int) -> tuple[Array, Array]:
    """The distinct tokens of all chunks, and the copies of each.  -> (U, D), (U,)"""

    def combine(parts: list[tuple[Array, Array]]) -> tuple[Array, Array]:
        distinct, which = merge(np.concatenate([tokens for tokens, _ in parts]))
        return distinct, np.bincount(which, np.concatenate([copies for _, copies in parts]))

    parts: list[tuple[Array, Array]] = [(np.empty((0, width)), np.empty(0))]
    waiting = 0
    for chunk in chunks:
        distinct, which = merge(chunk)
        parts.append((distinct, np.bincount(which)))
        waiting += len(distinct)
        if waiting > len(parts[0][0]) + len(chunk):  # sorting after every chunk would be quadratic
            parts, waiting = [combine(parts)], 0
    return combine(parts)
