"""Inputs that the checks share: lengths at tile edges, simple numbers, and odd memory layouts."""

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.engine.choices import Picker
from refbn.oracle.engine.precision import Precision

SHORT = (1, 2, 3, 4, 5, 7, 8, 9)
EDGES = (15, 16, 17, 31, 32, 33, 63, 64, 65, 100, 127, 128, 129, 200, 255, 256, 257, 300, 513)
LENGTHS = tuple(sorted(SHORT * 3 + EDGES))  # most faults show at once, and short cases are cheap
LAYOUTS = (
    "contiguous",
    "contiguous",
    "contiguous",
    "transposed",
    "axes swapped",
    "sliced",
    "stepped",
)


def numbers(pick: Picker, name: str, shape: tuple[int, ...]) -> Array:
    """Standard normal values or, so that a failure can be worked by hand, small whole ones."""
    rng = pick.rng(name)
    if pick("numbers", ("whole", "normal", "normal", "normal")) == "whole":
        return rng.choice([1.0, 2.0, -1.0, 0.0, -2.0], size=shape)
    return np.asarray(rng.standard_normal(shape))


def stored(array: Array, layout: str) -> Array:
    """The same values and shape, in one of LAYOUTS. A gap holds 7, for a careless read to find.

    "strided" is any layout that is not contiguous.
    """
    if layout == "strided":
        layout = "transposed" if min(array.shape[-2:], default=1) > 1 < array.ndim else "stepped"
    if layout in ("transposed", "axes swapped") and array.ndim > 1:
        axes = (-3, -2) if layout == "axes swapped" and array.ndim > 2 else (-2, -1)
        return array.swapaxes(*axes).copy().swapaxes(*axes)
    if layout in ("sliced", "stepped") and array.ndim:
        width = array.shape[-1]
        wide = np.full((*array.shape[:-1], 2 * width), 7).astype(array.dtype)
        view = wide[..., width:] if layout == "sliced" else wide[..., ::2]
        view[...] = array
        return view
    return np.array(array, order="C")


def upstream(pick: Picker, shape: tuple[int, ...], precision: Precision) -> Array:
    """Autograd often hands a backward pass a view."""
    return stored(precision.round(numbers(pick, "d_out", shape)), pick("d_out memory", LAYOUTS))


def as_if_contiguous(array: Array) -> Array:
    """What code that ignores strides reads: the memory from the array's first element on."""
    if array.flags.c_contiguous or min(array.strides) <= 0:
        return array
    flat = np.lib.stride_tricks.as_strided(array, (array.size,), (array.itemsize,))
    return flat.reshape(array.shape)


def length_regime(*lengths: int) -> str:
    longest = max(lengths)
    return "lengths " + (
        "1 to 9" if longest < 10 else "10 to 128" if longest <= 128 else "over 128"
    )
