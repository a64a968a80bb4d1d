"""The exact value of each array that a kernel computes on its way, for the two models of error."""

from dataclasses import dataclass

import numpy as np

from refbn import nn
from refbn.nn.attention import score_scale
from refbn.nn.layer import Array, Mask
from refbn.oracle.attention.meaning import per_head, restricted
from refbn.oracle.attention.reference import with_sinks
from refbn.oracle.engine.kind import Case

TILE = 32  # the smallest block over which a kernel may add up gradients at precision u


@dataclass(frozen=True)
class Steps:
    """Each query head has its own k and v. A sink is a last key, with a k and a v of zero."""

    q: Array
    k: Array
    v: Array
    scale: float
    softcap: float | None
    product: Array  # scale q k'
    tanh: Array | None  # of product / softcap
    s: Array  # the scores, with the bias; -inf where hidden
    seen: Mask
    p: Array
    out: Array


@dataclass(frozen=True)
class BackwardSteps:
    """ds = p (g - delta + d_lse), with g = d_out v' and delta = sum(p g) = d_out . out"""

    d_out: Array
    d_lse: Array | float
    g: Array
    delta: Array
    ds: Array


def forward_steps(case: Case) -> Steps:
    q, k, v = case["q"], per_head(case, "k"), per_head(case, "v")
    scale, softcap = score_scale(q, case["scale"]), case["softcap"]
    if case["sinks"] is not None:
        k, v = (np.pad(x, [(0, 0), (0, 0), (0, 1), (0, 0)]) for x in (k, v))
    product = scale * q @ k.mT
    tanh = None if softcap is None else np.tanh(product / softcap)
    of_keys = (product if tanh is None else softcap * tanh)[..., : case["k"].shape[2]]
    s = with_sinks(restricted(case, of_keys), case["sinks"])
    if case["empty_rows"] == "mean":
        s = np.where(np.isneginf(s).all(axis=-1, keepdims=True), 0, s)
    p, _ = nn.softmax(s)
    return Steps(q, k, v, scale, softcap, product, tanh, s, s > -np.inf, p, p @ v)


def backward_steps(case: Case, x: Steps) -> BackwardSteps:
    d_out = np.asarray(case.d_out)
    d_lse = 0.0 if case.d_lse is None else case.d_lse[..., None]
    g, delta = d_out @ x.v.mT, np.vecdot(d_out, x.out)[..., None]
    return BackwardSteps(d_out, d_lse, g, delta, x.p * (g - (delta - d_lse)))
