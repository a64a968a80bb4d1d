"""Attention inputs that reach the regimes in which kernels go wrong."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from refbn.nn.attention import score_scale
from refbn.nn.layer import Array
from refbn.oracle.arrays import LENGTHS, length_regime, numbers
from refbn.oracle.choices import Picker
from refbn.oracle.kind import Case
from refbn.oracle.precision import Precision
from refbn.oracle.sdpa.conventions import Settings
from refbn.oracle.sdpa.masks import Shape, broadcast_shape, build_mask
from refbn.oracle.sdpa.reference import GRADIENTS, allowed

MOST_SCORES = 70_000  # per case; it keeps the default check to a few seconds
# Shapes that are cheap because they are long in one direction only.
FORMS = ("any",) * 12 + ("decoding", "decoding", "few keys", "many heads")
LONG = (129, 257, 259, 513, 770, 1025, 2049, 4099)
SIDES = (0, 0, 1, 1, 2, 3, 7, 16, 32, 63, 64, 128, 1000)
SCALES = (1.0, 0.5, 0.3, 0.3, 0.1, 0.01, 2.0, 0.0, -0.5)
SOFTCAPS = (1.0, 0.5, 2.0, 5.0, 30.0, 50.0)
# Where every score of a row is moved to: past what exp holds in float16, float32 and float64, past
# the -10,000 that stands in for -inf, and past the range of float16 itself.
SHIFTS = (-30, 30, -200, 200, -1000, 1000, -30_000, 100_000, -100_000)
SCORES = (
    ("plain",) * 5
    + ("mild", "mild", "zero", "zero", "sharp", "rising", "falling", "huge")
    + ("shifted",) * 4
)
BIASES = ("plain", "plain", "distance", "large", "offset", "-inf", "-inf")
LOW_BIASES = ("far below", "finite mask")
VALUES = ("plain", "plain", "plain", "one-hot", "one-hot", "constant", "offset", "large", "tiny")


def build(
    pick: Picker,
    precision: Precision,
    settings: Settings,
    offered: Collection[str],
    always: Collection[str] = (),
) -> Case | None:
    """A case in refbn's conventions, with the `offered` options each on or off."""
    on: list[str] = []
    clashes = [set(pair) for pair in settings.exclusive]
    for option in offered:
        forced = option in always and option in ("window", "softcap")
        if forced or pick(option, (False, False, False, True, True)):
            on.append(option)
    while clash := next(
        (pair for pair in clashes if pair <= {*on, *settings.fixed} and pair & set(on)), None
    ):
        on.remove(pick(f"{' or '.join(sorted(clash))} left out", sorted(clash & set(on))))

    batch, heads, key_heads, n_queries, n_keys, width, value_width = _sizes(pick, settings)
    options = _numeric_options(pick, on, width, always)
    options.update(settings.fixed)
    scale = score_scale(np.empty(width), options.get("scale"))
    if settings.causal_scale_positive and options.get("causal") and scale <= 0:
        return None
    shapes = (batch, heads, n_queries, width), (batch, key_heads, n_keys, width)
    q, k = _queries_and_keys(pick, *shapes, scale, settings.max_score)
    v = _values(pick, (batch, key_heads, n_keys, value_width))
    full = (batch, heads, n_queries, n_keys)
    if "mask" in on:
        options["mask"] = build_mask(pick, "mask", broadcast_shape(pick, "mask", full, settings))
    elif "mask" in always:
        options["mask"] = np.ones(full, dtype=bool)
    if "bias" in on:
        shape = broadcast_shape(pick, "bias", full, settings)
        options["bias"] = precision.round(_bias(pick, shape, precision, settings))
    elif "bias" in always and not settings.float_mask:
        options["bias"] = precision.round(np.zeros(full))
    if settings.align != "top-left":
        options["align"] = settings.align
    if settings.empty_rows == "mean":
        options["empty_rows"] = "mean"

    inputs = {"q": precision.round(q), "k": precision.round(k), "v": precision.round(v)}
    d_out = precision.round(numbers(pick, "d_out", (*full[:3], value_width)))
    seen = allowed(Case(inputs, options))
    if (empty := ~seen.any(axis=-1)).any():
        # A row that only a bias of -inf empties has no agreed answer, if there is also a mask.
        by_bias = (empty & allowed(Case(inputs, options).but(bias=None)).any(axis=-1)).any()
        fair = settings.empty_rows == "zero" and (settings.float_mask or "mask" not in offered)
        if settings.empty_rows == "unsupported" or (by_bias and not fair):
            return None
    hidden_start = (~seen[..., :16].any(axis=-1) & ~empty).any()
    regimes = {
        length_regime(n_queries, n_keys): True,
        "unequal lengths": n_queries != n_keys,
        "unequal widths": width != value_width,
        "over 8 heads": heads > 8,
        "grouped heads": heads != key_heads,
        "fully masked rows": empty.any(),
        "16 or more leading keys masked": hidden_start,
        "extreme scores": pick.made["scores"] in ("huge", "shifted"),
        "one-hot values": pick.made["values"] == "one-hot",
        "broadcast mask or bias": any(
            np.shape(options.get(o, seen)) != full for o in ("mask", "bias")
        ),
        "several options at once": len(on) > 1,
        **dict.fromkeys(on, True),
    }
    gradients = GRADIENTS[: 4 if "bias" in options else 3]
    return Case(
        inputs, options, d_out, gradients, tuple(name for name, yes in regimes.items() if yes)
    )


def _sizes(pick: Picker, settings: Settings) -> tuple[int, ...]:
    lengths, widths = sorted(settings.lengths), sorted(settings.widths)
    form, unlimited = pick("form", FORMS), settings.lengths is LENGTHS and not settings.same_lengths
    if form in ("decoding", "few keys") and unlimited:
        n_keys = pick("keys", LONG if form == "decoding" else (1, 2, 2, 5))
        n_queries = pick("queries", (1, 1, 2, 5) if form == "decoding" else LONG)
    else:
        n_keys = pick("keys", lengths[: len(lengths) // 2 + 1] if form == "many heads" else lengths)
        square = settings.same_lengths or pick("lengths", ("equal", *["unequal"] * 2)) == "equal"
        fitting = [n for n in lengths if n * n_keys <= MOST_SCORES] or lengths[:1]
        n_queries = n_keys if square else pick("queries", fitting)
    room = max(2, MOST_SCORES // (max(n_queries, 32) * max(n_keys, 32)))
    counts = [(1, 1), (2, 2), (3, 3), (2, 2), (4, 4)] if "H" in settings.layout else [(1, 1)]
    counts += [(2, 1), (4, 2), (4, 2), (6, 2), (6, 3)] * (settings.grouped and len(counts) > 1)
    if form == "many heads" and len(counts) > 1:
        counts = [(1, 1), (5, 5), (9, 9), (12, 12), (17, 17), (33, 33)]
        counts += [(8, 1), (14, 2), (32, 8)] * settings.grouped
    heads, key_heads = pick("heads", [pair for pair in counts if pair[0] <= room])
    batch = pick(
        "batch",
        [n for n in (1, 2, 2, 3, 1, 5) if n * heads <= room and (n == 1 or "B" in settings.layout)],
    )
    width = pick("width", widths)
    alike = settings.same_widths or pick("widths", ("equal", "unequal")) == "equal"
    return (
        batch,
        heads,
        key_heads,
        n_queries,
        n_keys,
        width,
        width if alike else pick("value width", widths),
    )


def _numeric_options(
    pick: Picker, on: list[str], width: int, always: Collection[str]
) -> dict[str, Any]:
    options: dict[str, Any] = {"causal": True} if "causal" in on else {}
    if "scale" in on:
        options["scale"] = pick("scale value", SCALES)
    elif "scale" in always:
        options["scale"] = 1 / math.sqrt(width)
    if "window" in on:
        options["window"] = pick("window left", SIDES), pick("window right", SIDES)
    if "softcap" in on:
        options["softcap"] = pick("softcap value", SOFTCAPS)
    return options


def _queries_and_keys(
    pick: Picker, q_shape: Shape, k_shape: Shape, scale: float, max_score: float | None
) -> tuple[Array, Array]:
    q, k = numbers(pick, "q", q_shape), numbers(pick, "k", k_shape)
    regime, unit = pick("scores", SCORES), 1 / math.sqrt(abs(scale) or 1)
    if regime in ("zero", "mild", "sharp", "huge"):
        factor = {"zero": 0, "mild": 0.25, "sharp": 3, "huge": 30}[regime]
        q, k = factor * q + 0.0, factor * k + 0.0
    elif regime in ("rising", "falling"):
        # An online softmax must rescale in every tile, or in none.
        q[..., 0] = unit if regime == "rising" else -unit
        k[..., 0] = unit * np.linspace(-6, 6, k_shape[2])
    elif regime == "shifted":
        shift = pick("shift", SHIFTS)
        q[..., 0] = unit * math.sqrt(abs(shift))
        k[..., 0] = math.copysign(unit * math.sqrt(abs(shift)), shift * (scale or 1))
    if max_score is not None:
        reach = (
            max(1, abs(scale)) * np.linalg.norm(q, axis=-1).max() * np.linalg.norm(k, axis=-1).max()
        )
        shrink = math.sqrt(min(1, 0.98 * max_score / (reach or 1)))
        q, k = shrink * q, shrink * k
    return q, k


def _values(pick: Picker, shape: Shape) -> Array:
    v, regime = numbers(pick, "v", shape), pick("values", VALUES)
    if regime == "one-hot":  # the output then shows the weights themselves
        return np.asarray(
            np.broadcast_to(np.arange(shape[2])[:, None] % shape[3] == np.arange(shape[3]), shape)
            + 0.0
        )
    if regime == "constant":  # and here, whether they sum to one
        return np.ones(shape)
    values: Array = {"plain": v, "offset": v + 4, "large": 100 * v, "tiny": v / 256}[regime]
    return values


def _bias(pick: Picker, shape: Shape, precision: Precision, settings: Settings) -> Array:
    regimes = BIASES + LOW_BIASES * (settings.max_score is None)
    bias, regime = numbers(pick, "bias", shape), pick("bias values", regimes)
    if regime in ("-inf", "finite mask"):
        low = -np.inf if regime == "-inf" else -min(1e9, precision.largest / 2)
        return np.where(build_mask(pick, "bias", shape), bias, low)
    if regime == "distance":  # as in ALiBi
        return np.asarray(0 * bias - 0.25 * np.arange(shape[-1])[::-1])
    factor, shift = {"large": (20, 0), "offset": (1, -200), "far below": (20, -30_000)}.get(
        regime, (1, 0)
    )
    return np.asarray(factor * bias + shift)
