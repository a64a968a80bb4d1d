"""Tokens to logits: the model of Vaswani et al., figure 1; or its decoder alone, as in GPT; or its
encoder alone, as in BERT."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refbn.errors import InputError, listing
from refbn.nn.activations import activation
from refbn.nn.arrays import as_array, require_broadcast, unbroadcast
from refbn.nn.attention import Attend, attention
from refbn.nn.embedding import embed
from refbn.nn.encoder_decoder import hide_padding
from refbn.nn.layer import Array, Elementwise, Mask, Output, identity, layer, no_backward
from refbn.nn.linear import Linear, linear
from refbn.nn.norms import Norm, normalise
from refbn.nn.positions import Rotary, sinusoids, with_rotary
from refbn.nn.recorder import Recorder
from refbn.nn.stack import Stack, stack
from refbn.nn.tree import Summarised, map_arrays

POSITIONS = ("sinusoidal", "learned", "rotary", "none")

# (field of Transformer, gradient). A field that is tied, and so used twice, has two shares.
Shares: TypeAlias = list[tuple[str, Any]]


@dataclass(frozen=True, eq=False, repr=False)
class Dense(Summarised):
    linear: Linear
    activation: str
    norm: Norm = None


@layer
def dense(p: Dense, x: Array) -> Output[tuple[Dense, Array]]:
    """y = norm(activation(x W + b)): what BERT puts before its output.  (..., in) -> (..., out)"""
    hidden, back_linear = linear(p.linear, x)
    active, back_activation = activation(p.activation)(hidden)
    y, back_norm = normalise(p.norm, active)

    def backward(dy: Array) -> tuple[Dense, Array]:
        d_norm, d_active = back_norm(dy)
        d_linear, dx = back_linear(back_activation(d_active))
        return replace(p, linear=d_linear, norm=d_norm), dx

    return y, backward


@dataclass(frozen=True, eq=False, repr=False)
class Transformer(Summarised):
    embedding: Array  # (vocabulary, D)
    decoder: Stack | None
    encoder: Stack | None = None
    source_embedding: Array | None = None  # None ties it to `embedding`
    output: Linear | None = None  # D -> vocabulary, or labels; None ties it to `embedding`
    positions: str = "sinusoidal"  # one of POSITIONS
    position_table: Array | None = None  # (longest length, D), for learned positions
    embedding_scale: float = 1.0  # the paper uses sqrt(D)
    # What published models add. None is always "not there", so that older checkpoints still fit.
    _: KW_ONLY
    rotary: Rotary | None = None  # for rotary positions; None is Rotary()
    position_offset: int | None = None  # the row of the table that the first token gets
    segment_table: Array | None = None  # (segments, D): which of two texts a token is in
    embedding_norm: Norm = None  # on the sum of the embeddings
    source_position_table: Array | None = None  # None ties each of these two
    source_embedding_norm: Norm = None
    before_output: Dense | None = None
    output_bias: Array | None = None  # (vocabulary,), for a tied output


@layer
def transformer(
    p: Transformer,
    tokens: ArrayLike,
    *,
    source: ArrayLike | None = None,
    source_valid: Mask | None = None,
    valid: Mask | None = None,
    segments: ArrayLike | None = None,
    drop: Elementwise = identity,
    gradients: bool = True,
    recorder: Recorder | None = None,
) -> Output[Transformer]:
    """The logits at each token.  tokens (..., T), source (..., S) -> (..., T, vocabulary)

    `valid` is False at padding. A decoder is causal, so padding on the right needs no mask there.
    """
    y, back_states = final_states(
        p, tokens, source, source_valid, valid, segments, drop, gradients, recorder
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
) -> Output[Shares]:
    """All but the read-out.  tokens (..., T) -> (..., T, D)"""
    if p.decoder is None:
        if source is not None or source_valid is not None:
            raise InputError("an encoder alone takes its tokens, and no source")
        y, back = encode(p, tokens, valid, drop, gradients, recorder, segments)
        assert y is not None
        return y, back
    memory, back_encode = encode(p, source, source_valid, drop, gradients, recorder)
    attend = [partial(attention, causal=True)] * len(p.decoder.blocks)
    cross_attend = partial(attention, mask=hide_padding(source_valid, memory))
    y, back_decode = decode(
        p, tokens, memory, 0, attend, cross_attend, drop, gradients, recorder, valid, segments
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
) -> tuple[Array | None, Callable[..., Shares]]:
    """source (..., S) -> memory (..., S, D), which is None for a decoder alone."""
    if (p.encoder is None) != (source is None):
        raise InputError("a Transformer takes a source if, and only if, it has an encoder")
    if p.encoder is None or source is None:
        return None, _no_shares
    x, back_read = read_in(p, source, is_source=True, segments=segments, drop=drop)
    attend, mask = _positioned(p, attention, 0, x), hide_padding(valid, x)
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
    start: int,
    attend: Sequence[Attend],
    cross_attend: Attend | Sequence[Attend],
    drop: Elementwise,
    gradients: bool = True,
    recorder: Recorder | None = None,
    valid: Mask | None = None,
    segments: ArrayLike | None = None,
) -> Output[tuple[Any, ...]]:
    """tokens (..., T), the first at position `start` -> (..., T, D)"""
    x, back_read = read_in(p, tokens, start=start, segments=segments, drop=drop)
    y, back_stack = stack(
        require_decoder(p),
        x,
        memory,
        mask=hide_padding(valid, x),
        attend=[_positioned(p, each, start, x) for each in attend],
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
        raise InputError("this Transformer is an encoder alone, which cannot write")
    return p.decoder


def _no_shares() -> Shares:
    """The backward pass of an encoder that is not there."""
    return []


def read_in(
    p: Transformer,
    tokens: ArrayLike,
    *,
    is_source: bool = False,
    start: int = 0,
    segments: ArrayLike | None = None,
    drop: Elementwise = identity,
) -> Output[Shares]:
    """x = drop(norm(scale * table[tokens] + position + segment)).  (..., T) -> (..., T, D)"""
    if p.positions not in POSITIONS:
        raise InputError(f"positions must be one of {listing(POSITIONS)}, not {p.positions!r}")
    if (p.positions == "learned") != (p.position_table is not None):
        raise InputError(
            "a Transformer has a position_table if, and only if, positions are learned"
        )
    if as_array("tokens", tokens).ndim == 0:
        raise InputError("tokens must have shape (..., T), not ()")
    if segments is not None and p.segment_table is None:
        raise InputError("segments were given to a Transformer that has no segment_table")
    embedding, position_table, norm = (
        f"source_{field}" if is_source and getattr(p, f"source_{field}") is not None else field
        for field in ("embedding", "position_table", "embedding_norm")
    )
    vectors, back_embed = embed(getattr(p, embedding), tokens)
    (length, width), first = vectors.shape[-2:], start + (p.position_offset or 0)
    scale, positions = float(p.embedding_scale), np.arange(first, first + length)
    x, looked_up = scale * vectors, {}
    if p.positions == "sinusoidal":
        x += sinusoids(positions, width, dtype=x.dtype)
    if (table := getattr(p, position_table)) is not None:
        if first + length > len(table) or table.shape[1:] != (width,):
            raise InputError(
                f"a position_table of shape {table.shape} does not cover "
                f"{first + length} positions of width {width}"
            )
        looked_up[position_table] = embed(table, positions)
    if p.segment_table is not None:
        which = as_array("segments", 0 if segments is None else segments)
        require_broadcast("segments", which, x.shape[:-1])
        looked_up["segment_table"] = embed(p.segment_table, which)
    for rows, _ in looked_up.values():
        x += rows
    normalised, back_norm = normalise(getattr(p, norm), x)
    kept, back_drop = drop(normalised)

    def backward(d_kept: Array) -> Shares:
        d_norm, dx = back_norm(back_drop(d_kept))
        shares = [(f, back(unbroadcast(dx, rows.shape))) for f, (rows, back) in looked_up.items()]
        return [(embedding, back_embed(scale * dx)), (norm, d_norm), *shares]

    return kept, backward


def read_out(p: Transformer, y: Array) -> Output[tuple[Shares, Array]]:
    """logits = output(before_output(y)).  (..., D) -> (..., vocabulary)"""
    if p.output and p.output_bias is not None:
        raise InputError("output_bias is for a tied output; this one has its own bias")
    y, back_dense = dense(p.before_output, y) if p.before_output else normalise(None, y)
    logits, back_output = linear(p.output or Linear(p.embedding.T, p.output_bias), y)

    def backward(d_logits: Array) -> tuple[Shares, Array]:
        d_output, dy = back_output(d_logits)
        d_dense, dy = back_dense(dy)
        tied: Shares = [("embedding", d_output.weight.T), ("output_bias", d_output.bias)]
        return [("before_output", d_dense), *([("output", d_output)] if p.output else tied)], dy

    return logits, backward


def _positioned(p: Transformer, attend: Attend, start: int, x: Array) -> Attend:
    """Rotary positions act inside each self-attention, where the others are added to the input."""
    if p.positions != "rotary":
        return attend
    return with_rotary(attend, np.arange(start, start + x.shape[-2]), **vars(p.rotary or Rotary()))
