"""Dropout (Srivastava et al.)."""

from __future__ import annotations

from functools import partial

import numpy as np

from refbn.errors import require_number
from refbn.nn.layer import Array, Elementwise, Output, identity, layer
from refbn.randomness import Seed, generator


@layer
def dropout(x: Array, rate: float, *, rng: Seed = None) -> Output[Array]:
    """Set each entry of x to zero with probability `rate`, and scale the rest so that E[y] = x.

    y = x * keep / (1 - rate),  dx = dy * keep / (1 - rate)

    Both passes use the same random pattern, keep. `rng` is a seed or a NumPy generator.
    """
    require_number("the dropout rate", rate, most=1)
    if rate == 0:
        return identity(x)
    keep = generator(rng).random(x.shape, dtype=np.float32) >= rate
    factor = 0.0 if rate == 1 else 1 / (1 - float(rate))
    return x * keep * factor, lambda dy: dy * keep * factor


def dropper(rate: float, *, rng: Seed = None) -> Elementwise:
    """Make a dropout of this `rate`, for the `drop` argument of attention, blocks and models.

    Each use of it draws a new pattern from `rng`, which is a seed or a NumPy generator.
    """
    return partial(dropout, rate=rate, rng=generator(rng))
