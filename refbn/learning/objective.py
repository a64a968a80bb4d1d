"""The loss on a batch of episodes, and its gradient."""

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.emulation.fast.merging import merged_forward
from refbn.emulation.model import Weights
from refbn.emulation.prompt import encode
from refbn.learning.episodes import Episodes
from refbn.nn.layer import Array


def episode_prompt(weights: Weights, graph: Graph, episodes: Episodes) -> Array:
    """The tokens of each episode, in the dtype of the weights.  -> (B, U + Q, width)"""
    prompt = encode(graph, episodes.rows, episodes.queries, episodes.target, weights.reads_parents)
    return prompt.astype(weights.read_in.weight.dtype, copy=False)


def episode_loss(
    weights: Weights, graph: Graph, episodes: Episodes, loss: str
) -> tuple[float, Weights]:
    """(the mean loss against the true conditionals, its gradient)"""
    prompt = episode_prompt(weights, graph, episodes)
    answers, backward = merged_forward(weights, prompt, episodes.copies)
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
