"""A transformer that predicts one variable of a graph from example rows, and its plain pass."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from refbn import nn
from refbn.bayes.checking import as_matches, as_queries, as_rows
from refbn.bayes.graph import Graph
from refbn.emulation.design import Design
from refbn.emulation.editing import edited
from refbn.emulation.fast import Predictor
from refbn.emulation.prompt import encode, prompt_mask
from refbn.nn.layer import Array


@dataclass(frozen=True, eq=False)
class Weights:
    read_in: nn.Linear  # a token -> D
    blocks: tuple[nn.Block, ...]
    read_out: nn.Linear  # D -> K, the largest number of states
    scale: float | None = 1.0  # on the attention scores; the constructions leave them unscaled
    reads_parents: bool = False  # a token has the parents slice too

    @property
    def stack(self) -> nn.Stack:
        return nn.Stack(tuple(self.blocks))


def forward(weights: Weights, prompt: Array, recorder: nn.Recorder | None = None) -> Array:
    """The plain pass: read in, run the blocks, read out the query.  (N + 1, width) -> (K,)

    There are no positions, so the order of the rows cannot matter.
    """
    mask = prompt_mask(len(prompt) - 1, 1)
    attend = partial(nn.attention, scale=weights.scale)
    x, _ = nn.linear(weights.read_in, prompt)
    x, _ = nn.stack(weights.stack, x, mask=mask, attend=attend, gradients=False, recorder=recorder)
    answer, _ = nn.linear(weights.read_out, x[-1])
    return answer


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    graph: Graph
    weights: Weights

    @property
    def design(self) -> Design:
        """All that differs between models, apart from their weights."""
        return Design(self.graph)

    def predict_plain(self, rows: ArrayLike, queries: ArrayLike, target: str) -> Array:
        """predict by the definition: one whole prompt per query, in time and memory N^2."""
        graph, design = self.graph, self.design
        rows = design.accept(as_rows(graph, rows))
        rows, queries, _ = design.read(rows, as_queries(graph, queries, target), target)
        answers = np.empty((len(queries), self.weights.read_out.weight.shape[1]))
        for i, query in enumerate(queries):
            prompt = encode(graph, rows, query[None], target, self.weights.reads_parents)
            answers[i] = forward(self.weights, prompt)
        return design.probabilities(answers, target)

    def predict(self, rows: ArrayLike, queries: ArrayLike, target: str) -> Array:
        """P(target | query), from the rows in the prompt.  (N, M), (Q, M) -> (Q, states)

        A query must give the target's parents. What it says about the target, and about the
        variables after it in graph.order, is ignored. This is predict_plain, made fast.
        """
        return Predictor(self, rows).predict(as_queries(self.graph, queries, target), target)

    def bound(self, target: str, n_rows: int, matches: ArrayLike) -> Array:
        """The most that predict can differ from fit, in total variation; inf if nothing is proven.

        `matches` is how many of the n_rows agree with the query on the parents and show the target.
        """
        self.graph.column(target)
        return self.design.bound(target, n_rows, as_matches(matches, n_rows))

    def with_weights(self, weights: Weights | Mapping[str, Any]) -> Self:
        """The same model on other weights: all of them, or the changed arrays by dotted name."""
        return replace(self, weights=edited(self, weights))
