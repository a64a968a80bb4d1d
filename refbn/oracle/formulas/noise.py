"""Rounding, as random noise on a computation in float64. See docs/explanation/rounding.md.

An operation is one of three sorts:

exact        It moves, selects or compares numbers, and gets no noise.
elementary   It rounds once, as a product does. Its result is multiplied by 1 + u r, with r uniform
             in (-1, 1).
compound     A kernel takes several steps for it, as for exp, a sum, a matrix product or a softmax.
             Its operands get the same noise as its result, which stands for those inner steps. If
             it adds up n terms, u grows to sqrt(u^2 + n w^2), where w is the roundoff of a sum.

u is the roundoff of the inputs' format for all that depends on a floating input. It is w for the
rest, such as a table of angles, which no kernel computes in half precision.
"""

import math
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from refbn.errors import InputError
from refbn.nn.layer import Array
from refbn.oracle.engine.precision import Precision

FEWEST_UNITS = 4  # of w: exp and division may be this far off
POOL, SPARE = 2**20, 2**12  # random numbers are cut from a pool, which is faster than drawing them


class Noise:
    """For one run. `gain` multiplies every error, and at 0 the run is exact."""

    def __init__(
        self,
        precision: Precision,
        seed: int = 0,
        run: int = 0,
        gain: float = 1.0,
        pools: Any = None,
    ) -> None:
        self.precision, self.gain = precision, gain
        self.steps = 0  # how many operations so far could jump, as a comparison or a top-k can
        self.roundings = 0  # how many arrays it has disturbed so far
        self._seed, self._offsets = seed, random.Random(f"{seed} {run}")
        self._pools: dict[tuple[int, float], Array] = {} if pools is None else pools

    def for_run(self, run: int, gain: float = 1.0) -> "Noise":
        """Runs of the same number have the same errors, but for their gains."""
        return Noise(self.precision, self._seed, run, gain, self._pools)

    def disturbed(
        self, x: Any, u: float, terms: int = 0, convert: Callable[[Array], Any] = np.asarray
    ) -> Any:
        """x with the error of one rounding at u. `convert` makes an array of x's own library."""
        if not self.gain:
            return x
        self.roundings += 1
        w, eta = self.precision.w, self.precision.eta
        size = math.hypot(max(u, FEWEST_UNITS * w), w * math.sqrt(terms))
        size = 2 ** (round(4 * math.log2(size)) / 4)  # so that few pools are needed
        noisy = x * convert(self._uniform(x.shape, 1, size * self.gain))
        if eta > 2.0**-100 and u > w:  # float16 underflows within the range of ordinary numbers
            noisy += convert(self._uniform(x.shape, 0, eta * self.gain)) * (x != 0)
        return noisy

    def constant(self, value: float, u: float) -> float:
        """JAX and NumPy round a bare number to the format of the array that it meets."""
        is_held = u <= self.precision.w or float(self.precision.round(value)) == value
        return value if is_held else value * float(self._uniform((), 1, u * self.gain))

    def _uniform(self, shape: tuple[int, ...], centre: int, radius: float) -> Array:
        n, start = math.prod(shape), self._offsets.randrange(SPARE)
        if n > POOL:
            return centre + radius * np.random.default_rng(self._offsets.getrandbits(63)).uniform(
                -1, 1, shape
            )
        if len(self._pools.get((0, 1), ())) < n + SPARE:
            self._pools.clear()
            self._pools[0, 1] = np.random.default_rng(self._seed).uniform(-1, 1, 2 * n + SPARE)
        if (centre, radius) not in self._pools:
            self._pools[centre, radius] = centre + radius * self._pools[0, 1]
        return self._pools[centre, radius][start : start + n].reshape(shape)


def not_understood(operation: str, is_random: bool = False) -> InputError:
    why = "is random, so there is no one right answer" if is_random else "has no model of rounding"
    return InputError(
        f"the reference uses {operation}, which {why}; write that step from arithmetic, sums, "
        "matrix products and indexing, or pass its result in as an input"
    )
