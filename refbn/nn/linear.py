"""The linear layer."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from refbn.errors import InputError
from refbn.nn.arrays import unbroadcast
from refbn.nn.layer import Array, Output, layer
from refbn.nn.tree import Summarised


@dataclass(frozen=True, eq=False, repr=False)
class Linear(Summarised):
    """The parameters of `linear`.

    `weight` is W, of shape (in, out). It may be a scipy.sparse array, if it is mostly zeros.
    `bias` is b, of shape (out,), or None.
    """

    weight: Any
    bias: Array | None = None


@layer
def linear(p: Linear, x: Array) -> Output[tuple[Linear, Array]]:
    """Multiply each row of x by a matrix, and add a bias.

    y = x W + b.  (..., in) -> (..., out)
    dW = x' dy,  db = the sum of dy over rows,  dx = dy W'
    """
    if p.weight.ndim != 2 or x.shape[-1:] != p.weight.shape[:1]:
        raise InputError(f"x of shape {x.shape} does not fit a weight of shape {p.weight.shape}")
    n_in, n_out = p.weight.shape
    if p.bias is not None and p.bias.shape != (n_out,):
        raise InputError(f"a bias of shape {p.bias.shape} does not fit a weight {p.weight.shape}")
    rows = x.reshape(math.prod(x.shape[:-1]), n_in)  # one matrix product, whatever the batch axes
    y = rows @ p.weight
    if p.bias is not None:
        y = np.add(y, p.bias, out=y if y.dtype == p.bias.dtype else None)

    def backward(dy: Array) -> tuple[Linear, Array]:
        d_rows = dy.reshape(len(rows), n_out)
        d_bias = None if p.bias is None else unbroadcast(d_rows, (n_out,))
        return Linear(rows.T @ d_rows, d_bias), (d_rows @ p.weight.T).reshape(x.shape)

    return y.reshape(*x.shape[:-1], n_out), backward
