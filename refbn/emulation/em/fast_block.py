"""A block that computes nothing twice. Both identities hold for any weights.

Tokens with equal queries get equal output from a head. And units that read the same few entries of
the stream, as the rungs of a ladder do, give equal output wherever those entries are equal.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from refbn import nn
from refbn.errors import InputError
from refbn.nn.attention import dot_scores
from refbn.nn.block import pre_and_post_norms
from refbn.nn.layer import Array, Output, no_backward
from refbn.nn.norms import normalise

CELLS_AT_ONCE = 2**18  # 2 MB, which stays in the cache
MIN_GROUP = 32  # units; for fewer, finding the repeats costs more than it saves


class Group(NamedTuple):
    reads: NDArray[np.integer]
    writes: NDArray[np.integer]
    units: nn.FeedForward  # from those entries to those


class FastBlock:
    """block(x, context) is what nn.block gives the tokens x, if they see just the context.

    `key_bias` is added to the scores of the context's tokens.  (Q, D), (T, D) -> (Q, D)
    """

    def __init__(self, block: nn.Block, scale: float | None, key_bias: Array | float = 0) -> None:
        if block.cross is not None:
            raise InputError("a block with cross-attention needs a memory")
        self._block, self._scale, self._key_bias = block, scale, np.asarray(key_bias)
        self._groups, self._rest = _split(block.feed_forward)

    def __call__(self, x: Array, context: Array) -> Array:
        pre, post = pre_and_post_norms(self._block)
        asking, source = normalise(pre.attention, x)[0], normalise(pre.attention, context)[0]
        y, _ = nn.multi_head(self._block.attention, asking, source, attend=self._attend)
        x, _ = normalise(post.attention, x + y)
        return normalise(post.feed_forward, x + self._feed(normalise(pre.feed_forward, x)[0]))[0]

    def _attend(self, q: Array, k: Array, v: Array) -> Output[tuple[Array, ...]]:
        def head(h: int) -> Array:
            def averages(queries: Array) -> Array:
                scores, _ = dot_scores(queries, k[h], scale=self._scale)
                return np.asarray(nn.softmax(scores + self._key_bias)[0] @ v[h])

            return once_each(averages, q[h], cost=k.shape[1])

        return np.stack([head(h) for h in range(len(q))]), no_backward

    def _feed(self, x: Array) -> Array:
        y, _ = nn.feed_forward(self._rest, x)
        for reads, writes, units in self._groups:

            def output(inputs: Array, units: nn.FeedForward = units) -> Array:
                return nn.feed_forward(units, inputs)[0]

            y[:, writes] += once_each(output, x[:, reads], cost=units.up.weight.shape[1])
        return y


def once_each(f: Callable[[Array], Array], x: Array, cost: int) -> Array:
    """f(x), for an f that treats each row alone and takes `cost` cells of memory for it."""
    if not x.size:
        return f(x)
    as_bytes = np.ascontiguousarray(x).view(f"V{x.shape[1] * x.itemsize}").ravel()
    _, first, which = np.unique(as_bytes, return_index=True, return_inverse=True)
    size = max(1, CELLS_AT_ONCE // cost)
    parts = [f(x[first[start : start + size]]) for start in range(0, len(first), size)]
    return np.concatenate(parts)[which]


def _split(p: nn.FeedForward) -> tuple[list[Group], nn.FeedForward]:
    """The long runs of units that read the same entries, and a feed-forward of all the others."""
    up, down = sparse.csc_array(p.up.weight), sparse.csr_array(p.down.weight)
    n_units = up.shape[1]
    bias = np.zeros(n_units) if p.up.bias is None else p.up.bias
    reads = abs(up.sign())
    changes = np.flatnonzero(abs(reads[:, 1:] - reads[:, :-1]).sum(axis=0)) + 1
    groups, is_other = [], np.ones(n_units, bool)
    for start, end in itertools.pairwise([0, *changes, n_units]):
        if end - start >= MIN_GROUP:
            own_up, own_down = up[:, start:end], down[start:end]
            read, written = np.unique(own_up.indices), np.unique(own_down.indices)
            first = nn.Linear(own_up[read].toarray(), bias[start:end])
            second = nn.Linear(own_down[:, written].toarray())
            groups.append(Group(read, written, nn.FeedForward(first, second, p.activation)))
            is_other[start:end] = False
    first, second = (
        nn.Linear(up[:, is_other], bias[is_other]),
        nn.Linear(down[is_other], p.down.bias),
    )
    return groups, nn.FeedForward(first, second, p.activation)
