"""How alike two sets of rows are, by the marginals of each variable and of each pair."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from refbn.bayes.distinct import merge
from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows
from refbn.bayes.tables import Table
from refbn.errors import InputError

MAX_STATES = 4_000  # of all variables; the counts of all pairs are a square matrix this wide
HALVINGS = 20
WORK = 10**9  # rows times pairs times halvings; a larger table, being less noisy, gets fewer


@dataclass(frozen=True, eq=False, repr=False)
class Resemblance:
    """Distances are total variation, among the rows that show the variable or the pair."""

    graph: Graph  # the variables and states that were compared, with no edges
    distances: Table  # (M, M): each pair's, with each variable's on the diagonal; NaN if unseen
    one_way: float | None  # the mean over variables
    two_way: float | None  # and over pairs; None if there is none
    copied: float  # the share of the new rows that equal some real one
    baseline: dict[str, float | None]  # those three, between random halves of the real rows
    n_real: int
    n_new: int

    def __repr__(self) -> str:
        figures = {"one_way": self.one_way, "two_way": self.two_way, "copied": self.copied}
        shown = (f"{name} {value:.4f}" for name, value in figures.items() if value is not None)
        return f"<Resemblance: {', '.join(shown)}>"


def resemblance(graph: Graph, real: Rows, new: Rows, rng: np.random.Generator) -> Resemblance:
    if (n_states := sum(graph.sizes)) > MAX_STATES:
        raise InputError(
            f"the columns have {n_states:,} states in all, and the limit is {MAX_STATES:,}; leave "
            "some out with --ignore"
        )
    halvings = min(max(WORK // (len(real) * n_states**2 // 10 + 100 * n_states**2), 1), HALVINGS)
    halves = (np.array_split(rng.permutation(real), 2) for _ in range(halvings))
    figures = [_measure(graph, *two)[1] for two in halves]
    baseline = {key: _mean(np.array([f[key] for f in figures], float)) for key in figures[0]}
    distances, own = _measure(graph, real, new)
    one_way, two_way, copied = own.values()
    return Resemblance(
        graph, distances, one_way, two_way, copied or 0.0, baseline, len(real), len(new)
    )


def marginal_distances(graph: Graph, a: Rows, b: Rows) -> Table:
    """With X the one-hot rows, each block of X^T X holds the counts of a pair.  -> (M, M)"""
    starts = np.cumsum([0, *graph.sizes[:-1]])

    def block_sums(matrix: Table) -> Table:
        return np.add.reduceat(np.add.reduceat(matrix, starts, axis=0), starts, axis=1)

    def marginals(rows: Rows) -> Table:
        row, column = np.nonzero(rows != MISSING)
        places = row, starts[column] + rows[row, column]
        x = sparse.csr_array((np.ones(len(row)), places), shape=(len(rows), sum(graph.sizes)))
        counts = (x.T @ x).toarray()
        totals = block_sums(counts).repeat(graph.sizes, axis=0).repeat(graph.sizes, axis=1)
        return np.asarray(counts / np.where(totals, totals, np.nan))

    return block_sums(abs(marginals(a) - marginals(b))) / 2


def _measure(graph: Graph, real: Rows, new: Rows) -> tuple[Table, dict[str, float | None]]:
    distances = marginal_distances(graph, real, new)
    _, which = merge(np.vstack([real, new]))
    return distances, {
        "one_way": _mean(distances.diagonal()),
        "two_way": _mean(distances[np.triu_indices_from(distances, 1)]),
        "copied": float(np.isin(which[len(real) :], which[: len(real)]).mean()),
    }


def _mean(values: Table) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None
