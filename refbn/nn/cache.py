"""The key-value cache: a causal decoder never changes its past, so it need not recompute it."""

from __future__ import annotations

from functools import partial
from typing import Unpack

import numpy as np
from numpy.typing import ArrayLike

from refbn.errors import InputError
from refbn.nn.arrays import as_array
from refbn.nn.attention import Options, attention
from refbn.nn.encoder_decoder import hide_padding
from refbn.nn.layer import Array, Mask, Output, identity, no_backward
from refbn.nn.multi_head import MultiHead
from refbn.nn.transformer import decode, encode, require_decoder
from refbn.nn.transformer_parts import Transformer, read_out


class KeyValueCache:
    """Attention that remembers: each call adds its keys and values to the earlier ones.

    A key head arrives once for each query head in its group, and is stored once.
    """

    def __init__(self, heads: MultiHead | None) -> None:
        self.group = heads.n_heads // (heads.n_key_heads or heads.n_heads) if heads else 1
        self.kept: list[Array] = []  # keys and values, each (batch, G, S, width)

    def __call__(
        self, q: Array, k: Array, v: Array, **options: Unpack[Options]
    ) -> Output[tuple[Array, ...]]:
        new = [array[:, :: self.group] for array in (k, v)]
        if not self.kept:
            self.kept = [array.copy() for array in new]
        elif k.shape[-2]:
            self.kept = [np.concatenate(pair, axis=-2) for pair in zip(self.kept, new, strict=True)]
        if self.group == 1:
            return attention(q, self.kept[0], self.kept[1], **options)
        # Give the group an axis of its own, along which the keys and values are views.
        grouped = q.reshape(len(q), -1, self.group, *q.shape[-2:])
        k, v = (np.broadcast_to(a[:, :, None], grouped.shape[:3] + a.shape[-2:]) for a in self.kept)
        if (mask := options.get("mask")) is not None:
            options["mask"] = mask[:, None]
        y, _ = attention(grouped, k, v, **options)
        return y.reshape(*q.shape[:-1], -1), no_backward


class CachedDecoder:
    """Feed a batch of sequences to a Transformer a few tokens at a time, with a key-value cache.

    The logits of the steps, joined, equal transformer(p, all the tokens, source=source). There is
    no backward pass. A key head that several query heads share is stored once.

    Args:
        p: A `Transformer` that has a decoder.
        source: The encoder's tokens, (batch, S), if the model has an encoder.
        source_valid: False at the padding of the source.

    >>> from refbn import nn
    >>> decoder = nn.CachedDecoder(nn.init_transformer(10, 8, n_blocks=1, n_heads=2, rng=0))
    >>> decoder.step([[3, 1, 4]]).shape, decoder.step([[1]]).shape
    ((1, 3, 10), (1, 1, 10))
    """

    def __init__(
        self, p: Transformer, *, source: ArrayLike | None = None, source_valid: Mask | None = None
    ) -> None:
        self._p, self._length, blocks = p, 0, require_decoder(p).blocks
        self._memory, _ = encode(p, source, source_valid, identity, gradients=False)
        self._mask = hide_padding(source_valid, self._memory)
        if self._mask is not None and self._memory is not None:  # a row each, for select
            batch, length = self._memory.shape[:-2], self._memory.shape[-2]
            self._mask = np.broadcast_to(self._mask, (*batch, 1, 1, length))
        self._own = [KeyValueCache(block.attention) for block in blocks]
        self._cross = [KeyValueCache(block.cross) for block in blocks]

    def step(self, tokens: ArrayLike, *, only_last: bool = False) -> Array:
        """Read n more tokens in each row, and return the logits after each of them.

        tokens (batch, n) -> (batch, n, vocabulary),  or (batch, 1, vocabulary) with only_last
        """
        shape, kept = as_array("tokens", tokens).shape, self._own[0].kept
        if len(shape) != 2 or not shape[1] or (kept and shape[0] != len(kept[0])):
            batch = len(kept[0]) if kept else "batch"
            raise InputError(f"tokens must have shape ({batch}, n) with n >= 1, not {shape}")
        attend = [partial(cache, causal=True, align="bottom-right") for cache in self._own]
        cross = [partial(cache, mask=self._mask) for cache in self._cross]
        positions = self._length + np.arange(shape[1])
        y, _ = decode(
            self._p, tokens, self._memory, positions, attend, cross, identity, gradients=False
        )
        self._length += shape[1]
        if self._memory is not None:  # its keys and values are cached now, and it has no new ones
            self._memory = self._memory[:, :0]
        return read_out(self._p, y[:, -1:] if only_last else y)[0]

    def select(self, rows: ArrayLike) -> None:
        """Keep only these `rows` of the batch, in this order. A row may be named twice."""
        index = np.asarray(rows)
        for cache in self._own + self._cross:
            cache.kept = [_rows(array, index) for array in cache.kept]
        self._memory = None if self._memory is None else self._memory[index]
        self._mask = None if self._mask is None else self._mask[index]


def _rows(array: Array, index: Array) -> Array:
    """array[index]. Beams share their source, and its keys are not copied for each."""
    if len(array) > 1 and array.strides[0]:
        return np.asarray(array[index])
    return np.broadcast_to(array[:1], (len(np.arange(len(array))[index]), *array.shape[1:]))
