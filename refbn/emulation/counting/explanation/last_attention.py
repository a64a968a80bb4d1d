"""Where queries look in the last block, for prompts that are too long to trace."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from refbn import nn
from refbn.bayes.distinct import merge
from refbn.bayes.rows import Rows
from refbn.emulation.counting.fast.merging import MAX_TOKENS, merged_forward
from refbn.emulation.design import Design
from refbn.emulation.prompt import encode
from refbn.errors import InputError
from refbn.nn.attention import dot_scores
from refbn.nn.layer import Array


@dataclass(frozen=True, eq=False)
class Context:
    """U tokens stand for the N rows, since those that the model cannot tell apart are merged."""

    rows: Rows  # (U, M)
    token: NDArray[np.int64]  # (N,): the token that stands for each row
    copies: NDArray[np.int64]  # (U,)


@dataclass(frozen=True, eq=False)
class LastAttention:
    """The Q queries follow the U tokens of the context."""

    stream: Array  # (U + Q, D): what the last block reads
    scores: Array  # (Q, H, U + Q)
    weights: Array  # (Q, H, U + Q): the same, after softmax, for one row of those in a token
    answers: Array  # (Q, R), from the read-out


def merged_context(rows: Rows, columns: Sequence[int]) -> Context:
    first, token = merge(rows[:, columns])
    if len(first) > MAX_TOKENS:
        raise InputError(
            f"the model tells {len(first):,} of these rows apart, and the limit for an explanation "
            f"is {MAX_TOKENS:,}; give it fewer rows"
        )
    return Context(rows[first], token, np.bincount(token))


def last_attention(design: Design, context: Context, queries: Rows, target: str) -> LastAttention:
    """The rows and queries are as the design has read them. There is at least one query."""
    weights, recorder = design.weights, nn.Recorder()
    prompt = encode(design.graph, context.rows, queries, target, weights.reads_parents)
    answers, _ = merged_forward(weights, prompt, context.copies, gradients=False, recorder=recorder)
    last = recorder.calls[-1]
    scores, _ = dot_scores(last.q, last.k, scale=weights.scale)  # (H, Q, U + Q)
    for_one_row = last.weights() / np.append(context.copies, np.ones(len(queries)))
    by_query = scores.swapaxes(0, 1), for_one_row.swapaxes(0, 1)
    return LastAttention(recorder.streams[-1], *by_query, answers)
