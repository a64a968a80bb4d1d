"""Pieces of the computation, from which wrong versions are put together."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refbn import nn
from refbn.nn.attention import dot_scores
from refbn.nn.layer import Array
from refbn.oracle.attention.meaning import evaluate, per_head, restricted
from refbn.oracle.attention.reference import with_sinks
from refbn.oracle.engine.kind import Case, Mistake


def when(option: str, change: Callable[[Case], dict[str, Any]]) -> Mistake:
    """The mistake of computing a changed case, whenever `option` is in use."""
    return lambda c: None if c[option] is None else evaluate(c.but(**change(c)))["out"]


def scores(c: Case) -> Array:
    return dot_scores(c["q"], per_head(c, "k"), scale=c["scale"], softcap=c["softcap"])[0]


def weights(c: Case, s: Array) -> Array:
    """Of the keys, which share the softmax with the sink if there is one."""
    return nn.softmax(with_sinks(s, c["sinks"]))[0][..., : s.shape[-1]]


def from_scores(c: Case, s: Array) -> Array:
    return np.asarray(weights(c, s) @ per_head(c, "v"))


def in_rows(c: Case, rows: Array, value: Any) -> Array:
    return np.where(rows[..., None], value, evaluate(c)["out"])


def peak(c: Case) -> Array:
    """Each row's largest score, or 0 if it has none."""
    top = with_sinks(restricted(c, scores(c)), c["sinks"]).max(axis=-1)
    return np.where(np.isneginf(top), 0, top)


def only(c: Case, keep: Array) -> dict[str, Any]:
    return {"mask": keep if c["mask"] is None else keep & c["mask"]}
