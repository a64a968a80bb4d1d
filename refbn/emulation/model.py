"""A transformer that predicts one variable of a graph from example rows."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows, as_rows
from refbn.emulation.shortcuts import fast_forward
from refbn.emulation.transformer import Weights, forward
from refbn.errors import InputError
from refbn.nn.layer import Array, Mask


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    graph: Graph
    weights: Weights

    def predict(self, rows: ArrayLike, queries: ArrayLike, target: str) -> Array:
        """P(target | query), from the rows in the prompt.  (N, M), (Q, M) -> (Q, states)

        A query must give the target's parents. What it says about the target, and about the
        variables after it in graph.order, is ignored. This is transformer.forward, made fast.
        """
        rows, queries = self._checked(rows, queries, target)
        answers = fast_forward(self.weights, self.graph, rows, queries, target)
        return self._probabilities(answers, target)

    def predict_plain(self, rows: ArrayLike, queries: ArrayLike, target: str) -> Array:
        """predict by the definition: one whole prompt per query, in time and memory N^2."""
        rows, queries = self._checked(rows, queries, target)
        answers = np.empty((len(queries), self.weights.read_out.weight.shape[1]))
        for answer, query in zip(answers, queries, strict=True):
            answer[:] = forward(self.weights, self.graph, rows, query, target)
        return self._probabilities(answers, target)

    def _probabilities(self, answers: Array, target: str) -> Array:
        """The read-out as probabilities.  (..., K) -> (..., states)"""
        return answers[..., : len(self.graph.states[target])]

    def _usable(self, rows: Rows, target: str) -> slice | Mask:
        """The rows that go into the prompt."""
        return slice(None)

    def _prepare(self, rows: Rows, queries: Rows, target: str) -> tuple[Rows, Rows]:
        """What a kind of model does about prompts that it was not made for."""
        return rows, queries

    def _checked(self, rows: ArrayLike, queries: ArrayLike, target: str) -> tuple[Rows, Rows]:
        """The rows and the queries as the weights will read them."""
        self.graph.column(target)
        rows, queries = as_rows(self.graph, rows), as_rows(self.graph, queries, "queries")
        for parent in self.graph.parents[target]:
            if (lacking := queries[:, self.graph.column(parent)] == MISSING).any():
                raise InputError(
                    f"query {lacking.argmax()} has no value for {parent!r}, a parent of {target!r}"
                )
        return self._prepare(rows[self._usable(rows, target)], queries, target)
