"""One prediction, row by row, beside the count that it should equal."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from refbn import nn
from refbn.bayes.counting import count
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import MISSING, Rows, blank_rows, cell_index
from refbn.bayes.tables import as_distribution, total_variation
from refbn.emulation.construction import MAX_SHARPNESS, Construction, construct
from refbn.emulation.model import Model
from refbn.emulation.prompt import earlier, show_only, value_meanings
from refbn.emulation.trace import trace
from refbn.emulation.transformer import prompt_for
from refbn.errors import require_number
from refbn.nn.layer import Array, Mask

ALL_LISTED, SOME_LISTED = 24, 12  # up to the first, every row is listed; beyond it, only the second


@dataclass(frozen=True, eq=False)
class Explanation:
    """L rows are listed, and then the query. The others are summed in two groups."""

    model: Model
    graph: Graph  # whose parents are counted; a model for an unknown graph has more edges
    target: str
    n_rows: int  # that the model read
    listed: NDArray[np.int64]  # (L,): their places in the table
    matching: Mask  # (L,): the row shows the target, and has the query's parents
    cells: Rows  # (L + 1, M)
    filled: Mask  # (L, M): the cell was missing, and a trained model filled it in
    prompt: Array  # (L + 1, S + M + 1)
    stream: Array  # (L + 1, D): what the last block reads
    scores: Array  # (L + 1, H)
    weights: Array  # (L + 1, H)
    unlisted: list[int]  # how many match, and how many do not
    unlisted_weights: Array  # (2, H)
    answer: Array  # (states,), as are the next three
    counts: NDArray[np.int64]
    counted: Array
    truth: Array | None
    distance: float  # from the answer to `counted`, in total variation
    bound: float  # on that; infinite where nothing is proven


def explain(
    model: Model, graph: Graph, rows: Rows, queries: Rows, target: str, truth: Network | None
) -> list[Explanation]:
    """One for each query. `graph` has the model's variables and states."""
    found, parents = trace(model, rows, queries, target), graph.parents[target]
    table = count(graph, rows, target).reshape(-1, len(graph.states[target]))
    columns = [graph.column(parent) for parent in parents]
    family, has_target = found.rows[:, columns], found.rows[:, graph.column(target)] != MISSING
    places = np.arange(len(rows))[model._usable(rows, target)]
    asked = show_only(graph, found.queries, earlier(model.graph, target))

    def one(q: int, configuration: int) -> Explanation:
        matching = (family == asked[q, columns]).all(axis=1) & has_target
        listed = _choose(matching)
        tokens = np.append(found.token[listed], found.query_token(q))
        groups = [
            np.delete(found.token, listed)[np.delete(m, listed)] for m in (matching, ~matching)
        ]
        counts, prior, bound = table[configuration], 0.0, np.inf
        if isinstance(model, Construction):
            prior, bound = model.prior, float(model.bound(target, len(rows), counts.sum()))
        counted = as_distribution(counts + prior)
        return Explanation(
            model,
            graph,
            target,
            n_rows=len(found.rows),
            listed=places[listed],
            matching=matching[listed],
            cells=np.vstack([found.rows[listed], asked[q]]),
            filled=(rows[places[listed]] == MISSING) & (found.rows[listed] != MISSING),
            prompt=prompt_for(model.weights, model.graph, found.rows[listed], asked[[q]], target),
            stream=found.stream[tokens],
            scores=found.scores[q].T[tokens],
            weights=found.weights[q].T[tokens],
            unlisted=[len(group) for group in groups],
            unlisted_weights=np.array([found.weights[q].T[group].sum(axis=0) for group in groups]),
            answer=found.answers[q],
            counts=counts,
            counted=counted,
            truth=truth.tables[target].reshape(table.shape)[configuration] if truth else None,
            distance=float(total_variation(found.answers[q], counted)),
            bound=bound,
        )

    return [one(*each) for each in enumerate(cell_index(graph, asked, parents))]


def survivors(e: Explanation) -> Rows | None:
    """The cells that a construction's block 1 left, read back from its output.  -> (L + 1, M)"""
    if not isinstance(e.model, Construction):
        return None
    variable, state = value_meanings(e.graph)
    token, entry = e.stream[:, e.model.slices["values"]].nonzero()
    cells = blank_rows(e.graph, len(e.stream))
    cells[token, variable[entry]] = state[entry]
    return cells


def influences(e: Explanation, rows: Rows) -> dict[str, tuple[float, float]]:
    """How far (the last attention, the answer) move, in total variation, when one variable of the
    query takes its next state. It is how to see what was erased, where no slice has a name."""
    names = earlier(e.model.graph, e.target)
    queries = np.tile(e.cells[-1], (len(names) + 1, 1))  # the last stays as it is
    for query, column in zip(queries, map(e.graph.column, names), strict=False):
        query[column] = (query[column] + 1) % e.graph.sizes[column]
    found = trace(e.model, rows, queries, e.target)
    copies = np.bincount(found.token)
    on_rows, on_itself = np.split(found.weights, [len(copies)], axis=-1)
    attention = np.concatenate([on_rows * copies, on_itself.sum(axis=-1, keepdims=True)], axis=-1)
    moved = total_variation(attention, attention[-1]).mean(axis=1)
    changed = total_variation(found.answers, found.answers[-1])
    return {name: (float(moved[i]), float(changed[i])) for i, name in enumerate(names)}


def with_sharpness(model: Model, sharpness: float) -> Model:
    """A construction with this sharpness, or any other model with its last scores times this."""
    if isinstance(model, Construction):
        return construct(
            model.graph,
            kind=model.kind,
            epsilon=model.epsilon,
            prior=model.prior,
            max_rows=model.max_rows,
            sharpness=sharpness,
        )
    require_number("sharpness", sharpness, most=MAX_SHARPNESS)
    *others, last = model.weights.blocks
    query = nn.map_arrays(lambda array: sharpness * array, last.attention.query)
    last = replace(last, attention=replace(last.attention, query=query))
    return replace(model, weights=replace(model.weights, blocks=(*others, last)))


def _choose(matching: Mask) -> NDArray[np.int64]:
    """Every row if they are few, and otherwise the first few of each kind, in turns."""
    if len(matching) <= ALL_LISTED:
        return np.arange(len(matching))
    turn = np.where(matching, matching.cumsum(), (~matching).cumsum())
    early = np.flatnonzero(turn <= SOME_LISTED)
    return np.sort(early[np.argsort(turn[early], kind="stable")[:SOME_LISTED]])
