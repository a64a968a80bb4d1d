"""The Transformer block: attention, then a feed-forward, each added to the residual stream."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from refbn.errors import InputError
from refbn.nn.attention import Attend, attention
from refbn.nn.feed_forward import FeedForward, feed_forward
from refbn.nn.layer import Array, Elementwise, Output, identity, layer
from refbn.nn.multi_head import MultiHead, multi_head, self_attention
from refbn.nn.norms import Norm, normalise


@dataclass(frozen=True, eq=False)
class Block:
    attention: MultiHead
    feed_forward: FeedForward
    attention_norm: Norm = None
    feed_forward_norm: Norm = None
    cross: MultiHead | None = None  # only in a decoder that reads an encoder
    cross_norm: Norm = None
    norm_first: bool = True  # False is the original Transformer's post-norm


def residual(
    sublayer: Callable[[Array], Output[tuple[Any, ...]]],
    norm: Norm,
    x: Array,
    *,
    norm_first: bool = True,
    drop: Elementwise = identity,
) -> Output[tuple[Any, ...]]:
    """y = x + sublayer(norm(x)) with the norm first, or else norm(x + sublayer(x)).

    The sublayer's backward gives (d_parameters, dx, ...). This one's puts d_norm second.
    """
    inner, back_before = normalise(norm if norm_first else None, x)
    update, back_sublayer = sublayer(inner)
    if update.shape != x.shape:
        raise InputError(f"a sublayer turned shape {x.shape} into {update.shape}; they must add")
    kept, back_drop = drop(update)
    y, back_after = normalise(None if norm_first else norm, x + kept)

    def backward(dy: Array) -> tuple[Any, ...]:
        d_after, d_sum = back_after(dy)
        d_parameters, d_inner, *rest = back_sublayer(back_drop(d_sum))
        d_before, d_branch = back_before(d_inner)
        return d_parameters, d_before if norm_first else d_after, d_sum + d_branch, *rest

    return y, backward


@layer
def block(
    p: Block,
    x: Array,
    memory: Array | None = None,
    *,
    attend: Attend = attention,
    cross_attend: Attend = attention,
    drop: Elementwise = identity,
) -> Output[tuple[Any, ...]]:
    """x += self_attention(x);  x += multi_head(x, memory), if any;  x += feed_forward(x).

    x (..., T, D), memory (..., S, any width) -> (..., T, D)
    A memory is an encoder's output. backward gives (d_block, dx), and d_memory if there is one.
    """
    if (p.cross is None) != (memory is None):
        raise InputError("a block takes a memory if, and only if, it has cross-attention")
    add = partial(residual, norm_first=p.norm_first, drop=drop)
    look = partial(self_attention, p.attention, attend=attend)
    x, back_self = add(look, p.attention_norm, x)  # x + look(x)
    back_cross = None
    if p.cross is not None and memory is not None:
        read_memory = partial(multi_head, p.cross, source=memory, attend=cross_attend)
        x, back_cross = add(read_memory, p.cross_norm, x)
    x, back_feed = add(partial(feed_forward, p.feed_forward), p.feed_forward_norm, x)

    def backward(dy: Array) -> tuple[Any, ...]:
        d: dict[str, Any] = {}
        d_memory: list[Array] = []
        d["feed_forward"], d["feed_forward_norm"], dx = back_feed(dy)
        if back_cross is not None:
            d["cross"], d["cross_norm"], dx, *d_memory = back_cross(dx)
        d["attention"], d["attention_norm"], dx = back_self(dx)
        return replace(p, **d), dx, *d_memory

    return x, backward
