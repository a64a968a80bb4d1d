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
    """Compute attention in float64. This is the reference that kernels are checked against.

        out = softmax(scale q k' + bias, over the allowed keys) v
        q (B, H, T, K), k (B, G, S, K), v (B, G, S, V)  ->  out (B, H, T, V)

    B is the batch. The G key heads must divide the H query heads, and neighbouring query heads
    share a key head. With fewer axes there are no heads to group, and the batch axes must be equal.

    Args:
        q: The T queries, each of width K.
        k: The S keys.
        v: The S values, each of width V.
        mask: True where a query may attend to a key. It broadcasts to (B, H, T, S). A query that
            may attend to no key gets an output of zeros.
        bias: Is added to the scores after the scale and the softcap. It broadcasts as a mask does.
        causal: Hide the keys that come after a query.
        scale: Multiplies the scores. The default is 1 / sqrt(K).
        window: (left, right), the number of keys that a query sees on each side of its own place.
            None leaves a side open.
        softcap: A number c that limits each score s to c tanh(s / c).
        align: Where the queries stand among the keys, for `causal` and `window`. "top-left" lines
            up the first query with the first key, and "bottom-right" the last with the last.
        sinks: One more score for each head, (H,), that joins each of that head's rows. It takes
            weight, and has no value.

    Returns:
        (out, backward). `backward(d_out)` gives (dq, dk, dv), and then the gradients of the bias
        and of the sinks, if those were given.

    >>> q = k = np.zeros((2, 1))  # equal scores, so each output is a mean of the values it sees
    >>> out, backward = attention(q, k, [[1.0], [3.0]], causal=True)
    >>> out.tolist()
    [[1.0], [2.0]]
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
    """Compute `attention`, and also the log-sum-exp of each row of scores.

        lse = ln sum(exp(scores))      (B, H, T)

    The sum includes the sink, and a row with no scores has an lse of -inf. Kernels use the lse to
    merge the results for two parts of the keys:

        out = exp(lse_1 - lse) out_1 + exp(lse_2 - lse) out_2

    The arguments q, k, v, mask, bias, causal, scale, window, softcap, align and sinks are those of
    `attention`.

    Returns:
        ((out, lse), backward). `backward(d_out, d_lse=None)` gives the same list of gradients as
        that of `attention`. The derivative of the lse is the attention weights, so it adds the
        weights times d_lse to the gradient of the scores.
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
