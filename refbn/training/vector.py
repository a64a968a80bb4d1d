"""A tree of parameters as one vector: with dozens of small arrays, Python outweighs the sums."""

import itertools
import math
from typing import Any, Generic

import numpy as np

from refbn.errors import InputError
from refbn.nn.layer import Array
from refbn.nn.tree import Tree, arrays_and_numbers, rebuild


class Packing(Generic[Tree]):
    """Where each array of a tree lies in the vector. Arrays go by name, never by their order."""

    def __init__(self, like: Tree) -> None:
        self._like = like
        arrays, self._settings = arrays_and_numbers(like)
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
        arrays, numbers = arrays_and_numbers(tree)
        for name, number in numbers.items():
            if name in self.shapes:  # a sum gives a number for an array with no axes
                arrays[name] = np.asarray(number)
            elif number != (own := self._settings.get(name, number)):
                # A bare number is a setting, such as an epsilon, which a gradient only carries.
                raise InputError(
                    f"{name!r} has a gradient, but only arrays are trained; write it as "
                    f"np.array({float(own)})"
                )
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


def dense(array: Any) -> Any:
    """A sparse weight has a dense gradient, so it is trained and saved as a dense one."""
    return array.toarray() if hasattr(array, "toarray") else array
