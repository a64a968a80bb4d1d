"""An encoder and a decoder are stacks that differ only in what their attention may see."""

from __future__ import annotations

from functools import partial
from typing import Any

from refbn.errors import InputError
from refbn.nn.attention import attention
from refbn.nn.layer import Array, Elementwise, Mask, Output, identity, layer
from refbn.nn.masks import as_mask, padding_mask
from refbn.nn.stack import Stack, stack


@layer
def encoder(
    p: Stack, x: Array, *, valid: Mask | None = None, drop: Elementwise = identity
) -> Output[tuple[Any, ...]]:
    """A `stack` in which every token sees every other, apart from padding.

    x (..., T, D), valid (..., T) -> (..., T, D)

    p is a `Stack`. `valid` is False at padding, and `drop` is a dropout on each sublayer's result.
    backward gives (d_p, dx).
    """
    return stack(p, x, mask=hide_padding(valid, x), drop=drop)


@layer
def decoder(
    p: Stack,
    x: Array,
    memory: Array | None = None,
    *,
    valid: Mask | None = None,
    memory_valid: Mask | None = None,
    drop: Elementwise = identity,
) -> Output[tuple[Any, ...]]:
    """A `stack` in which a token sees itself, those before it, and all of an encoder's output.

    x (..., T, D), memory (..., S, any width) -> (..., T, D)

    backward gives (d_p, dx), and d_memory if there is a memory.

    Args:
        p: A `Stack`.
        memory: The encoder's output, if the blocks have cross-attention.
        valid: False at the padding of x, (..., T).
        memory_valid: False at the padding of the memory, (..., S).
        drop: A dropout on each sublayer's result, from `dropper`.
    """
    attend = partial(attention, causal=True, mask=hide_padding(valid, x))
    cross_attend = partial(attention, mask=hide_padding(memory_valid, memory))
    return stack(p, x, memory, attend=attend, cross_attend=cross_attend, drop=drop)


def hide_padding(valid: Mask | None, keys: Array | None) -> Mask | None:
    """The mask for attention to keys (..., S, D), of which only `valid` (..., S) are real."""
    if valid is None:
        return None
    if keys is None:
        raise InputError(
            "a padding mask was given without the sequence that it masks; pass the sequence too, "
            "or leave out the mask"
        )
    return padding_mask(as_mask(valid, keys.shape[:-1]))
