"""Notices for gaps that may mean something, by their spelling or by where they fall."""

from collections.abc import Mapping

import numpy as np
from scipy import sparse
from scipy.special import betaln

from refbn.bayes.rows import MISSING, Rows
from refbn.bayes.tables import Table
from refbn.errors import advice, listing, notify
from refbn.formats.tables.columns.column import Column
from refbn.formats.tables.spelling import MISSING_MARKS

STRONG = 10.0  # a log Bayes factor, which chance gives for fewer than one pair in 22,000
MOST_ROWS = 5_000  # that are looked at, at even steps
MOST_LISTED = 6


def notice_gaps(columns: Mapping[str, Column]) -> None:
    gaps = {name: (c.indices == MISSING) & ~c.is_unknown for name, c in columns.items()}
    if not (gaps := {name: is_gap for name, is_gap in gaps.items() if is_gap.any()}):
        return
    spelled = {
        name: [columns[name].values.texts[at] for at in np.flatnonzero(is_gap)]
        for name, is_gap in gaps.items()
    }
    marks = {name: set(texts) & set(MISSING_MARKS) - {""} for name, texts in spelled.items()}
    if names := [name for name in marks if marks[name]]:
        notify(
            f"cells that say {listing(sorted(set().union(*marks.values())))} are read as missing, "
            f"in {listing(names, MOST_LISTED)}" + _keep_them("if that is a value")
        )
    if pairs := followed(columns, list(gaps)):
        said = [f"those of {name!r} follow {other!r}" for name, other in pairs[:MOST_LISTED]]
        more = f", and so on for {len(pairs) - len(said)} more" * (len(pairs) > len(said))
        notify(
            f"some gaps do not fall by chance: {', '.join(said)}{more}"
            + _keep_them("if a gap means that there is no value")
        )


def followed(columns: Mapping[str, Column], with_gaps: list[str]) -> list[tuple[str, str]]:
    """(a column with gaps, the other column that foretells them best), with the clearest first."""
    names = list(columns)
    step = 1 + int(columns[names[0]].values.counts.sum()) // MOST_ROWS
    rows = np.column_stack([column.rows()[::step] for column in columns.values()])
    own = [names.index(name) for name in with_gaps]
    sizes = [len(column.states) for column in columns.values()]
    evidence = log_bayes_factors(rows[:, own] == MISSING, rows, sizes)
    evidence[np.arange(len(own)), own] = -np.inf
    best = evidence.max(axis=1)
    # Among many pairs, some would pass a fixed limit by chance.
    clear = [at for at in np.argsort(-best) if best[at] > STRONG + np.log(evidence.size)]
    return [(with_gaps[at], names[evidence[at].argmax()]) for at in clear]


def log_bayes_factors(is_gap: Rows, rows: Rows, sizes: list[int]) -> Table:
    """For each state of a column having its own rate of gaps, against one rate for all rows.

    Each rate has a Beta(1/2, 1/2) prior, and missing is a state too.  (N, G), (N, M) -> (G, M)
    """
    starts = np.cumsum([0, *np.add(sizes, 1)])
    places = np.repeat(np.arange(len(rows)), len(sizes)), (rows + 1 + starts[:-1]).ravel()
    one_hot = sparse.csr_array((np.ones(rows.size), places), shape=(len(rows), starts[-1]))
    gaps = (sparse.csr_array(is_gap.T.astype(np.float64)) @ one_hot).toarray()

    def log_evidence(gaps: Table, n_rows: Table | int) -> Table:
        return np.asarray(betaln(gaps + 0.5, n_rows - gaps + 0.5) - betaln(0.5, 0.5))

    by_state = np.add.reduceat(log_evidence(gaps, one_hot.sum(axis=0)), starts[:-1], axis=1)
    return np.asarray(by_state - log_evidence(is_gap.sum(axis=0), len(rows))[:, None])


def _keep_them(condition: str) -> str:
    ways = "--missing state", 'missing="state"'
    return advice(tuple(f"{condition}, {way} keeps it as a state" for way in ways))
