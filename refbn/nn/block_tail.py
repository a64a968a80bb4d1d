"""A block for its last few tokens alone, when nothing will read the others."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refbn import nn
from refbn.nn.attention import Attend
from refbn.nn.block import residual
from refbn.nn.layer import Array, Output
from refbn.nn.norms import normalise


def block_tail(p: nn.Block, x: Array, n: int, attend: Attend) -> Output[tuple[nn.Block, Array]]:
    """The last n tokens of block(p, x): all tokens give keys and values, and those give queries."""
    source, back_source = normalise(p.attention_norm if p.norm_first else None, x)
    look = partial(nn.multi_head, p.attention, source=source, attend=attend)
    tail, back_look = residual(look, p.attention_norm, x[..., -n:, :], norm_first=p.norm_first)
    y, back_feed = add_feed_forward(p, tail)

    def backward(dy: Array) -> tuple[nn.Block, Array]:
        d_feed, d_feed_norm, d_tail = back_feed(dy)
        d_heads, d_norm, d_tail, d_source = back_look(d_tail)
        d_source_norm, dx = back_source(d_source)
        dx[..., -n:, :] += d_tail
        if d_source_norm is not None:  # the norm was used twice
            d_norm = nn.map_arrays(np.add, d_norm, d_source_norm)
        norms = {"attention_norm": d_norm, "feed_forward_norm": d_feed_norm}
        return replace(p, attention=d_heads, feed_forward=d_feed, **norms), dx

    return y, backward


def add_feed_forward(p: nn.Block, x: Array) -> Output[tuple[Any, ...]]:
    update = partial(nn.feed_forward, p.feed_forward)
    return residual(update, p.feed_forward_norm, x, norm_first=p.norm_first)
