"""A block for its last few tokens alone, when nothing will read the others."""

from dataclasses import replace

from refbn.errors import InputError
from refbn.nn.attention import Attend
from refbn.nn.block import Block, back_residual, pre_and_post_norms, require_addable, sublayer
from refbn.nn.feed_forward import feed_forward
from refbn.nn.layer import Array, Output, identity
from refbn.nn.multi_head import multi_head
from refbn.nn.norms import normalise


def block_tail(p: Block, x: Array, n: int, attend: Attend) -> Output[tuple[Block, Array]]:
    """block(p, x)[..., -n:, :]. All tokens give keys and values, and the last n give queries."""
    if p.cross is not None:
        raise InputError("a block with cross-attention needs a memory")
    pre, post = pre_and_post_norms(p)
    source, back_source = normalise(pre.attention, x)
    y, back_heads = multi_head(p.attention, source[..., -n:, :], source, attend=attend)
    require_addable(x[..., -n:, :], y)
    tail, back_sum = normalise(post.attention, x[..., -n:, :] + y)
    y, back_feed = sublayer(feed_forward, p.feed_forward, tail, pre.feed_forward, identity)
    tail, back_feed_sum = normalise(post.feed_forward, tail + y)

    def backward(d_tail: Array) -> tuple[Block, Array]:
        d_feed, d_feed_norm, d_tail = back_residual(back_feed, back_feed_sum, d_tail)
        d_post_norm, d_sum = back_sum(d_tail)
        d_heads, through_queries, d_source = back_heads(d_sum)
        d_source[..., -n:, :] += through_queries
        d_pre_norm, dx = back_source(d_source)
        dx[..., -n:, :] += d_sum
        norms = {"attention_norm": d_pre_norm or d_post_norm, "feed_forward_norm": d_feed_norm}
        return replace(p, attention=d_heads, feed_forward=d_feed, **norms), dx

    return tail, backward
