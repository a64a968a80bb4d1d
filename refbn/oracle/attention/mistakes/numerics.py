"""Mistakes of tiling and of range, which only long or extreme inputs show."""

from typing import Any

import numpy as np

from refbn.nn.attention import score_scale
from refbn.nn.layer import Array
from refbn.oracle.attention.meaning import allowed, empty_rows, per_head, restricted
from refbn.oracle.attention.mistakes.parts import in_rows, only, peak, scores, weights, when
from refbn.oracle.attention.reference import with_sinks
from refbn.oracle.engine.kind import UNPREDICTABLE, Case, Mistake
from refbn.oracle.engine.precision import Precision

TILES = (4, 8, 16, 32, 64, 128, 256)
FLOAT16_LARGEST = 65504


def _tile_mistakes(tile: int) -> dict[str, Mistake]:
    def dropped(c: Case) -> dict[str, Any]:
        n = c["k"].shape[2]
        return only(c, np.arange(n) < (n - n % tile or n))

    def padded(c: Case) -> Array:
        extra = [(0, 0)] * 3 + [(0, -c["k"].shape[2] % tile)]
        spread = weights(c, np.pad(restricted(c, scores(c)), extra))
        return np.asarray(spread[..., : c["k"].shape[2]] @ per_head(c, "v"))

    def not_rescaled(c: Case, total_too: bool) -> Array:
        s = restricted(c, scores(c))
        running = np.maximum.accumulate(s, axis=-1)
        ends = np.minimum((np.arange(s.shape[-1]) // tile + 1) * tile, s.shape[-1]) - 1
        stale, fresh = (
            np.exp(s - np.where(np.isneginf(m), 0, m))
            for m in (running[..., ends], running[..., -1:])
        )
        sink = np.exp(with_sinks(s[..., :0], c["sinks"]) - running[..., -1:])
        total = sum(x.sum(axis=-1, keepdims=True) for x in (stale if total_too else fresh, sink))
        return np.asarray(stale @ per_head(c, "v") / np.where(total == 0, 1, total))

    def unwritten(c: Case) -> Array:
        n = c["q"].shape[2]
        return in_rows(c, np.arange(n) >= (n - n % tile or n), UNPREDICTABLE)

    def first_masked(c: Case) -> Array:
        return in_rows(c, ~allowed(c)[..., :tile].any(axis=-1) & ~empty_rows(c), np.nan)

    return {
        f"the last partial tile of keys is dropped (tiles of {tile})": when("k", dropped),
        f"the last partial tile of keys is dropped, even the only one (tiles of {tile})": when(
            "k", lambda c: only(c, np.arange(c["k"].shape[2]) < c["k"].shape[2] // tile * tile)
        ),
        f"the padding of the last partial tile of keys is not masked (tiles of {tile})": padded,
        f"the online softmax does not rescale its output to a new maximum (tiles of {tile})": (
            lambda c: not_rescaled(c, False)
        ),
        f"the online softmax rescales nothing when the maximum grows (tiles of {tile})": (
            lambda c: not_rescaled(c, True)
        ),
        f"NaN from a masked first tile, whose maximum is -inf (tiles of {tile})": first_masked,
        f"keys beyond the first {tile} are ignored": when(
            "k", lambda c: only(c, np.arange(c["k"].shape[2]) < tile)
        ),
        f"the last partial tile of queries is wrong or never written (tiles of {tile})": unwritten,
    }


def numeric_mistakes(precision: Precision) -> dict[str, Mistake]:
    def overflow(c: Case) -> Array:
        product = abs(c["q"] @ per_head(c, "k").mT) * max(1, abs(score_scale(c["q"], c["scale"])))
        harmful = (product > precision.largest) & allowed(c) & (c["softcap"] is None)
        return in_rows(c, harmful.any(axis=-1), UNPREDICTABLE)

    def peak_of_all(c: Case) -> Array:
        unmasked = restricted(c.but(mask=None, causal=None, window=None), scores(c)).max(axis=-1)
        return in_rows(c, ~empty_rows(c) & (unmasked - peak(c) > limit), UNPREDICTABLE)

    def tanh_overflow(c: Case) -> Array | None:
        if c["softcap"] is None:
            return None
        beyond = 2 * scores(c.but(softcap=None)) / c["softcap"] > (709 if limit > 99 else 88.7)
        return in_rows(c, (beyond & allowed(c)).any(axis=-1), np.nan)

    def sum_overflow(c: Case) -> Array:
        unnormalised = np.exp(restricted(c, scores(c)) - peak(c)[..., None])
        total = np.maximum(abs(unnormalised @ per_head(c, "v")).max(-1), unnormalised.sum(-1))
        return in_rows(c, total > 0.99 * FLOAT16_LARGEST, UNPREDICTABLE)

    limit = {"float16": 10, "float64": 708}.get(precision.name, 87)  # where exp leaves the range
    mistakes: dict[str, Mistake] = {}
    for tile in TILES:
        mistakes.update(_tile_mistakes(tile))
    return mistakes | {
        "overflow: q k' or an lse exceeds its dtype's range (see max_score=60000)": overflow,
        "a sum over the keys is kept in float16, and overflows": sum_overflow,
        "the running maximum starts at 0 or the like, not -inf, so low scores underflow": (
            lambda c: in_rows(c, peak(c) < -limit, UNPREDICTABLE)
        ),
        "the maximum is taken before masking, so the keys that remain underflow": peak_of_all,
        "the softcap's tanh is made of exps, which overflow": tanh_overflow,
        "exp overflows or underflows, because the row's maximum is not subtracted": lambda c: (
            in_rows(c, abs(peak(c)) > limit, UNPREDICTABLE)
        ),
    }
