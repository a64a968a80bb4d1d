"""The forward pass: a transformer writes pseudo-counts, which are added to the real counts.

    a = strength * softmax(logits),    P(state | configuration) = (n + a) / sum(n + a)

The blocks take turns: they attend across configurations, across columns, and across states.
"""

from dataclasses import replace
from functools import partial
from itertools import cycle, islice

import numpy as np

from refbn import nn
from refbn.emulation.transformer import Weights
from refbn.learning.any_table.tokens import (
    CONFIGURATION_FEATURES,
    STATE_FEATURES,
    TOKEN_WIDTH,
    Prompt,
    state_pairs,
)
from refbn.nn.attention import Attend
from refbn.nn.layer import Array, Output

AXES = ("configurations", "columns", "states")
MAX_LOG_STRENGTH = 6.0  # so the pseudo-counts sum to at most 404, whatever the weights are


def pseudo_counts(
    weights: Weights, prompt: Prompt, *, gradients: bool = True, recorder: nn.Recorder | None = None
) -> Output[Weights]:
    """-> (..., J, K). backward gives the gradient of the weights."""
    tokens = prompt.tokens.reshape(*prompt.tokens.shape[:-4], -1, TOKEN_WIDTH)
    attends = list(islice(cycle(_along_each_axis(prompt)), len(weights.blocks)))
    x, back_read_in = nn.linear(weights.read_in, tokens)
    x, back_stack = nn.stack(
        weights.stack, x, attend=attends, gradients=gradients, recorder=recorder
    )
    votes, back_read_out = nn.linear(weights.read_out, x)
    a, back_votes = _from_votes(votes.reshape(*prompt.tokens.shape[:-1], 2))

    def backward(d_a: Array) -> Weights:
        d_read_out, dx = back_read_out(back_votes(d_a).reshape(votes.shape))
        d_stack, dx = back_stack(dx)
        d_read_in, _ = back_read_in(dx)
        return replace(weights, read_in=d_read_in, blocks=d_stack.blocks, read_out=d_read_out)

    return a, backward


def posterior_mean(counts: Array, a: Array) -> Array:
    """(n + a) / sum(n + a), in float64.  (..., K) -> same"""
    total = np.add(counts, a, dtype=np.float64)
    return np.asarray(total / total.sum(axis=-1, keepdims=True))


def _along_each_axis(prompt: Prompt) -> list[Attend]:
    """A configuration sees the keys and itself, so one query cannot change another's answer."""
    grid = prompt.tokens.shape[-4:-1]
    # Across configurations, the scores have the axes (..., heads, C, K, J, J).
    pairs = prompt.pairs[..., None, :, None, :, :, :].astype(prompt.tokens.dtype)
    mask = prompt.is_key[..., None, None, None, None, :] | np.eye(grid[0], dtype=bool)
    within_lines: list[Attend] = [
        partial(nn.relative_attention, pairs=pairs, mask=mask),
        nn.attention,
        partial(nn.relative_attention, pairs=state_pairs(grid[2])),
    ]
    return [
        partial(nn.axial_attention, grid=grid, axis=axis, attend=attend)
        for axis, attend in enumerate(within_lines)
    ]


def _from_votes(votes: Array) -> Output[Array]:
    """Each token votes on its state's logit and on the strength.  (..., C, K, 2) -> (..., K)

    The logits are summed over the columns, as naive Bayes would. The log of the strength is the
    mean of its votes, squashed by a tanh to within MAX_LOG_STRENGTH of zero.
    """
    n_columns, n_states = votes.shape[-3:-1]
    shares, back_softmax = nn.softmax(votes[..., 0].sum(axis=-2))
    squashed, back_tanh = nn.tanh(votes[..., 1].mean(axis=(-2, -1))[..., None] / MAX_LOG_STRENGTH)
    strength = np.exp(MAX_LOG_STRENGTH * squashed)
    a = strength * shares

    def backward(d_a: Array) -> Array:
        d_logits = back_softmax(strength * d_a)
        d_mean = back_tanh((a * d_a).sum(axis=-1, keepdims=True))
        d_votes = np.empty_like(votes)
        d_votes[..., 0] = d_logits[..., None, :]
        d_votes[..., 1] = d_mean[..., None, :] / (n_columns * n_states)
        return d_votes

    return a, backward


def initial_weights(width: int, blocks: int, heads: int, hidden: int, seed: int) -> Weights:
    """In float32. The read-out is zero, so the model starts by adding one row, shared evenly."""
    rng = np.random.default_rng([seed, 0])
    plain = nn.init_stack(width, blocks, heads, hidden=hidden, norm="rms", rng=rng).blocks

    def with_bias(block: nn.Block, n_features: int) -> nn.Block:
        query = nn.init_linear(width, width + heads * n_features, rng=rng)
        return replace(block, attention=replace(block.attention, query=query))

    biased = map(with_bias, plain, cycle((CONFIGURATION_FEATURES, 0, STATE_FEATURES)))
    read_in = nn.init_linear(TOKEN_WIDTH, width, rng=rng)
    read_out = nn.Linear(np.zeros((width, 2)), np.zeros(2))
    return nn.as_dtype(Weights(read_in, tuple(biased), read_out, scale=None), np.float32)
