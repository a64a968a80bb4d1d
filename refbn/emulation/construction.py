"""Choose the sharpness that delivers a given error, and build the model."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.counting import MAX_PRIOR
from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows
from refbn.emulation.bounds import general_bound, paper_bound
from refbn.emulation.general import general_slices, general_weights
from refbn.emulation.model import Model
from refbn.emulation.paper import paper_slices, paper_weights
from refbn.errors import InputError, listing, require_count, require_number, require_type
from refbn.nn.layer import Array

KINDS = ("general", "paper", "any-graph")
MAX_SHARPNESS = 1e6


@dataclass(frozen=True, eq=False, repr=False)
class Construction(Model):
    """A model whose weights were written down from the graph, with a proof of what it computes."""

    kind: str
    sharpness: float
    epsilon: float
    prior: float
    max_rows: int
    slices: dict[str, slice]  # the named parts of the residual stream

    def bound(self, target: str, n_rows: int, matches: ArrayLike) -> Array:
        """The most that predict can differ from fit, in total variation, rounding included.

        `matches` is how many of the n_rows agree with the query on the parents and show the target.
        """
        *parents, k = self.graph.shape(target)
        n = np.asarray(matches, dtype=np.float64)
        require_count("n_rows", n_rows)
        if not ((n >= 0) & (n <= n_rows)).all():
            raise InputError(f"matches must be from 0 to n_rows = {n_rows}")
        if self.kind == "paper":
            return paper_bound(self.sharpness, n_rows, n, len(parents), k)
        alpha = _self_weight(k, self.epsilon, self.prior)
        return general_bound(self.sharpness, n_rows, n, len(parents), k, alpha, self.prior > 0)

    def with_graph(self, graph: Graph) -> "Construction":
        """The very same weights, for other edges between the same variables."""
        if not self.weights.reads_parents:
            raise InputError('these weights hold their graph; construct with kind="any-graph"')
        if list(require_type(graph, Graph).states.items()) != list(self.graph.states.items()):
            raise InputError("the graph must have the same variables and states, in the same order")
        return replace(self, graph=graph)

    def _prepare(self, rows: Rows, queries: Rows, target: str) -> tuple[Rows, Rows]:
        if len(rows) > self.max_rows:
            raise InputError(
                f"this model was built for max_rows={self.max_rows:,}, but got {len(rows):,} rows"
            )
        if self.kind == "paper" and rows.min(initial=0) == MISSING:
            raise InputError(
                "the paper's construction takes no missing values; use the general one"
            )
        return rows, queries

    def __repr__(self) -> str:
        size = len(self.graph.names)
        return f"<Construction {self.kind!r} for {size} variables, sharpness {self.sharpness:g}>"


def construct(
    graph: Graph,
    *,
    kind: str = "general",
    epsilon: float = 1e-12,
    prior: float = 0.0,
    max_rows: int = 10**9,
    sharpness: float | None = None,
) -> Construction:
    """A transformer within epsilon of fit(graph, rows, prior=prior) on any max_rows rows or fewer.

    It is built from the graph alone. Giving a sharpness overrides the one that epsilon calls for;
    model.bound then says what is left of the promise.
    """
    require_type(graph, Graph)
    require_number("epsilon", epsilon, least=1e-300, most=1)
    require_number("prior", prior, most=MAX_PRIOR)
    require_count("max_rows", max_rows)
    if sharpness is not None:
        require_number("sharpness", sharpness, most=MAX_SHARPNESS)
    if kind not in KINDS:
        raise InputError(f"the construction must be one of {listing(KINDS)}, not {kind!r}")
    epsilon, prior, max_rows = float(epsilon), float(prior), int(max_rows)

    def choose(log_odds: float) -> float:
        """c such that the leak, (N + 1) exp(log_odds - c), is at most epsilon / 8.

        A whole number keeps equal scores exactly equal.
        """
        needed = math.log(8 * (max_rows + 1)) + log_odds - math.log(epsilon)
        return float(max(1, math.ceil(needed)) if sharpness is None else sharpness)

    if kind == "paper":
        _require_paper_setting(graph, prior)
        c = choose(math.log(len(graph.names)))
        weights, slices = paper_weights(graph, c), paper_slices(graph)
    else:
        alpha = np.array([_self_weight(size, epsilon, prior) for size in graph.sizes])
        c = choose(-math.log(alpha.min()))
        any_graph = kind == "any-graph"
        weights = general_weights(graph, c, alpha, any_graph)
        slices = general_slices(graph, any_graph)
    model = Construction(graph, weights, kind, c, epsilon, prior, max_rows, slices)
    if sharpness is None:
        _require_promise_kept(model)
    return model


def _self_weight(states: int, epsilon: float, prior: float) -> float:
    """alpha: the prior's pseudo-rows or, without one, just enough to decide if no row matches."""
    return prior * states if prior > 0 else epsilon / 2


def _require_paper_setting(graph: Graph, prior: float) -> None:
    if prior > 0:
        raise InputError("the paper's construction takes no prior; use the general one")
    for name, size in zip(graph.names, graph.sizes, strict=True):
        if size != graph.sizes[0]:
            raise InputError(
                "the paper's construction needs the same number of states in every variable, but "
                f"{graph.names[0]!r} has {graph.sizes[0]} and {name!r} has {size}; "
                "use the general one"
            )


def _require_promise_kept(model: Construction) -> None:
    fewest = [1] if model.kind == "paper" else [0, 1]  # the bound only falls with more matches
    rows = max(model.max_rows, 1)
    worst = max(model.bound(name, rows, fewest).max() for name in model.graph.names)
    if worst > model.epsilon:
        enough = 10.0 ** math.ceil(math.log10(2 * worst))
        raise InputError(
            f"float64 cannot deliver epsilon = {model.epsilon:g} on this graph: with rounding the "
            f"error could reach {worst:.1e}; ask for {enough:g} or more"
        )
