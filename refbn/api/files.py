"""The top-level functions that read and write networks, graphs and rows."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes import priors
from refbn.bayes.checking import as_rows
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.errors import InputError, require_type
from refbn.formats.networks.bare_graphs import binary_graph
from refbn.formats.networks.files import network_formatter, resolve
from refbn.formats.output import write_text
from refbn.formats.source import Path, label
from refbn.formats.tables.rows import (
    Data,
    Latent,
    ReadOptions,
    as_columns,
    read_graph_and_rows,
    read_rows,
)
from refbn.formats.tables.writer import delimiter_for, format_rows
from refbn.randomness import Seed


def load_network(source: Path, *, rng: Seed = None, encoding: str | None = None) -> Network:
    """A built-in network by name, or a network file.

    A bare graph (a model string, an edge list, chain, tree or general) has no tables. Given `rng`,
    it becomes a binary network with random ones. `encoding` is as for load_rows.
    """
    found = resolve(source, encoding)
    if isinstance(found, Network):
        return found
    if rng is None:
        raise InputError(
            f"{label(source)} is a graph without tables: use load_graph, or give rng= to draw some"
        )
    return priors.random_network(binary_graph(found), rng=rng)


def load_graph(
    source: Path,
    *,
    data: Data = None,
    states_from_data: bool = False,
    encoding: str | None = None,
    rename: Mapping[str, str] | None = None,
    latent: Latent = None,
    header: bool = True,
) -> Graph:
    """The graph of anything that load_network takes.

    A bare graph takes its states from `data`, and is binary without it. A network keeps the states
    that it declares, unless `states_from_data` is set.
    `encoding`, `rename`, `latent` and `header` are as for load_rows.
    """
    found = resolve(source, encoding)
    declared = found.graph if isinstance(found, Network) else found
    if data is not None:
        options = ReadOptions(encoding, rename, latent, header)
        return read_graph_and_rows(declared, data, options, states_from_data)[0]
    for name, given in {
        "rename": rename,
        "latent": latent,
        "states_from_data": states_from_data,
    }.items():
        if given:
            raise InputError(f"{name} needs data")
    return declared if isinstance(declared, Graph) else binary_graph(declared)


def load_rows(
    graph: Graph,
    data: Data,
    *,
    encoding: str | None = None,
    rename: Mapping[str, str] | None = None,
    latent: Latent = None,
    header: bool = True,
) -> Rows:
    """State indices from a table of state names: a path, a mapping of columns or a DataFrame.

    `encoding` is that of a file that is not Unicode. `rename` maps columns to their variables.
    `latent` names the variables that are never observed, or maps them to their numbers of states.
    With header=False, a file's columns are V1, V2 and so on.
    """
    table = as_columns(require_type(graph, Graph), data)
    return read_rows(graph, table, ReadOptions(encoding, rename, latent, header))


def save_network(network: Network, path: Path) -> None:
    """Write .bif or .json, by the path's extension; add .gz to compress."""
    write_text(path, network_formatter(path)(require_type(network, Network)))


def save_rows(graph: Graph, rows: ArrayLike, path: Path) -> None:
    """Write CSV with state names, or tab-separated text for .tsv; add .gz to compress."""
    delimiter = delimiter_for(path)
    write_text(path, format_rows(graph, [as_rows(require_type(graph, Graph), rows)], delimiter))


def to_columns(graph: Graph, rows: ArrayLike) -> dict[str, list[str | None]]:
    """Each variable's state names, with None where one is missing. This undoes load_rows."""
    rows = as_rows(require_type(graph, Graph), rows)
    names = (
        np.array([*states, None], dtype=object) for states in graph.states.values()
    )  # -1 is last
    return {
        name: own[column].tolist()
        for name, own, column in zip(graph.names, names, rows.T, strict=True)
    }
