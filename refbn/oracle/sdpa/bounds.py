"""How far an honest kernel can be from the reference, for each element. See docs/rounding.md.

e_x bounds the error of x. u is the roundoff of what is stored, w that of sums, eta an underflow.
"""

import math

import numpy as np

from refbn import nn
from refbn.nn.attention import score_scale
from refbn.nn.broadcasting import unbroadcast
from refbn.nn.layer import Array
from refbn.nn.softmax import row_peak
from refbn.oracle.kind import Case, Expected
from refbn.oracle.precision import SAFETY, Precision
from refbn.oracle.sdpa.reference import evaluate, per_head, restricted, sum_groups

TILE = 32  # the smallest block over which a kernel may add up gradients at precision u
HUGE = 1e60  # stands for "no bound" where infinity times zero would give NaN


def expect(case: Case, gradients: bool, precision: Precision) -> dict[str, Expected]:
    values = evaluate(case, gradients)
    errors = error_bounds(case, gradients, precision)
    return {name: Expected(value, SAFETY * errors[name]) for name, value in values.items()}


def error_bounds(
    case: Case, gradients: bool, precision: Precision, e_product: Array | float = 0.0
) -> dict[str, Array]:
    """`e_product` is what q k' is off by already, if q and k are themselves computed."""
    u, w, eta = precision.u, precision.w, precision.eta
    q, k, v = case["q"], per_head(case, "k"), per_head(case, "v")
    (n_queries, width), n_keys = q.shape[-2:], k.shape[-2]
    scale, softcap = score_scale(q, case["scale"]), case["softcap"]

    # Scores: a sum of `width` products, of q and k that may each have been scaled and stored first.
    s = scale * q @ k.mT
    e_s = abs(scale) * (((width + 2) * w + 3 * u) * (abs(q) @ abs(k).mT) + e_product)
    e_s += 2 * u * abs(s)
    e_s += eta * (2 + abs(scale) + abs(q).sum(-1, keepdims=True) + abs(k).sum(-1)[..., None, :])
    slope: Array | float = 1.0
    e_slope: Array | float = 0.0
    if softcap is not None:
        t = np.tanh(s / softcap)
        steepest = 1 - np.tanh(np.maximum(abs(s) - e_s, 0) / softcap) ** 2
        e_t = np.minimum(steepest * (e_s + u * abs(s)) / softcap, 2) + 2 * u * abs(t) + 8 * w
        s, e_s = softcap * t, softcap * (e_t + u * abs(t))
        slope, e_slope = 1 - t * t, (2 * abs(t) + e_t) * e_t + 2 * u
    s = restricted(case, s)
    if case["empty_rows"] == "mean":
        s = np.where(np.isneginf(s).all(axis=-1, keepdims=True), 0, s)
    p, e_p, e_rebuilt = softmax_errors(s, e_s, precision)

    # Output: weights that sum to one cannot move a constant, so v counts from its midrange.
    out, middle = p @ v, (v.max(axis=-2, keepdims=True) + v.min(axis=-2, keepdims=True)) / 2
    stored = (4 * u + (2 * n_keys + 8) * w) * (p + e_p) + eta * (s > -np.inf)
    moved = np.minimum(e_p @ abs(v), e_p @ abs(v - middle))
    errors = {"out": moved + stored @ abs(v) + u * abs(out) + eta}
    if not gradients or case.d_out is None:
        return errors

    group: int = q.shape[1] // case["k"].shape[1]

    def summed(length: int) -> float:
        """The relative error of a sum over a length, kept at precision u from tile to tile."""
        return length * w + (3 + math.ceil(length / TILE) + group) * u

    # ds = p (g - delta), with g = d_out v', and delta = sum(p g) = d_out . out by either route.
    dy, e_p = case.d_out, e_rebuilt + stored
    g = dy @ v.mT
    e_g = (v.shape[-1] + 2) * w * (abs(dy) @ abs(v).mT) + u * abs(g) + eta
    delta = np.vecdot(p, g)[..., None]
    by_weights = np.vecdot(np.minimum(e_p, 2), abs(g) + e_g) + np.vecdot(p, e_g)
    by_output = np.vecdot(abs(dy), errors["out"] + (v.shape[-1] * w + u) * abs(out))
    e_delta = np.maximum(by_weights, by_output)[..., None] + u * abs(delta) + eta * n_keys
    ds = p * (g - delta)
    e_ds = e_p * abs(g - delta) + (p + e_p) * (e_g + e_delta + 2 * u * (abs(g) + abs(delta)))
    e_ds += 2 * u * abs(ds) + eta * (s > -np.inf)
    if max(1, abs(scale)) * 2 * abs(g).max() > precision.largest:
        e_ds += HUGE  # ds itself may not be storable
    if (bias := case["bias"]) is not None:
        e_sum = e_ds + (summed(ds.size // bias.size) + u) * abs(ds)
        errors["dbias"] = unbroadcast(e_sum, bias.shape) + eta
    ds, e_ds = abs(scale * ds * slope), abs(scale) * (e_ds * (slope + e_slope) + abs(ds) * e_slope)
    e_ds += eta * (1 + abs(scale)) * (s > -np.inf)
    floor = eta * (2 + abs(scale) + max(n_queries, n_keys) / TILE)
    lost = eta / (min(abs(scale), 1) or 1)  # of q or k, if it was scaled and stored first
    errors["dq"] = (e_ds + summed(n_keys) * ds) @ abs(k) + lost * ds.sum(-1)[..., None] + floor
    e_dk = (e_ds + summed(n_queries) * ds).mT @ abs(q) + lost * ds.sum(-2)[..., None] + floor
    errors["dk"] = sum_groups(case, e_dk)
    errors["dv"] = sum_groups(case, (e_p + summed(n_queries) * p).mT @ abs(dy) + floor)
    return {name: np.where(error < HUGE**0.5, error, np.inf) for name, error in errors.items()}


def softmax_errors(
    s: Array, e_s: Array | float, precision: Precision
) -> tuple[Array, Array, Array]:
    """(p, its error if normalised, its error if rebuilt as exp(s - lse)), from scores off by e_s.

    p_j is largest when s_j is at its highest and all others at their lowest, and the reverse.
    """
    u, w = precision.u, precision.w
    seen, (p, _) = s > -np.inf, nn.softmax(s)
    size = np.where(seen, abs(s) + abs(s - row_peak(s)), 0)
    e_s = np.where(seen, e_s + (u + 4 * w) * size + 4 * w, 0)  # the bias, the peak and exp
    top = row_peak(s + e_s)
    high, low = np.exp(s + e_s - top), np.exp(s - e_s - top)
    all_high, all_low = high.sum(axis=-1, keepdims=True), low.sum(axis=-1, keepdims=True)

    def share(own: Array, total: Array, unknown: float) -> Array:
        return np.where(total > 0, own / np.where(total > 0, total, 1), unknown * seen)

    most = share(high, high + (all_low - low), unknown=1)
    least = share(low, low + (all_high - high) + 2.0**-52 * all_high, unknown=0)
    # A stored lse is off by its own rounding too, which grows with the scores.
    e_lse = np.minimum((u + 4 * w) * (abs(row_peak(s)) + math.log(s.shape[-1])), 100)
    most_rebuilt = np.minimum(share(high, all_low, unknown=HUGE), HUGE) * np.exp(e_lse)
    least_rebuilt = share(low, all_high, unknown=0) * np.exp(-e_lse)
    return p, np.maximum(most - p, p - least), np.maximum(most_rebuilt - p, p - least_rebuilt)
