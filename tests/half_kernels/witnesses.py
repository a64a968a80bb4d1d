"""Seeded inputs. Each maker returns a function of the dtype giving (args, options, upstream)."""

import numpy as np

from tests.half_kernels.rounding import store, wide


def _sampler(dtype):
    rng = np.random.default_rng(0)
    return rng, lambda *shape, std=1, mean=0: store(rng.normal(mean, std, shape), dtype)


def dense(
    T=257, S=257, *, B=1, H=2, G=2, K=64, V=64, sharp=1, level=0, first_key=0, v_mean=0,
    mask=None, bias=None, sinks=None, grad=None, d_lse=False, strided=False, **options,
):  # fmt: skip
    """Inputs for "flash", "lse" and "split".

    sharp is the spread of the scores, level their mean and first_key the first key's lead.
    mask is "random" or "empty rows", bias a shape and sinks a mean. grad is the size of d_out,
    or None for no backward pass; strided lays d_out out tokens first.
    """

    def witness(dtype):
        rng, normal = _sampler(dtype)
        q, k = normal(B, H, T, K, std=sharp), normal(B, G, S, K)
        v = normal(B, G, S, V, mean=v_mean)
        if level or first_key:
            q[..., 0] = 16
            k[..., 0] = store((level + first_key * (np.arange(S) == 0)) * K**0.5 / 16, dtype)
        chosen = dict(options)
        if mask:
            chosen["mask"] = rng.random((B, 1, T, S)) < 0.8
            if mask == "empty rows":
                chosen["mask"][-1, :, -3:] = False
        if bias:
            chosen["bias"] = normal(*bias)
        if sinks is not None:
            chosen["sinks"] = normal(H, mean=sinks)
        if grad is None:
            return (q, k, v), chosen, None
        d_out = normal(B, T, H, V, std=grad).swapaxes(1, 2)
        upstream = (d_out if strided else d_out.copy(),)
        if d_lse:
            upstream += (normal(B, H, T).astype(wide(dtype)),)
        return (q, k, v), chosen, upstream

    return witness


def packed(queries=(130, 7, 200), keys=(130, 7, 200), **options):
    def witness(dtype):
        _, normal = _sampler(dtype)
        q, d_out = (normal(sum(queries), 4, 64) for _ in range(2))
        k, v = (normal(sum(keys), 2, 64) for _ in range(2))
        bounds = (np.cumsum((0, *lengths), dtype=np.int32) for lengths in (queries, keys))
        return (q, k, v, *bounds), dict(options), (d_out,)

    return witness


def paged(lengths=(700, 37, 0), *, T=1, size=16, pages=256, sharp=1, sinks=None, **options):
    def witness(dtype):
        rng, normal = _sampler(dtype)
        k, v = (store(np.full((pages, size, 2, 32), np.nan, np.float32), dtype) for _ in range(2))
        most = -(-max(lengths) // size)
        table = rng.permutation(pages)[: len(lengths) * most].reshape(-1, most).astype(np.int32)
        for row, length in zip(table, lengths, strict=True):
            index, slot = np.divmod(np.arange(length), size)
            for cache in (k, v):
                cache[row[index], slot] = normal(length, 2, 32)
        q = normal(len(lengths), 4, T, 32, std=sharp)
        chosen = dict(options)
        if sinks is not None:
            chosen["sinks"] = normal(4, mean=sinks)
        return (q, k, v, table, np.array(lengths, np.int32)), chosen, None

    return witness
