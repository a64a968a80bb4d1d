"""What both passes share: the band of keys that a query sees, and one tile of scores."""

from typing import NamedTuple

import numpy as np

from tests.half_kernels.rounding import rounded, wide

TILE = 128


def tiles(start, stop):
    return [slice(i, min(i + TILE, stop)) for i in range(start, stop, TILE)]


class Tile(NamedTuple):
    scores: np.ndarray  # -inf where hidden
    k: np.ndarray  # one copy for each query head
    v: np.ndarray
    cap_slope: np.ndarray | float


class Problem:
    """One call's inputs, widened. Query i sits at key position i + offset."""

    def __init__(
        self, dtype, bug, q, k, v, *, mask=None, bias=None, causal=False, scale=None,
        window=None, softcap=None, sinks=None, offset=0,
    ):  # fmt: skip
        self.dtype, self.bug, self.wide = dtype, bug, wide(dtype)
        self.q, self.k, self.v = (np.array(x, self.wide, order="C") for x in (q, k, v))
        self.B, self.H, self.T, self.K = self.q.shape
        _, self.G, self.S, self.V = self.v.shape
        self.key_head = np.arange(self.H) // (self.H // self.G)
        self.finite = np.isfinite(self.k).all() and np.isfinite(self.v).all()

        shape = (self.B, self.H, self.T, self.S)
        self.mask = None if mask is None else np.broadcast_to(np.array(mask, bool), shape)
        self.bias = None if bias is None else np.broadcast_to(np.array(bias, self.wide), shape)
        self.bias_shape = np.shape(bias)
        self.sinks = None if sinks is None else np.array(sinks, self.wide)[:, None, None]

        if scale is None or (bug == "zero_scale_means_default" and scale == 0):
            scale = self.K**-0.5
        self.scale = float(scale)
        self.softcap = float(softcap) if softcap else None
        if bug == "sink_is_capped" and self.softcap and sinks is not None:
            self.sinks = self.softcap * np.tanh(self.sinks / self.softcap)

        self.offset = int(offset)
        no_limit = self.T + self.S + abs(self.offset)
        sides = (-1, -1) if window is None else window
        self.left, self.right = (no_limit if n < 0 else min(int(n), no_limit) for n in sides)
        if causal:
            self.right = 0
        if bug == "causal_window_one_too_wide" and causal:
            self.left += 1

    def key_tiles(self, rows, start, stop):
        """The tiles of keys start..stop that the band of these rows touches."""
        first = max(start, rows.start + self.offset - self.left)
        last = min(stop, rows.stop + self.offset + self.right)
        if first >= last:
            return []
        return tiles(first - (first - start) % TILE, min(stop, last + (start - last) % TILE))

    def _visible(self, rows, cols):
        position = np.arange(rows.start, rows.stop)[:, None] + self.offset
        ahead = np.arange(cols.start, cols.stop) - position
        visible = (ahead >= -self.left) & (ahead <= self.right)
        skip_mask = self.bug == "mask_skipped_below_diagonal" and self.right == 0
        if self.mask is not None and not (skip_mask and cols.stop <= rows.start):
            visible = visible & self.mask[..., rows, cols]
        if self.bias is not None:
            visible = visible & (self.bias[..., rows, cols] != -np.inf)
        return visible

    def tile(self, rows, cols):
        bug, visible = self.bug, self._visible(rows, cols)
        q, k, v = self.q[:, :, rows], self.k[:, :, cols], self.v[:, :, cols]
        if self.G != self.H:
            k, v = k[:, self.key_head], v[:, self.key_head]
        if not self.finite:
            # A weight of zero does not cancel a NaN, so unseen keys are loaded as zeros.
            seen = visible.any(-2)[..., None]
            k = np.where(seen, k, 0)
            v = v if bug == "unused_slots_reach_the_product" else np.where(seen, v, 0)

        width = self.K - self.K % 64 if bug == "wide_head_tail_lost" and self.K > 128 else self.K
        s = q[..., :width] @ k[..., :width].swapaxes(-1, -2)
        if bug == "scores_in_half":
            s = rounded(s, self.dtype)
        s *= self.scale

        bias = None if self.bias is None else self.bias[..., rows, cols]
        if bug == "bias_before_softcap" and bias is not None:
            s, bias = s + bias, None
        slope = 1.0
        if self.softcap:
            t = np.tanh(s / self.softcap)
            s, slope = self.softcap * t, 1 - t * t
        if bias is not None:
            s += bias
        s = np.where(visible, s, -1e4 if bug == "finite_mask_value" else -np.inf)
        return Tile(s, k, v, slope)
