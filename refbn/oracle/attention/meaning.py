"""What a case means. Whatever the kernel's interface, that is a batch shaped (B, H, length, width).

Beside the reference's options, an exact case may have these:
empty_rows    "mean": a row with no keys gives the mean of v, as in JAX
lengths       (queries, keys) of each sequence, if they differ; the rest of the batch is padding
"""

import numpy as np

from refbn.nn.layer import Array, Mask
from refbn.nn.masks import band, restrict
from refbn.oracle.attention.reference import attention_with_lse, per_query_head
from refbn.oracle.engine.kind import Case


def sizes(case: Case) -> tuple[int, int, int, int]:
    """(B, H, T, S)"""
    batch, heads, n_queries, _ = case["q"].shape
    return batch, heads, n_queries, case["k"].shape[2]


def gradient_names(case: Case) -> tuple[str, ...]:
    return "dq", "dk", "dv", *(f"d{x}" for x in ("bias", "sinks") if case[x] is not None)


def evaluate(case: Case, gradients: bool = False) -> dict[str, Array]:
    """The reference's results for an exact case."""
    options = {name: case[name] for name in ("bias", "scale", "softcap", "sinks")}
    (out, lse), backward = attention_with_lse(**case.inputs, mask=unmasked(case), **options)
    results = {"out": out, "lse": lse}
    if gradients:
        results.update(zip(gradient_names(case), backward(case.d_out, case.d_lse), strict=True))
    if case["empty_rows"] == "mean":  # constant weights, so only v gets a gradient from such a row
        n_keys = case["k"].shape[2]
        uniform = np.isneginf(lse)[..., None] * np.full(n_keys, 1 / n_keys)
        v, back_v = per_query_head(case["v"], case["q"])
        results["out"] = out + uniform @ v
        if gradients:
            results["dv"] = results["dv"] + back_v(uniform.mT @ np.asarray(case.d_out))
    return results


def in_reach(case: Case, queries: slice | Array = slice(None), shift: int = 0) -> Mask:
    """What causal, the window and the lengths allow, `shift` keys on.  -> (B or 1, 1, T, S)"""
    _, _, n_queries, n_keys = sizes(case)
    i, j = np.arange(n_queries)[queries, None], np.arange(n_keys)
    masks = []
    for t, s in case["lengths"] or [(n_queries, n_keys)]:
        low, high = band(t, s, case["causal"], case["window"], case["align"] or "top-left")
        masks.append((i + shift + low <= j) & (j <= i + shift + high) & (i < t) & (j < s))
    return np.array(masks)[:, None]


def unmasked(case: Case) -> Mask | None:
    """The mask and all that acts as one, together. None if there is nothing of the kind."""
    mask: Mask | None = case["mask"]
    if not (case["causal"] or case["window"] or case["lengths"]):
        return mask
    return in_reach(case) if mask is None else in_reach(case) & mask


def restricted(case: Case, scores: Array) -> Array:
    """Scores with the case's bias added, and -inf where it hides a key."""
    return restrict(scores, mask=unmasked(case), bias=case["bias"])[0]


def allowed(case: Case) -> Mask:
    """Where neither a mask nor a bias of -inf hides a key.  -> (B, H, T, S)"""
    mask, bias = unmasked(case), case["bias"]
    seen = (True if mask is None else mask) & (True if bias is None else bias > -np.inf)
    return np.broadcast_to(seen, sizes(case))


def real_rows(case: Case) -> Mask:
    """False for the queries that only pad a ragged batch.  -> (B or 1, 1, T)"""
    n_queries = sizes(case)[2]
    lengths = [t for t, _ in case["lengths"] or [(n_queries, 0)]]
    return np.arange(n_queries) < np.array(lengths)[:, None, None]


def empty_rows(case: Case) -> Mask:
    """The queries that may see no key.  -> (B, H, T)"""
    return np.asarray(~allowed(case).any(axis=-1) & real_rows(case))


def per_head(case: Case, name: str) -> Array:
    """k or v, with a copy for each query head.  (B, G, S, width) -> (B, H, S, width)"""
    return per_query_head(case[name], case["q"])[0]
