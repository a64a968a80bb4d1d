"""The answers that attention kernels are held to, in float64 whatever the inputs' dtype.

Axes: B batch, H query heads, G key heads, T queries, S keys, K key width, V value width.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from refbn import nn
from refbn.errors import InputError
from refbn.nn.arrays import require_broadcast, unbroadcast
from refbn.nn.attention import dot_scores, require_shapes
from refbn.nn.layer import Array, Mask, Output
from refbn.nn.masks import Align, Window, restrict
from refbn.nn.softmax import row_peak

Backward: TypeAlias = Callable[..., tuple[Array, ...]]


def attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    align: Align = "top-left",
    sinks: ArrayLike | None = None,
) -> Output[tuple[Array, ...]]:
    """softmax(scale q k' + bias, where allowed) v, with the options of refbn.nn.attention.

    q (B, H, T, K), k (B, G, S, K), v (B, G, S, V) -> (B, H, T, V), where G divides H.
    With fewer axes, there are no heads to group and the batch axes must be equal.
    A sink is one more score in each row of a head, (H,). It takes weight, and has no value.
    backward(d_out) gives (dq, dk, dv), then d_bias and d_sinks for those that were given.
    """
    masks: Any = {"mask": mask, "bias": bias, "causal": causal, "window": window, "align": align}
    (out, _), backward = attention_with_lse(
        q, k, v, scale=scale, softcap=softcap, sinks=sinks, **masks
    )
    return out, backward


def attention_with_lse(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    mask: Mask | None = None,
    bias: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    align: Align = "top-left",
    sinks: ArrayLike | None = None,
) -> tuple[tuple[Array, Array], Backward]:
    """`attention`, and each row's lse = ln sum(exp(scores)), sink included.  -> (out, (B, H, T))

    It is what merges two parts of the keys: out = exp(lse_1 - lse) out_1 + exp(lse_2 - lse) out_2.
    A row with no scores has -inf. The derivative of lse is the weights, so backward(d_out, d_lse)
    adds weights * d_lse to the gradient of the scores.
    """
    q, k, v = (np.array(x, dtype=np.float64) for x in (q, k, v))
    (k, back_k), (v, back_v) = per_query_head(k, q), per_query_head(v, q)
    require_shapes(q, k, v)
    bias = None if bias is None else np.asarray(bias)

    raw, back_raw = dot_scores(q, k, scale=scale, softcap=softcap)
    of_keys, back_restrict = restrict(
        raw, mask=mask, bias=bias, causal=causal, window=window, align=align
    )
    scores, n_keys = with_sinks(of_keys, sinks), k.shape[-2]
    weights, back_softmax = nn.softmax(scores)
    out, lse = weights[..., :n_keys] @ v, log_sum_exp(scores)

    def backward(d_out: ArrayLike, d_lse: ArrayLike | None = None) -> tuple[Array, ...]:
        d_out = _upstream("d_out", d_out, out)
        d_scores = back_softmax(with_sinks(d_out @ v.mT, None if sinks is None else 0.0))
        if d_lse is not None:
            d_scores += weights * _upstream("d_lse", d_lse, lse)[..., None]
        d_raw, *d_bias = back_restrict(d_scores[..., :n_keys])
        dq, dk = back_raw(d_raw)
        gradients = dq, back_k(dk), back_v(weights[..., :n_keys].mT @ d_out), *d_bias
        if sinks is None:
            return gradients
        return *gradients, unbroadcast(d_scores[..., -1].sum(axis=-1), np.shape(sinks))

    return (out, lse), backward


def per_query_head(x: Array, q: Array) -> Output[Array]:
    """k or v, copied so that neighbouring query heads share one.  (B, G, ...) -> (B, H, ...)"""
    if not x.ndim == q.ndim > 3 or x.shape[-3] == q.shape[-3]:
        return x, lambda dx: dx
    if not x.shape[-3] or q.shape[-3] % x.shape[-3]:
        raise InputError(
            f"the key heads must divide the query heads, but q is {q.shape} and k or v {x.shape}"
        )
    group = q.shape[-3] // x.shape[-3]

    def backward(dx: Array) -> Array:
        return np.asarray(dx.reshape(*x.shape[:-2], group, *dx.shape[-2:]).sum(axis=-3))

    return np.repeat(x, group, axis=-3), backward


def with_sinks(scores: Array, sinks: ArrayLike | None) -> Array:
    """Each head's sink as a last column.  (..., H, T, S), (H,) -> (..., H, T, S + 1)"""
    if sinks is None:
        return scores
    sinks = np.asarray(sinks, dtype=np.float64)
    require_broadcast("sinks", sinks, scores.shape[-3:-2])
    column = np.broadcast_to(sinks[..., None, None], (*scores.shape[:-1], 1))
    return np.concatenate([scores, column], axis=-1)


def log_sum_exp(scores: Array) -> Array:
    """ln sum(exp(s)) = peak + ln sum(exp(s - peak)).  (..., S) -> (...)"""
    peak = row_peak(scores)
    with np.errstate(divide="ignore"):
        return np.asarray(peak[..., 0] + np.log(np.exp(scores - peak).sum(axis=-1)))


def _upstream(name: str, gradient: ArrayLike, result: Array) -> Array:
    if np.shape(gradient) != result.shape:
        raise InputError(f"{name} must have shape {result.shape}, not {np.shape(gradient)}")
    return np.asarray(gradient, dtype=np.float64)
