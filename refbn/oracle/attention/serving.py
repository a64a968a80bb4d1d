"""The answers for packed sequences and for a paged cache: plain attention, a sequence at a time."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refbn.errors import InputError
from refbn.nn.layer import Array, Output
from refbn.nn.masks import Align
from refbn.oracle.attention.reference import attention


def packed_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    cu_seqlens_q: ArrayLike,
    cu_seqlens_k: ArrayLike,
    **options: Any,
) -> Output[tuple[Array, ...]]:
    """Compute attention for sequences that are laid end to end with no padding, in float64.

    Each sequence attends only within itself. There are H query heads and G key heads.

    Args:
        q: The queries of all the sequences, (queries, H, K).
        k: Their keys, (keys, G, K).
        v: Their values, (keys, G, V).
        cu_seqlens_q: Where each sequence's queries start, and then the number of all queries.
            Sequence i has the queries from `cu_seqlens_q[i]` up to `cu_seqlens_q[i + 1]`.
        cu_seqlens_k: The same for the keys.
        **options: Those of `attention`, except mask and bias.

    Returns:
        (out, backward), where out is (queries, H, V). `backward(d_out)` gives (dq, dk, dv), and
        then the gradient of the sinks, if there are any.

    >>> q = k = np.zeros((3, 1, 1))  # a sequence of two tokens, and then a sequence of one
    >>> out, _ = packed_attention(q, k, [[[1.0]], [[3.0]], [[7.0]]], [0, 2, 3], [0, 2, 3])
    >>> out.ravel().tolist()
    [2.0, 2.0, 7.0]
    """
    q, k, v = _arrays(3, "(tokens, heads, width)", q=q, k=k, v=v)
    _refuse_masks(options)
    queries, keys = _spans("cu_seqlens_q", cu_seqlens_q, q), _spans("cu_seqlens_k", cu_seqlens_k, k)
    if len(queries) != len(keys) or len(k) != len(v):
        raise InputError(
            "cu_seqlens_q and cu_seqlens_k must have the same length, and k and v must have the "
            "same number of tokens"
        )
    sequences = [
        attention(_heads_first(q[own]), _heads_first(k[seen]), _heads_first(v[seen]), **options)
        for own, seen in zip(queries, keys, strict=True)
    ]
    out = _end_to_end([each for each, _ in sequences])

    def backward(d_out: ArrayLike) -> tuple[Array, ...]:
        if (d_out := np.asarray(d_out)).shape != out.shape:
            raise InputError(f"d_out must have shape {out.shape}, not {d_out.shape}")
        pairs = zip(sequences, queries, strict=True)
        gradients = [back(_heads_first(d_out[own])) for (_, back), own in pairs]
        dq, dk, dv, *shared = zip(*gradients, strict=True)
        return *map(_end_to_end, (dq, dk, dv)), *(np.sum(each, axis=0) for each in shared)

    return out, backward


def paged_attention(
    q: ArrayLike,
    k_pages: ArrayLike,
    v_pages: ArrayLike,
    page_table: ArrayLike,
    lengths: ArrayLike,
    *,
    align: Align = "bottom-right",
    cu_seqlens_q: ArrayLike | None = None,
    **options: Any,
) -> Array:
    """Compute attention to a cache of keys and values that is kept in pages, in float64.

    Key j of sequence b, for j below `lengths[b]`, is in slot `j % size` of the page
    `page_table[b, j // size]`. No other slot, and no other entry of the table, is read.

    Args:
        q: The queries, (B, H, T, K), for a batch of B sequences and H query heads.
        k_pages: The keys, (pages, size, G, K), with `size` slots in a page and G key heads.
        v_pages: The values, (pages, size, G, V).
        page_table: The pages of each sequence in order, (B, the most pages of any sequence).
        lengths: The number of keys in each sequence, (B,).
        align: As in `attention`. By default the queries are the last tokens of their sequence.
        cu_seqlens_q: If it is given, the queries and the result are packed, as they are in
            `packed_attention`.
        **options: Those of `attention`, except mask and bias.

    Returns:
        The output, (B, H, T, V). There is no backward pass.
    """
    if cu_seqlens_q is not None:
        (q,), table = _arrays(3, "(tokens, heads, width)", q=q), np.asarray(page_table)
        spans, counts = _spans("cu_seqlens_q", cu_seqlens_q, q), _whole("lengths", lengths, 1)
        if not len(spans) == len(table) == len(counts):
            raise InputError("cu_seqlens_q, page_table and lengths must share a batch")
        options["align"], pages = align, (k_pages, v_pages)
        return _end_to_end(
            paged_attention(_heads_first(q[own]), *pages, table[[b]], counts[[b]], **options)
            for b, own in enumerate(spans)
        )
    (q,) = _arrays(4, "(batch, heads, queries, width)", q=q)
    caches = _arrays(4, "(pages, page size, heads, width)", k_pages=k_pages, v_pages=v_pages)
    _refuse_masks(options)
    table, lengths = _whole("page_table", page_table, 2), _whole("lengths", lengths, 1)
    n_pages, size = caches[0].shape[:2]
    if not len(q) == len(table) == len(lengths) or caches[1].shape[:2] != (n_pages, size):
        raise InputError(
            "q, page_table and lengths must share a batch size, and the key and value caches must "
            "have the same number and size of pages"
        )
    out = np.zeros((*q.shape[:3], caches[1].shape[3]))
    for b, length in enumerate(lengths):
        if not 0 <= length <= table.shape[1] * size:
            raise InputError(
                f"lengths[{b}] is {length}, but its pages hold {table.shape[1] * size}"
            )
        position = np.arange(length)
        page, slot = table[b, position // size], position % size
        if ((page < 0) | (page >= n_pages)).any():
            raise InputError(f"page_table[{b}] names a page outside the {n_pages} that there are")
        k, v = (_heads_first(cache[page, slot]) for cache in caches)
        out[b : b + 1], _ = attention(q[b : b + 1], k, v, align=align, **options)
    return out


def _heads_first(sequence: Array) -> Array:
    """(tokens, heads, width) -> (1, heads, tokens, width)"""
    return sequence.swapaxes(0, 1)[None]


def _end_to_end(sequences: Any) -> Array:
    """Each (1, heads, tokens, width) -> (all tokens, heads, width)"""
    return np.concatenate([sequence[0].swapaxes(0, 1) for sequence in sequences])


def _spans(name: str, cumulative: ArrayLike, tokens: Array) -> list[slice]:
    ends = _whole(name, cumulative, 1).tolist()
    if len(ends) < 2 or ends[0] != 0 or ends[-1] != len(tokens) or ends != sorted(ends):
        raise InputError(f"{name} must rise from 0 to the number of tokens, {len(tokens)}")
    return [slice(start, end) for start, end in pairwise(ends)]


def _arrays(n_axes: int, axes: str, **named: ArrayLike) -> list[Array]:
    for name, array in named.items():
        if np.ndim(array) != n_axes:
            raise InputError(f"{name} must be {axes}, not {np.shape(array)}")
    return [np.asarray(array) for array in named.values()]


def _whole(name: str, values: ArrayLike, n_axes: int) -> Array:
    array = np.asarray(values)
    if array.dtype.kind not in "iu" or array.ndim != n_axes:
        raise InputError(f"{name} must be a {n_axes}-D array of whole numbers")
    return array


def _refuse_masks(options: dict[str, Any]) -> None:
    if options.get("mask") is not None or options.get("bias") is not None:
        raise InputError("sequences of unequal lengths have no one shape for a mask or bias")
