"""Put a case together, in refbn's own conventions: its options, sizes and numbers."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from refbn.nn.attention import score_scale
from refbn.oracle.attention.cases import values
from refbn.oracle.attention.cases.masks import broadcast_shape, build_mask
from refbn.oracle.attention.cases.plans import LARGE_REGIMES, plan
from refbn.oracle.attention.cases.sizes import (
    LARGE_FORMS,
    Sizes,
    affords_gradients,
    forms,
    pick_lengths,
    pick_sizes,
)
from refbn.oracle.attention.conventions import OPTIONS, UNSUPPORTED, Settings
from refbn.oracle.attention.meaning import allowed, empty_rows, gradient_names, real_rows, sizes
from refbn.oracle.engine.arrays import length_regime
from refbn.oracle.engine.choices import Picker
from refbn.oracle.engine.kind import Case
from refbn.oracle.engine.precision import Precision

SIDES = (0, 0, 1, 1, 2, 3, 7, 16, 32, 63, 64, 128, 1000)
LONG_SIDES = (0, 31, 63, 64, 65, 100, 127, 128, 129, 200, 255, 256, 511, 512, 1023, 4095, 4096)
SCALES = (1.0, 0.5, 0.3, 0.3, 0.1, 0.01, 2.0, 0.0, -0.5)
SOFTCAPS = (1.0, 0.5, 2.0, 5.0, 30.0, 50.0)


def build(
    pick: Picker,
    precision: Precision,
    settings: Settings,
    offered: Sequence[str],
    always: Collection[str],
    ragged: str | None,
) -> Case | None:
    """Each of the `offered` options is on or off; those in `always` need a value even when off.

    `ragged` is what differs in length within the batch: "keys", "both" or None.
    """
    form = pick("form", forms(settings, len(offered)))
    pick.follow(plan(form, offered, settings))
    on = _options_on(pick, settings, offered, always)
    n = pick_sizes(pick, form, settings, ragged)
    options = _plain_options(pick, on, always, n, settings) | dict(settings.fixed)
    scale = score_scale(np.empty(n.width), options.get("scale"))
    is_causal = settings.causal_scale_positive and options.get("causal")
    if (settings.scale_positive or is_causal) and scale <= 0:
        return None
    options |= _array_options(pick, on, always, n, precision, settings)
    if ragged:
        options["lengths"] = pick_lengths(pick, n, settings, ragged)

    rows, keys = (n.batch, n.heads, n.queries), (n.batch, n.key_heads, n.keys)
    shapes = (*rows, n.width), (*keys, n.width)
    q, k = values.queries_and_keys(pick, shapes, scale, options.get("softcap"), settings.max_score)
    v = values.values(pick, (*keys, n.value_width))
    inputs = {"q": precision.round(q), "k": precision.round(k), "v": precision.round(v)}
    if not _supported(case := Case(inputs, options), settings, "mask" in offered):
        return None

    if not affords_gradients(pick, n):
        return Case(inputs, options, None, gradient_names(case), _regimes(case, pick.made, on))
    d_out = precision.round(values.upstream(pick, "d_out", (*rows, n.value_width), precision))
    d_lse = None
    if settings.lse and settings.lse_gradient and pick("d_lse", (False, True)):
        d_lse = precision.round(values.upstream(pick, "d_lse", rows, precision) * real_rows(case))
    regimes = _regimes(case, pick.made, on)
    return Case(inputs, options, d_out, gradient_names(case), regimes, d_lse=d_lse)


def summarise(case: Case) -> str:
    """Such as "1 query, 513 keys, width 64 and the option causal"."""
    meant = case.meaning or case
    batch, heads, n_queries, n_keys = sizes(meant)
    key_heads, widths = meant["k"].shape[1], dict.fromkeys(str(meant[x].shape[3]) for x in "kv")
    on = [name for name in OPTIONS if meant[name] is not None and meant[name] is not False]
    parts = [
        batch > 1 and f"a batch of {batch}",
        heads > 1 and f"{heads} heads" + f" on {key_heads}" * (key_heads < heads),
        "1 query" if n_queries == 1 else f"{n_queries:,} queries",
        "1 key" if n_keys == 1 else f"{n_keys:,} keys",
        f"width {' and '.join(widths)}",
    ]
    named = f"the option{'s' * (len(on) > 1)} {', '.join(on)}" if on else "no options"
    return f"{', '.join(map(str, filter(None, parts)))}, and {named}"


def _options_on(
    pick: Picker, settings: Settings, offered: Sequence[str], always: Collection[str]
) -> list[str]:
    forced = {"window", "softcap"} & set(always)  # no value of these means "off"
    on = [x for x in offered if x in forced or pick(x, (False, False, False, True, True))]
    for pair in map(set, settings.exclusive):
        if pair <= {*on, *settings.fixed} and pair & set(on):
            on.remove(pick(f"{' or '.join(sorted(pair))} left out", sorted(pair & set(on))))
    return on


def _plain_options(
    pick: Picker, on: list[str], always: Collection[str], n: Sizes, settings: Settings
) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": True} if "causal" in on else {}
    if "scale" in on:
        options["scale"] = pick("scale value", SCALES)
    elif "scale" in always:
        options["scale"] = 1 / math.sqrt(n.width)
    if "window" in on:
        options["window"] = _window(pick, n, settings)
    if "softcap" in on:
        options["softcap"] = pick("softcap value", SOFTCAPS)
    if settings.align != "top-left":
        options["align"] = settings.align
    if settings.empty_rows == "mean":
        options["empty_rows"] = "mean"
    return options


def _window(pick: Picker, n: Sizes, settings: Settings) -> tuple[int | None, int | None]:
    large = pick.made["form"] in LARGE_FORMS
    usual = [side for side in LONG_SIDES if side < n.keys - 1] if large else SIDES
    sides = sorted({*SIDES, *LONG_SIDES}) if large else SIDES
    left, right = (pick(f"window {side}", sides, usual) for side in ("left", "right"))
    if settings.open_window == UNSUPPORTED:
        return left, right
    open_side = pick("open side", ("neither", "neither", "left", "right"))
    return None if open_side == "left" else left, None if open_side == "right" else right


def _array_options(
    pick: Picker,
    on: list[str],
    always: Collection[str],
    n: Sizes,
    precision: Precision,
    settings: Settings,
) -> dict[str, Any]:
    options, full = {}, (n.batch, n.heads, n.queries, n.keys)
    if "mask" in on:
        options["mask"] = build_mask(pick, "mask", broadcast_shape(pick, "mask", full, settings))
    elif "mask" in always:
        options["mask"] = np.ones(full, dtype=bool)
    if "bias" in on:
        shape = broadcast_shape(pick, "bias", full, settings)
        options["bias"] = precision.round(values.bias(pick, shape, precision, settings))
    elif "bias" in always and not settings.float_mask:
        options["bias"] = precision.round(np.zeros(full))
    if "sinks" in on or "sinks" in always:
        options["sinks"] = precision.round(values.sinks(pick, n.heads, n.keys))
    return options


def _supported(case: Case, settings: Settings, takes_mask: bool) -> bool:
    empty = empty_rows(case)
    if not empty.any():
        return True
    # A row that only a bias of -inf empties has no agreed answer, if there is also a mask.
    by_bias = (empty & allowed(case.but(bias=None)).any(axis=-1)).any()
    agreed = settings.empty_rows == "zero" and (settings.float_mask or not takes_mask)
    return settings.empty_rows != "unsupported" and (agreed or not by_bias)


def _regimes(case: Case, made: dict[str, Any], on: list[str]) -> tuple[str, ...]:
    full, seen = sizes(case), allowed(case)
    (_, heads, n_queries, n_keys), (width, value_width) = full, (case[x].shape[3] for x in "kv")
    has_keys = seen.any(axis=-1)
    gaussian = made["numbers"] == "normal" and made["values"] == "plain"
    gaussian &= made.get("bias values", "plain") == "plain"
    regimes = {
        length_regime(n_queries, n_keys): True,
        LARGE_REGIMES["tiles"]: min(n_queries, n_keys) > 128,
        LARGE_REGIMES["long cache"]: n_keys >= 8192,
        "32,768 keys or more": n_keys >= 32_768,
        "widths over 128": max(width, value_width) > 128,
        "unequal lengths": n_queries != n_keys,
        "unequal widths": width != value_width,
        "over 8 heads": heads > 8,
        "grouped heads": heads != case["k"].shape[1],
        "unequal sequences": len(set(case["lengths"] or ())) > 1,
        "an empty sequence": any(0 in pair for pair in case["lengths"] or ()),
        "fully masked rows": empty_rows(case).any(),
        "16 or more leading keys masked": (~seen[..., :16].any(axis=-1) & has_keys).any(),
        "Gaussian inputs": gaussian and made["scores"] in ("plain", "unit"),
        "extreme scores": made["scores"] in ("huge", "shifted"),
        "scores near the softcap": made["scores"] == "near the cap" and "softcap" in case.options,
        f"a {made.get('upstream')} upstream gradient": made.get("upstream", "plain") != "plain",
        "gradient of lse": made.get("d_lse", False),
        "one-hot values": made["values"] == "one-hot",
        "a window open on one side": None in (case["window"] or ()),
        "broadcast mask or bias": any(
            np.shape(case.options.get(name, seen)) != full for name in ("mask", "bias")
        ),
        "several options at once": len(on) > 1,
        **dict.fromkeys(on, True),
    }
    return tuple(name for name, holds in regimes.items() if holds)
