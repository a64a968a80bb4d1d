"""The numbers in a case, in the regimes where kernels go wrong."""

import math

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.attention.cases.masks import Shape, build_mask
from refbn.oracle.attention.conventions import Settings
from refbn.oracle.engine.arrays import numbers
from refbn.oracle.engine.choices import Picker
from refbn.oracle.engine.precision import Precision

# "plain" is standard normal q and k, and "unit" is the same, scaled to give standard normal scores.
SCORES = (
    *("plain", "plain", "plain", "unit", "unit", "unit", "unit", "mild", "mild", "zero", "zero"),
    *("sharp", "rising", "falling", "needles", "near the cap", "huge", *["shifted"] * 4),
)
# Where every score of a row is moved to: past what exp holds in float16, float32 and float64, past
# the -10,000 that stands in for -inf, and past the range of float16 itself.
SHIFTS = (-30, 30, -200, 200, -1000, 1000, -30_000, 100_000, -100_000)
VALUES = ("plain", "plain", "plain", "one-hot", "one-hot", "constant", "offset", "large", "tiny")
UPSTREAM = ("plain",) * 6 + ("tiny", "huge")
BIASES = ("plain", "plain", "distance", "large", "offset", "-inf", "-inf")
LOW_BIASES = ("far below", "finite mask")
SINKS = ("plain", "heavy", "heavy", "heavy", "far above", "far below")


def queries_and_keys(
    pick: Picker,
    shapes: tuple[Shape, Shape],
    scale: float,
    softcap: float | None,
    max_score: float | None,
) -> tuple[Array, Array]:
    q, k = numbers(pick, "q", shapes[0]), numbers(pick, "k", shapes[1])
    regime, unit, (n_keys, width) = pick("scores", SCORES), (abs(scale) or 1) ** -0.5, k.shape[2:]
    if regime in ("zero", "mild", "sharp", "huge"):
        factor = {"zero": 0, "mild": 0.25, "sharp": 3, "huge": 30}[regime]
        q, k = factor * q + 0.0, factor * k + 0.0
    elif regime in ("unit", "needles", "near the cap"):
        spread = (softcap or 8) * pick("reach", (0.25, 1)) if regime == "near the cap" else 1
        q, k = (x * unit * (spread**2 / width) ** 0.25 for x in (q, k))
    if regime in ("rising", "falling"):
        # An online softmax must rescale in every tile, or in none.
        q[..., 0] = unit if regime == "rising" else -unit
        k[..., 0] = unit * np.linspace(-6, 6, n_keys)
    elif regime == "needles":
        # To drop one of many keys shows only if it has weight. These lie at the edges of tiles.
        edges = {0, n_keys - 1, *(2**i - back for i in range(4, 17) for back in (0, 1))}
        needles = np.isin(np.arange(n_keys), list(edges))
        q[..., 0], k[..., 0] = unit, unit * needles * math.log(n_keys / needles.sum())
    elif regime == "shifted":
        shift = pick("shift", SHIFTS)
        q[..., 0] = unit * math.sqrt(abs(shift))
        k[..., 0] = math.copysign(unit * math.sqrt(abs(shift)), shift * (scale or 1))
    if max_score is not None:
        longest = [np.linalg.norm(x, axis=-1).max() for x in (q, k)]
        reach = max(1, abs(scale)) * longest[0] * longest[1]
        shrink = math.sqrt(min(1, 0.98 * max_score / (reach or 1)))
        q, k = shrink * q, shrink * k
    return q, k


def values(pick: Picker, shape: Shape) -> Array:
    v, regime = numbers(pick, "v", shape), pick("values", VALUES)
    if regime == "one-hot":  # the output then shows the weights themselves
        return np.asarray(
            0.0 * v + (np.arange(shape[2])[:, None] % shape[3] == np.arange(shape[3]))
        )
    if regime == "constant":  # and here, whether they sum to one
        return np.ones(shape)
    factor, shift = {"offset": (1, 4), "large": (100, 0), "tiny": (1 / 256, 0)}.get(regime, (1, 0))
    return np.asarray(factor * v + shift)


def upstream(pick: Picker, name: str, shape: Shape, precision: Precision) -> Array:
    """Tiny as under a mean over many tokens, and huge as under a loss scale.

    In the wider formats both lie outside the range of float16, which a kernel may pass through.
    """
    tiny, huge = (2.0**-8, 2.0**7) if precision.name == "float16" else (2.0**-30, 2.0**20)
    factor = {"plain": 1, "tiny": tiny, "huge": huge}[pick("upstream", UPSTREAM)]
    return factor * numbers(pick, name, shape)


def bias(pick: Picker, shape: Shape, precision: Precision, settings: Settings) -> Array:
    regimes = BIASES + LOW_BIASES * (settings.max_score is None)
    plain, regime = numbers(pick, "bias", shape), pick("bias values", regimes)
    if regime in ("-inf", "finite mask"):
        low = -np.inf if regime == "-inf" else -min(1e9, precision.largest / 2)
        return np.where(build_mask(pick, "bias", shape), plain, low)
    if regime == "distance":  # as in ALiBi
        return np.asarray(0 * plain - 0.25 * np.arange(shape[-1])[::-1])
    moved = {"large": (20, 0), "offset": (1, -200), "far below": (20, -30_000)}
    factor, shift = moved.get(regime, (1, 0))
    return np.asarray(factor * plain + shift)


def sinks(pick: Picker, heads: int, n_keys: int) -> Array:
    """A heavy sink weighs about as much as all the keys together."""
    shifts = {"plain": 0, "heavy": math.log(n_keys), "far above": 100, "far below": -100}
    return numbers(pick, "sinks", (heads,)) + shifts[pick("sink values", SINKS)]
