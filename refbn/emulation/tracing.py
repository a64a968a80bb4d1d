"""The plain forward pass, with what happens inside it kept to be looked at."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from refbn import nn
from refbn.bayes.checking import as_queries, as_rows
from refbn.bayes.rows import Rows, show_only
from refbn.emulation.fast.merging import MAX_TOKENS
from refbn.emulation.model import Model
from refbn.emulation.prompt import encode
from refbn.emulation.transformer import forward
from refbn.errors import InputError
from refbn.nn.layer import Array

MAX_STREAM_CELLS = 10**8  # tokens times width, which is 800 MB for each stream


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The tokens are the rows that the model read, in order, and then the query."""

    row_indices: NDArray[np.int64]  # (tokens - 1,): where those rows stand among the given ones
    query: Rows  # (M,): what the model was shown of it
    prompt: Array  # (tokens, width)
    streams: list[Array]  # each (tokens, D): before each block, and after the last
    attention: list[Array]  # each (heads, tokens, tokens): from a token, to a token
    answer: Array  # (states,)

    def __repr__(self) -> str:
        return f"<Trace of {len(self.prompt):,} tokens through {len(self.attention)} blocks>"


def trace(model: Model, rows: ArrayLike, query: ArrayLike, target: str) -> Trace:
    """trace(...).answer equals model.predict_plain(rows, [query], target)[0]."""
    graph, design, weights = model.graph, model.design, model.weights
    given = design.accept(as_rows(graph, rows))
    queries = as_queries(graph, query, target, single=True)
    rows, queries, used = design.read(given, queries, target)
    if len(rows) > (most := min(MAX_TOKENS, MAX_STREAM_CELLS // weights.read_in.weight.shape[1])):
        raise InputError(
            f"a trace holds every token's stream and attention, so it takes at most {most:,} rows "
            f"with this model, not {len(rows):,}"
        )
    prompt = encode(graph, rows, queries, target, weights.reads_parents)
    recorder = nn.Recorder()
    answer = design.probabilities(forward(weights, prompt, recorder), target)
    shown = show_only(graph, queries[0], graph.earlier(target))
    return Trace(
        np.arange(len(given))[used], shown, prompt, recorder.streams, recorder.attention, answer
    )
