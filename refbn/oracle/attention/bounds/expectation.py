"""The right results of a case, each with its bound and its typical error.

Values, bounds, variances and drifts all add up over the pieces of a case. A drift is what one
error that all rows share would change a result by.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from refbn.nn.arrays import unbroadcast
from refbn.nn.attention import score_scale
from refbn.nn.layer import Array
from refbn.oracle.attention.bounds.pieces import pieces
from refbn.oracle.attention.bounds.steps import backward_steps, forward_steps
from refbn.oracle.attention.bounds.systematic import (
    delta_drift,
    repeats_of,
    scale_error,
    shared_errors,
)
from refbn.oracle.attention.bounds.variances import (
    Repeats,
    Rounding,
    backward_variances,
    forward_variances,
    rounding_of,
)
from refbn.oracle.attention.bounds.worst_case import HUGE, backward_bounds, forward_bounds
from refbn.oracle.attention.conventions import Settings
from refbn.oracle.attention.meaning import evaluate, gradient_names, sizes
from refbn.oracle.attention.reference import per_query_head
from refbn.oracle.engine.kind import Case, Expected, Rows
from refbn.oracle.engine.precision import SAFETY, Precision


def expect(
    case: Case, gradients: bool, precision: Precision, settings: Settings
) -> dict[str, Expected]:
    unit = settings.lse_unit
    if case.d_lse is not None:
        case = replace(case, d_lse=unit * case.d_lse)
    # In float64 the bound is tight enough, and the reference's own errors are as large.
    r = rounding_of(precision, settings.unrounded) if precision.u > 2.0**-53 else None
    sums = _sums(case)
    totals = _totals(case, gradients, precision, r, sums)
    shared = shared_errors(case, totals["value"]["lse"], precision, settings.unrounded)

    expected = {}
    for name, value in totals["value"].items():
        bound = np.asarray(SAFETY * totals["bound"][name])
        bound[~(bound < HUGE**0.5)] = np.inf
        found = Expected(value, bound, rows=_rows(case, name, value.shape))
        # A bias that is the same for every key has a gradient of zero, from errors that cancel.
        if r is not None and not (name == "dbias" and value.shape[-1:] in ((), (1,))):
            terms = totals["variance"][name]
            drift = abs(totals["scale drift"][name]) + np.abs(totals["delta drift"].get(name, 0))
            size = np.where(np.isinf(value), 0, abs(value))
            stored = r.stored + r.of_gradient(sums[name]) if name in sums else 0
            typical = np.sqrt(terms + stored * size**2 + drift**2) + precision.eta
            typical[~(terms > 0) | np.isinf(value) | np.isinf(bound)] = np.inf
            relative = shared.backward if name in sums else shared.forward
            found = replace(found, typical=typical, systematic=drift + relative * size)
        expected[name] = found
    lse = expected["lse"]
    lse.bound[np.isinf(lse.value)] = np.inf if settings.empty_lse == "any" else 0
    return expected | {"lse": replace(lse.arranged(lambda x: unit * x), rows=lse.rows)}


def _totals(
    case: Case, gradients: bool, precision: Precision, r: Rounding | None, sums: Mapping[str, int]
) -> dict[str, dict[str, Array]]:
    """Each quantity of each result, added up over the pieces."""
    shapes = {"out": (*sizes(case)[:3], case["v"].shape[3]), "lse": sizes(case)[:3]}
    shapes |= {name: case[name[1:]].shape for name in gradient_names(case)}
    totals: dict[str, dict[str, Array]] = defaultdict(dict)
    repeats = repeats_of(case)
    for piece in pieces(case):
        own = Repeats(piece.of("q", repeats.queries), piece.of("q", repeats.keys))
        for quantity, found in _work(piece.cut(case), gradients, precision, r, own, sums).items():
            for name, array in found.items():
                if name not in totals[quantity]:
                    totals[quantity][name] = np.zeros(shapes[name])
                part = piece.of(name, totals[quantity][name])
                part += array.reshape(part.shape)
    return totals


def _work(
    case: Case,
    gradients: bool,
    precision: Precision,
    r: Rounding | None,
    repeats: Repeats,
    sums: Mapping[str, int],
) -> dict[str, dict[str, Array]]:
    """One piece's share of each quantity, for each result."""
    x, values = forward_steps(case), evaluate(case, gradients)
    b = backward_steps(case, x) if gradients else None
    e = forward_bounds(x, precision)
    bounds = {"out": e.out, "lse": e.lse} | (backward_bounds(x, b, e, precision, sums) if b else {})
    found = {"value": values, "bound": _folded(case, bounds)}
    if r is None:
        return found

    var = forward_variances(x, r, repeats)
    variances = {"out": var.out, "lse": var.lse}
    variances |= backward_variances(x, b, var, r, repeats, sums) if b else {}
    for name, array in variances.items():
        holds = var.linear.all(axis=-2, keepdims=True) if name in ("dk", "dv") else var.linear
        np.copyto(array, np.inf, where=~holds)
    scale = score_scale(case["q"], case["scale"])
    error = scale_error(scale, precision) if max(r.q, r.scores) == r.stored else precision.w
    moved = evaluate(case.but(scale=scale * (1 + error)), gradients)
    drift = {name: moved[name] - value for name, value in values.items()}
    drift["lse"][np.isinf(values["lse"])] = 0
    found |= {"variance": _folded(case, variances), "scale drift": drift}
    if b is not None:
        by_delta = {k: a for k, a in delta_drift(x, b, precision).items() if k in values}
        found["delta drift"] = _folded(case, by_delta)
    return found


def _folded(case: Case, errors: dict[str, Array]) -> dict[str, Array]:
    """From the terms of Steps to those of the case: no sink among the keys, and shared heads."""
    n_keys, folded = sizes(case)[3], dict(errors)
    _, sum_groups = per_query_head(case["k"][..., :0], case["q"])
    for name in errors.keys() & {"dk", "dv"}:
        folded[name] = sum_groups(errors[name][:, :, :n_keys])
    if "dbias" in errors:
        folded["dbias"] = unbroadcast(errors["dbias"][..., :n_keys], case["bias"].shape)
    if "dsinks" in errors:
        folded["dsinks"] = errors["dsinks"][..., -1].sum(axis=(0, 2))
    return folded


def _sums(case: Case) -> dict[str, int]:
    """How many terms each element of a gradient adds up."""
    _, heads, n_queries, n_keys = sizes(case)
    sums = {"dq": n_keys, "dk": n_queries, "dv": n_queries, "group": heads // case["k"].shape[1]}
    if case["bias"] is not None:
        sums["dbias"] = math.prod(sizes(case)) // case["bias"].size
    if case["sinks"] is not None:
        sums["dsinks"] = len(case["q"]) * n_queries
    return sums


def _rows(case: Case, name: str, shape: tuple[int, ...]) -> Rows:
    entry = "sequence" if case["lengths"] else "batch entry"
    by_key = entry, "key head", "key"
    names = {"dk": by_key, "dv": by_key, "dsinks": ("head",)}.get(name, (entry, "head", "query"))
    counts = ((1,) * (4 - len(shape)) + shape if name == "dbias" else shape)[: len(names)]
    number = np.arange(math.prod(counts))
    number = number.reshape(shape if name in ("lse", "dsinks") else (*shape[:-1], 1)[: len(shape)])
    # Rows also share errors. A query's lse reaches every key, and differs only along the width.
    # A rounded key reaches every query, through a matrix of key width by value width.
    widths = case["k"].shape[3] * case["v"].shape[3]
    independent = min(sizes(case)[2], shape[-1]) if "key" in names else min(counts[-1], widths)
    return Rows(number, dict(zip(names, counts, strict=True)), independent)
