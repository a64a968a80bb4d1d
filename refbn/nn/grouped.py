"""Grouped-query attention (Ainslie et al.): several query heads share one key head."""

from __future__ import annotations

import numpy as np

from refbn.errors import InputError
from refbn.nn.attention import Attend, attention
from refbn.nn.layer import Array, Output, layer


@layer
def grouped_attention(
    q: Array, k: Array, v: Array, *, attend: Attend = attention
) -> Output[tuple[Array, ...]]:
    """Attention in which H query heads share G heads of keys and values.

    q (..., H, T, K), k (..., G, S, K), v (..., G, S, V) -> (..., H, T, V)

    G must divide H, and neighbours share: 4 query heads on 2 key heads use key heads 0, 0, 1, 1.
    `attend` does the attention, and sees k and v repeated to H heads. backward gives (dq, dk, dv).
    """
    if min(q.ndim, k.ndim, v.ndim) < 3 or not k.shape[-3] or q.shape[-3] % k.shape[-3]:
        raise InputError(
            "the key heads G must divide the query heads H in q (..., H, T, K), k (..., G, S, K) "
            f"and v (..., G, S, V), but got q {q.shape}, k {k.shape}, v {v.shape}"
        )
    group = q.shape[-3] // k.shape[-3]
    if group == 1:
        return attend(q, k, v)
    y, back_attend = attend(q, np.repeat(k, group, axis=-3), np.repeat(v, group, axis=-3))

    def sum_groups(d: Array) -> Array:  # (..., H, S, width) -> (..., G, S, width)
        return np.asarray(d.reshape(*k.shape[:-2], group, *d.shape[-2:]).sum(axis=-3))

    def backward(dy: Array) -> tuple[Array, ...]:
        dq, dk, dv, *rest = back_attend(dy)
        return dq, sum_groups(dk), sum_groups(dv), *rest

    return y, backward
