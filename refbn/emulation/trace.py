"""The plain forward pass, with what happens inside it kept to be looked at."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refbn import nn
from refbn.bayes.rows import Rows
from refbn.emulation.merging import MAX_TOKENS, merge
from refbn.emulation.model import Model
from refbn.emulation.prompt import prompt_mask
from refbn.emulation.shortcuts import after_silent_blocks
from refbn.emulation.transformer import prompt_for, streams
from refbn.errors import InputError
from refbn.nn.attention import dot_scores
from refbn.nn.layer import Array, Output


@dataclass(frozen=True, eq=False)
class Trace:
    """U tokens stand for the N rows, since equal ones are merged. The Q queries follow them."""

    rows: Rows  # (N, M), as the model read them
    queries: Rows  # (Q, M), likewise
    token: NDArray[np.int64]  # (N,): the token that stands for each row
    stream: Array  # (U + Q, D): what the last block reads
    scores: Array  # (Q, H, U + Q): from each query, in the last block
    weights: Array  # (Q, H, U + Q): the same, after softmax, for one row of those in a token
    answers: Array  # (Q, states)

    def query_token(self, query: int) -> int:
        return len(self.stream) - len(self.queries) + query


def trace(model: Model, rows: ArrayLike, queries: ArrayLike, target: str) -> Trace:
    """trace(...).answers equals model.predict(rows, queries, target)."""
    rows, queries = model._checked(rows, queries, target)
    token = _tokens(model, rows, target)
    _, first, counts = np.unique(token, return_index=True, return_counts=True)
    if (n := len(first)) > MAX_TOKENS:
        raise InputError(
            f"the model tells {n:,} of these rows apart, and the limit for a trace is "
            f"{MAX_TOKENS:,}; give it fewer rows"
        )
    copies, scale = np.append(counts, np.ones(len(queries))), model.weights.scale
    mask, bias, seen = prompt_mask(n, len(queries)), np.log(copies), []

    def watched(q: Array, k: Array, v: Array) -> Output[tuple[Array, ...]]:
        seen.append((q, k))
        return nn.attention(q, k, v, mask=mask, bias=bias, scale=scale)

    prompt = prompt_for(model.weights, model.graph, rows[first], queries, target)
    *_, before, after = streams(model.weights, prompt, watched)
    q, k = seen[-1]
    scores, _ = dot_scores(q[:, n:], k, scale=scale)  # (H, Q, U + Q)
    weights, _ = nn.attention_weights(q[:, n:], k, mask=mask[n:], bias=bias, scale=scale)
    answers = model._probabilities(nn.linear(model.weights.read_out, after[n:])[0], target)
    by_query = scores.swapaxes(0, 1), weights.swapaxes(0, 1) / copies
    return Trace(rows, queries, token, before, *by_query, answers)


def _tokens(model: Model, rows: Rows, target: str) -> NDArray[np.int64]:
    """Number the rows from 0, alike if they are equal after the silent blocks.  (N, M) -> (N,)"""
    chunks = after_silent_blocks(model.weights, model.graph, target, rows, query=False)
    if not (parts := [merge(chunk) for chunk in chunks]):
        return np.empty(0, np.int64)
    _, overall = merge(np.concatenate([distinct for distinct, _ in parts]))
    by_chunk = np.split(
        overall, np.cumsum([len(distinct) for distinct, _ in parts[:-1]], dtype=int)
    )
    return np.concatenate([own[which] for own, (_, which) in zip(by_chunk, parts, strict=True)])
