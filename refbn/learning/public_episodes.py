"""Episodes as plain arrays, for a model of your own."""

from typing import NamedTuple

import numpy as np

from refbn.bayes.graph import Graph
from refbn.bayes.rows import Rows, show_only
from refbn.bayes.tables import Table
from refbn.errors import InputError, require_count, require_type
from refbn.learning.episodes import Episodes, draw_episodes
from refbn.learning.settings import TablePrior, choose_settings, given_prior
from refbn.randomness import Seed, generator

MAX_CELLS = 10**8


class Episode(NamedTuple):
    """A prompt of `rows`, some `queries` about a `target`, and the `truth` that answers them.

    `episodes` returns a list of these. A missing cell is -1.
    """

    rows: Rows
    """An (N, M) array from a fresh network. As in the paper, its rows stop at the target."""
    queries: Rows
    """A (Q, M) array of more rows, which show only the variables before the target."""
    target: str
    """The variable to predict."""
    truth: Table
    """A (Q, states) array with the probability of each state of the target, given each query."""


def episodes(
    graph: Graph,
    *,
    rows: int = 50,
    episodes: int = 64,
    queries: int = 1,
    target: str | None = None,
    table_prior: TablePrior | None = None,
    dirichlet: float | None = None,
    rng: Seed = None,
) -> list[Episode]:
    """Draw prompts with their true answers, each from a fresh network on the graph.

    Args:
        graph: The variables and edges that every network has.
        rows: In each prompt.
        episodes: How many to draw.
        queries: In each episode.
        target: The variable to predict. By default the variables take turns.
        table_prior: "mixture", "paper", or a function `draw(graph, rng)` that gives a `Network`.
            The default is that of `train`.
        dirichlet: Draw each row of each table from a Dirichlet of this concentration instead.
        rng: A seed or a NumPy generator.

    >>> import refbn
    >>> first, *others = refbn.episodes(refbn.load_graph("sprinkler"), rows=20, rng=0)
    >>> first.rows.shape, first.queries.shape, first.truth.shape, len(others)
    ((20, 4), (1, 4), (1, 2), 63)
    """
    settings = choose_settings(require_type(graph, Graph), **given_prior(table_prior, dirichlet))
    for name, value, least in ("rows", rows, 0), ("episodes", episodes, 0), ("queries", queries, 1):
        require_count(name, value, least)
    if (cells := int(episodes) * (int(rows) + int(queries)) * len(graph.names)) > MAX_CELLS:
        raise InputError(
            f"these episodes would hold {cells:,} cells, and the limit is {MAX_CELLS:,}"
        )
    targets, rng, found = graph.order if target is None else [target], generator(rng), []
    for i in range(episodes):
        batch = draw_episodes(
            graph, settings, targets[i % len(targets)], int(rows), 1, int(queries), rng
        )
        found += one_by_one(graph, batch, rng)
    return found


def one_by_one(graph: Graph, batch: Episodes, rng: np.random.Generator) -> list[Episode]:
    """A batch holds equal rows only once, so they are copied, and shuffled as a sample would be."""
    queries = show_only(graph, batch.queries, graph.earlier(batch.target))
    return [
        Episode(
            rng.permutation(rows.repeat(copies.astype(np.int64), axis=0)),
            asked,
            batch.target,
            truth,
        )
        for rows, copies, asked, truth in zip(
            batch.rows, batch.copies, queries, batch.truth, strict=True
        )
    ]
