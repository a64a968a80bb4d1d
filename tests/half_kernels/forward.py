"""The online softmax, and the merging of parts of the keys."""

from typing import NamedTuple

import numpy as np

from tests.half_kernels.rounding import rounded, through_float8
from tests.half_kernels.tiles import TILE, tiles

MOST_PARTS = 32


class State(NamedTuple):
    """Attention over some keys, not yet rounded.

    The log-sum-exp is held as top + log(total): added up in float32 at scores of 100,000,
    it would cost every weight 0.4%.
    """

    out: np.ndarray  # (B, H, T, V)
    top: np.ndarray  # (B, H, T, 1)
    total: np.ndarray  # (B, H, T, 1)

    @property
    def lse(self):
        return self.top + np.log(self.total)


def shift(top):
    """What to subtract from scores, so that an empty row never computes -inf - -inf."""
    return np.where(top == -np.inf, 0, top)


def divisor(total):
    return np.where(total == 0, 1, total)


def sweep(p, start, stop):
    """Attention over keys start..stop, without sinks."""
    bug = p.bug
    floor = -5e4 if bug == "maximum_starts_finite" else -np.inf
    out = np.zeros((p.B, p.H, p.T, p.V), p.wide)
    tops = np.full((p.B, p.H, p.T, 1), floor, p.wide)
    totals = np.zeros_like(tops)
    for rows in tiles(0, p.T):
        acc, top, total = out[:, :, rows], tops[:, :, rows], totals[:, :, rows]
        for cols in p.key_tiles(rows, start, stop):
            tile = p.tile(rows, cols)
            new_top = np.maximum(top, tile.scores.max(-1, keepdims=True))
            base = shift(new_top)
            decay, weights = np.exp(top - base), np.exp(tile.scores - base)
            top, total = new_top, total * decay + weights.sum(-1, keepdims=True)
            if bug == "padding_in_denominator" and cols.start and p.right >= p.S:
                total += (TILE - (cols.stop - cols.start)) * np.exp(-np.maximum(base, 0))
            if bug == "small_rescale_skipped":
                decay = np.where(decay > 0.9, 1, decay)
            if bug == "weights_through_float8":
                weights = through_float8(weights)
            if bug == "small_weights_flushed":
                weights = np.where(weights < 2.0**-14, 0, weights)
            acc = acc * decay + rounded(weights, p.dtype) @ tile.v
            if bug == "accumulator_in_half":
                acc = rounded(acc, p.dtype)
            if bug == "denominator_in_half":
                total = rounded(total, p.dtype)
        out[:, :, rows] = acc / (total if bug == "no_keys_divides_by_zero" else divisor(total))
        tops[:, :, rows], totals[:, :, rows] = top, total
    return State(out, tops, totals)


def add_sinks(p, state):
    """A sink is a part with one logit and a value of zero."""
    if p.sinks is None:
        return state
    top = np.maximum(state.top, p.sinks)
    keys = state.total * np.exp(state.top - shift(top))
    total = keys + np.exp(p.sinks - shift(top))
    return State(state.out * (keys / divisor(total)), top, total)


def merge(p, parts):
    bug = p.bug
    outs, tops, totals = (np.stack(x) for x in zip(*parts, strict=True))
    if bug == "part_lse_in_half":
        tops, totals = rounded(tops + np.log(totals), p.dtype), np.ones_like(totals)
    if bug == "part_lse_of_first_key_head":
        heads = np.arange(p.H) % (p.H // p.G)
        tops, totals = tops[:, :, heads], totals[:, :, heads]
    top = tops.max(0)
    if bug == "merge_without_maximum" and len(parts) > 1:
        top = np.zeros_like(top)
    gaps = tops - (top if bug == "empty_parts_merge_to_nan" else shift(top))
    weights = totals * (np.exp2(gaps) if bug == "merge_in_base_two" else np.exp(gaps))
    total = weights.sum(0)
    return State((outs * (weights / divisor(total))).sum(0), top, total)


def split_sweep(p):
    """Flash-decoding: each part of the keys is swept alone, and sinks enter at the end."""
    size = TILE * max(2, -(-p.S // (TILE * MOST_PARTS)))
    stop = p.S
    if p.bug == "long_remainder_dropped" and p.S > 4096:
        stop -= p.S % MOST_PARTS
    parts = [sweep(p, i, min(i + size, stop)) for i in range(0, max(stop, 1), size)]
    if p.bug == "sink_counted_twice" and len(parts) > 1 and not parts[0].total.any():
        parts[0] = add_sinks(p, parts[0])
    return add_sinks(p, merge(p, parts))
