"""The forward pass on a batch of episodes, its loss, and the gradient of that."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.bayes.rows import Rows
from refbn.emulation.merging import merged_blocks
from refbn.emulation.prompt import encode
from refbn.emulation.transformer import Weights
from refbn.learning.episodes import Episodes
from refbn.nn.layer import Array, Output


def episode_forward(
    weights: Weights, graph: Graph, episodes: Episodes, attend: Callable[..., Any] = nn.attention
) -> Output[Weights]:
    """What transformer.forward gives, for each query of each episode.  -> (B, Q, K)"""

    def tokens(rows: Rows, query: bool) -> Array:
        flat = rows.reshape(-1, rows.shape[-1])
        coded = encode(
            graph, flat, episodes.target, query=query, mark_parents=weights.reads_parents
        )
        return coded.reshape(*rows.shape[:2], coded.shape[1])

    parts = tokens(episodes.rows, query=False), tokens(episodes.queries, query=True)
    prompt = np.concatenate(parts, axis=1, dtype=weights.read_in.weight.dtype)
    x, back_in = nn.linear(weights.read_in, prompt)
    attend = partial(attend, scale=weights.scale)
    x, back_blocks = merged_blocks(weights.blocks, x, episodes.copies, attend)
    answers, back_out = nn.linear(weights.read_out, x)

    def backward(d_answers: Array) -> Weights:
        d_out, dx = back_out(d_answers)
        d_blocks, dx = back_blocks(dx)
        return replace(weights, read_in=back_in(dx)[0], blocks=d_blocks, read_out=d_out)

    return answers, backward


def episode_loss(
    weights: Weights, graph: Graph, episodes: Episodes, loss: str
) -> tuple[float, Weights]:
    """(the mean loss against the true conditionals, its gradient)"""
    answers, backward = episode_forward(weights, graph, episodes)
    n_states, d_answers = episodes.truth.shape[-1], np.zeros_like(answers)
    logits, back_logits = nn.log_softplus(answers[..., :n_states])
    if loss == "tv":
        probabilities, back_softmax = nn.softmax(logits)
        value, back_loss = nn.tv_loss(probabilities, episodes.truth)
        d_logits = back_softmax(back_loss(1.0))
    else:
        value, back_loss = nn.soft_cross_entropy(logits, episodes.truth)
        d_logits = back_loss(1.0)
    d_answers[..., :n_states] = back_logits(d_logits)
    return float(value), backward(d_answers)
