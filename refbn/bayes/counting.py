"""Maximum likelihood by counting: what the transformer is compared with."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import MISSING, Rows
from refbn.bayes.tables import as_distribution
from refbn.errors import require_number

MAX_PRIOR = 1e100  # a pseudo-count per cell; this keeps the sum of a row far from overflow


def count(graph: Graph, rows: Rows, name: str) -> NDArray[np.int64]:
    """How many rows fall in each cell of a variable's table.  (N, M) -> graph.shape(name)

    A row that lacks the variable or one of its parents is left out of this table only.
    """
    family = rows[:, [graph.column(member) for member in (*graph.parents[name], name)]]
    complete = family[(family != MISSING).all(axis=1)]
    counts = np.zeros(graph.shape(name), dtype=np.int64)
    np.add.at(counts, tuple(complete.T), 1)  # counts[cells] += 1 would count a repeated row once
    return counts


def estimate(graph: Graph, counts: Mapping[str, NDArray[np.int64]], prior: float) -> Network:
    """P(x | parents) = (count(parents, x) + prior) / (count(parents) + prior * states).

    With no prior this is the MLE, and a parent configuration that never occurs gets the uniform
    distribution. With one it is the mean of the Dirichlet posterior.
    """
    require_number("prior", prior, most=MAX_PRIOR)
    return Network(graph, {name: as_distribution(n + float(prior)) for name, n in counts.items()})


def fit(graph: Graph, rows: Rows, *, prior: float = 0.0) -> Network:
    """Count the rows for each variable, and normalise the counts into its table."""
    return estimate(graph, {name: count(graph, rows, name) for name in graph.names}, prior)
