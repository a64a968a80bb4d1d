"""A transformer that predicts one variable of a graph from example rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.checking import as_matches, as_queries
from refbn.bayes.em import Schedule
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.emulation.design import Design
from refbn.emulation.editing import edited
from refbn.emulation.queries import queries_from
from refbn.emulation.transformer import Weights, forward
from refbn.errors import require_count
from refbn.formats.tables.rows import Data, rows_from
from refbn.nn.layer import Array


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    graph: Graph
    weights: Weights

    @property
    def design(self) -> Design:
        """All that differs between models, apart from their weights."""
        return Design(self.graph)

    def predict_plain(
        self,
        rows: Data,
        queries: Data,
        target: str,
        *,
        steps: int | None = None,
        start: Network | str | None = None,
    ) -> Array:
        """predict by the definition: one whole prompt per query, in time and memory N^2."""
        graph, design, schedule = self.graph, self.design, Schedule(steps, start)
        rows = design.accept(rows_from(graph, rows))
        queries = as_queries(graph, queries_from(graph, queries), target)
        answers = np.empty((len(queries), self.weights.read_out.weight.shape[1]))
        for i, query in enumerate(queries):
            tokens = design.tokens(self, rows, query[None], target, schedule)
            answers[i] = forward(self.weights, tokens.prompt, mask=tokens.mask, loops=tokens.loops)
        return design.probabilities(answers, target)

    def predict(
        self,
        rows: Data,
        queries: Data,
        target: str,
        *,
        steps: int | None = None,
        start: Network | str | None = None,
    ) -> Array:
        """P(target | query), from the rows in the prompt.  (N, M), (Q, M) -> (Q, states)

        A query must give the target's parents. What it says about the target, and about the
        variables after it in graph.order, is ignored. This is predict_plain, made fast.

        Either may be a table of state names. The queries may also be one mapping from variables to
        states, or a list of them. `steps` and `start` are for a model that runs EM, as in fit.
        """
        design = self.design
        rows = design.accept(rows_from(self.graph, rows))
        queries = as_queries(self.graph, queries_from(self.graph, queries), target)
        return design.predictor(self, rows, Schedule(steps, start)).predict(queries, target)

    def bound(self, target: str, n_rows: int, matches: ArrayLike) -> Array:
        """The most that predict can differ from fit, in total variation; inf if nothing is proven.

        `matches` is how many of the n_rows agree with the query on the parents and show the target.
        For kind="structure" it is the distance from the plain average over parent sets.
        """
        self.graph.column(target)
        return self.design.bound(target, n_rows, as_matches(matches, n_rows))

    def step_bound(self, n_rows: int) -> float:
        """The most that a loop can differ from one step of EM, in total variation, if that step
        starts from the tables of the loop before; inf if nothing is proven."""
        require_count("n_rows", n_rows)
        return self.design.step_bound(n_rows)

    def with_weights(self, weights: Weights | Mapping[str, Any]) -> Self:
        """The same model on other weights: all of them, or the changed arrays by dotted name."""
        return replace(self, weights=edited(self.weights, weights, self.design))
