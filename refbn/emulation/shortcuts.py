"""The same forward pass, rewritten so that its cost is linear in the rows and its memory flat.

Each step is an identity that holds for any weights. None of them knows what a parent is.

1. Attention whose values are zero adds nothing, so such a silent block treats each token alone.
2. Equal tokens stay equal, so one can stand for all (merging.py).
3. The context never sees a query, so many queries can share one pass over it.
4. Only the queries are read out, so the last block is needed for them alone (nn/block_tail.py).
"""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.bayes.rows import Rows
from refbn.emulation.merging import merge, merge_all, merged_blocks
from refbn.emulation.prompt import encode
from refbn.emulation.transformer import Weights
from refbn.nn.layer import Array

CHUNK_CELLS = 2**17  # tokens are made about a megabyte at a time, which stays in the cache
MAX_QUERIES = 128  # per pass: queries also score each other, only for the mask to hide it


def fast_forward(weights: Weights, graph: Graph, rows: Rows, queries: Rows, target: str) -> Array:
    """Equal to [forward(..., query, ...) for query in queries].  (N, M), (Q, M) -> (Q, K)"""
    blocks = weights.blocks[len(silent_blocks(weights)) :]
    tokens = partial(after_silent_blocks, weights, graph, target)
    context, copies = merge_all(tokens(rows, query=False), weights.read_in.weight.shape[1])

    def answer(asking: Array) -> Array:
        attend = partial(nn.attention, scale=weights.scale)
        x, _ = merged_blocks(blocks, np.concatenate([context, asking]), copies, attend)
        return nn.linear(weights.read_out, x)[0]

    per_pass = max(MAX_QUERIES, len(context) * (len(blocks) > 1))  # worth a pass over the context
    answers = [np.empty((0, weights.read_out.weight.shape[1]))]
    for chunk in tokens(queries, query=True):
        distinct, which = merge(chunk)
        groups = np.split(distinct, range(per_pass, len(distinct), per_pass))
        answers.append(np.concatenate([answer(group) for group in groups])[which])
    return np.concatenate(answers)


def after_silent_blocks(
    weights: Weights, graph: Graph, target: str, rows: Rows, *, query: bool
) -> Iterator[Array]:
    """Each row's stream, as far as it depends on no other row.  (N, M) -> chunks of (N, D)"""
    silent = silent_blocks(weights)
    step = max(16, CHUNK_CELLS // weights.read_in.weight.shape[1])
    for start in range(0, len(rows), step):
        chunk = rows[start : start + step]
        prompt = encode(graph, chunk, target, query=query, mark_parents=weights.reads_parents)
        x, _ = nn.linear(weights.read_in, prompt)
        for block in silent:
            x = nn.block(block, x[:, None])[0][:, 0]
        yield x


def silent_blocks(weights: Weights) -> list[nn.Block]:
    """The leading blocks whose attention changes nothing. The last block never counts as one."""

    def is_silent(p: nn.Block) -> bool:
        value, out = p.attention.value, p.attention.out
        zero = all(a is None or abs(a).sum() == 0 for a in (value.weight, value.bias, out.bias))
        return zero and (p.norm_first or p.attention_norm is None)

    return list(takewhile(is_silent, weights.blocks[:-1]))
