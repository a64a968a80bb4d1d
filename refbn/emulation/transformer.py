"""The model's plain forward pass: read in, run the blocks, read out the query."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from refbn import nn
from refbn.bayes.graph import Graph
from refbn.bayes.rows import Rows
from refbn.emulation.prompt import encode, prompt_mask
from refbn.nn.attention import Attend
from refbn.nn.layer import Array


@dataclass(frozen=True, eq=False)
class Weights:
    read_in: nn.Linear  # S + M + 1 -> D
    blocks: tuple[nn.Block, ...]
    read_out: nn.Linear  # D -> K, the largest number of states
    scale: float | None = 1.0  # on the attention scores; the constructions leave them unscaled
    reads_parents: bool = False  # the prompt has the parents slice too


def forward(weights: Weights, graph: Graph, rows: Rows, query: Rows, target: str) -> Array:
    """The definition of a prediction, at a cost of N^2.  rows (N, M), query (M,) -> (K,)

    There are no positions, so the order of the rows cannot matter.
    """
    prompt = prompt_for(weights, graph, rows, query[None], target)
    attend = partial(nn.attention, mask=prompt_mask(len(rows), 1), scale=weights.scale)
    x = streams(weights, prompt, attend)[-1]
    answer, _ = nn.linear(weights.read_out, x[-1])
    return answer


def prompt_for(weights: Weights, graph: Graph, rows: Rows, queries: Rows, target: str) -> Array:
    """The rows and then the queries, as tokens.  (N, M), (Q, M) -> (N + Q, S + M + 1)"""
    tokens = partial(encode, graph, target=target, mark_parents=weights.reads_parents)
    return np.concatenate([tokens(rows, query=False), tokens(queries, query=True)])


def streams(weights: Weights, prompt: Array, attend: Attend) -> list[Array]:
    """The residual stream after the read-in, and after each block.  Each is (tokens, D)."""
    x, _ = nn.linear(weights.read_in, prompt)
    found = [x]
    for block in weights.blocks:
        x, _ = nn.block(block, x, attend=attend)
        found.append(x)
    return found
