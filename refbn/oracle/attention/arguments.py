"""Read the arguments of assert_attention as a case in refbn's own conventions, or say why not."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from refbn.errors import InputError, excerpt, nearest
from refbn.nn.layer import Array
from refbn.nn.masks import as_bias, as_mask
from refbn.oracle.attention.bounds.pieces import pieces
from refbn.oracle.attention.conventions import FIELDS, Settings, settings_for
from refbn.oracle.attention.meaning import allowed, gradient_names
from refbn.oracle.attention.signature import SPELLINGS
from refbn.oracle.engine.kind import Case
from refbn.oracle.engine.precision import Precision
from refbn.oracle.user_code.adapters import dtype_name, to_numpy


def split_keywords(keywords: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """(the options under refbn's names, the settings)"""
    given = {name: value for name, value in keywords.items() if name in ("preset", *FIELDS)}
    rest = {name: x for name, x in keywords.items() if name not in given and x is not None}
    settings = settings_for(given, {})
    rest.pop("enable_gqa", None)  # the shapes say so
    if rest.pop("dropout_p", 0):
        raise InputError("with dropout there is no one right answer; test with dropout_p=0")
    if sides := [side for side in ("left_window_size", "right_window_size") if side in rest]:
        rest[sides[0]] = rest.pop("left_window_size", None), rest.pop("right_window_size", None)

    meanings = {name: option for option, names in SPELLINGS.items() for name in names}
    meanings |= {"right_window_size": "window"} | {x: y for y, x in settings.names.items()}
    for name in keywords.keys() - {*meanings, *given, "enable_gqa", "dropout_p"}:
        hint = nearest(name, [*meanings, "preset", *FIELDS])
        raise InputError(f"assert_attention has no option or setting {name!r}; {hint}")
    options = {}
    for name, value in rest.items():
        option, floats = meanings[name], hasattr(value, "dtype") and "float" in dtype_name(value)
        if option == "mask" and floats and (name == "attn_mask" or settings.float_mask):
            option = "bias"
        if option in options:
            raise InputError(f"{option} is given twice, once as {name}")
        options[option] = value
    return dict(settings.fixed) | options, given


def settings_of(given: dict[str, Any], shape: tuple[int, ...], lse: Any) -> Settings:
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


def read_case(
    arrays: Mapping[str, Any], options: dict[str, Any], settings: Settings, precision: Precision
) -> Case:
    """The call in refbn's conventions. Wider inputs are rounded, as autocast would round them."""
    own = {
        name: _in_our_layout(name, as_numbers(name, array), settings)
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
        array = _array(name, options[name]) if name == "mask" else as_numbers(name, options[name])
        per_entry = "H" not in settings.layout and array.ndim == 3
        options[name] = array[:, None] if per_entry else array
        if not (array < np.inf).all():
            raise InputError(f"{name} holds NaN or +inf")
    if "mask" in options:
        options["mask"] = np.asarray(
            as_mask(options["mask"], full) ^ (settings.mask_true == "block")
        )
    if "bias" in options:
        as_bias(options["bias"], full)
    if "sinks" in options and options["sinks"].shape != full[1:2]:
        raise InputError(f"sinks must have shape {full[1:2]}, not {options['sinks'].shape}")

    for name in options.keys() & {"causal", "scale", "softcap"}:
        if (value := _array(name, options[name])).size != 1:
            raise InputError(f"{name} must be one value, not an array of shape {value.shape}")
        options[name] = value.item()
    if options.get("softcap") == 0:  # how kernels say that there is none
        del options["softcap"]
    if options.get("causal", False) not in (False, True):
        raise InputError(f"causal must be True or False, not {options['causal']!r}")
    if (window := options.get("window")) is not None:
        if not isinstance(window, tuple | list):
            raise InputError(f"window must be a pair (left, right), not {excerpt(window)}")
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


def without_hidden_nan(case: Case) -> Case:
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


def named_gradients(gradients: Sequence[Any] | None, case: Case) -> dict[str, Any]:
    if gradients is None:
        return {}
    if not isinstance(gradients, tuple | list) or not 3 <= len(gradients) <= len(case.gradients):
        raise InputError(f"gradients must be ({', '.join(case.gradients)}), with None for any")
    if all(each is None for each in gradients):
        raise InputError("every gradient is None, as .grad is before backward() has run")
    return dict(zip(case.gradients, gradients, strict=False))


def as_numbers(name: str, array: Any) -> Array:
    found = _array(name, array)
    if found.dtype.kind == "b":
        raise InputError(f"{name} must be an array of real numbers; only a mask is boolean")
    return found.astype(np.float64, copy=False)


def _array(name: str, array: Any) -> Array:
    try:
        found = to_numpy(array)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from None
    if found.dtype.kind not in "fiub":
        wanted = "True or False" if name == "causal" else "an array of real numbers"
        raise InputError(f"{name} must be {wanted}, not {excerpt(array)}")
    return found
