"""A transformer that predicts one variable of a graph from example rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.checking import as_matches
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.emulation import passes
from refbn.emulation.counting.design import Counting
from refbn.emulation.design import Design
from refbn.emulation.editing import edited
from refbn.emulation.queries import checked_queries
from refbn.emulation.transformer import Weights
from refbn.errors import require_count
from refbn.formats.tables.rows import Data, rows_from
from refbn.nn.layer import Array


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    graph: Graph
    weights: Weights

    @property
    def design(self) -> Design:
        """All that differs between kinds of model. Bare weights read a token for each row."""
        return Counting(self.graph, self.weights)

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
        variables after it in graph.order, is not used. This is predict_plain, made fast. For
        kind="structure" it is a closed form, which each call checks against the weights.

        Either may be a table of state names. The queries may also be one mapping from variables to
        states, or a list of them. `steps` and `start` are for a model that runs EM, as in fit.
        """
        design, rows, queries = self._asked(rows, queries, target, steps=steps, start=start)
        return passes.best_pass(design, rows).predict(queries, target)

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
        design, rows, queries = self._asked(rows, queries, target, steps=steps, start=start)
        return passes.predict_plain(design, rows, queries, target)

    def bound(self, target: str, n_rows: int, matches: ArrayLike) -> Array:
        """The most that predict can differ from fit, in total variation; inf if nothing is proven.

        `matches` is how many of the n_rows agree with the query on the parents and show the target.
        For kind="structure" it is the distance from the plain average over parent sets.
        """
        self.graph.column(target)
        proof, counts = self.design.proof, as_matches(matches, n_rows)
        return proof.bound(target, n_rows, counts) if proof else np.full(counts.shape, np.inf)

    def step_bound(self, n_rows: int) -> float:
        """The most that a loop can differ from one step of EM, in total variation, if that step
        starts from the tables of the loop before; inf if nothing is proven."""
        require_count("n_rows", n_rows)
        return proof.step_bound(n_rows) if (proof := self.design.proof) else np.inf

    def with_weights(self, weights: Weights | Mapping[str, Any]) -> Self:
        """The same model on other weights: all of them, or the changed arrays by dotted name."""
        return replace(self, weights=edited(self.design, weights))

    def _asked(
        self, rows: Data, queries: Data, target: str, **settings: Any
    ) -> tuple[Design, Rows, Rows]:
        rows, queries = rows_from(self.graph, rows), checked_queries(self.graph, queries, target)
        return self.design.prepare(rows, **settings), rows, queries
