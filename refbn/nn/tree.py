"""Parameters are trees: dataclasses, tuples, lists and dicts with float arrays as leaves.

Anything else in them, such as a head count, is a setting and is carried along unchanged.
"""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse

from refbn.errors import InputError
from refbn.nn.layer import Array

Tree = TypeVar("Tree")
ARRAYS = (np.ndarray, sparse.sparray, sparse.spmatrix)
NUMBERS = (int, float, np.number)


def named_arrays(tree: Any) -> dict[str, Array]:
    """Every leaf under its dotted name, such as "blocks.0.attention.query.weight"."""
    return arrays_and_numbers(tree)[0]


def arrays_and_numbers(tree: Any) -> tuple[dict[str, Array], dict[str, Any]]:
    """The leaves, and the settings that are bare numbers, each under its dotted name."""
    arrays: dict[str, Array] = {}
    numbers: dict[str, Any] = {}

    def collect(node: Any, name: str) -> None:
        if isinstance(node, ARRAYS):
            leaf: Any = node
            if leaf.dtype.kind == "f":
                if name in arrays:
                    raise InputError(f"two arrays have the dotted name {name!r}")
                arrays[name] = leaf
        elif isinstance(node, NUMBERS):
            numbers[name] = node
        else:
            for key, child in _children(node):
                if child is not None:
                    collect(child, f"{name}.{key}" if name else str(key))

    collect(tree, "")
    return arrays, numbers


def with_arrays(tree: Tree, arrays: Mapping[str, Array]) -> Tree:
    """A tree like this one, with the leaves that `arrays` names in place of its own."""
    _require_same_leaves(named_arrays(tree), arrays)
    return rebuild(tree, lambda name, _: arrays[name])


def map_arrays(function: Callable[..., Array], tree: Tree, *others: Tree) -> Tree:
    """A tree of function(leaf, the same leaf of each other tree)."""
    own, rest = named_arrays(tree), [named_arrays(other) for other in others]
    for other in rest:
        _require_same_leaves(own, other)
    return rebuild(tree, lambda name, leaf: function(leaf, *(r[name] for r in rest)))


def as_dtype(tree: Tree, dtype: DTypeLike) -> Tree:
    """A copy with every leaf in this dtype: float32 to train, float64 to check."""
    return map_arrays(lambda leaf: leaf.astype(dtype), tree)


def rebuild(tree: Tree, visit: Callable[[str, Array], Array]) -> Tree:
    """A tree like this one, with visit(dotted name, leaf) in place of each leaf."""

    def rebuilt(node: Any, name: str) -> Any:
        if isinstance(node, ARRAYS):
            leaf: Any = node
            # Arithmetic turns an array with no axes into a scalar, which would stop being a leaf.
            new = visit(name, leaf) if leaf.dtype.kind == "f" else leaf
            return np.asarray(new) if isinstance(new, np.generic) else new
        kind: Any = type(node)
        at = f"{name}." if name else ""
        parts = {
            key: child if child is None else rebuilt(child, f"{at}{key}")
            for key, child in _children(node)
        }
        if _field_names(kind) is not None:
            return kind(**parts)
        if isinstance(node, tuple | list):
            return getattr(node, "_make", kind)(parts.values())  # a named tuple has _make
        return parts if isinstance(node, dict) else node

    new_tree: Tree = rebuilt(tree, "")
    return new_tree


def _children(node: Any) -> Iterable[tuple[Any, Any]]:
    """(key, subtree) for each part of a dataclass, a tuple, a list or a dict."""
    kind: Any = type(node)
    if (fields := _field_names(kind)) is not None:
        return [(field, getattr(node, field)) for field in fields]
    if isinstance(node, dict):
        return node.items()
    return enumerate(node) if isinstance(node, tuple | list) else ()


@cache  # a training step walks several trees, and looking these up took a tenth of its time
def _field_names(kind: Any) -> list[str] | None:
    return [f.name for f in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else None


def _require_same_leaves(own: Mapping[str, Array], other: Mapping[str, Array]) -> None:
    for name in {**own, **other}:
        shapes = [side[name].shape if name in side else "no array" for side in (own, other)]
        if shapes[0] != shapes[1]:
            raise InputError(f"the trees differ at {name!r}: {shapes[0]} against {shapes[1]}")
