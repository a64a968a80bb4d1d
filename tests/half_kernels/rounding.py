"""Number formats. NumPy has no bfloat16, so its values are held in float32 arrays."""

import numpy as np


def wide(dtype):
    """The type in which sums are kept."""
    return np.float64 if dtype == "float64" else np.float32


def _drop_bits(x, count):
    """Round off the low bits of a float32, to nearest even."""
    x = np.asarray(x, np.float32)
    bits = np.atleast_1d(x).view(np.uint32)
    bits = (bits + ((1 << (count - 1)) - 1) + ((bits >> count) & 1)) >> count << count
    # The carry could turn a NaN into an infinity or a zero.
    return np.where(np.isnan(x), x, bits.view(np.float32).reshape(x.shape))


def store(x, dtype):
    """A new array of x in the dtype, as kernels take and return it."""
    if dtype == "bfloat16":
        return _drop_bits(x, 16)
    if dtype == "float16" and np.asarray(x).dtype == np.float32:
        # NumPy is slow to round to a subnormal. Near 0.75, float32 has the same spacing.
        x = np.where(np.abs(x) < 2.0**-14, np.copysign((x + 0.75) - 0.75, x), x)
    with np.errstate(over="ignore"):
        return np.array(x, dtype)


def rounded(x, dtype):
    """x rounded to the dtype and widened again, as a matrix unit reads it."""
    return store(x, dtype).astype(wide(dtype), copy=False)


def through_float8(x):
    """The three fraction bits of e4m3, with a scale so good that range is never the problem."""
    return _drop_bits(x, 20).astype(x.dtype)
