"""The five interfaces. Each maker takes (dtype, bug) and returns a kernel."""

from itertools import pairwise

import numpy as np

from tests.half_kernels.backward import gradients
from tests.half_kernels.forward import add_sinks, split_sweep, sweep
from tests.half_kernels.rounding import rounded, store, through_float8, wide
from tests.half_kernels.tiles import Problem

# A GPU makes infinities and NaNs without a word; NumPy would warn.
silent = np.errstate(all="ignore")


def _published_lse(p, keys_only, state):
    lse = (keys_only if p.bug == "lse_lacks_sink" else state).lse[..., 0]
    if p.bug == "lse_in_base_two":
        lse = lse / p.wide(np.log(2))
    if p.bug == "lse_in_half":
        lse = rounded(lse, p.dtype)
    if p.bug == "empty_lse_positive":
        lse[lse == -np.inf] = np.inf
    if p.bug == "empty_lse_finite":
        lse[lse == -np.inf] = -5e4
    if p.bug == "decode_lse_heads_transposed" and p.T == 1 and p.S > 256:
        lse = lse.reshape(p.B, p.G, -1).swapaxes(1, 2).reshape(lse.shape)
    return lse


def make_lse(dtype, bug):
    kept = {}  # between calls, by the bugs of state alone

    @silent
    def attention(
        q, k, v, mask=None, bias=None, causal=False, scale=None, window=None, softcap=None,
        sinks=None,
    ):  # fmt: skip
        shapes = (q.shape, k.shape, v.shape)
        if bug == "scale_cached_by_shape":
            scale = kept.setdefault(shapes, scale)
        p = Problem(
            dtype, bug, q, k, v, mask=mask, bias=bias, causal=causal, scale=scale,
            window=window, softcap=softcap, sinks=sinks,
        )  # fmt: skip
        keys_only = sweep(p, 0, p.S)
        state = add_sinks(p, keys_only)
        out = store(state.out * (1.03 if bug == "out_3_percent_large" else 1), dtype)
        if bug == "output_buffer_reused":
            kept.setdefault(shapes, out)[...] = out
            out = kept[shapes]
        if bug == "statistics_shared_between_calls":
            kept[shapes] = state

        @silent
        def backward(d_out, d_lse=None):
            saved = state
            if bug == "statistics_shared_between_calls":
                saved = kept[shapes]._replace(out=state.out)
            results = gradients(p, saved, d_out, d_lse)
            if bug == "dk_workspace_not_cleared":
                results[1] = kept[shapes] = results[1] + kept.get(shapes, 0)
            return tuple(store(x, dtype) for x in results)

        return (out, _published_lse(p, keys_only, state)), backward

    return attention


def make_flash(dtype, bug):
    with_lse = make_lse(dtype, bug)

    def attention(
        q, k, v, mask=None, bias=None, causal=False, scale=None, window=None, softcap=None,
        sinks=None,
    ):  # fmt: skip
        (out, _), backward = with_lse(q, k, v, mask, bias, causal, scale, window, softcap, sinks)
        return out, lambda d_out: backward(d_out)

    return attention


def make_split(dtype, bug):
    @silent
    def attention(q, k, v, mask=None, causal=False, scale=None, window=None):
        p = Problem(dtype, bug, q, k, v, mask=mask, causal=causal, scale=scale, window=window)
        return store(split_sweep(p).out, dtype)

    return attention


def _heads_first(x):
    """(tokens, heads, width) as a batch of one."""
    return x.swapaxes(0, 1)[None]


def _tokens_first(x):
    return x[0].swapaxes(0, 1)


def make_packed(dtype, bug):
    kept = {}

    @silent
    def attention(q, k, v, cu_seqlens_q, cu_seqlens_k, causal=False, scale=None, window=None):
        bounds = [[int(n) for n in cu] for cu in (cu_seqlens_q, cu_seqlens_k)]
        if bug == "boundaries_cached_by_shape":
            bounds = kept.setdefault((q.shape, k.shape, len(cu_seqlens_q)), bounds)
        spans = ([slice(*pair) for pair in pairwise(cu)] for cu in bounds)
        out = np.zeros((*q.shape[:2], v.shape[2]), wide(dtype))
        sequences = []
        for rows, cols in zip(*spans, strict=True):
            queries, keys = rows.stop - rows.start, cols.stop - cols.start
            if bug == "next_sequence_leaks_one_key" and keys > 128:
                cols = slice(cols.start, cols.stop + 1)
            p = Problem(
                dtype, bug, *map(_heads_first, (q[rows], k[cols], v[cols])), causal=causal,
                scale=scale, window=window,
                offset=keys - queries if bug == "packed_window_bottom_right" and window else 0,
            )  # fmt: skip
            state = sweep(p, 0, p.S)
            out[rows] = _tokens_first(state.out)
            sequences.append((rows, cols, p, state))

        @silent
        def backward(d_out):
            dq, dk, dv = (np.zeros(x.shape, wide(dtype)) for x in (q, k, v))
            for rows, cols, p, state in sequences:
                parts = map(_tokens_first, gradients(p, state, _heads_first(d_out[rows])))
                if bug == "dq_written_at_first_sequence":
                    rows = slice(0, p.T)
                for whole, span, part in zip((dq, dk, dv), (rows, cols, cols), parts, strict=True):
                    whole[span] += part
                if bug == "no_queries_leaves_dk_dv_unwritten" and p.T == 0:
                    dk[cols], dv[cols] = k[cols], v[cols]  # stands for recycled memory
            return tuple(store(x, dtype) for x in (dq, dk, dv))

        return store(out, dtype), backward

    return attention


def _gather(bug, pages, table, count):
    """The first count slots of a sequence. No other entry of its table is read."""
    size = pages.shape[1]
    index, slot = np.divmod(np.arange(count), size)
    if bug == "large_page_slots_wrap":
        slot %= 128
    page = table[index].astype(np.int64)
    if bug == "slot_address_in_16_bits":
        page, slot = np.divmod((page * size + slot) % 2**16, size)
    x = _heads_first(pages[page, slot])
    return through_float8(x) if bug == "long_cache_through_float8" and count > 2048 else x


def make_paged(dtype, bug):
    @silent
    def attention(
        q, k_pages, v_pages, page_table, lengths, causal=False, scale=None, window=None,
        softcap=None, sinks=None,
    ):  # fmt: skip
        queries, size = q.shape[2], k_pages.shape[1]
        if bug == "decode_ignores_window" and queries == 1:
            window = None
        out = np.zeros((*q.shape[:3], v_pages.shape[3]), wide(dtype))
        for b, length in enumerate(map(int, lengths)):
            # Whole pages are loaded, so the end of the last one has to be hidden.
            count = -(-length // size) * size
            k, v = (_gather(bug, x, page_table[b], count) for x in (k_pages, v_pages))
            mask = np.arange(count) < length
            if bug == "window_edge_page_dropped" and window and window[0] >= size:
                mask[: max(0, count - (window[0] + queries) // size * size)] = False
            end = max(lengths) if bug == "aligned_to_longest_sequence" else length
            cap = None if bug == "long_decode_ignores_softcap" and length > 512 else softcap
            p = Problem(
                dtype, bug, q[b : b + 1], k, v, mask=mask, causal=causal, scale=scale,
                window=window, softcap=cap, sinks=sinks, offset=end - queries,
            )  # fmt: skip
            out[b] = split_sweep(p).out[0]
        return store(out, dtype)

    return attention


MAKERS = {
    "flash": make_flash,
    "lse": make_lse,
    "split": make_split,
    "packed": make_packed,
    "paged": make_paged,
}
