"""The top-level functions for a table that comes with no network."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from refbn.bayes import bdeu as scoring
from refbn.bayes.bdeu import ESS, MAX_PARENTS
from refbn.bayes.counting import MAX_PRIOR
from refbn.bayes.em import gaps_are_states, uses_em
from refbn.bayes.graph import Graph
from refbn.bayes.resemblance import Resemblance, resemblance
from refbn.discovery.constraints import Edges, as_constraints
from refbn.discovery.network import Discovery, find_network
from refbn.discovery.search import Scoring
from refbn.errors import require_number, require_type
from refbn.formats.tables.bare import read_bare, read_pair
from refbn.formats.tables.columns.wishes import BinsWanted, Wishes
from refbn.formats.tables.dataset import Dataset
from refbn.formats.tables.options import ReadOptions
from refbn.formats.tables.rows import Data, rows_from
from refbn.progress import Progress
from refbn.randomness import Seed, independent


def bdeu(graph: Graph, rows: Data, *, ess: float = ESS) -> float:
    """ln P(rows | graph), with the tables integrated out. Their prior is worth `ess` rows."""
    return scoring.bdeu(graph, rows_from(require_type(graph, Graph), rows), ess)


def discover(
    data: Data,
    *,
    max_parents: int = MAX_PARENTS,
    ess: float = ESS,
    order: Sequence[str] | None = None,
    required: Edges = None,
    forbidden: Edges = None,
    ignore: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    bins: BinsWanted = None,
    missing: str = "em",
    prior: float | None = None,
    scores: str = "counting",
    header: bool = True,
    encoding: str | None = None,
    rename: Mapping[str, str] | None = None,
    rng: Seed = 0,
    progress: Progress | None = None,
) -> Discovery:
    """The graph with the best BDeu score, and its tables, from a path, columns or a DataFrame.

    `required` and `forbidden` are (parent, child) pairs. Columns in `ignore` are left out, and
    those in `keep` have each value as a state. `bins` is how many to cut numbers and dates into,
    or maps columns to such a number or to a list of cuts. `missing` is "em", "skip", or "state" if
    a gap is a value of its own. `scores` is "counting", or "transformer" for the closed form of the
    structure construction, which is checked against its weights.
    """
    return discover_with(
        data,
        ReadOptions(encoding, rename, header=header, wishes=Wishes(ignore, keep, bins)),
        Scoring(max_parents, ess, scores),
        {"order": order, "required": required, "forbidden": forbidden},
        missing,
        prior,
        rng,
        progress,
    )[0]


def discover_with(
    data: Data,
    options: ReadOptions,
    how: Scoring,
    known: Mapping[str, Any],
    missing: str,
    prior: float | None,
    rng: Seed,
    progress: Progress | None,
) -> tuple[Discovery, Dataset]:
    by_em = uses_em(missing)
    if prior is not None:
        require_number("prior", prior, most=MAX_PRIOR)
    table = read_bare(data, replace(options, gaps_are_states=gaps_are_states(missing)))
    graph, left_out = table.graph, table.left_out
    constraints = as_constraints(graph.states, how.max_parents, **known, left_out=left_out)
    found = find_network(
        graph,
        table.rows,
        how,
        constraints,
        uses_em=by_em,
        prior=prior,
        rng=independent(rng, purpose=2),
        left_out=left_out,
        progress=progress,
    )
    return found, table


def compare(
    real: Data,
    new: Data,
    *,
    ignore: Sequence[str] | None = None,
    keep: Sequence[str] | None = None,
    bins: BinsWanted = None,
    header: bool = True,
    encoding: str | None = None,
    rename: Mapping[str, str] | None = None,
    rng: Seed = 0,
) -> Resemblance:
    """How alike two tables are, beside two halves of the real one. Columns are read as by discover.

    It measures likeness, and promises no privacy.
    """
    wishes = Wishes(ignore, keep, bins)
    return compare_with(real, new, ReadOptions(encoding, rename, header=header, wishes=wishes), rng)


def compare_with(real: Data, new: Data, options: ReadOptions, rng: Seed) -> Resemblance:
    first, second = read_pair(real, new, options)
    pairs = {name: (column, second.columns[name]) for name, column in first.columns.items()}
    numbers = {
        name: (a.values.per_row(a.numbers), b.values.per_row(b.numbers))
        for name, (a, b) in pairs.items()
        if a.scale and b.scale
    }
    return resemblance(first.graph, first.rows, second.rows, numbers, independent(rng))
