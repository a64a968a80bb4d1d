"""Mistakes in a returned log-sum-exp."""

import math
from collections.abc import Callable

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.attention.meaning import evaluate
from refbn.oracle.attention.mistakes.parts import peak
from refbn.oracle.engine.kind import Case, Mistake


def lse_mistakes(unit: float) -> dict[str, Mistake]:
    """`unit` is the declared lse over the natural one."""

    def lse(c: Case) -> Array:
        return evaluate(c)["lse"]

    def of(wrong: Callable[[Case], Array]) -> Mistake:
        return lambda c: {"lse": unit * wrong(c)}

    def empty_is(value: float) -> Mistake:
        return of(lambda c: np.where(np.isneginf(right := lse(c)), value, right))

    other_base = "the lse is in base 2 (see lse_base=2)" if unit == 1 else "the lse is in base e"
    return {
        other_base: of(lambda c: lse(c) * (1 / math.log(2) if unit == 1 else 1 / unit)),
        "the lse has its heads and its queries swapped (see lse_layout='BLH')": of(
            lambda c: lse(c).mT if c["q"].shape[1] == c["q"].shape[2] else lse(c)
        ),
        "the lse lacks the row's maximum": of(lambda c: lse(c) - peak(c)),
        "the lse is only the row's maximum": of(lambda c: np.minimum(peak(c), lse(c))),
        "the lse leaves out the sinks": of(lambda c: lse(c.but(sinks=None))),
        "the lse is taken before the softcap": of(lambda c: lse(c.but(softcap=None))),
        "the lse of a row with no keys is 0, not -inf (see empty_lse='any')": empty_is(0),
        "the lse of a row with no keys is +inf or NaN (see empty_lse='any')": empty_is(np.nan),
    }
