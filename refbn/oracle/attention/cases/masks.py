"""Masks in the patterns and the broadcast shapes that kernels get wrong."""

import numpy as np

from refbn.nn.layer import Mask
from refbn.oracle.attention.conventions import Settings
from refbn.oracle.engine.choices import Picker

Shape = tuple[int, ...]
MASKS = ("all", "random", "random", "padding", "prefix", "prefix", "one key", "empty rows", "none")


def broadcast_shape(pick: Picker, name: str, full: Shape, settings: Settings) -> Shape:
    """Any shape that broadcasts to `full`: axes of size 1, and leading axes left out."""
    if not settings.broadcast:
        return full
    shared = [(False, True)] * (len(full) - 2) + [(False, False, True), (False,) * 7 + (True,)]
    axes = zip(full, shared[-len(full) :], strict=True)
    shape = tuple(
        1 if pick(f"{name} shares axis {i}", odds) else n for i, (n, odds) in enumerate(axes)
    )
    ones = next((axis for axis, n in enumerate(shape) if n > 1), len(shape))
    spare = max(0, min(ones, len(shape) - max(settings.mask_axes, 1)))
    return shape[pick(f"{name} drops axes", [0, *range(spare + 1)]) :]


def build_mask(pick: Picker, name: str, shape: Shape) -> Mask:
    regime, rng = pick(f"{name} pattern", MASKS), pick.rng(name)
    keys, n_keys = np.arange(shape[-1]), shape[-1]
    cut = rng.integers(n_keys, size=(*shape[:-1], 1))
    if regime == "prefix":  # all but the last key, or whole tiles, in some rows at least
        whole = [n_keys - 1, *(tile for tile in (16, 32, 64, 128, 256, 512) if tile < n_keys)]
        cut = np.where(rng.random(cut.shape) < 0.7, rng.choice(whole[:1] + whole[-2:]), cut)
    noise = (rng.random(shape) < 0.6) | (keys == cut)
    patterns = {
        "all": True,
        "random": noise,
        "padding": keys <= cut,
        "prefix": keys >= cut,
        "one key": keys == cut,
        "empty rows": noise & (rng.random(cut.shape) < 0.6),
        "none": False,
    }
    return np.array(np.broadcast_to(np.asarray(patterns[regime]), shape))
