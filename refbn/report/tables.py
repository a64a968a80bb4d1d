"""A fitted network's tables, each row beside the number of observations behind it."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.network import Network
from refbn.bayes.wording import conditional, parent_states
from refbn.markup import printable
from refbn.report.text import columns


def describe_tables(network: Network, counts: Mapping[str, NDArray[Any]]) -> Iterator[str]:
    graph = network.graph
    for name, table in network.tables.items():
        parents, states = graph.parents[name], graph.states[name]
        matches = counts[name].sum(axis=-1).ravel()
        lines = [
            [*given, as_count(n), *(f"{p:.4f}" for p in row)]
            for given, n, row in zip(
                parent_states(graph, name), matches, table.reshape(-1, len(states)), strict=True
            )
        ]
        title = conditional(name, ", ".join(parents))
        yield f"{printable(title)}\n{columns([*parents, 'rows', *states], lines, len(parents))}\n\n"


def as_count(n: Any) -> str:
    """An expected count has a fraction."""
    return f"{n:,}" if isinstance(n, np.integer) else f"{n:,.1f}"
