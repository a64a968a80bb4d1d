"""What a layer is: a pure function that returns (output, backward).

backward(d_output) returns one gradient for each differentiable argument, in order, with that
argument's type and shape: a tuple of them, or the gradient alone where there is only one.
It rereads the inputs and the output, so do not modify them in between.

Axes: T queries, S keys, D model width, H heads, K key width, V value width, ... any batch axes.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from refbn.errors import InputError

Array: TypeAlias = NDArray[Any]  # float32 or float64; a layer keeps the dtype it is given
Mask: TypeAlias = NDArray[np.bool_]  # True where a query may look at a key

Gradients = TypeVar("Gradients")
Output: TypeAlias = tuple[Array, Callable[[Any], Gradients]]
Elementwise: TypeAlias = Callable[[Array], Output[Array]]

Function = TypeVar("Function", bound=Callable[..., Output[Any]])


def layer(forward: Function) -> Function:
    """Make a layer's backward refuse a gradient of the wrong shape, which NumPy would broadcast."""

    @functools.wraps(forward)
    def checked_forward(*args: Any, **kwargs: Any) -> Output[Any]:
        output, backward = forward(*args, **kwargs)
        shape = output.shape

        def checked_backward(d_output: Array) -> Any:
            if np.shape(d_output) != shape:
                raise InputError(
                    f"{forward.__name__} returned shape {shape}, "
                    f"but its backward pass was given shape {np.shape(d_output)}"
                )
            return backward(d_output)

        return output, checked_backward

    return cast(Function, checked_forward)


def identity(x: Array) -> Output[Array]:
    """y = x: what stands in for a dropout or an activation that is switched off."""
    return x, lambda dy: dy


def no_backward(_: Array) -> Any:
    raise InputError("this pass ran with gradients=False, so it has no backward pass")
