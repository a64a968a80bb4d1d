"""The arrays that layers take: their numbers, the dtype that adds them up, and broadcasting."""

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn.errors import InputError

Array: TypeAlias = NDArray[Any]  # of floats; a layer keeps the dtype it is given


def is_own_array(value: object) -> bool:
    """A plain array, or one of a subclass that watches each operation, as the oracle's do."""
    return type(value) is np.ndarray or hasattr(type(value), "watches_operations")


def as_array(name: str, values: Any) -> Array:
    """Real numbers or booleans, from an array or from lists."""
    parts = values if isinstance(values, tuple | list) else [values]
    if isinstance(values, tuple) and any(map(callable, parts)):
        raise InputError(f"{name} is a layer's (output, backward); unpack it, and pass the output")
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise InputError(
            f"{name} has masked entries; fill them, and use the layer's mask or ignore"
        )
    try:
        array = values if is_own_array(values) else np.asarray(values)
    except ValueError:
        raise InputError(f"the rows of {name} differ in length; pad them") from None
    if array.dtype.kind not in "fiub":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def widened(array: Array) -> Array:
    """float16 as float32: a sum of its squares overflows at 65,504, and stalls long before."""
    return array.astype(np.float32) if array.dtype == np.float16 else array


def narrowed(result: Array, dtype: np.dtype[Any]) -> Array:
    """This undoes `widened`, for an input of this dtype."""
    return result.astype(dtype) if dtype == np.float16 else result


def float_dtype(*arrays: Array) -> np.dtype[Any]:
    """NumPy's common dtype or, if none of them has floats, float64."""
    return np.result_type(*(array.dtype for array in arrays), 1.0)


def require_broadcast(name: str, array: Array, shape: tuple[int, ...]) -> None:
    """Refuse an array that does not broadcast to `shape`, or that would enlarge it."""
    pairs = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(own not in (1, wanted) for own, wanted in pairs):
        raise InputError(f"{name} has shape {array.shape}, which does not broadcast to {shape}")


def unbroadcast(gradient: Array, shape: tuple[int, ...]) -> Array:
    """The backward pass of broadcasting from `shape`: a copied entry gets the sum of its copies."""
    if shape and shape == gradient.shape[-1:] and gradient.size:  # a bias: BLAS is 5 times faster
        rows = gradient.reshape(-1, gradient.shape[-1])
        return np.asarray(np.ones(len(rows), rows.dtype) @ rows)
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    copied = tuple(axis for axis, size in enumerate(padded) if size == 1)
    return np.asarray(gradient.sum(axis=copied)).reshape(shape)
