"""The top-level functions. They turn names, paths and DataFrames into what the rest takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refbn.api.examples import match_table
from refbn.bayes import counting, em, inference, priors
from refbn.bayes.checking import Given, as_evidence, as_rows, notice_left_out
from refbn.bayes.em import Schedule
from refbn.bayes.factors import in_batches, require_possible
from refbn.bayes.fast_counting import fast_counts
from refbn.bayes.graph import Graph
from refbn.bayes.labels import is_named_row
from refbn.bayes.names import distinct_names
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.bayes.tables import Table
from refbn.emulation import generation, tracing
from refbn.emulation.model import Model
from refbn.emulation.queries import queries_from, query_from
from refbn.errors import InputError, notify, require_number, require_type
from refbn.formats.networks.bare_graphs import binary_graph
from refbn.formats.networks.files import network_formatter, resolve
from refbn.formats.output import write_text
from refbn.formats.source import Path, label
from refbn.formats.tables.rows import (
    Data,
    Latent,
    ReadOptions,
    as_columns,
    is_table,
    read_graph_and_rows,
    read_rows,
    rows_from,
)
from refbn.formats.tables.spelling import Speller
from refbn.formats.tables.writer import delimiter_for, format_rows
from refbn.learning.evaluation import Score
from refbn.learning.held_out import SPLITS, score_held_out
from refbn.progress import Progress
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


def sample(network: Network, n: int, *, rng: Seed = None, given: Given = None) -> Rows:
    """n independent rows of state indices, with columns in graph.names order.  -> (n, M)

    `given` maps some variables to the names of their states. The rows are then drawn from the exact
    posterior, however rare that evidence is.
    """
    evidence = as_evidence(require_type(network, Network).graph, given)
    return inference.sample_given(network, n, evidence, rng)


def query(network: Network, targets: str | Sequence[str], *, given: Given = None) -> Table:
    """The exact posterior of a variable, or the joint one of several, with an axis for each."""
    graph = require_type(network, Network).graph
    names = distinct_names([targets] if isinstance(targets, str) else targets, "the targets")
    if not names:
        raise InputError("a query needs at least one target")
    return inference.posterior(network, names, as_evidence(graph, given))


def impute(
    network: Network,
    rows: Data,
    *,
    rng: Seed = None,
    most_likely: bool = False,
    progress: Progress | None = None,
) -> Rows:
    """The rows with their missing cells drawn from the posterior, or set to its joint mode."""
    rows = rows_from(require_type(network, Network).graph, rows)
    return inference.impute(network, rows, rng, most_likely, progress)


def expected_counts(network: Network, rows: Data) -> dict[str, Table]:
    """The E-step: how many rows fall in each cell of each table, on average over their gaps."""
    graph = require_type(network, Network).graph
    rows = rows_from(graph, rows)
    batches = in_batches(graph, rows)
    logs, counts = em.expected_counts(graph, network.tables, rows, np.ones(len(rows)), batches)
    require_possible(graph, rows, logs)
    return counts


def fit(
    graph: Graph,
    rows: Data,
    *,
    prior: float = 0.0,
    missing: str | None = None,
    steps: int | None = None,
    start: Network | str | None = None,
    tolerance: float | None = None,
    rng: Seed = 0,
    progress: Progress | None = None,
) -> Network:
    """The MLE; `prior` is a pseudo-count per cell. `rows` is an array or a table.

    missing="skip" counts, and leaves a row out of the tables for which it lacks a cell. So does the
    default, with a notice. missing="em" uses every cell, and returns an EMFit. It takes `steps`
    steps, or as many as convergence needs, from `start`: a network, "uniform" or "random".
    """
    by_em = missing is not None and em.uses_em(missing)
    schedule = Schedule(steps, start, tolerance, rng)
    rows = rows_from(require_type(graph, Graph), rows)
    require_number("prior", prior, most=counting.MAX_PRIOR)
    if by_em:
        return em.fit_em(graph, rows, prior, schedule, progress)
    schedule.require_unused('give --missing em (in Python, missing="em")')
    network = counting.estimate(graph, fast_counts(graph, rows), prior)
    if missing is None:
        notice_left_out(rows, 'missing="em"')
    return network


def emulate(
    model: Model,
    rows: Data,
    *,
    steps: int | None = None,
    start: Network | str | None = None,
    tolerance: float | None = None,
    rng: Seed = 0,
    progress: Progress | None = None,
) -> Network:
    """The network that the model's predictions define, given these rows as its prompt.

    `steps`, `start`, `tolerance` and `rng` are for a model that runs EM, as in fit.
    """
    model, rows = prompt_for(model, rows)
    network = generation.emulate(model, rows, Schedule(steps, start, tolerance, rng), progress)
    _notice_left_out(model, rows)
    return network


def generate(
    model: Model,
    rows: Data,
    n: int,
    *,
    rng: Seed = None,
    given: Given = None,
    steps: int | None = None,
    start: Network | str | None = None,
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> Rows:
    """n new rows from the model, one variable at a time, given these rows as its prompt.

    With `given`, they are drawn as by sample, from the network that emulate returns.
    """
    matched, rows = prompt_for(model, rows)
    if matched.graph != model.graph:
        notify(
            "the new rows are indices of the table's states, sorted, and not of the model's; "
            "match_table gives a model whose graph has those names"
        )
    schedule, evidence = Schedule(steps, start, tolerance, rng), as_evidence(matched.graph, given)
    new = generation.generate(matched, rows, n, evidence, rng, schedule, progress)
    _notice_left_out(model, rows)
    return new


def trace(
    model: Model,
    rows: Data,
    query: ArrayLike | Mapping[str, Any],
    target: str,
    *,
    steps: int | None = None,
    start: Network | str | None = None,
) -> tracing.Trace:
    """The plain pass for one query, with every stream and every attention weight.

    The query is a row of state indices, or maps some variables to the names of their states. Each
    one that it leaves out then gets the commonest state among the rows that agree so far.
    """
    model, rows = prompt_for(model, rows)
    given: Any = query
    if is_named_row(model.graph, query):
        query = query_from(model.graph, rows, target, dict(given))
    else:
        query = queries_from(model.graph, query)
    return tracing.trace(model, rows, query, target, Schedule(steps, start))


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
    return score_held_out(*prompt_for(model, data), rows, splits, seed, progress)


def prompt_for(model: Model, rows: Data) -> tuple[Model, Rows]:
    """The rows, and the model for them: itself, unless a table has other names for its states."""
    graph = require_type(model, Model).graph
    if not is_table(rows := as_columns(graph, rows)):
        return model, as_rows(graph, rows)
    matched, indices = match_table(model, rows)
    return (model if _spelled_alike(graph, matched.graph) else matched), indices


def _notice_left_out(model: Model, rows: Rows) -> None:
    if not model.design.runs_em:
        notice_left_out(rows, 'construct(kind="em")')


def _spelled_alike(graph: Graph, other: Graph) -> bool:
    """As 0 and 1 are with 0.0 and 1.0."""
    spellers = {
        name: Speller(states)
        for name, states in graph.states.items()
        if states != other.states[name]
    }
    return all(
        (found := speller.find(state)) is not None and found[1] == index
        for name, speller in spellers.items()
        for index, state in enumerate(other.states[name])
    )
