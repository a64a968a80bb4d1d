"""The typical error of a stage, measured by running it with noise wherever a port would round.

A rounding to a unit roundoff u is a relative error of about u / 2. A stage is too deep for a proven
bound: that of one attention, carried through a feed-forward, is larger than any fault.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from refbn import nn
from refbn.nn.layer import Array
from refbn.oracle.engine.precision import Precision
from refbn.oracle.ports.stages import OneBlock, Stage

DRAWS = 3


@dataclass(frozen=True)
class Noise:
    precision: Precision
    rng: np.random.Generator

    def of_size(self, size: Array) -> Array:
        return size * self.rng.uniform(-0.87, 0.87, size.shape)  # a deviation of 1/2

    def rounded(self, x: Array) -> Array:
        return x + self.of_size(self.precision.u * x)

    def normalised(self, x: Array) -> Array:
        """A norm's sum of squares, in a plain loop, is off by one factor for a whole token."""
        size = np.full((*x.shape[:-1], 1), self.precision.w * x.shape[-1] ** 0.5 / 3)
        return np.asarray(x + x * self.of_size(size))

    def attention(self, q: Array, k: Array, v: Array, *, causal: bool, scale: float) -> Any:
        q, k = self.rounded(q), self.rounded(k)
        # A score is stored twice by an eager port, and is a sum over the width.
        roundoff = (2 * self.precision.u**2 + q.shape[-1] * self.precision.w**2 / 4) ** 0.5
        bias = self.of_size(roundoff * scale * (q @ k.mT))

        def drop(weights: Array) -> Any:
            return self.rounded(weights), None

        return nn.attention(q, k, v, causal=causal, scale=scale, bias=bias, drop=drop)


@dataclass(frozen=True, eq=False)
class RoundedMatrix:
    """Stands in for a weight, so that nn.linear's x @ W is rounded as a port's is."""

    exact: Array
    noise: Noise
    ndim = 2
    __array_ufunc__ = None  # which makes NumPy leave x @ W to __rmatmul__

    @property
    def shape(self) -> tuple[int, ...]:
        return self.exact.shape

    @cached_property
    def squared(self) -> Array:
        return np.square(self.exact)

    def __rmatmul__(self, x: Array) -> Array:
        """Each term errs by its weight and twice by its input; a plain loop, at each of n sums."""
        y: Array = self.noise.normalised(x) @ self.exact
        precision = self.noise.precision
        summing = len(self.exact) * precision.w**2 / 4
        terms = (4 * precision.u**2 + summing) * (np.square(x) @ self.squared)
        return y + self.noise.of_size(np.sqrt(terms + (2 * precision.u**2 + summing) * y * y))


def typical_errors(
    stage: Stage, inputs: list[tuple[Array, ...]], exact: list[Array], noise: Noise
) -> Array:
    """The standard deviation of each number of each token.  -> (tokens in all the runs, D)"""

    def disturbed(array: Array) -> Any:
        if array.ndim == 1:
            return noise.rounded(array)
        return RoundedMatrix(array, noise) if isinstance(stage, OneBlock) else _table(array, noise)

    weights: Any = nn.map_arrays(disturbed, stage.weights)
    noisy, squares = replace(stage, weights=weights), []
    for given, y in zip(inputs, exact, strict=True):
        draws = [
            noise.rounded(noise.normalised(_draw(noisy, given, noise))) - y for _ in range(DRAWS)
        ]
        squares.append(np.square(draws).mean(axis=0) + np.square(noise.precision.u * y))
    own = np.concatenate([each.reshape(-1, each.shape[-1]) for each in squares])
    # A few draws say little about one number, so pool them over its token and its column.
    of_token = own.mean(axis=1, keepdims=True) + noise.precision.eta**2 + 1e-300
    pooled = of_token * (own / of_token).mean(axis=0)
    return np.asarray(np.sqrt(np.maximum(own, pooled) + noise.precision.eta**2 + 1e-300))


def _table(table: Array, noise: Noise) -> Array:
    """Rounded by columns, which is as large and takes no random number for each unused row."""
    return table * noise.rounded(noise.rounded(np.ones(table.shape[1])))


def _draw(stage: Stage, given: tuple[Array, ...], noise: Noise) -> Array:
    if not isinstance(stage, OneBlock):
        return stage(*given)
    if (rotary := stage.rotary) is not None:  # a port's frequencies may be in its own dtype
        heads = stage.weights.blocks[0].attention
        pairs = np.ones(heads.query.weight.shape[1] // heads.n_heads // 2)
        slowdown = noise.rounded(noise.rounded(pairs * (rotary.slowdown or 1)))
        rotary = replace(rotary, slowdown=tuple(slowdown))
    # Rounding the input stands for rounding the residual sums, which are of its size.
    return replace(stage, rotary=rotary, attention=noise.attention)(*map(noise.rounded, given))
