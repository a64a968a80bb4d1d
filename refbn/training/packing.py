"""A tree of parameters as one vector: with dozens of small arrays, Python outweighs the sums."""

import itertools
import math
from typing import Any, Generic

import numpy as np

from refbn.errors import InputError
from refbn.nn.layer import Array
from refbn.nn.tree import ARRAYS, Tree, arrays_and_settings, dense, rebuild, require_no_gradient


class Packing(Generic[Tree]):
    """Where each array of a tree lies in the vector. Arrays go by name, never by their order."""

    def __init__(self, like: Tree) -> None:
        self._like = like
        arrays, self._settings = checked_parts(like)
        self.shapes = {name: array.shape for name, array in arrays.items()}
        ends = list(itertools.accumulate(map(math.prod, self.shapes.values()), initial=0))
        if not ends[-1]:
            raise InputError("there is nothing to train: the parameters hold no array of floats")
        pairs = itertools.pairwise(ends)
        self.places = {name: slice(*pair) for name, pair in zip(arrays, pairs, strict=True)}
        self.size = ends[-1]
        self.dtype = np.result_type(np.float32, *(array.dtype for array in arrays.values()))
        self.rounds = any(array.dtype != self.dtype for array in arrays.values())  # on unpacking

    def pack(self, tree: Tree) -> Array:
        """The parameters, or a gradient of them."""
        arrays, others = arrays_and_settings(tree)
        for name, other in others.items():
            if name in self.shapes:  # a sum gives a number for an array with no axes
                arrays[name] = np.asarray(other)
            else:
                require_no_gradient(name, other, self._settings.get(name))
        if (shapes := {name: array.shape for name, array in arrays.items()}) != self.shapes:
            name = next(n for n in {**self.shapes, **shapes} if shapes.get(n) != self.shapes.get(n))
            found, own = (each.get(name, "no array of floats") for each in (shapes, self.shapes))
            raise InputError(f"at {name!r}, the gradient has {found} and the parameters have {own}")
        return np.concatenate([dense(arrays[name]) for name in self.shapes], None, dtype=self.dtype)

    def unpack(self, vector: Array) -> Tree:
        """Each array keeps its dtype. Where that is the vector's, it is a view."""

        def part(name: str, like: Array) -> Array:
            return vector[self.places[name]].reshape(like.shape).astype(like.dtype, copy=False)

        return rebuild(self._like, part)


def checked_parts(tree: Any) -> tuple[dict[str, Array], dict[str, Any]]:
    """(arrays of floats, settings). Numbers that would be passed over in silence are refused."""
    arrays, settings = arrays_and_settings(tree)
    for name, value in settings.items():
        if isinstance(value, np.generic) or is_fixed_array(value):
            continue
        inside = arrays_and_settings(getattr(value, "__dict__", {}))[0]
        if hasattr(value, "__array__") or isinstance(value, ARRAYS) or inside:
            raise InputError(
                f"{name!r} is a {type(value).__name__} with numbers that cannot be trained or "
                "saved; use arrays of real numbers, in dataclasses, tuples, lists and dicts"
            )
    return arrays, settings


def is_fixed_array(value: Any) -> bool:
    """Of whole numbers or booleans, such as a permutation or a mask: saved, but not trained."""
    array: Any = value
    return isinstance(value, ARRAYS) and array.dtype.kind in "iub"
