"""Updates on trees of parameters. Each returns new arrays and leaves its arguments alone."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from refbn.errors import InputError, require_number
from refbn.nn.layer import Array
from refbn.nn.tree import Tree, map_arrays, named_arrays


def sgd(parameters: Tree, gradients: Tree, *, rate: float) -> Tree:
    """p - rate * g"""
    require_number("rate", rate)
    return map_arrays(lambda p, g: p - float(rate) * g, parameters, gradients)


@dataclass(frozen=True, eq=False)
class AdamState:
    step: int  # updates so far
    mean: Any  # of the gradient; a tree like the parameters
    square: Any  # of its square


def adamw(
    parameters: Tree,
    gradients: Tree,
    state: AdamState | None = None,
    *,
    rate: float,
    betas: tuple[float, float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> tuple[Tree, AdamState]:
    """Step t of AdamW (Loshchilov and Hutter), which without decay is Adam (Kingma and Ba).

        m = b1 m + (1 - b1) g        v = b2 v + (1 - b2) g^2
        p = p (1 - rate * decay) - rate * (m / (1 - b1^t)) / (sqrt(v / (1 - b2^t)) + epsilon)

    Start with no state, and pass each step's state to the next.
    """
    for name, value in {"rate": rate, "epsilon": epsilon, "weight_decay": weight_decay}.items():
        require_number(name, value)
    b1, b2 = map(float, betas)
    if not (0 <= b1 < 1 and 0 <= b2 < 1):
        raise InputError(f"betas must each be at least 0 and below 1, not {betas}")
    if state is None:
        zeros = map_arrays(np.zeros_like, parameters)
        state = AdamState(0, zeros, zeros)
    t = state.step + 1
    mean = map_arrays(lambda m, g: b1 * m + (1 - b1) * g, state.mean, gradients)
    square = map_arrays(lambda v, g: b2 * v + (1 - b2) * g * g, state.square, gradients)
    kept, stride = float(1 - rate * weight_decay), float(rate / (1 - b1**t))

    def update(p: Array, m: Array, v: Array) -> Array:
        new: Array = kept * p - stride * m / (np.sqrt(v / (1 - b2**t)) + float(epsilon))
        return new

    return map_arrays(update, parameters, mean, square), AdamState(t, mean, square)


def orthogonalise(matrices: Array) -> Array:
    """U S V' -> about U V', by five Newton-Schulz steps (Jordan et al.).  (..., m, n) -> same

    Each step maps every singular value through one odd polynomial. Those of at least 1/300 of the
    Frobenius norm end between 0.68 and 1.21, which is near enough for an update.
    """
    if matrices.shape[-2] > matrices.shape[-1]:
        return orthogonalise(matrices.mT).mT
    x: Array = matrices / (np.linalg.norm(matrices, axis=(-2, -1), keepdims=True) + 1e-20)
    for _ in range(5):
        gram = x @ x.mT.copy()  # NumPy's routine for x @ x.mT itself is slow on small matrices
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    return x


def clip_gradients(gradients: Tree, max_norm: float) -> tuple[Tree, float]:
    """(g * min(1, max_norm / |g|), |g|), with |g| the Euclidean norm of all arrays together."""
    require_number("max_norm", max_norm)
    # In float64, because an exploding float32 gradient overflows when it is squared.
    squares = (np.square(g, dtype=np.float64).sum() for g in named_arrays(gradients).values())
    norm = math.sqrt(sum(squares))
    if not max_norm < norm < math.inf:  # a norm that is not finite is the caller's sign to stop
        return gradients, norm
    return map_arrays(lambda g: g * (float(max_norm) / norm), gradients), norm
