"""Where random tables come from."""

from dataclasses import dataclass

import numpy as np

from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.tables import Table
from refbn.randomness import Seed, generator


@dataclass(frozen=True)
class Prior:
    """Each row of each table is drawn on its own from a symmetric Dirichlet distribution.

    Without a concentration it is uniform: on the simplex or, for a binary variable, on (0.1, 0.9),
    as in the paper.
    """

    dirichlet: float | None = None

    @property
    def concentration(self) -> float:
        return 1.0 if self.dirichlet is None else self.dirichlet

    def margin(self, states: int) -> float:
        """The least probability that a state can have."""
        return 0.1 if self.dirichlet is None and states == 2 else 0.0

    def draw(self, shape: tuple[int, ...], rng: np.random.Generator) -> Table:
        """Rows along the last axis."""
        margin = self.margin(shape[-1])
        rows = rng.dirichlet(np.full(shape[-1], self.concentration), size=shape[:-1])
        return margin + (1 - 2 * margin) * rows


def random_network(graph: Graph, *, rng: Seed = None) -> Network:
    """A network with tables from the uniform prior."""
    graph.require_tables_fit()
    rng = generator(rng)
    return Network(graph, {name: Prior().draw(graph.shape(name), rng) for name in graph.names})
