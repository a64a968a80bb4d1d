"""The backward pass, which recomputes each tile of weights from the saved row statistics."""

import copy
import math

import numpy as np

from tests.half_kernels.forward import divisor, shift
from tests.half_kernels.rounding import rounded, through_float8
from tests.half_kernels.tiles import TILE, tiles


def _load_upstream(p, d_out):
    if p.bug == "upstream_strides_ignored":
        d_out = np.ravel(d_out, order="K").reshape(np.shape(d_out))
    d_out = np.array(d_out, p.wide, order="C")
    return rounded(d_out, "float16") if p.bug == "upstream_through_float16" else d_out


def _load_statistics(p, state):
    top, total = state.top, state.total
    if p.bug == "saved_lse_in_half":
        top, total = rounded(state.lse, p.dtype), np.ones_like(total)
    if p.bug == "backward_denominator_lacks_sink" and p.sinks is not None and p.K != p.V:
        total = total - np.exp(p.sinks - top)
    if p.bug == "empty_row_gradient_nan":
        return top, total
    return shift(top), divisor(total)


def _add_dbias(p, dbias, ds, rows, cols):
    if p.bug == "dbias_from_one_batch" and dbias.shape[0] == 1:
        ds = ds[-1:]
    shared = tuple(axis for axis in range(4) if dbias.shape[axis] == 1)
    rows, cols = (slice(None) if axis in shared else s for axis, s in ((2, rows), (3, cols)))
    dbias[..., rows, cols] += ds.sum(shared, keepdims=True)


def _sum_groups(p, x):
    """Add up the query heads that share a key head."""
    if p.bug == "groups_interleaved_in_backward":
        return x.reshape(p.B, p.H // p.G, p.G, *x.shape[2:]).sum(1)
    return x.reshape(p.B, p.G, p.H // p.G, *x.shape[2:]).sum(2)


def _round_ds(p, ds):
    if p.bug == "ds_through_float8":
        ds = through_float8(ds)
    if p.bug == "ds_through_float16":
        ds = rounded(ds, "float16")
    if p.bug == "ds_clamped":
        ds = np.clip(ds, -256, 256)
    return rounded(ds, p.dtype)


def _dsinks(p, weight, delta, products):
    if p.bug == "dsinks_terms_in_half":
        terms = rounded(rounded(weight, p.dtype) * rounded(products, p.dtype), p.dtype)
        return -terms.sum((0, 2, 3))
    if p.bug == "dsinks_lacks_d_lse":
        delta = products.sum(-1, keepdims=True)
    terms = weight * delta
    if p.bug == "dsinks_from_whole_tiles" and p.T > TILE:
        terms = terms[:, :, : p.T - p.T % TILE]
    return -terms.sum((0, 2, 3))


def gradients(p, state, d_out, d_lse=None):
    """[dq, dk, dv], then dbias and dsinks where they exist, not yet rounded."""
    bug = p.bug
    if bug == "backward_window_one_short" and p.left >= TILE:
        p = copy.copy(p)
        p.left -= 1
    d_out = _load_upstream(p, d_out)
    top, total = _load_statistics(p, state)
    # Only the rounded output outlives the forward pass.
    products = d_out * rounded(state.out, p.dtype)
    if bug == "delta_through_float8":
        products = d_out * through_float8(state.out)
    delta = products.sum(-1, keepdims=True)
    if d_lse is not None and bug != "d_lse_ignored":
        unit = math.log2(math.e) if bug == "d_lse_in_base_two" else 1
        delta -= unit * np.asarray(d_lse, p.wide)[..., None]

    dq, dk, dv = (np.zeros_like(x) for x in (p.q, p.k, p.v))
    dbias = np.zeros((1,) * (4 - len(p.bias_shape)) + p.bias_shape, p.wide)
    for rows in tiles(0, p.T):
        do = d_out[:, :, rows]
        for cols in p.key_tiles(rows, 0, p.S):
            tile = p.tile(rows, cols)
            weights = np.exp(tile.scores - top[:, :, rows]) / total[:, :, rows]
            dp = do @ tile.v.swapaxes(-1, -2)
            ds = weights * (dp - delta[:, :, rows])
            if p.bias is not None:
                slope = tile.cap_slope if bug == "dbias_through_softcap" else 1
                _add_dbias(p, dbias, ds * slope, rows, cols)
            slope = 1 if bug == "softcap_slope_missing" else tile.cap_slope
            ds = ds_q = _round_ds(p, ds * slope)
            if bug == "dq_reads_key_width_of_values":
                dp = do[..., : p.K] @ tile.v[..., : p.K].swapaxes(-1, -2)
                ds_q = _round_ds(p, weights * (dp - delta[:, :, rows]) * slope)

            dq[:, :, rows] += ds_q @ tile.k
            dv[:, :, cols] += _sum_groups(p, rounded(weights, p.dtype).swapaxes(-1, -2) @ do)
            if not (bug == "dk_lacks_lone_last_query" and 0 < rows.start == p.T - 1):
                dk[:, :, cols] += _sum_groups(p, ds.swapaxes(-1, -2) @ p.q[:, :, rows])
            if bug == "dq_summed_in_half":
                dq[:, :, rows] = rounded(dq[:, :, rows], p.dtype)
            if bug == "dk_dv_summed_in_half":
                for x in (dk, dv):
                    x[:, :, cols] = rounded(x[:, :, cols], p.dtype)

    dq *= p.scale * (1.03 if bug == "dq_3_percent_large" else 1)
    dk *= p.scale * (0.9 if bug == "dk_10_percent_small" else 1)
    if bug == "dv_padding_spills_into_next_head" and p.S > 64:
        dv[:, 1:, : -p.S % 64] = 0
    if bug == "wide_head_dq_wrong_in_later_batches" and p.K >= 256:
        dq[1:, ..., 128:] = dq[:1, ..., 128:]

    results = [dq, dk, dv]
    if p.bias is not None:
        results.append(dbias.reshape(p.bias_shape))
    if p.sinks is not None:
        results.append(_dsinks(p, np.exp(p.sinks - top) / total, delta, products))
    return results
