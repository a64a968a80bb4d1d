"""assert_attention: the same two tests and the same diagnosis, on arrays that the user brings."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refbn.errors import InputError, listing, nearest
from refbn.nn.layer import Array
from refbn.nn.masks import as_bias, as_mask
from refbn.oracle.adapters import dtype_name, to_numpy
from refbn.oracle.calling import dtype_notes
from refbn.oracle.judging import Verdict, judge_results
from refbn.oracle.kind import Case, Kind
from refbn.oracle.outcome import CheckFailed, Report
from refbn.oracle.precision import Precision, precision_of
from refbn.oracle.runner import failure
from refbn.oracle.sdpa.check import results_kind
from refbn.oracle.sdpa.conventions import FIELDS, Settings, settings_for
from refbn.oracle.sdpa.interfaces import BATCH
from refbn.oracle.sdpa.meaning import allowed, empty_rows, gradient_names, sizes
from refbn.oracle.sdpa.pieces import pieces
from refbn.oracle.sdpa.signature import SPELLINGS
from refbn.oracle.tally import Tally

MOST_SCORES = 2**30
MOST_SCORES_TO_DIAGNOSE = 2**24  # the models of mistakes hold all their scores at once
TOO_LAX = (
    "Rounding in this dtype can move these results by a quarter of their size, as it does when "
    "scores are in the tens, or a gradient cancels because the inputs have a large mean. Use "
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
    options, given = _split(options)
    if (gradients is None) != (d_out is None) or (d_lse is not None and d_out is None):
        raise InputError("gradients= and d_out= go together, and d_lse= needs both")
    if dtype is None and len(dtypes := {dtype_name(x) for x in (q, k, v)}) > 1:
        raise InputError(f"q, k and v are {listing(sorted(dtypes))}; say which counts with dtype=")
    precision = precision_of(dtype or dtype_name(q), accumulator)
    settings = _settings(given, np.shape(q), lse)
    arrays = {"q": q, "k": k, "v": v, "d_out": d_out, "d_lse": d_lse}
    meant = _meaning(arrays, options, settings, precision)
    case, leaks = _without_hidden_nan(meant), not all(np.isfinite(meant[x]).all() for x in "kv")
    parts = (piece.cut(case) for piece in pieces(case))
    if settings.empty_rows == "unsupported" and any(empty_rows(part).any() for part in parts):
        raise InputError("a row has no keys, which empty_rows='unsupported' leaves undefined")

    found = {"out": out, "lse": lse} | _named(gradients, case)
    results = {
        name: _numbers(name, x) for name, x in found.items() if x is not None or name == "out"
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
    return tally.report()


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


def _split(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(the options under refbn's names, the settings)"""
    meanings = {name: option for option, names in SPELLINGS.items() for name in names}
    options, given = {}, {}
    for name, value in keywords.items():
        if name in ("preset", *FIELDS):
            given[name] = value
        elif name not in meanings:
            hint = nearest(name, [*meanings, "preset", *FIELDS])
            raise InputError(f"assert_attention has no option or setting {name!r}; {hint}")
        elif value is not None:
            floats = "float" in dtype_name(value) and hasattr(value, "dtype")
            additive = name == "attn_mask" or keywords.get("float_mask") or keywords.get("preset")
            option = "bias" if meanings[name] == "mask" and floats and additive else meanings[name]
            if option in options:
                raise InputError(f"{option} is given twice, once as {name}")
            options[option] = value
    return dict(given.get("fixed", {})) | options, given


def _settings(given: dict[str, Any], shape: tuple[int, ...], lse: Any) -> Settings:
    settings = settings_for(given, {"layout": "BHLD"[-max(2, len(shape)) :]})
    if lse is not None and "lse_layout" not in given and len(shape) == len(settings.layout):
        size = dict(zip(settings.layout, shape, strict=True))
        fitting = [
            order
            for order in (settings.lse_layout, "BHL", "BLH")
            if np.shape(lse) == tuple(size[axis] for axis in order if axis in size)
        ]
        return replace(settings, lse_layout=fitting[0]) if fitting else settings
    return settings


def _meaning(
    arrays: Mapping[str, Any], options: dict[str, Any], settings: Settings, precision: Precision
) -> Case:
    """The call in refbn's conventions. Wider inputs are rounded, as autocast would round them."""
    own = {
        name: _in_our_layout(name, _numbers(name, array), settings)
        for name, array in arrays.items()
        if array is not None
    }
    own |= {name: precision.round(own[name]) for name in "qkv"}
    q, k, v = (own[name] for name in "qkv")
    fits = q.shape[::3] == k.shape[::3] and k.shape[:3] == v.shape[:3]
    if 0 in (q.size, k.size, v.size) or not fits or q.shape[1] % k.shape[1]:
        shapes = ", ".join(f"{name} {tuple(np.shape(arrays[name]))}" for name in "qkv")
        raise InputError(f"{shapes} are not inputs of attention with layout={settings.layout!r}")
    full = (*q.shape[:3], k.shape[2])
    if math.prod(full) > MOST_SCORES:
        raise InputError(f"{math.prod(full):,} scores are over {MOST_SCORES:,}; pass fewer heads")
    for name, shape in (("d_out", (*full[:3], v.shape[3])), ("d_lse", full[:3])):
        if name in own and own[name].shape != shape:
            raise InputError(f"{name} must have the shape of {name[2:]}")
    for name in own.keys() - {"k", "v"}:
        if not np.isfinite(own[name]).all():
            raise InputError(f"{name} is not all finite in {precision.name}")
    case = Case({"q": q, "k": k, "v": v}, _options(options, settings, full), own.get("d_out"))
    return replace(case, gradients=gradient_names(case), d_lse=own.get("d_lse"))


def _options(given: dict[str, Any], settings: Settings, full: tuple[int, ...]) -> dict[str, Any]:
    options = {**given, "align": settings.align}
    if settings.empty_rows == "mean":
        options["empty_rows"] = "mean"
    for name in options.keys() & {"mask", "bias", "sinks"}:
        options[name] = to_numpy(options[name])
        if name != "sinks" and "H" not in settings.layout and options[name].ndim == 3:
            options[name] = options[name][:, None]
    if "mask" in options:
        options["mask"] = np.asarray(
            as_mask(options["mask"], full) ^ (settings.mask_true == "block")
        )
    if "bias" in options and not (as_bias(options["bias"], full) < np.inf).all():
        raise InputError("the bias holds NaN or +inf")
    if "sinks" in options and options["sinks"].shape != full[1:2]:
        raise InputError(f"sinks must have shape {full[1:2]}, not {options['sinks'].shape}")
    if options.get("softcap") == 0:  # how kernels say that there is none
        del options["softcap"]
    if options.get("causal", False) not in (False, True):
        raise InputError(f"causal must be True or False, not {options['causal']!r}; see align=")
    if (window := options.get("window")) is not None:
        if not isinstance(window, tuple | list):
            raise InputError(f"window must be a pair (left, right), not {window!r}")
        options["window"] = tuple(None if x in (-1, settings.open_window) else x for x in window)
    return options


def _in_our_layout(name: str, array: Array, settings: Settings) -> Array:
    ours = "BHL" if name == "d_lse" else "BHLD"
    order = settings.lse_layout if name == "d_lse" else settings.layout
    theirs = "".join(axis for axis in order if axis in settings.layout)
    if array.ndim != len(theirs):
        raise InputError(f"{name} has shape {array.shape}, but should have the axes {theirs}")
    absent = "".join(axis for axis in ours if axis not in theirs)
    return np.asarray(np.einsum(f"{absent}{theirs}->{ours}", array[(None,) * len(absent)]))


def _without_hidden_nan(case: Case) -> Case:
    """A key or value may be anything where no query may look, as in a cache's unused slot."""
    spoiled = ~(np.isfinite(case["k"]).all(axis=-1) & np.isfinite(case["v"]).all(axis=-1))
    if not spoiled.any():
        return case
    for piece in pieces(case):
        seen = allowed(piece.cut(case)).any(axis=2)
        here = piece.of("k", spoiled)
        if (seen.reshape(*here.shape[:2], -1, here.shape[2]).any(axis=2) & here).any():
            raise InputError("k or v is not finite at a key that a query may see")
    return case.but(**{x: np.where(spoiled[..., None], 0, case[x]) for x in "kv"})


def _named(gradients: Sequence[Any] | None, case: Case) -> dict[str, Any]:
    if gradients is None:
        return {}
    if not isinstance(gradients, tuple | list) or not 3 <= len(gradients) <= len(case.gradients):
        raise InputError(f"gradients must be ({', '.join(case.gradients)}), with None for any")
    if all(each is None for each in gradients):
        raise InputError("every gradient is None, as .grad is before backward() has run")
    return dict(zip(case.gradients, gradients, strict=False))


def _numbers(name: str, array: Any) -> Array:
    try:
        found = to_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    if found.dtype.kind not in "fiu":
        raise InputError(f"{name} must be an array of real numbers, not {type(array).__name__}")
    return found.astype(np.float64, copy=False)
