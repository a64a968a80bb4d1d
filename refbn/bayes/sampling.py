"""Ancestral sampling: draw each variable after its parents, for all rows at once."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.network import Network
from refbn.bayes.rows import Rows, blank_rows, cell_index
from refbn.bayes.tables import Table
from refbn.randomness import Seed, generator

# A function that draws n rows. Each variable takes n uniform numbers from the next generator.
Sampler: TypeAlias = Callable[[int, Iterator[np.random.Generator]], Rows]


def sample(network: Network, n: int, *, rng: Seed = None) -> Rows:
    """Draw n independent rows of state indices, with columns in graph.names order.  -> (n, M)"""
    rows = blank_rows(network.graph, n)
    return draw_forward(network, network.graph.order, rows, itertools.repeat(generator(rng)))


def draw_forward(
    network: Network, names: Sequence[str], rows: Rows, generators: Iterator[np.random.Generator]
) -> Rows:
    """Draw the named variables in turn, given each row's parents, and write them into the rows."""
    graph = network.graph
    for name, rng in zip(names, generators, strict=False):
        table = network.tables[name].reshape(-1, len(graph.states[name]))
        configuration = cell_index(graph, rows, graph.parents[name])  # each row's line in it
        rows[:, graph.column(name)] = draw(table, configuration, rng.random(len(rows)))
    return rows


def draw(table: Table, which: NDArray[np.int64], uniform: Table) -> NDArray[np.integer]:
    """Draw a state from the distribution table[which[i]] for each i, by inverting its CDF.

    table (C, R); which, uniform (n,), with 0 <= uniform < 1  ->  (n,)

    The state is the number of the distribution's partial sums that are at most uniform[i]. A state
    of probability zero has an empty interval, so it cannot be drawn. That holds for the last states
    too, because dividing by the total makes the CDF end at exactly 1.
    """
    cdf = table.cumsum(axis=1)
    cdf /= cdf[:, -1:]
    states = np.zeros(len(which), dtype=np.min_scalar_type(table.shape[1]))  # small ints add fast
    for threshold in cdf.T[:-1]:
        states += threshold.take(which) <= uniform
    return states
