"""The top-level functions. They turn names, paths and DataFrames into what the rest takes."""

import os
from collections.abc import Sequence

from numpy.typing import ArrayLike

from refbn.bayes import builtin, counting, priors, sampling
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows, as_rows
from refbn.emulation import generation
from refbn.emulation.model import Model
from refbn.errors import InputError, listing, require_type
from refbn.formats.bare_graphs import Parents, binary_graph, parse_model_string
from refbn.formats.networks import network_formatter, read_network
from refbn.formats.output import write_text
from refbn.formats.source import Path, label
from refbn.formats.tables import (
    Data,
    delimiter_for,
    format_rows,
    is_table,
    read_graph_and_rows,
    read_rows,
)
from refbn.learning.evaluation import Score
from refbn.learning.held_out import SPLITS, score_held_out
from refbn.progress import Progress
from refbn.randomness import Seed


def load_network(source: Path, *, rng: Seed = None) -> Network:
    """A built-in network by name, or a network file.

    A bare graph (a model string, an edge list, chain, tree or general) has no tables. Given `rng`,
    it becomes a binary network with random ones.
    """
    found = resolve(source)
    if isinstance(found, Network):
        return found
    if rng is None:
        raise InputError(
            f"{label(source)} is a graph without tables: use load_graph, or give rng= to draw some"
        )
    return priors.random_network(binary_graph(found), rng=rng)


def load_graph(source: Path, *, data: Data = None, states_from_data: bool = False) -> Graph:
    """The graph of anything that load_network takes.

    A bare graph takes its states from `data`, and is binary without it. A network keeps the states
    that it declares, unless `states_from_data` is set.
    """
    found = resolve(source)
    declared = found.graph if isinstance(found, Network) else found
    if data is not None:
        return graph_and_rows(declared, data, states_from_data)[0]
    if states_from_data:
        raise InputError("states_from_data needs data")
    return declared if isinstance(declared, Graph) else binary_graph(declared)


def load_rows(graph: Graph, data: Data) -> Rows:
    """State indices from a table of state names: a path, a mapping of columns or a DataFrame."""
    return read_rows(require_type(graph, Graph), data)


def save_network(network: Network, path: Path) -> None:
    """Write .bif or .json, by the path's extension; add .gz to compress."""
    write_text(path, network_formatter(path)(require_type(network, Network)))


def save_rows(graph: Graph, rows: ArrayLike, path: Path) -> None:
    """Write CSV with state names, or tab-separated text for .tsv; add .gz to compress."""
    delimiter = delimiter_for(path)
    write_text(path, format_rows(graph, as_rows(require_type(graph, Graph), rows), delimiter))


def sample(network: Network, n: int, *, rng: Seed = None) -> Rows:
    """n independent rows of state indices, with columns in graph.names order.  -> (n, M)"""
    return sampling.sample(require_type(network, Network), n, rng=rng)


def fit(graph: Graph, rows: Data, *, prior: float = 0.0) -> Network:
    """The MLE by counting; `prior` is a pseudo-count per cell. `rows` is an array or a table."""
    return counting.fit(graph, _rows(require_type(graph, Graph), rows), prior=prior)


def emulate(model: Model, rows: Data, *, progress: Progress | None = None) -> Network:
    """The network that the model's predictions define, given these rows as its prompt."""
    return generation.emulate(
        model, _rows(require_type(model, Model).graph, rows), progress=progress
    )


def generate(
    model: Model, rows: Data, n: int, *, rng: Seed = None, progress: Progress | None = None
) -> Rows:
    """n new rows from the model, one variable at a time, given these rows as its prompt."""
    rows = _rows(require_type(model, Model).graph, rows)
    return generation.generate(model, rows, n, rng=rng, progress=progress)


def held_out(
    model: Model,
    data: Data,
    *,
    rows: Sequence[int] | None = None,
    splits: int = SPLITS,
    seed: int = 0,
    progress: Progress | None = None,
) -> list[Score]:
    """Log-loss on held-out rows of a table, beside counting, for each context size in `rows`."""
    table = _rows(require_type(model, Model).graph, data)
    return score_held_out(model, table, rows, splits, seed, progress)


def resolve(source: Path) -> Network | Parents:
    """A built-in name, a model string or a file. A built-in name wins; ./asia is the file."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a built-in name, a model string or a path, not {source!r}")
    if isinstance(source, str):
        if source in builtin.NETWORKS:
            return builtin.NETWORKS[source]
        if source in builtin.GRAPHS:
            return parse_model_string(builtin.GRAPHS[source])
        if source.lstrip().startswith("[") and not os.path.exists(source):
            return parse_model_string(source)
    if source != "-" and not os.path.exists(source):
        names = listing([*builtin.NETWORKS, *builtin.GRAPHS])
        raise InputError(f"{label(source)}: no such file, and the built-in names are {names}")
    return read_network(source)


def graph_and_rows(
    declared: Graph | Parents, data: Data, states_from_data: bool
) -> tuple[Graph, Rows]:
    """Both from one reading of the table, which is all that standard input allows."""
    if not isinstance(declared, Graph):
        return read_graph_and_rows(declared, data)
    if states_from_data:
        return read_graph_and_rows(declared.parents, data)
    return declared, read_rows(declared, data)


def _rows(graph: Graph, rows: Data) -> Rows:
    return read_rows(graph, rows) if is_table(rows) else as_rows(graph, rows)
