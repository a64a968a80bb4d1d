"""Softmax over the last axis. A score of -inf stands for a masked entry."""

import numpy as np

from refbn.nn.layer import Array, Output, layer


@layer
def softmax(scores: Array) -> Output[Array]:
    """Turn each row of scores s into shares p that sum to one. A row of only -inf gives zeros.

    p = exp(s) / sum(exp(s)).  (..., S) -> same
    ds = p * (dp - sum(p * dp))
    """
    shifted = scores - row_peak(scores)
    probs = np.exp(shifted, out=shifted)
    total = probs.sum(axis=-1, keepdims=True)
    probs /= np.where(total == 0, 1, total)

    def backward(d_probs: Array) -> Array:
        d_scores: Array = probs * (d_probs - np.vecdot(probs, d_probs)[..., None])
        return d_scores

    return probs, backward


@layer
def log_softmax(scores: Array) -> Output[Array]:
    """The logarithm of the softmax of scores s, which stays finite where softmax underflows.

    y = s - ln sum(exp(s)).  (..., S) -> same
    ds = dy - exp(y) * sum(dy)
    """
    shifted = scores - row_peak(scores)
    total = np.exp(shifted).sum(axis=-1, keepdims=True)
    y = shifted - np.log(np.where(total == 0, 1, total))
    return y, lambda dy: dy - np.exp(y) * dy.sum(axis=-1, keepdims=True)


def row_peak(scores: Array) -> Array:
    """What to subtract so that exp cannot overflow: each row's maximum.  (..., S) -> (..., 1)

    A fully masked row gets 0, because -inf - -inf is NaN.
    """
    peak = np.asarray(scores, np.result_type(scores, 1.0)).max(-1, keepdims=True, initial=-np.inf)
    return np.where(peak == -np.inf, 0, peak)
