"""The top-level functions that read and write networks, graphs and rows."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from refbn.bayes import priors
from refbn.bayes.em import gaps_are_states
from refbn.bayes.graph import Graph
from refbn.bayes.names import NO_VALUE
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.errors import InputError, listing, notify, require_type
from refbn.formats.networks.bare_graphs import binary_graph
from refbn.formats.networks.files import network_formatter, resolve
from refbn.formats.networks.portable import with_portable_names
from refbn.formats.output import write_text
from refbn.formats.source import Path, label
from refbn.formats.tables.columns.wishes import BinsWanted, Wishes
from refbn.formats.tables.columns.writing import draw_objects
from refbn.formats.tables.options import Latent, ReadOptions
from refbn.formats.tables.rows import Data, as_columns, read_rows, read_table, rows_from
from refbn.formats.tables.writer import delimiter_for, format_rows, missing_mark
from refbn.randomness import Seed, independent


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
    bins: BinsWanted = None,
    missing: str | None = None,
) -> Graph:
    """The graph of anything that load_network takes.

    A bare graph takes its states from `data`, and is binary without it. A network keeps the states
    that it declares, unless `states_from_data` is set. `bins` cuts columns of numbers or dates as
    in discover. With missing="state", a variable gets a state for the gaps in its column.
    `encoding`, `rename`, `latent` and `header` are as for load_rows.
    """
    found = resolve(source, encoding)
    declared = found.graph if isinstance(found, Network) else found
    if data is not None:
        extra: dict[str, Any] = {
            "wishes": Wishes(bins=bins),
            "gaps_are_states": gaps_are_states(missing),
        }
        options = ReadOptions(encoding, rename, latent, header, **extra)
        return read_table(declared, as_columns(None, data), options, states_from_data).graph
    for name, given in {
        "rename": rename,
        "latent": latent,
        "states_from_data": states_from_data,
        "bins": bins is not None,
        "missing": missing,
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
    unknown: str = "refuse",
) -> Rows:
    """State indices from a table of state names: a path, a mapping of columns or a DataFrame.

    `encoding` is that of a file that is not Unicode. `rename` maps columns to their variables.
    `latent` names the variables that are never observed, or maps them to their numbers of states.
    With header=False, a file's columns are V1, V2 and so on. With unknown="missing", a cell that is
    no state of its variable is read as a gap, with a notice.
    """
    table = as_columns(require_type(graph, Graph), data)
    return read_rows(graph, table, ReadOptions(encoding, rename, latent, header, unknown=unknown))


def save_network(network: Network, path: Path, *, portable: bool = False) -> None:
    """Write .bif or .json, by the path's extension; add .gz to compress.

    With `portable`, names that pgmpy or pyAgrum would not read are changed, with a notice of each.
    """
    formatter, network = network_formatter(path), require_type(network, Network)
    write_text(path, formatter(with_portable_names(network) if portable else network))


def save_rows(graph: Graph, rows: Data, path: Path) -> None:
    """Write CSV with state names, or tab-separated text for .tsv; add .gz to compress."""
    delimiter = delimiter_for(path)
    write_text(path, format_rows(graph, [rows_from(require_type(graph, Graph), rows)], delimiter))


def to_columns(
    graph: Graph, rows: Data, *, like: Data = None, rng: Seed = None
) -> dict[str, list[Any]]:
    """Each variable's state names, with None for an empty cell. This undoes load_rows.

    `like` is the real table. The values are then as it has them: numbers, dates or booleans. For a
    bin, one is drawn between neighbouring real values in that bin, at the column's precision.
    """
    rows = rows_from(require_type(graph, Graph), rows)
    options, generator = ReadOptions(unknown="missing", is_partial=True), independent(rng, 3)
    real = {} if like is None else read_table(graph, as_columns(graph, like), options).columns
    if like is not None and (absent := [name for name in graph.names if name not in real]):
        notify(f"the real table has no column for {listing(absent)}, so state names are given")
    columns = {}
    for (name, states), own in zip(graph.states.items(), rows.T, strict=True):
        gap = missing_mark(name, states) if NO_VALUE in states else None  # None is then that state
        names = np.array([*(None if s == NO_VALUE else s for s in states), gap], dtype=object)
        drawn = draw_objects(real[name], own, names, generator) if name in real else names[own]
        columns[name] = drawn.tolist()
    return columns
