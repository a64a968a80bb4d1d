"""The fast pass of the looped model: the weights run one loop at a time, on fast_block.py.

Two more shortcuts need the proof. Equal rows share their tokens, whose scores in block M gain
ln(copies). And a query goes through the last loop alone, since each loop clears what it held.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from refbn import nn
from refbn.bayes.distinct import merge
from refbn.bayes.em import Schedule
from refbn.bayes.factors import require_possible
from refbn.bayes.graph import Graph
from refbn.bayes.rows import Rows
from refbn.bayes.wording import row_number
from refbn.emulation.circuits import match_error
from refbn.emulation.comparison import Pass
from refbn.emulation.design import Design
from refbn.emulation.em.fast_block import FastBlock
from refbn.emulation.em.tokens import (
    IMPOSSIBLE,
    LEAST_PROBABILITY,
    MAX_COMPLETIONS,
    USE_PLAIN_EM,
    Completions,
    complete,
    encode_context,
    encode_queries,
    stream_layout,
)
from refbn.emulation.generation import Predict
from refbn.emulation.transformer import Weights
from refbn.errors import InputError
from refbn.nn.layer import Array
from refbn.progress import Progress, steps

MAX_CELLS = 50_000_000  # tokens times the widest layer that is computed for them all at once


@dataclass(frozen=True, eq=False)
class Loop(Pass):
    """The fast pass after some loops. It answers queries as the plain pass of that many would."""

    number: int
    predict_before: Predict | None  # after the loop before
    which: NDArray[np.int64]  # (N,): each given row's number among those that were completed
    completions: Completions
    log_weights: Array  # (C,): what this loop's E-step gave each completion
    log_likelihood: float  # of the rows, under the tables that this loop gave
    converged: bool


def loops(
    design: Design, rows: Rows, schedule: Schedule, progress: Progress | None = None
) -> Iterator[Loop]:
    """Each loop in turn, for the schedule's steps or until they have converged."""
    graph, weights, proof = design.graph, design.weights, design.proof
    leak = match_error(proof.sharpness, len(rows)) if proof else math.inf
    merges = leak <= 1e-12 * LEAST_PROBABILITY  # or a row's weights depend on the other rows
    first, which = merge(rows) if merges else (np.arange(len(rows)),) * 2
    completions = complete(graph, rows[first], most_tokens(weights))
    context = encode_context(schedule.first_tables(graph, rows), completions)
    x, _ = nn.linear(weights.read_in, context)
    stream = stream_layout(graph)
    if x.shape[1] != stream.width:
        raise InputError(f"a looped model's stream has the width {stream.width}, not {x.shape[1]}")
    log_copies = np.append(0, np.log(np.bincount(which))[completions.row])
    blocks = tuple(
        FastBlock(block, weights.scale, log_copies if position == 1 else 0)
        for position, block in enumerate(weights.blocks)
    )

    def by_row(x: Array) -> Array:
        """ln P(row), to know when to stop, and that the next logarithm is within its range."""
        logs = np.full(len(first), -np.inf)
        np.logaddexp.at(logs, completions.row, x[1:, stream.slices["joint"].start])
        if proof:
            _require_in_range(graph, rows, logs[which])
        return logs

    logs, converged, predict = by_row(x), False, None
    contexts: list[Array] = []  # the stream before each block that a query must go through
    for number in steps(range(1, schedule.most_steps + 1), progress):
        contexts = [] if proof else contexts
        for block in blocks:
            contexts.append(x)
            x = block(x, x)
        logs_before, logs = logs, by_row(x)
        converged = schedule.has_converged(logs_before, logs)
        predict_before, predict = predict, partial(_answers, design, blocks, tuple(contexts))
        yield Loop(
            "fast",
            predict,
            number,
            predict_before,
            which,
            completions,
            log_weights=contexts[-1][1:, stream.slices["log_weight"].start],
            log_likelihood=float(logs[which].sum()),
            converged=converged,
        )
        if converged and schedule.steps is None:
            break
    schedule.notice_end(converged)


def most_tokens(weights: Weights) -> int:
    heads = [block.attention for block in weights.blocks]
    widest = max(max(*each.key.weight.shape, *each.value.weight.shape) for each in heads)
    return min(MAX_COMPLETIONS, MAX_CELLS // int(widest))


def _answers(
    design: Design,
    blocks: Sequence[FastBlock],
    contexts: Sequence[Array],
    queries: Rows,
    target: str,
) -> Array:
    x, _ = nn.linear(design.weights.read_in, encode_queries(design.graph, queries, target))
    for turn, context in enumerate(contexts):
        x = blocks[turn % len(blocks)](x, context)
    return design.answer(nn.linear(design.weights.read_out, x)[0], target)


def _require_in_range(graph: Graph, rows: Rows, logs: Array) -> None:
    excluded = np.where(logs < IMPOSSIBLE / 2, -np.inf, 0)
    require_possible(graph, rows, excluded, under="the start")
    if (rare := np.flatnonzero(logs < math.log(LEAST_PROBABILITY))).size:
        exponent = logs[rare[0]] / math.log(10)
        raise InputError(
            f"{row_number(int(rare[0]))} has a probability of 1e{exponent:.0f}, "
            f"and the transformer's logarithm ends at {LEAST_PROBABILITY:g}. {USE_PLAIN_EM}"
        )
