"""assert_attention: the same two tests and the same diagnosis, on arrays that the user brings."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refbn.errors import InputError, listing
from refbn.oracle.attention.arguments import (
    as_numbers,
    named_gradients,
    read_case,
    settings_of,
    split_keywords,
    without_hidden_nan,
)
from refbn.oracle.attention.bounds.pieces import pieces
from refbn.oracle.attention.check import results_kind
from refbn.oracle.attention.interfaces import BATCH
from refbn.oracle.attention.meaning import empty_rows, sizes
from refbn.oracle.engine.judging import Verdict, judge_results
from refbn.oracle.engine.kind import Kind
from refbn.oracle.engine.outcome import CheckFailed, Report
from refbn.oracle.engine.precision import precision_of
from refbn.oracle.engine.runner import failure
from refbn.oracle.engine.tally import Tally
from refbn.oracle.user_code.adapters import dtype_name
from refbn.oracle.user_code.calling import dtype_notes

MOST_SCORES_TO_DIAGNOSE = 2**24  # the models of mistakes hold all their scores at once
TOO_LAX = (
    "Rounding in this dtype can move these results by a quarter of their size, as it does when "
    "scores are in the tens, whole rows have a huge bias, or the inputs have a large mean. Use "
    "standard normal inputs or a wider dtype, say what the kernel leaves unrounded=, or pass "
    "allow_inconclusive=True."
)


def assert_attention(
    out: Any,
    q: Any,
    k: Any,
    v: Any,
    *,
    lse: Any = None,
    d_out: Any = None,
    d_lse: Any = None,
    gradients: Sequence[Any] | None = None,
    dtype: Any = None,
    accumulator: Any = None,
    allow_inconclusive: bool = False,
    **options: Any,
) -> Report:
    """Raise AssertionError unless `out` is attention(q, k, v, **options), but for rounding.

    It takes arrays or tensors of any library, on any device, and judges them in the dtype of q.
    `gradients` are (dq, dk, dv) for the upstream `d_out`, then dbias and dsinks; any may be None.
    `options` are those of `attention`, and the settings of check_attention that name a convention.
    """
    options, given = split_keywords(options)
    if (gradients is None) != (d_out is None) or (d_lse is not None and d_out is None):
        raise InputError("gradients= and d_out= go together, and d_lse= needs both")
    if dtype is None and len(dtypes := {dtype_name(x) for x in (q, k, v)}) > 1:
        raise InputError(f"q, k and v are {listing(sorted(dtypes))}; say which counts with dtype=")
    precision = precision_of(dtype or dtype_name(q), accumulator)
    settings = settings_of(given, np.shape(q), lse)
    if d_lse is not None and not settings.lse_gradient:
        raise InputError("d_lse= is given, but lse_gradient=False says that there is none")
    arrays = {"q": q, "k": k, "v": v, "d_out": d_out, "d_lse": d_lse}
    meant = read_case(arrays, options, settings, precision)
    case, leaks = without_hidden_nan(meant), not all(np.isfinite(meant[x]).all() for x in "kv")
    parts = (piece.cut(case) for piece in pieces(case))
    if settings.empty_rows == "unsupported" and any(empty_rows(part).any() for part in parts):
        raise InputError("a row has no keys, which empty_rows='unsupported' leaves undefined")

    found = {"out": out, "lse": lse} | named_gradients(gradients, case)
    results = {
        name: as_numbers(name, x) for name, x in found.items() if x is not None or name == "out"
    }
    kind = results_kind(BATCH, precision, settings)
    verdict = judge_results(kind, case, results)
    verdict = replace(
        verdict, notes=dtype_notes(dtype_name(q), {dtype_name(out)} - {precision.name})
    )
    if verdict.failed:
        raise _explained(kind, verdict, leaks)
    tally = Tally(kind)
    tally.add(verdict)
    tally.require(() if allow_inconclusive else results, case, TOO_LAX)
    partly = {
        name: grade.lax_share for name, grade in verdict.grades.items() if tally.checked(name)
    }
    return tally.report(
        *(f"{x:.2%} of the rows of {name} were not checked." for name, x in partly.items() if x)
    )


def _explained(kind: Kind, verdict: Verdict, leaks: bool) -> CheckFailed:
    broke = not np.isfinite(verdict.results[verdict.wrong or "out"]).all()
    too_large = math.prod(sizes(verdict.case)) > MOST_SCORES_TO_DIAGNOSE
    tried = (
        replace(kind, mistakes={}, backward_mistakes={}) if too_large or (leaks and broke) else kind
    )
    found = failure(tried, verdict, [], code="")
    if leaks and broke:
        found.advice = (
            "k or v holds NaN or infinity where no query may look, which may have leaked."
        )
    elif too_large:
        found.advice += " At this size only a constant factor is tried; pass one head for the rest."
    elif found.mistake is None and kind.precision.name == "float32" and _is_bfloat16(verdict):
        found.advice += ' The output looks like bfloat16; if so, pass dtype="bfloat16".'
    return found


def _is_bfloat16(verdict: Verdict) -> bool:
    out = verdict.results["out"]
    return bool(out.any() and (precision_of("bfloat16").round(out) == out).all())
