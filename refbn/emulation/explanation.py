"""One prediction, row by row, beside the count that it should equal."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from refbn import nn
from refbn.bayes.checking import as_queries
from refbn.bayes.counting import count
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import MISSING, Rows, blank_rows, cell_index, show_only
from refbn.bayes.tables import as_distribution, total_variation
from refbn.emulation.construction import MAX_SHARPNESS, construct
from refbn.emulation.description import Description
from refbn.emulation.last_attention import last_attention
from refbn.emulation.model import Model
from refbn.emulation.prompt import encode, value_meanings
from refbn.errors import require_number
from refbn.nn.layer import Array, Mask

ALL_LISTED, SOME_LISTED = 24, 12  # up to the first, every row is listed; beyond it, only the second


@dataclass(frozen=True, eq=False)
class Explanation:
    """L rows are listed, and then the query. The others are summed in two groups."""

    model: Model
    description: Description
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
    prior: float  # of the counting
    distance: float  # from the answer to `counted`, in total variation
    bound: float  # on that; infinite where nothing is proven


def explain(
    model: Model, graph: Graph, rows: Rows, queries: Rows, target: str, truth: Network | None
) -> list[Explanation]:
    """One for each query. `graph` has the model's variables and states."""
    design = model.design
    parents = graph.parents[target]
    given = rows
    rows, queries, used = design.read(
        design.accept(given), as_queries(model.graph, queries, target), target
    )
    found = last_attention(model, rows, queries, target)
    places = np.arange(len(given))[used]
    answers = design.probabilities(found.answers, target)
    description = design.describe(model.weights)
    table = count(graph, given, target).reshape(-1, len(graph.states[target]))
    bounds = design.bound(target, len(given), table.sum(axis=1))
    columns = [graph.column(parent) for parent in parents]
    family = rows[:, columns]
    has_target = rows[:, graph.column(target)] != MISSING
    queries = show_only(graph, queries, model.graph.earlier(target))

    def one(q: int, configuration: int) -> Explanation:
        matching = (family == queries[q, columns]).all(axis=1) & has_target
        listed = _choose(matching)
        tokens = np.append(found.token[listed], found.query_token(q))
        groups = [
            np.delete(found.token, listed)[np.delete(m, listed)] for m in (matching, ~matching)
        ]
        counted = as_distribution(table[configuration] + design.pseudo_count)
        return Explanation(
            model,
            description,
            graph,
            target,
            n_rows=len(rows),
            listed=places[listed],
            matching=matching[listed],
            cells=np.vstack([rows[listed], queries[q]]),
            filled=(given[places[listed]] == MISSING) & (rows[listed] != MISSING),
            prompt=encode(
                model.graph, rows[listed], queries[[q]], target, model.weights.reads_parents
            ),
            stream=found.stream[tokens],
            scores=found.scores[q].T[tokens],
            weights=found.weights[q].T[tokens],
            unlisted=[len(group) for group in groups],
            unlisted_weights=np.array([found.weights[q].T[group].sum(axis=0) for group in groups]),
            answer=answers[q],
            counts=table[configuration],
            counted=counted,
            truth=truth.tables[target].reshape(table.shape)[configuration] if truth else None,
            prior=design.pseudo_count,
            distance=float(total_variation(answers[q], counted)),
            bound=float(bounds[configuration]),
        )

    return [one(*each) for each in enumerate(cell_index(graph, queries, parents))]


def stream_slice(e: Explanation, name: str) -> Array | None:
    """A named slice of what the last block reads, if the stream has it.  -> (L + 1, width)"""
    slices = e.description.axes["stream"].slices
    return e.stream[:, slices[name]] if name in slices else None


def kept_cells(e: Explanation) -> Rows | None:
    """The cells that block 1 did not erase, read back from its output.  -> (L + 1, M)"""
    if (values := stream_slice(e, "values")) is None:
        return None
    variable, state = value_meanings(e.graph.sizes)
    token, entry = values.nonzero()
    cells = blank_rows(e.graph, len(e.stream))
    cells[token, variable[entry]] = state[entry]
    return cells


def influences(e: Explanation, rows: Rows) -> dict[str, tuple[float, float]]:
    """How far (the last attention, the answer) move, in total variation, when one variable of the
    query takes its next state. It is how to see what was erased, where no slice has a name."""
    names = e.model.graph.earlier(e.target)
    design = e.model.design
    queries = np.tile(e.cells[-1], (len(names) + 1, 1))  # the last stays as it is
    for query, column in zip(queries, map(e.graph.column, names), strict=False):
        query[column] = (query[column] + 1) % e.graph.sizes[column]
    rows, queries, _ = design.read(rows, queries, e.target)
    found = last_attention(e.model, rows, queries, e.target)
    copies = np.bincount(found.token)
    answers = design.probabilities(found.answers, e.target)
    on_rows, on_itself = np.split(found.weights, [len(copies)], axis=-1)
    attention = np.concatenate([on_rows * copies, on_itself.sum(axis=-1, keepdims=True)], axis=-1)
    moved = total_variation(attention, attention[-1]).mean(axis=1)
    changed = total_variation(answers, answers[-1])
    return {name: (float(moved[i]), float(changed[i])) for i, name in enumerate(names)}


def with_sharpness(model: Model, sharpness: float) -> Model:
    """The model built again with this sharpness or, if it has none, its last scores times this."""
    if arguments := model.design.construct_arguments:
        return construct(**{**arguments, "sharpness": sharpness})
    require_number("sharpness", sharpness, most=MAX_SHARPNESS)
    *others, last = model.weights.blocks
    query = nn.map_arrays(lambda array: sharpness * array, last.attention.query)
    last = replace(last, attention=replace(last.attention, query=query))
    return model.with_weights(replace(model.weights, blocks=(*others, last)))


def _choose(matching: Mask) -> NDArray[np.int64]:
    """Every row if they are few, and otherwise the first few of each kind, in turns."""
    if len(matching) <= ALL_LISTED:
        return np.arange(len(matching))
    turn = np.where(matching, matching.cumsum(), (~matching).cumsum())
    early = np.flatnonzero(turn <= SOME_LISTED)
    return np.sort(early[np.argsort(turn[early], kind="stable")[:SOME_LISTED]])
