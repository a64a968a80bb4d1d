"""Mistakes about what an option means, and other libraries' conventions."""

from collections.abc import Callable
from typing import Any

import numpy as np

from refbn import nn
from refbn.nn.attention import score_scale
from refbn.nn.layer import Array
from refbn.oracle.attention.conventions import OPTIONS
from refbn.oracle.attention.meaning import (
    allowed,
    empty_rows,
    evaluate,
    in_reach,
    per_head,
    restricted,
)
from refbn.oracle.attention.mistakes.parts import (
    from_scores,
    in_rows,
    only,
    peak,
    scores,
    weights,
    when,
)
from refbn.oracle.engine.kind import Case, Mistake

OPEN = 10**9  # a side of a window that has no limit


def _shifted_causal(c: Case, shift: int) -> dict[str, Any]:
    return {"causal": False, **only(c, in_reach(c.but(window=None), shift=shift))}


def _filled(c: Case, fill: float, add: bool) -> Array:
    s = restricted(c.but(mask=None, causal=None, window=None), scores(c))
    return from_scores(c, np.where(allowed(c.but(bias=None)), s, s + fill if add else fill))


def _before_softcap(mask: bool, bias: bool) -> Mistake:
    def mistake(c: Case) -> Array | None:
        if c["softcap"] is None:
            return None
        hides, adds = c.but(bias=None), c.but(mask=None, causal=None, window=None)
        s = scores(c.but(softcap=None))
        for step in [hides] * mask + [adds] * bias:
            s = restricted(step, s)
        s = c["softcap"] * np.tanh(s / c["softcap"])
        for step in [hides] * (not mask) + [adds] * (not bias):
            s = restricted(step, s)
        return from_scores(c, s)

    return mistake


def _without(option: str, given: str) -> Mistake:
    return when(given, lambda c: {option: None})


def _default_scale(rule: Callable[[Case], float]) -> Mistake:
    return lambda c: None if c["scale"] is not None else evaluate(c.but(scale=rule(c)))["out"]


def _window(change: Callable[[int, int], tuple[int, int]]) -> Mistake:
    def sides(c: Case) -> dict[str, Any]:
        left, right = change(*(OPEN if side is None else side for side in c["window"]))
        # A side of -1 leaves out even the diagonal, so it is a side of 0, moved.
        from_left = in_reach(c.but(window=(max(left, 0), None), causal=False), shift=int(left < 0))
        to_right = in_reach(c.but(window=(None, max(right, 0)), causal=False), shift=min(right, 0))
        return {"window": None, **only(c, from_left & to_right)}

    return when("window", sides)


def _first_of(axis: int, names: list[str]) -> Mistake:
    def change(c: Case) -> dict[str, Any]:
        arrays = {name: c[name] for name in names if np.ndim(c[name]) >= 4 - axis}
        return {name: array.take([0], axis - 4) for name, array in arrays.items()}

    return when("q", change)


def _other_layout(c: Case) -> Array | None:
    swapped = {name: array.swapaxes(1, 2) for name, array in c.inputs.items()}
    if c["q"].shape[:3] != c["k"].shape[:3] or {"mask", "bias", "sinks", "lengths"} & {*c.options}:
        return None
    return evaluate(c.but(**swapped))["out"].swapaxes(1, 2)


def option_mistakes() -> dict[str, Mistake]:
    def width(c: Case) -> int:
        return int(c["q"].shape[3])

    def tiled(c: Case) -> dict[str, Any]:
        return {x: np.tile(c[x], (1, c["q"].shape[1] // c[x].shape[1], 1, 1)) for x in "kv"}

    def scale(c: Case) -> float:
        return score_scale(c["q"], c["scale"])

    return {
        "NaN from a fully masked row (to leave such rows out, set empty_rows='unsupported')": (
            lambda c: in_rows(c, empty_rows(c), np.nan)
        ),
        "a fully masked row gives v's mean, as a finite -inf does (see empty_rows='mean')": when(
            "q", lambda c: {"empty_rows": "mean"}
        ),
        "a fully masked row gives zeros (the convention empty_rows='zero')": when(
            "empty_rows", lambda c: {"empty_rows": "zero"}
        ),
        "the mask is inverted: True means the opposite (see mask_true='block')": when(
            "mask", lambda c: {"mask": ~c["mask"]}
        ),
        "the mask is added to the scores (if that is meant, set names={'bias': ...})": when(
            "mask",
            lambda c: {"mask": None, "bias": c["mask"] + (0.0 if c["bias"] is None else c["bias"])},
        ),
        "the axes of heads and of length are swapped (see layout='BLHD')": _other_layout,
        **{f"{name} is ignored": _without(name, name) for name in OPTIONS},
        "it is causal even when not asked to be (see fixed={'causal': True})": when(
            "q", lambda c: {"causal": True}
        ),
        "the other causal alignment when lengths differ (see align='bottom-right')": when(
            "q", lambda c: {"align": "top-left" if c["align"] == "bottom-right" else "bottom-right"}
        ),
        "the causal mask is off by one, and hides the diagonal": when(
            "causal", lambda c: _shifted_causal(c, -1)
        ),
        "the causal mask is off by one, and shows the next key": when(
            "causal", lambda c: _shifted_causal(c, 1)
        ),
        "the causal mask is transposed, and shows the future": when(
            "causal",
            lambda c: {"causal": False, **only(c, ~_shifted_causal(c.but(mask=None), -1)["mask"])},
        ),
        **{
            f"{a} is dropped when {b} is also given": _without(a, b)
            for a in OPTIONS
            for b in OPTIONS
            if a != b
        },
        "the window is one too wide on the left": _window(lambda left, right: (left + 1, right)),
        "the window is one too wide on the right": _window(lambda left, right: (left, right + 1)),
        "the window is one too wide on both sides": _window(
            lambda left, right: (left + 1, right + 1)
        ),
        "the window is one too narrow on the left": _window(lambda left, right: (left - 1, right)),
        "the window is one too narrow on the right": _window(lambda left, right: (left, right - 1)),
        "the window is one too narrow on both sides": _window(
            lambda left, right: (left - 1, right - 1)
        ),
        "the window's sides are swapped": _window(lambda left, right: (right, left)),
        "the window's right side is ignored": _window(lambda left, right: (left, OPEN)),
        "a window side of 0 is taken as no limit": _window(
            lambda left, right: (left or OPEN, right or OPEN)
        ),
        "a left window of 0 is taken as no limit": _window(
            lambda left, right: (left or OPEN, right)
        ),
        "a window is ignored if one side is open": _window(
            lambda left, right: (OPEN, OPEN) if OPEN in (left, right) else (left, right)
        ),
        "an open side of a window is taken as 0": _window(
            lambda left, right: (left % OPEN, right % OPEN)
        ),
        "an open side of a window is taken as the number -1": _window(
            lambda left, right: (-1 if left == OPEN else left, -1 if right == OPEN else right)
        ),
        "the sinks are multiplied by the scale": when(
            "sinks", lambda c: {"sinks": c["sinks"] * scale(c)}
        ),
        "the first head's sink is used for all": when("sinks", lambda c: {"sinks": c["sinks"][:1]}),
        "grouped heads are tiled (0 1 0 1), not repeated (0 0 1 1)": when("k", tiled),
        "the scale is missing: scores are not divided by sqrt(width)": _default_scale(lambda c: 1),
        "the scale is 1 / width, not 1 / sqrt(width)": _default_scale(lambda c: 1 / width(c)),
        "the scale is sqrt(width), not its inverse": _default_scale(lambda c: width(c) ** 0.5),
        "the scale comes from the wrong width: that of all heads together": _default_scale(
            lambda c: (width(c) * c["q"].shape[1]) ** -0.5
        ),
        "the scale comes from the wrong width: that of v": _default_scale(
            lambda c: c["v"].shape[3] ** -0.5
        ),
        "the scale comes from the wrong width: a padded one": _default_scale(
            lambda c: 2 ** (-np.ceil(np.log2(width(c))) / 2)
        ),
        "the scale comes from the number of keys, not the width": _default_scale(
            lambda c: c["k"].shape[2] ** -0.5
        ),
        "the scale is applied twice": when("q", lambda c: {"scale": scale(c) ** 2}),
        "a given scale multiplies 1 / sqrt(width), where it should replace it": when(
            "scale", lambda c: {"scale": c["scale"] / width(c) ** 0.5}
        ),
        "scores are divided by a given scale, not multiplied": when(
            "scale", lambda c: {"scale": 1 / (c["scale"] or 1)}
        ),
        "a scale of 0 is taken as the default, as by `scale or default`": when(
            "scale", lambda c: {"scale": c["scale"] or None}
        ),
        "the softmax uses exp2 without the factor log2(e)": lambda c: from_scores(
            c, restricted(c, scores(c)) * np.log(2)
        ),
        "the softmax uses exp2, and the bias lacks the factor log2(e)": when(
            "bias", lambda c: {"bias": c["bias"] * np.log(2)}
        ),
        "the bias is added before the scale": when(
            "bias", lambda c: {"bias": np.where(np.isinf(c["bias"]), -np.inf, c["bias"] * scale(c))}
        ),
        "the mask comes before the softcap, which undoes it": _before_softcap(
            mask=True, bias=False
        ),
        "the bias comes before the softcap": _before_softcap(mask=False, bias=True),
        "the mask and bias come before the softcap": _before_softcap(mask=True, bias=True),
        "the softcap clips, where it should use tanh": lambda c: (
            c["softcap"]
            and from_scores(
                c, restricted(c, scores(c.but(softcap=None)).clip(-c["softcap"], c["softcap"]))
            )
        ),
        "the softcap is not multiplied back after tanh": lambda c: (
            c["softcap"] and from_scores(c, restricted(c, scores(c) / c["softcap"]))
        ),
        "the softcap comes before the scale": when(
            "softcap", lambda c: {"softcap": c["softcap"] * (abs(scale(c)) or 1)}
        ),
        "masked scores are set to 0, not to -inf": lambda c: _filled(c, 0, add=False),
        "the mask is applied after the softmax, with no renormalising": lambda c: (
            weights(c, restricted(c.but(mask=None, causal=None, window=None), scores(c)))
            * allowed(c)
            @ per_head(c, "v")
        ),
        "masking adds a large finite number, not -inf, so masked keys leak": lambda c: _filled(
            c, -1e4, add=True
        ),
        "masking sets a large finite number, not -inf, and low scores fall below it": (
            lambda c: _filled(c, -1e4, add=False)
        ),
        **{
            f"the first {part}'s {' or '.join(names)} is used for all": _first_of(axis, names)
            for axis, part in enumerate(("batch entry", "head", "query"))
            for names in (["mask"], ["bias"], ["mask", "bias"])
        },
        "the softmax runs over the queries, not the keys": lambda c: (
            nn.softmax(restricted(c, scores(c)).mT)[0].mT @ per_head(c, "v")
        ),
        "the weights are never divided by their sum": lambda c: (
            np.exp(restricted(c, scores(c)) - peak(c)[..., None]) @ per_head(c, "v")
        ),
    }
