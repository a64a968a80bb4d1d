"""The top-level functions on a network: sample it, fit it, and ask it questions."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from refbn.api.files import to_columns
from refbn.bayes import counting, em, inference
from refbn.bayes.batches import in_batches
from refbn.bayes.checking import Given, as_evidence, as_rows, notice_left_out
from refbn.bayes.em import Schedule
from refbn.bayes.factors import require_possible
from refbn.bayes.fast_counting import fast_counts
from refbn.bayes.graph import MAX_PARENTS, Graph
from refbn.bayes.names import distinct_names
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.bayes.tables import Table
from refbn.bayes.wording import Place, row_number
from refbn.errors import InputError, listing, notify, require_number, require_type
from refbn.formats.tables.dataset import Dataset
from refbn.formats.tables.options import ReadOptions
from refbn.formats.tables.rows import Data, as_columns, is_table, read_table, rows_from
from refbn.progress import Progress
from refbn.randomness import Seed


def sample(
    network: Network, n: int, *, rng: Seed = None, given: Given = None, do: Given = None
) -> Rows:
    """n independent rows of state indices, with columns in graph.names order.  -> (n, M)

    `given` maps some variables to the names of their states. The rows are then drawn from the exact
    posterior, however rare that evidence is. `do` is as for query.
    """
    network, evidence = after_doing(network, do, given)
    return inference.sample_given(network, n, evidence, rng)


def query(
    network: Network,
    targets: str | Sequence[str],
    *,
    given: Given = None,
    do: Given = None,
    data: Data = None,
    progress: Progress | None = None,
) -> Table:
    """The exact posterior of a variable, or the joint one of several, with an axis for each.

    `do` maps variables to the states that an intervention sets. That means something only if the
    edges are causes. With `data`, an array or a table, the answer has a first axis for its rows,
    and each is the posterior given that row's other cells. `given` and `do` hold for every row.
    """
    network, evidence = after_doing(network, do, given)
    graph, names = network.graph, as_targets(network.graph, targets)
    if data is None:
        return inference.posterior(network, names, evidence)
    fixed = as_evidence(graph, do) | evidence
    if is_table(data := as_columns(graph, data)):
        table = read_for_query(graph, data, ReadOptions(), names, fixed)
        return query_rows(network, names, table.rows, fixed, progress, table.place)
    return query_rows(network, names, as_rows(graph, data), fixed, progress, row_number)


def after_doing(network: Network, do: Given, given: Given) -> tuple[Network, dict[str, int]]:
    """(the network after the intervention, the evidence)"""
    graph = require_type(network, Network).graph
    done, evidence = as_evidence(graph, do, "do"), as_evidence(graph, given)
    if both := [name for name in done if evidence.get(name, done[name]) != done[name]]:
        raise InputError(f"{both[0]!r} is set to one state, and given as another")
    return inference.intervene(network, done), evidence


def as_targets(graph: Graph, targets: str | Sequence[str]) -> tuple[str, ...]:
    names = distinct_names([targets] if isinstance(targets, str) else targets, "the targets")
    if not names:
        raise InputError("a query needs at least one target")
    if len(names) > MAX_PARENTS + 1:
        raise InputError(f"a query has at most {MAX_PARENTS + 1} targets, not {len(names):,}")
    for name in names:
        graph.column(name)  # refuses one that is not there
    return names


def read_for_query(
    graph: Graph, data: Data, options: ReadOptions, targets: Sequence[str], fixed: Collection[str]
) -> Dataset:
    """The targets' own columns are not read, so they may hold anything or be absent."""
    options = replace(options, is_partial=True, keeps_empty_rows=True, unread=targets)
    table = read_table(graph, data, options)
    said = {*targets, *fixed, *options.latent_sizes()}
    if absent := [name for name in graph.names if name not in table.columns and name not in said]:
        notify(f"the table has no column for {listing(absent)}, so each row leaves them unknown")
    if replaced := [name for name in fixed if name in table.columns]:
        notify(f"the table's own cells of {listing(replaced)} give way to the state for all rows")
    return table


def query_rows(
    network: Network,
    targets: Sequence[str],
    rows: Rows,
    fixed: Mapping[str, int],
    progress: Progress | None,
    place: Place,
) -> Table:
    if both := [name for name in targets if name in fixed]:
        raise InputError(f"the target {both[0]!r} cannot also have one state for all the rows")
    rows = rows.copy()
    rows[:, [network.graph.column(name) for name in fixed]] = list(fixed.values())
    return inference.posteriors(network, targets, rows, progress, place)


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
    missing="state" adds a state for the gaps of each variable that has some, and then counts.
    """
    by_em = missing is not None and em.uses_em(missing)
    schedule = Schedule(steps, start, tolerance, rng)
    rows, as_states = as_columns(require_type(graph, Graph), rows), em.gaps_are_states(missing)
    if as_states or is_table(rows):
        columns = rows if is_table(rows) else to_columns(graph, rows)
        table = read_table(graph, columns, ReadOptions(gaps_are_states=as_states))
        graph, rows = table.graph, table.rows
        if missing is None:
            table.notice_gaps()
    rows = as_rows(graph, rows)
    require_number("prior", prior, most=counting.MAX_PRIOR)
    if by_em:
        return em.fit_em(graph, rows, prior, schedule, progress)
    schedule.require_unused('give missing="em"')
    network = counting.estimate(graph, fast_counts(graph, rows), prior)
    if missing in em.UNCHOSEN:
        notice_left_out(rows)
    return network
