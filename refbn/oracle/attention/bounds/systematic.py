"""The rounding errors that are not independent, and for which the typical error must allow."""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from refbn.nn.attention import score_scale
from refbn.nn.layer import Array
from refbn.oracle.attention.bounds.steps import BackwardSteps, Steps
from refbn.oracle.attention.bounds.variances import Repeats
from refbn.oracle.attention.meaning import sizes
from refbn.oracle.engine.kind import Case
from refbn.oracle.engine.precision import Precision


def scale_error(scale: float, precision: Precision) -> float:
    """The relative error of a scale that is itself stored, in the worst of its usual forms."""
    if not (scale := abs(scale)):
        return 0.0
    forms = [(scale, 1), (1 / scale, 1), (scale * math.log2(math.e), 1), (math.sqrt(scale), 2)]
    errors = [times * abs(float(precision.round(x)) / x - 1) for x, times in forms]
    return min(max(errors), 2 * precision.u)


def delta_drift(x: Steps, b: BackwardSteps, precision: Precision) -> dict[str, Array]:
    """What the sums over queries change by, if delta is too small in every row.

    Like rows round it alike, as under the upstream gradient of out.sum().
    """
    ds = 2 * precision.u * b.delta * x.p
    raw = ds if x.tanh is None else ds * (1 - x.tanh**2)
    return {"dk": x.scale * raw.mT @ x.q, "dbias": ds}


class Shared(NamedTuple):
    """The relative error that all the rows of a result may have in common."""

    forward: float
    backward: float


def shared_errors(
    case: Case, lse: Array, precision: Precision, unrounded: Collection[str]
) -> Shared:
    _, _, n_queries, n_keys = sizes(case)
    # Two stores may both truncate, and a long sum of like terms leans one way.
    forward = 2 * precision.u + (max(n_queries, n_keys) / 2 + 8) * precision.w
    # The two passes may round the part that all scores have in common differently.
    q = case["q"].mean(axis=2).reshape(*case["k"].shape[:2], -1, case["q"].shape[3])
    common = score_scale(q, case["scale"]) * np.vecdot(q, case["k"].mean(axis=2, keepdims=True))
    rounds_scores = not {"q", "scores"} <= set(unrounded)
    backward = forward + 2 * precision.u * float(abs(common).max()) * rounds_scores
    if "lse" not in unrounded and np.isfinite(lse).any():
        # Rows whose lse differs by less than a step of the format all round it the same way.
        finite = np.ma.masked_invalid(lse)
        step = 2 * precision.u * abs(finite).mean(axis=-1) + precision.w
        alike = np.exp(-2 * (np.pi * finite.std(axis=-1) / step) ** 2)
        backward += float((alike * step / 2).max())
    return Shared(forward, backward)


def repeats_of(case: Case) -> Repeats:
    """If all keys are equal, or a query is zero, the scores' error is only a factor on the row.

    Equal keys then have equal errors only where their values are equal too.
    """
    q, k = case["q"], case["k"]
    keys = _copies(k)
    if (all_equal := keys == k.shape[2]).any():
        keys = np.where(all_equal, _copies(case["v"]), keys)
    keys = keys.repeat(q.shape[1] // k.shape[1], axis=1)
    keys = np.pad(keys, [(0, 0), (0, 0), (0, int(case["sinks"] is not None))], constant_values=1)
    queries = _copies(q.reshape(*k.shape[:2], -1, q.shape[3])).reshape(q.shape[:3])
    return Repeats(np.where(q.any(axis=-1), queries, 1)[..., None], keys[:, :, None])


def _copies(rows: Array) -> Array:
    """How many rows of its head equal each row.  (B, H, L, D) -> (B, H, L)"""
    keys = (rows * np.sin(np.arange(1, rows.shape[3] + 1))).sum(axis=-1)  # equal only by design
    copies = np.empty(keys.shape)
    for head in np.ndindex(keys.shape[:2]):
        _, which, counts = np.unique(keys[head], return_inverse=True, return_counts=True)
        copies[head] = counts[which]
    return copies
