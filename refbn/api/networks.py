"""The top-level functions on a network: sample it, fit it, and ask it questions."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from refbn.bayes import counting, em, inference
from refbn.bayes.checking import Given, as_evidence, notice_left_out
from refbn.bayes.em import Schedule
from refbn.bayes.factors import in_batches, require_possible
from refbn.bayes.fast_counting import fast_counts
from refbn.bayes.graph import Graph
from refbn.bayes.names import distinct_names
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.bayes.tables import Table
from refbn.errors import InputError, require_number, require_type
from refbn.formats.tables.rows import (
    Data,
    rows_from,
)
from refbn.progress import Progress
from refbn.randomness import Seed


def sample(network: Network, n: int, *, rng: Seed = None, given: Given = None) -> Rows:
    """n independent rows of state indices, with columns in graph.names order.  -> (n, M)

    `given` maps some variables to the names of their states. The rows are then drawn from the exact
    posterior, however rare that evidence is.
    """
    evidence = as_evidence(require_type(network, Network).graph, given)
    return inference.sample_given(network, n, evidence, rng)


def query(network: Network, targets: str | Sequence[str], *, given: Given = None) -> Table:
    """The exact posterior of a variable, or the joint one of several, with an axis for each."""
    graph = require_type(network, Network).graph
    names = distinct_names([targets] if isinstance(targets, str) else targets, "the targets")
    if not names:
        raise InputError("a query needs at least one target")
    return inference.posterior(network, names, as_evidence(graph, given))


def impute(
    network: Network,
    rows: Data,
    *,
    rng: Seed = None,
    most_likely: bool = False,
    progress: Progress | None = None,
) -> Rows:
    """The rows with their missing cells drawn from the posterior, or set to its joint mode."""
    rows = rows_from(require_type(network, Network).graph, rows)
    return inference.impute(network, rows, rng, most_likely, progress)


def expected_counts(network: Network, rows: Data) -> dict[str, Table]:
    """The E-step: how many rows fall in each cell of each table, on average over their gaps."""
    graph = require_type(network, Network).graph
    rows = rows_from(graph, rows)
    batches = in_batches(graph, rows)
    logs, counts = em.expected_counts(graph, network.tables, rows, np.ones(len(rows)), batches)
    require_possible(graph, rows, logs)
    return counts


def fit(
    graph: Graph,
    rows: Data,
    *,
    prior: float = 0.0,
    missing: str | None = None,
    steps: int | None = None,
    start: Network | str | None = None,
    tolerance: float | None = None,
    rng: Seed = 0,
    progress: Progress | None = None,
) -> Network:
    """The MLE; `prior` is a pseudo-count per cell. `rows` is an array or a table.

    missing="skip" counts, and leaves a row out of the tables for which it lacks a cell. So does the
    default, with a notice. missing="em" uses every cell, and returns an EMFit. It takes `steps`
    steps, or as many as convergence needs, from `start`: a network, "uniform" or "random".
    """
    by_em = missing is not None and em.uses_em(missing)
    schedule = Schedule(steps, start, tolerance, rng)
    rows = rows_from(require_type(graph, Graph), rows)
    require_number("prior", prior, most=counting.MAX_PRIOR)
    if by_em:
        return em.fit_em(graph, rows, prior, schedule, progress)
    schedule.require_unused('give --missing em (in Python, missing="em")')
    network = counting.estimate(graph, fast_counts(graph, rows), prior)
    if missing is None:
        notice_left_out(rows, 'missing="em"')
    return network
