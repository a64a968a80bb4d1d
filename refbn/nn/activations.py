"""Elementwise nonlinearities. Each keeps the shape of its input."""

import math

import numpy as np
from scipy.special import expit, ndtr

from refbn.errors import InputError, listing
from refbn.nn.layer import Array, Elementwise, Output, layer


@layer
def relu(x: Array) -> Output[Array]:
    """The ReLU activation: y = max(x, 0).

    dx = dy where x > 0, and 0 elsewhere, including at x = 0.
    """
    y = np.maximum(x, 0)
    return y, lambda dy: dy * (y > 0)


@layer
def gelu(x: Array) -> Output[Array]:
    """The GELU activation: y = x Phi(x), where Phi is the normal CDF and phi is its density.

    dx = dy (Phi(x) + x phi(x))
    """
    if x.dtype.itemsize > 8:
        raise InputError(f"gelu has no normal CDF for {x.dtype}; use float64")
    cdf = ndtr(x)

    def backward(dy: Array) -> Array:
        density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
        return dy * (cdf + x * density)

    return x * cdf, backward


@layer
def gelu_tanh(x: Array) -> Output[Array]:
    """GPT-2's approximation of GELU, with the constants a = sqrt(2 / pi) and b = 0.044715.

    y = x (1 + t) / 2,  t = tanh(a (x + b x^3))
    dx = dy ((1 + t) + x (1 - t^2) a (1 + 3 b x^2)) / 2
    """
    a, b = math.sqrt(2 / math.pi), 0.044715
    # Left of -3, 1 + t would lose most of float32's digits.
    t = np.tanh(a * (x + b * x * x * x), dtype=np.result_type(x, np.float64))

    def backward(dy: Array) -> Array:
        slope = ((1 + t) + x * (1 - t * t) * a * (1 + 3 * b * x * x)) / 2
        dx: Array = dy * slope.astype(x.dtype)
        return dx

    return x * (1 + t).astype(x.dtype) / 2, backward


@layer
def silu(x: Array) -> Output[Array]:
    """The SiLU activation, also called swish: y = x s, with s = sigmoid(x).

    dx = dy s (1 + x (1 - s))
    """
    s = expit(x)
    return x * s, lambda dy: dy * s * (1 + x * expit(-x))


@layer
def tanh(x: Array) -> Output[Array]:
    """The hyperbolic tangent: y = tanh(x).

    dx = dy (1 - y^2)
    """
    y = np.tanh(x)
    return y, lambda dy: dy * (1 - y * y)


@layer
def log_softplus(x: Array) -> Output[Array]:
    """The logarithm of softplus: y = ln(s), with s = ln(1 + e^x).

    dx = dy sigmoid(x) / s
    """
    near = np.maximum(x, -40)  # further down y is x to the last digit, and s would underflow
    s = np.logaddexp(0, near)
    return np.log(s) + (x - near), lambda dy: dy * expit(near) / s


ACTIVATIONS: dict[str, Elementwise] = {
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
    "tanh": tanh,
}


def activation(name: str) -> Elementwise:
    if name not in ACTIVATIONS:
        raise InputError(f"activation must be one of {listing(ACTIVATIONS)}, not {name!r}")
    return ACTIVATIONS[name]
