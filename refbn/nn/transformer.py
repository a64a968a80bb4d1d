"""Tokens to logits: the model of Vaswani et al., figure 1; or its decoder alone, as in GPT; or its
encoder alone, as in BERT."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refbn.errors import InputError
from refbn.nn.attention import Attend, attention
from refbn.nn.encoder_decoder import hide_padding
from refbn.nn.layer import Array, Elementwise, Mask, Output, identity, layer, no_backward
from refbn.nn.positions import with_rotary
from refbn.nn.recorder import Recorder
from refbn.nn.stack import Stack, stack
from refbn.nn.transformer_parts import Shares, Transformer, positions_of, read_in, read_out
from refbn.nn.tree import map_arrays


@layer
def transformer(
    p: Transformer,
    tokens: ArrayLike,
    *,
    source: ArrayLike | None = None,
    source_valid: Mask | None = None,
    valid: Mask | None = None,
    segments: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    drop: Elementwise = identity,
    gradients: bool = True,
    recorder: Recorder | None = None,
) -> Output[Transformer]:
    """Run a whole `Transformer`, and give its logits at each token.

    tokens (..., T), source (..., S)  ->  (..., T, vocabulary)

    backward gives the gradient of p alone, as a `Transformer`.

    Args:
        tokens: The token ids that the decoder reads, or that an encoder alone reads.
        source: The token ids that the encoder reads, if the model has both stacks.
        source_valid: False at the padding of the source.
        valid: False at the padding of the tokens. A decoder is causal, so it needs no mask for
            padding on the right.
        segments: Each token's row of the model's `segment_table`. By default it is row 0.
        positions: The position of each token, as whole numbers that broadcast to (..., T). By
            default they are 0, 1, 2 and so on, and padding is counted too.
        drop: A dropout on the embeddings and on each sublayer's result, from `dropper`.
        gradients: False keeps nothing for a backward pass, which saves memory.
        recorder: A `Recorder`, which keeps the streams and the attention weights.

    >>> from refbn import nn
    >>> p = nn.init_transformer(vocabulary=10, width=8, n_blocks=1, n_heads=2, rng=0)
    >>> logits, backward = nn.transformer(p, [[3, 1, 4]])
    >>> logits.shape
    (1, 3, 10)
    """
    y, back_states = final_states(
        p, tokens, source, source_valid, valid, segments, drop, gradients, recorder, positions
    )
    logits, back_output = read_out(p, y)

    def backward(d_logits: Array) -> Transformer:
        shares, dy = back_output(d_logits)
        sums: dict[str, Any] = {}
        for field, share in shares + back_states(dy):
            sums[field] = map_arrays(np.add, sums[field], share) if field in sums else share
        return replace(p, **sums)

    return logits, backward if gradients else no_backward


def final_states(
    p: Transformer,
    tokens: ArrayLike,
    source: ArrayLike | None = None,
    source_valid: Mask | None = None,
    valid: Mask | None = None,
    segments: ArrayLike | None = None,
    drop: Elementwise = identity,
    gradients: bool = True,
    recorder: Recorder | None = None,
    positions: ArrayLike | None = None,
) -> Output[Shares]:
    """All but the read-out.  tokens (..., T) -> (..., T, D)"""
    if p.decoder is None:
        if source is not None or source_valid is not None:
            raise InputError(
                "this Transformer is an encoder alone, so it takes no source; pass its input as "
                "tokens"
            )
        y, back = encode(p, tokens, valid, drop, gradients, recorder, segments, positions)
        assert y is not None
        return y, back
    memory, back_encode = encode(p, source, source_valid, drop, gradients, recorder)
    attend = [partial(attention, causal=True)] * len(p.decoder.blocks)
    cross_attend = partial(attention, mask=hide_padding(source_valid, memory))
    y, back_decode = decode(
        p,
        tokens,
        memory,
        positions,
        attend,
        cross_attend,
        drop,
        gradients,
        recorder,
        valid,
        segments,
    )

    def backward(dy: Array) -> Shares:
        shares, *d_memory = back_decode(dy)
        return [*shares, *back_encode(*d_memory)]

    return y, backward


def encode(
    p: Transformer,
    source: ArrayLike | None,
    valid: Mask | None,
    drop: Elementwise,
    gradients: bool = True,
    recorder: Recorder | None = None,
    segments: ArrayLike | None = None,
    positions: ArrayLike | None = None,
) -> tuple[Array | None, Callable[..., Shares]]:
    """source (..., S) -> memory (..., S, D), which is None for a decoder alone."""
    if (p.encoder is None) != (source is None):
        raise InputError("a Transformer takes a source if, and only if, it has an encoder")
    if p.encoder is None or source is None:
        return None, _no_shares
    x, back_read = read_in(
        p, source, is_source=True, positions=positions, segments=segments, drop=drop
    )
    attend = _own_attends(p, [attention] * len(p.encoder.blocks), positions_of(source, positions))
    mask = hide_padding(valid, x)
    memory, back_stack = stack(
        p.encoder, x, mask=mask, attend=attend, drop=drop, gradients=gradients, recorder=recorder
    )

    def backward(d_memory: Array) -> Shares:
        d_encoder, dx = back_stack(d_memory)
        return [("encoder", d_encoder), *back_read(dx)]

    return memory, backward


def decode(
    p: Transformer,
    tokens: ArrayLike,
    memory: Array | None,
    positions: ArrayLike | None,
    attend: Sequence[Attend],
    cross_attend: Attend | Sequence[Attend],
    drop: Elementwise,
    gradients: bool = True,
    recorder: Recorder | None = None,
    valid: Mask | None = None,
    segments: ArrayLike | None = None,
) -> Output[tuple[Any, ...]]:
    """tokens (..., T) -> (..., T, D)"""
    x, back_read = read_in(p, tokens, positions=positions, segments=segments, drop=drop)
    y, back_stack = stack(
        require_decoder(p),
        x,
        memory,
        mask=hide_padding(valid, x),
        attend=_own_attends(p, attend, positions_of(tokens, positions)),
        cross_attend=cross_attend,
        drop=drop,
        gradients=gradients,
        recorder=recorder,
    )

    def backward(dy: Array) -> tuple[Any, ...]:
        d_decoder, dx, *d_memory = back_stack(dy)
        return [("decoder", d_decoder), *back_read(dx)], *d_memory

    return y, backward


def require_decoder(p: Transformer) -> Stack:
    if p.decoder is None:
        raise InputError(
            "this Transformer is an encoder alone, which cannot write new tokens; that needs a "
            "decoder"
        )
    return p.decoder


def _no_shares() -> Shares:
    """The backward pass of an encoder that is not there."""
    return []


def _own_attends(p: Transformer, attends: Sequence[Attend], positions: ArrayLike) -> list[Attend]:
    """Each block's self-attention, with its own settings. Rotary positions act in there, where the
    other kinds are added to the input."""
    of_heads = np.asarray(positions)[..., None, :]
    found = []
    for attend, own in zip(attends, p.settings_of_blocks(len(attends)), strict=True):
        attend = partial(attend, **own.options())
        found.append(with_rotary(attend, of_heads, **vars(own.rotary)) if own.rotary else attend)
    return found
