"""Arguments and results that come in tuples, lists and dicts."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) in (tuple, list):
        return type(tree)([mapped(function, each) for each in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):  # a named tuple
        return type(tree)(*(mapped(function, each) for each in tree))
    if type(tree) is dict:
        return {key: mapped(function, each) for key, each in tree.items()}
    return function(tree)


def leaves(tree: Any, name: str = "out") -> dict[str, Any]:
    """By names such as out, out0 and out.loss. None is left out."""
    if isinstance(tree, Mapping):
        parts = {f"{name}.{key}": each for key, each in tree.items()}
    elif isinstance(tree, tuple | list):
        parts = {name + str(at) * (len(tree) > 1): each for at, each in enumerate(tree)}
    else:
        return {} if tree is None else {name: tree}
    return {key: leaf for own, each in parts.items() for key, leaf in leaves(each, own).items()}


def input_names(reference: Callable[..., Any], inputs: Sequence[Any]) -> list[str]:
    """The reference's own, where it has them."""
    names: list[str] = []
    with suppress(TypeError, ValueError):  # compiled code may have no signature
        parameters = inspect.signature(getattr(reference, "forward", reference)).parameters.values()
        names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [names[at] if at < len(names) else f"_input{at}" for at in range(len(inputs))]


def gradient_leaves(names: Sequence[str], inputs: Sequence[Any]) -> dict[str, Any]:
    """Every leaf of the inputs, under the name of its gradient."""
    pairs = zip(names, inputs, strict=True)
    return {key: leaf for name, each in pairs for key, leaf in leaves(each, f"d{name}").items()}
