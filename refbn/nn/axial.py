"""Attention for tokens that lie on a grid, and a learned bias on what is known of each pair."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from refbn.errors import InputError, require_count
from refbn.nn.arrays import as_array, require_broadcast
from refbn.nn.attention import Attend, attention, require_shapes
from refbn.nn.layer import Array, Mask, Output, layer


@layer
def axial_attention(
    q: Array, k: Array, v: Array, *, grid: Sequence[int], axis: int, attend: Attend = attention
) -> Output[tuple[Array, ...]]:
    """Attention along one axis of a grid, such as within each row of a table (Ho et al.).

    q, k (..., T, K), v (..., T, V) -> (..., T, V)

    A token attends to the tokens on its own line of the grid. The layer only moves tokens, so its
    backward pass moves their gradients back, and gives (dq, dk, dv).

    Args:
        grid: The shape of the grid, which the T tokens fill in row-major order.
        axis: The axis along which the lines run, counted from 0.
        attend: The attention within a line. It sees each line as a sequence of its own, in arrays
            of shape (..., the other axes, grid[axis], K).
    """
    require_count("axis", axis, most=len(grid) - 1)
    if any(x.shape[-2:-1] != (math.prod(grid),) for x in (q, k, v)):
        raise InputError(
            f"a grid of {tuple(grid)} does not hold the tokens of q {q.shape}, k {k.shape} and "
            f"v {v.shape}"
        )
    along = axis - len(grid) - 1  # counted from the end, so that batch axes do not matter

    def as_lines(x: Array) -> Array:
        return np.moveaxis(x.reshape(*x.shape[:-2], *grid, x.shape[-1]), along, -2)

    def as_tokens(x: Array) -> Array:
        return np.moveaxis(x, -2, along).reshape(*v.shape[:-1], x.shape[-1])

    y, back_attend = attend(as_lines(q), as_lines(k), as_lines(v))

    def backward(dy: Array) -> tuple[Array, ...]:
        dq, dk, dv, *rest = back_attend(as_lines(dy))
        return as_tokens(dq), as_tokens(dk), as_tokens(dv), *rest

    return as_tokens(y), backward


@layer
def relative_attention(
    q: Array, k: Array, v: Array, *, pairs: Array, mask: Mask | None = None
) -> Output[tuple[Array, ...]]:
    """Attention with a bias that each query chooses from F features of a pair (Shaw et al.).

    bias[t, s] = r[t] . pairs[t, s],  where r is the last F entries of the query
    dr[t] = the sum over s of d_bias[t, s] pairs[t, s]

    q (..., T, K + F), k (..., S, K), v (..., S, V), pairs (..., T, S, F) -> (..., T, V)

    The bias is learned, since a query is a learned function of its token. backward gives
    (dq, dk, dv).

    Args:
        pairs: What is known of each query and key together, such as how far apart they are. It is
            a constant, and its batch axes broadcast.
        mask: True where a query may look at a key. It broadcasts to (..., T, S).
    """
    pairs = as_array("pairs", pairs).astype(q.dtype, copy=False)
    if pairs.ndim < 3 or min(q.ndim, k.ndim) < 2 or q.shape[-1] != k.shape[-1] + pairs.shape[-1]:
        raise InputError(
            "relative attention needs q (..., T, K + F), k (..., S, K) and pairs (..., T, S, F), "
            f"but got q {q.shape}, k {k.shape}, pairs {pairs.shape}"
        )
    content, relative = np.split(q, [k.shape[-1]], axis=-1)
    require_shapes(content, k, v)
    require_broadcast("pairs", pairs, (*q.shape[:-1], k.shape[-2], pairs.shape[-1]))
    y, back_attention = attention(
        content, k, v, bias=(pairs @ relative[..., None])[..., 0], mask=mask
    )

    def backward(dy: Array) -> tuple[Array, ...]:
        d_content, dk, dv, d_bias = back_attention(dy)
        d_relative = (d_bias[..., None, :] @ pairs)[..., 0, :]
        return np.concatenate([d_content, d_relative], axis=-1), dk, dv

    return y, backward
