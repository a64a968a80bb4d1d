"""The rows for a prompt: from a table or a sample, and matched to a model if there is one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.priors import random_network
from refbn.bayes.rows import Rows
from refbn.bayes.sampling import sample
from refbn.emulation.model import Model
from refbn.errors import InputError, notify, require_type
from refbn.formats.networks.bare_graphs import BINARY, Parents, binary_graph
from refbn.formats.networks.files import resolve
from refbn.formats.source import Path
from refbn.formats.tables.rows import Data, ReadOptions, read_graph_and_rows, read_rows

AnyModel = TypeVar("AnyModel", bound=Model)


@dataclass(frozen=True)
class Examples:
    graph: Graph
    rows: Rows
    truth: Network | None = None  # known only when the rows were sampled from it
    is_drawn: bool = False  # the truth's tables are random ones


def match_table(
    model: AnyModel,
    data: Data,
    *,
    network: Path | None = None,
    states_from_data: bool = False,
    encoding: str | None = None,
    rename: Mapping[str, str] | None = None,
    header: bool = True,
) -> tuple[AnyModel, Rows]:
    """(the model under the table's state names, the table as rows of that model's graph)

    A model that was trained on a bare graph fits any two names in each column. Other names come
    from `network`, or from the table with `states_from_data`. A construction keeps its own.
    `encoding`, `rename` and `header` are as for load_rows.
    """
    options = ReadOptions(encoding, rename, header=header)
    if not require_type(model, Model).design.any_state_names:
        if network is not None or states_from_data:
            raise InputError("only a trained model takes other states; construct one for them")
        return model, read_rows(model.graph, data, options)
    model, examples = match_examples(
        model, read_examples(network, data, states_from_data, options, model.graph)
    )
    return model, examples.rows


def read_examples(
    network: Path | None,
    data: Data,
    states_from_data: bool,
    options: ReadOptions,
    like: Graph | None = None,
) -> Examples:
    """A bare graph takes its states from `like`, if there is one. With no network, so do edges."""
    if isinstance(data, str) and data == network == "-":
        raise InputError("standard input can hold the network or the table, but not both")
    found = _declared(network, options.encoding, like)
    declared = found.graph if isinstance(found, Network) else found
    if like is not None and set(like.states.values()) == {BINARY}:
        if isinstance(declared, Graph) and not states_from_data:
            return Examples(declared, read_rows(declared, data, options))
        return Examples(*read_graph_and_rows(declared, data, options, True, usual=BINARY))
    if like is not None and not isinstance(declared, Graph):
        declared = _with_states(declared, like)
    return Examples(*read_graph_and_rows(declared, data, options, states_from_data))


def sample_examples(
    network: Path | None,
    n: int,
    rng: np.random.Generator | None,
    encoding: str | None,
    like: Graph | None = None,
) -> Examples:
    truth = network_with_tables(declared := _declared(network, encoding, like), rng, like)
    return Examples(truth.graph, sample(truth, n, rng=rng), truth, truth is not declared)


def match_examples(model: AnyModel, given: Examples) -> tuple[AnyModel, Examples]:
    """A trained model under the examples' state names, and the examples in its column order."""
    trained: Any = model
    model = trained.with_graph(given.graph)
    graph = Graph(model.graph.states, given.graph.parents)
    rows = given.rows[:, [given.graph.column(name) for name in graph.names]]
    truth = None if given.truth is None else Network(graph, given.truth.tables)
    return model, Examples(graph, rows, truth, given.is_drawn)


def network_with_tables(
    found: Network | Parents, rng: np.random.Generator | None, like: Graph | None = None
) -> Network:
    """A bare graph gets random tables. Its states are those of `like`, or else binary."""
    if isinstance(found, Network):
        return found
    binary = "" if like else "it is binary and "
    notify(f"this graph has no tables, so {binary}they are drawn from the seed")
    return random_network(_with_states(found, like) if like else binary_graph(found), rng=rng)


def _declared(network: Path | None, encoding: str | None, like: Graph | None) -> Network | Parents:
    if network is None and like is not None:
        return like.parents
    return resolve(network, encoding)


def _with_states(parents: Parents, like: Graph) -> Graph:
    return Graph({name: like.states.get(name, BINARY) for name in parents}, parents)
