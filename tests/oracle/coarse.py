"""Honest kernels that round wherever they may. A false alarm would come from one of these."""

import numpy as np

from tests.oracle.kernels import to_bfloat16

HABITS = ("everywhere", "lse", "base 2", "truncates", "keys scaled in the backward pass")


def storing(dtype, truncate=False):
    """x, as float32 numbers that the dtype holds."""

    def store(x):
        x = np.array(x, dtype=np.float32)
        if truncate:
            kept = {"bfloat16": 0xFFFF0000, "float16": 0xFFFFE000}.get(dtype, 0xFFFFFFFF)
            x = (x.view(np.uint32) & np.uint32(kept)).view(np.float32)
        return to_bfloat16(x) if dtype == "bfloat16" else x.astype(dtype).astype(np.float32)

    return store


def coarse(dtype, habit):
    keep = storing(dtype, truncate=habit == "truncates")
    often = keep if habit == "everywhere" else lambda x: x
    base = np.float32(np.log2(np.e) if habit == "base 2" else 1)

    def kernel(q, k, v, mask=None, bias=None, causal=False, scale=None, softcap=None):
        q, k, v = (x.astype(np.float32) for x in (q, k, v))
        scale = np.float32(q.shape[-1] ** -0.5 if scale is None else scale)
        seen = np.tri(q.shape[2], k.shape[2], dtype=bool) | (not causal)
        seen = seen if mask is None else seen & mask

        def scores(backward):
            if habit == "base 2":
                s = keep(q * keep(scale * base)) @ k.mT / base
            elif habit.startswith("keys"):
                s = q @ keep(k * scale).mT if backward else keep(q * scale) @ k.mT
            else:
                s = often(often(q @ k.mT) * often(scale))
            t = often(np.tanh(often(s / softcap))) if softcap else 0
            s = often(softcap * t) if softcap else s
            s = s if bias is None else often(s + bias.astype(np.float32))
            return np.where(seen, s, -np.inf), t

        s, _ = scores(backward=False)
        peak = np.nan_to_num(s.max(-1, keepdims=True), neginf=0)
        e = np.exp(often(s - peak))
        total = often(e.sum(-1, keepdims=True))
        total[total == 0] = 1
        p = keep(keep(e) / total)
        out = keep(p @ v if habit == "everywhere" else keep(e) @ v / total)
        lse = peak + np.log(total)
        lse = keep(lse * base) / base if habit in ("lse", "base 2") else lse

        def backward(d_out):
            dy, (s, t) = d_out.astype(np.float32), scores(backward=True)
            weights = p if habit == "everywhere" else np.exp(s - lse)
            g = often(dy @ v.mT)
            pairs = weights * g if habit == "everywhere" else dy * out
            ds = keep(weights * often(g - often(pairs.sum(-1, keepdims=True))))
            ds = often(often(ds * often(1 - often(t * t))) * often(scale))
            dq = np.zeros_like(q)
            for start in range(0, k.shape[2], tile := 64 if habit == "lse" else k.shape[2]):
                dq = keep(dq + ds[..., start : start + tile] @ k[:, :, start : start + tile])
            return dq, keep(ds.mT @ q), keep(keep(weights).mT @ dy)

        return out, backward

    return kernel
