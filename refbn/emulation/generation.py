"""Use a model's predictions: as the tables of a network, or to write new rows."""

import math

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.network import Network
from refbn.bayes.rows import MISSING, Rows, blank_rows, configurations
from refbn.bayes.sampling import draw
from refbn.emulation.distributions import Distributions
from refbn.emulation.model import Model
from refbn.progress import Progress, steps
from refbn.randomness import Seed, generator

MAX_QUERY_CELLS = 2**21  # whole-row queries for a large table are made 16 MB at a time


def emulate(model: Model, rows: ArrayLike, *, progress: Progress | None = None) -> Network:
    """The network whose tables are the model's answers, one query per parent configuration."""
    graph = model.graph
    graph.require_tables_fit()
    predictor = Distributions(model, rows)
    sizes = np.array(graph.sizes)
    batch = max(1, MAX_QUERY_CELLS // len(graph.names))
    tables = {}
    for name in steps(graph.names, progress):
        answers = []
        for start in range(0, math.prod(graph.shape(name)[:-1]), batch):
            queries = configurations(graph, graph.parents[name], slice(start, start + batch))
            if not predictor.design.fills_gaps:
                # The other variables take their states in turn. A blank query would leave block 1
                # nothing to erase, and would get the right answer from a broken one.
                turn = graph.column(name) + start + np.arange(len(queries))
                queries = np.where(queries == MISSING, turn[:, None] % sizes, queries)
            answers.append(predictor.predict(queries, name))
        tables[name] = np.concatenate(answers).reshape(graph.shape(name))
    return Network(graph, tables)


def generate(
    model: Model, rows: ArrayLike, n: int, *, rng: Seed = None, progress: Progress | None = None
) -> Rows:
    """n new rows: predict a variable, draw it, write it into the query, go on.  -> (n, M)"""
    # A generator of its own: with the very uniforms that sampled the prompt, it would replay it.
    graph = model.graph
    rng = generator(int(generator(rng).integers(2**63)))
    predictor = Distributions(model, rows)
    queries = blank_rows(graph, n)
    for name in steps(graph.order, progress):
        probabilities = predictor.predict(queries, name)
        queries[:, graph.column(name)] = draw(probabilities, np.arange(n), rng.random(n))
    return queries
