"""Cut a large case into pieces, so that memory does not grow with queries times keys.

A piece is some queries of one head, with all of their keys.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.attention.meaning import in_reach, sizes
from refbn.oracle.engine.kind import Case

PIECE = 2**15  # scores, so that a piece's arrays stay in the processor's cache
FEWEST_QUERIES = 96  # in a piece, since each goes through all of k and v
LARGEST_PIECE = 2**21  # scores, which bounds the memory at any length


class Piece(NamedTuple):
    batch: slice
    heads: slice
    key_heads: slice
    queries: slice

    def of(self, name: str, array: Array) -> Array:
        """A view of the part of an input, option or result that this piece has a share in."""
        if name.endswith("sinks"):
            return array[self.heads]
        if name in ("k", "v", "dk", "dv"):
            return array[self.batch, self.key_heads]
        array = array[(None,) * (4 - array.ndim)] if name.endswith(("mask", "bias")) else array
        parts = zip((self.batch, self.heads, self.queries), array.shape, strict=False)
        return array[tuple(part if size > 1 else slice(None) for part, size in parts)]

    def cut(self, case: Case) -> Case:
        arrays = {name: self.of(name, array) for name, array in case.arrays().items()}
        d_out, d_lse = arrays.pop("d_out", None), arrays.pop("d_lse", None)
        if case["causal"] or case["window"] or case["lengths"]:  # positions must not start again
            reach = in_reach(case, self.queries)
            reach = reach[self.batch] if len(reach) > 1 else reach
            arrays["mask"] = reach & arrays.get("mask", True)
        part = case.but(**arrays, causal=False, window=None, lengths=None)
        return replace(part, d_out=d_out, d_lse=d_lse)


def pieces(case: Case) -> Iterator[Piece]:
    batch, heads, n_queries, n_keys = sizes(case)
    if math.prod(sizes(case)) <= 2 * PIECE:
        yield Piece(*[slice(None)] * 4)
        return
    group = heads // case["k"].shape[1]
    step = max(min(FEWEST_QUERIES, LARGEST_PIECE // n_keys), PIECE // n_keys, 1)
    for b, h, block in np.ndindex(batch, heads, math.ceil(n_queries / step)):
        spans = (b, 1), (h, 1), (h // group, 1), (block, step)
        yield Piece(*(slice(i * size, (i + 1) * size) for i, size in spans))
