"""What the shared arguments stand for: a network, the rows of a prompt, and a trained model."""

from argparse import Namespace
from dataclasses import dataclass

import numpy as np

from refbn import api
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.priors import random_network
from refbn.bayes.rows import Rows
from refbn.cli.terminal import tell
from refbn.errors import InputError
from refbn.formats.bare_graphs import BINARY, Parents, binary_graph
from refbn.formats.source import short_label
from refbn.learning.model import TrainedModel


@dataclass(frozen=True)
class Examples:
    """The rows for a prompt."""

    graph: Graph
    rows: Rows
    truth: Network | None  # known only when the rows were sampled from it
    origin: str


def load_network(
    source: str, rng: np.random.Generator | None, like: Graph | None = None
) -> Network:
    """A bare graph gets random tables. Its states are those of `like`, or else binary."""
    found = api.resolve(source)
    return found if isinstance(found, Network) else _with_tables(found, rng, like)


def load_examples(
    arguments: Namespace, rng: np.random.Generator | None = None, like: Graph | None = None
) -> Examples:
    """The table of --data, or a sample. With no NETWORK, `like` stands for it."""
    source, data = arguments.network, arguments.data
    if data == source == "-":
        raise InputError("standard input can hold the network or the table, but not both")
    if data is None and arguments.states_from_data:
        raise InputError("--states-from-data needs --data")
    found = like.parents if source is None and like else api.resolve(source)
    if data is not None:
        graph, rows = _read_table(found, data, arguments.states_from_data, like)
        return Examples(graph, rows, None, f"from {short_label(data)}")
    network = found if isinstance(found, Network) else _with_tables(found, rng, like)
    n = arguments.default_context if arguments.context is None else arguments.context
    name = f"the graph of {short_label(arguments.model)}" if source is None else short_label(source)
    return Examples(network.graph, api.sample(network, n, rng=rng), network, f"sampled from {name}")


def load_examples_for(
    model: TrainedModel, arguments: Namespace, rng: np.random.Generator
) -> tuple[TrainedModel, Examples]:
    """The model under the examples' state names, and the examples in the model's column order."""
    given = load_examples(arguments, rng, like=model.graph)
    model = model.with_graph(given.graph)
    graph = Graph(model.graph.states, given.graph.parents)
    rows = given.rows[:, [given.graph.column(name) for name in graph.names]]
    truth = None if given.truth is None else Network(graph, given.truth.tables)
    return model, Examples(graph, rows, truth, given.origin)


def _read_table(
    found: Network | Parents, data: str, states_from_data: bool, like: Graph | None
) -> tuple[Graph, Rows]:
    declared = found.graph if isinstance(found, Network) else found
    if like is None:
        return api.graph_and_rows(declared, data, states_from_data)
    if set(like.states.values()) == {BINARY}:  # a model of a bare graph fits any two names
        return _with_both_digits(*api.graph_and_rows(declared, data, states_from_data))
    graph = declared if isinstance(declared, Graph) else _with_states(declared, like)
    return api.graph_and_rows(graph, data, states_from_data)


def _with_tables(parents: Parents, rng: np.random.Generator | None, like: Graph | None) -> Network:
    binary = "" if like else "it is binary and "
    tell(f"notice: this graph has no tables, so {binary}they are drawn from the seed")
    return random_network(_with_states(parents, like) if like else binary_graph(parents), rng=rng)


def _with_states(parents: Parents, like: Graph) -> Graph:
    return Graph({name: like.states.get(name, BINARY) for name in parents}, parents)


def _with_both_digits(graph: Graph, rows: Rows) -> tuple[Graph, Rows]:
    """A column of 0s alone or of 1s alone still has both states."""
    states = {name: BINARY if set(own) < set(BINARY) else own for name, own in graph.states.items()}
    only_ones = np.array([own == BINARY[1:] for own in graph.states.values()])
    return Graph(states, graph.parents), rows + (only_ones & (rows == 0))
