"""Broadcasting: when a layer allows it, and its backward pass."""

import numpy as np

from refbn.errors import InputError
from refbn.nn.layer import Array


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
