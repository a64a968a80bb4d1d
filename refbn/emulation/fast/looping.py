"""The fast pass of a looped model: one loop at a time, until they have converged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from refbn import nn
from refbn.bayes.em import Schedule
from refbn.bayes.factors import require_possible
from refbn.bayes.rows import Rows, merge
from refbn.bayes.wording import row_number
from refbn.emulation.circuits import match_error
from refbn.emulation.completions import (
    IMPOSSIBLE,
    MAX_COMPLETIONS,
    USE_PLAIN_EM,
    Completions,
    complete,
    encode_context,
    encode_queries,
    stream_layout,
)
from refbn.emulation.design import Design
from refbn.emulation.fast.repeats import FastBlock
from refbn.errors import InputError
from refbn.nn.layer import Array
from refbn.progress import Progress, steps

if TYPE_CHECKING:
    from refbn.emulation.model import Model

LEAST_PROBABILITY = 1e-250  # of a row; the sum circuit needs room below it
MAX_CELLS = 50_000_000  # tokens times the widest layer that is computed for them all at once


@dataclass(frozen=True, eq=False)
class Loop:
    """The fast pass after some loops. It answers queries as the plain pass of that many would."""

    model: "Model"
    design: Design
    blocks: tuple[FastBlock, ...]
    which: NDArray[np.int64]  # (N,): each given row's number among those that were completed
    completions: Completions
    number: int
    contexts: tuple[Array, ...]  # the stream before each block that a query must go through
    weights: Array  # (C,): what this loop's E-step gave each completion
    log_probabilities: Array  # of each completed row, under the tables that this loop gave
    converged: bool

    def predict(self, queries: Rows, target: str) -> Array:
        weights = self.model.weights
        x, _ = nn.linear(weights.read_in, encode_queries(self.model.graph, queries, target))
        for turn, context in enumerate(self.contexts):
            x = self.blocks[turn % len(self.blocks)](x, context)
        return self.design.probabilities(nn.linear(weights.read_out, x)[0], target)


def loops(
    model: "Model", rows: Rows, schedule: Schedule, progress: Progress | None = None
) -> Iterator[Loop]:
    """Each loop in turn. Two shortcuts hold for the weights as built. Equal rows share their
    tokens, whose scores in block M gain ln(copies). And a query needs the last loop alone, which
    clears all that it held.
    """
    graph, design, weights = model.graph, model.design, model.weights
    built = design.construct_arguments
    as_built = built is not None
    leak = match_error(built["sharpness"], len(rows)) if built else math.inf
    merges = leak <= 1e-12 * LEAST_PROBABILITY  # or a row's weights depend on the other rows
    first, which = merge(rows) if merges else (np.arange(len(rows)),) * 2
    completions = complete(graph, rows[first], most_tokens(model))
    x, _ = nn.linear(
        weights.read_in, encode_context(schedule.first_tables(graph, rows), completions)
    )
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
        if as_built:
            _require_in_range(model, rows, logs[which])
        return logs

    logs, converged = by_row(x), False
    contexts: list[Array] = []
    for number in steps(range(1, schedule.most_steps + 1), progress):
        contexts = [] if as_built else contexts
        for block in blocks:
            contexts.append(x)
            x = block(x, x)
        before, logs = logs, by_row(x)
        converged = schedule.has_converged(before, logs)
        shares = np.exp(contexts[-1][1:, stream.slices["log_weight"].start])
        yield Loop(
            model,
            design,
            blocks,
            which,
            completions,
            number,
            tuple(contexts),
            shares,
            logs,
            converged,
        )
        if converged and schedule.steps is None:
            break
    schedule.notice_end(converged)


def most_tokens(model: "Model") -> int:
    heads = [block.attention for block in model.weights.blocks]
    widest = max(max(*each.key.weight.shape, *each.value.weight.shape) for each in heads)
    return min(MAX_COMPLETIONS, MAX_CELLS // int(widest))


def _require_in_range(model: "Model", rows: Rows, logs: Array) -> None:
    excluded = np.where(logs < IMPOSSIBLE / 2, -np.inf, 0)
    require_possible(model.graph, rows, excluded, under="the start")
    if (rare := np.flatnonzero(logs < math.log(LEAST_PROBABILITY))).size:
        exponent = logs[rare[0]] / math.log(10)
        raise InputError(
            f"{row_number(int(rare[0]))} has a probability of 1e{exponent:.0f}, "
            f"and the transformer's logarithm ends at {LEAST_PROBABILITY:g}. {USE_PLAIN_EM}"
        )
