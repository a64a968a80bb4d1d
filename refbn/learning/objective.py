"""The loss on a batch of episodes."""

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.emulation.fast.merging import merged_forward
from refbn.emulation.prompt import encode
from refbn.emulation.transformer import Weights
from refbn.learning.episodes import Episodes
from refbn.nn.layer import Array, Output, identity


def episode_prompt(weights: Weights, graph: Graph, episodes: Episodes) -> Array:
    """The tokens of each episode, in the dtype of the weights.  -> (B, U + Q, width)"""
    prompt = encode(graph, episodes.rows, episodes.queries, episodes.target, weights.reads_parents)
    return prompt.astype(weights.read_in.weight.dtype, copy=False)


def episode_loss(weights: Weights, graph: Graph, episodes: Episodes, loss: str) -> Output[Weights]:
    """The mean loss against the true conditionals. Like any layer, it returns its backward pass."""
    prompt = episode_prompt(weights, graph, episodes)
    answers, back_model = merged_forward(weights, prompt, episodes.copies)
    n_states = episodes.truth.shape[-1]
    logits, back_logits = nn.log_softplus(answers[..., :n_states])
    predicted, back_predicted = nn.softmax(logits) if loss == "tv" else identity(logits)
    compare = nn.tv_loss if loss == "tv" else nn.soft_cross_entropy
    value, back_loss = compare(predicted, episodes.truth)

    def backward(d_value: float) -> Weights:
        d_answers = np.zeros_like(answers)
        d_answers[..., :n_states] = back_logits(back_predicted(back_loss(d_value)))
        return back_model(d_answers)

    return value, backward
