"""Use a model's predictions: as the tables of a network, or to write new rows.

They go through as_distribution, since those of the paper's construction can be slightly negative.
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.network import Network
from refbn.bayes.rows import Rows, blank_rows, configurations
from refbn.bayes.sampling import draw
from refbn.bayes.tables import as_distribution
from refbn.emulation.model import Model
from refbn.progress import Progress, steps
from refbn.randomness import Seed, generator

MAX_QUERY_CELLS = 2**23  # whole-row queries for a large table are made 64 MB at a time


def emulate(model: Model, rows: ArrayLike, *, progress: Progress | None = None) -> Network:
    """The network whose tables are the model's answers, one query per parent configuration."""
    graph = model.graph
    graph.require_tables_fit()
    batch = max(1, MAX_QUERY_CELLS // len(graph.names))
    tables = {}
    for name in steps(graph.names, progress):
        answers = []
        for start in range(0, math.prod(graph.shape(name)[:-1]), batch):
            queries = configurations(graph, graph.parents[name], slice(start, start + batch))
            answers.append(model.predict(rows, queries, name))
        tables[name] = as_distribution(np.concatenate(answers)).reshape(graph.shape(name))
    return Network(graph, tables)


def generate(
    model: Model, rows: ArrayLike, n: int, *, rng: Seed = None, progress: Progress | None = None
) -> Rows:
    """n new rows: predict a variable, draw it, write it into the query, go on.  -> (n, M)"""
    # A generator of its own: with the very uniforms that sampled the prompt, it would replay it.
    graph, rng = model.graph, generator(int(generator(rng).integers(2**63)))
    queries = blank_rows(graph, n)
    for name in steps(graph.order, progress):
        probabilities = as_distribution(model.predict(rows, queries, name))
        queries[:, graph.column(name)] = draw(probabilities, np.arange(n), rng.random(n))
    return queries
