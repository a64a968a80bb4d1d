"""One stage of a port beside the reference, in units of the typical error of rounding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from refbn.nn.layer import Array, Mask
from refbn.oracle.ports.rounding import Rounding, typical_errors
from refbn.oracle.ports.stages import Input, OneBlock, Stage

# Limits on the root mean square of the errors, in typical errors: of a batch, and of one token.
LIMIT, TOKEN_LIMIT = 3.0, 12.0
# Sums in float32 may run in any order, which changes their error. A half-precision port's error
# comes from the results that it stores, which are known, so its limits are this share of those.
HALF_SHARE = 0.5
KEY_RUNS, KEY_UNITS = 8, 2.5  # a key is rounded several times, which this many roundoffs stand for
LAX = 0.25  # a result is inconclusive if an error of this share of its spread would pass


@dataclass(frozen=True, eq=False)
class Result:
    """What a port made of one input."""

    given: Input
    got: Array  # (batch, places, width)
    is_judged: Mask  # (batch, places): False at padding, where any number will do


class Slope(NamedTuple):
    """How much of a mistake's effect is in the port's errors: 0 for none of it, and 1 for all."""

    value: float
    standard_error: float
    effect: float  # the root mean square of the whole effect, in typical errors


class Trial:
    def __init__(self, stage: Stage, results: Sequence[Result], rounding: Rounding) -> None:
        self.stage = stage.widened(rounding) if isinstance(stage, OneBlock) else stage
        self.results, self.rounding = results, rounding
        self.got = np.concatenate([each.got[each.is_judged] for each in results])  # (tokens, width)
        self.exact = self._run(self.stage, rounding)
        self.typical = typical_errors(lambda r: self._run(self.stage, r), self.exact, rounding)
        self.errors = (self.got - self.exact) / self.typical
        self.limit = LIMIT * (HALF_SHARE if rounding.precision.u > rounding.precision.w else 1)

    def _run(self, stage: Stage, rounding: Rounding) -> Array:
        found = stage([each.given for each in self.results], rounding)
        pairs = zip(found, self.results, strict=True)
        return np.concatenate([np.asarray(x)[each.is_judged] for x, each in pairs])

    def by_batch(self, tokens: Array) -> list[Array]:
        return np.split(tokens, np.cumsum([each.is_judged.sum() for each in self.results])[:-1])

    def shares(self, errors: Array) -> list[float]:
        """For each batch, its errors as a share of the limit."""
        by_token = np.sqrt(np.nan_to_num(np.square(errors).mean(axis=1), nan=np.inf, posinf=np.inf))
        return [
            max(rms(each), float(each.max()) * LIMIT / TOKEN_LIMIT) / self.limit
            for each in self.by_batch(by_token)
        ]

    def conclusive(self) -> list[bool]:
        """For each batch, whether a gross fault would pass the limit."""
        spread = np.median(abs(self.exact - np.median(self.exact, axis=1, keepdims=True)), axis=1)
        spread = spread if self.exact.shape[1] > 2 else abs(self.exact).mean(axis=1)
        is_tight = self.limit * np.median(self.typical, axis=1) <= LAX * spread
        return [bool(each.mean() >= 0.5) for each in self.by_batch(is_tight)]

    def errors_from(self, other: Stage) -> Array:
        return np.asarray((self.got - self._run(other, self.rounding)) / self.typical)

    def slope(self, left: Array) -> Slope:
        """Least squares of the errors on a mistake's effect, which is errors - left.

        Errors are not independent: a token's share its attention, and a column's share its weights.
        So the standard error is clustered by both.
        """
        effect = self.errors - left
        if not (size := float(np.vdot(effect, effect))):
            return Slope(0.0, np.inf, 0.0)
        value = float(np.vdot(self.errors, effect)) / size
        scatter = (self.errors - value * effect) * effect
        variance = sum(np.square(scatter.sum(axis=axis)).sum() for axis in (0, 1))
        return Slope(value, float(np.sqrt(variance)) / size, rms(effect))

    def slope_of_shared_errors(self, effect: Array) -> float:
        """The slope on a mistake's effect that the rounding of the keys alone typically gives.

        Every query sees the same rounded keys. In a trained model most of them attend to the first
        token, whose key is much the same in every row, so its error does not average out.
        """
        if not isinstance(stage := self.stage, OneBlock):
            return 0.0
        heads, rng, slopes = stage.weights.blocks[0].attention, np.random.default_rng(0), []
        groups = heads.n_key_heads or heads.n_heads
        for _ in range(KEY_RUNS):
            drawn = rng.uniform(-1, 1, (64, groups, heads.key.weight.shape[1] // groups))
            errors = (
                KEY_UNITS * self.rounding.precision.u * drawn.repeat(heads.n_heads // groups, 1)
            )
            change = self.errors - self.errors_from(replace(stage, key_errors=errors))
            slopes.append(np.vdot(change, effect) / np.vdot(effect, effect))
        return rms(np.array(slopes))


def rms(x: Array) -> float:
    return float(np.sqrt(np.square(x).mean()))
