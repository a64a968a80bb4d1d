"""The tokens of a model that is told no edges, and the named slices of its stream.

They are a start token, the N rows, the *choices* and the query, and each sees those before it. A
choice is the query with one state of the target filled in, marked with one set of parents.

    values    R_all            one-hot; zeros for the variables after the target
    start     1                1 in the start token
    row       1                1 in a row of the context
    choice    1                1 in a choice
    state     R                one-hot: a choice's state
    parents   H = heads        one-hot: the head for a choice's parents
    family    H                one-hot: the head for its parents and the target
"""

from collections.abc import Sequence

import numpy as np

from refbn.bayes.bdeu import parent_sets
from refbn.bayes.fast_bdeu import NO_MEMBER, all_sets, count_sets, rank
from refbn.bayes.graph import Graph
from refbn.bayes.rows import MISSING, Rows, show_only
from refbn.emulation.design import Tokens
from refbn.emulation.prompt import value_meanings
from refbn.emulation.wiring import Layout
from refbn.errors import InputError


def head_sets(graph: Graph, max_parents: int) -> list[tuple[str, ...]]:
    """The variables on which each head of block 1 matches."""
    sets = all_sets(len(graph.names), min(max_parents + 1, len(graph.names))).tolist()
    return [tuple(graph.names[column] for column in own if column != NO_MEMBER) for own in sets]


def head_numbers(graph: Graph, sets: Sequence[Sequence[str]]) -> Rows:
    """The place of each in head_sets."""
    width = max(map(len, sets))
    padded = [[*map(graph.column, own), *[NO_MEMBER] * (width - len(own))] for own in sets]
    return rank(np.array(padded, np.int64).reshape(len(sets), width), len(graph.names))


def token_widths(graph: Graph, max_parents: int) -> dict[str, int]:
    heads = count_sets(len(graph.names), max_parents + 1)
    flags = {"start": 1, "row": 1, "choice": 1}
    marks = {"state": max(graph.sizes), "parents": heads, "family": heads}
    return {"values": sum(graph.sizes), **flags, **marks}


def stream_layout(graph: Graph, max_parents: int) -> Layout:
    token = token_widths(graph, max_parents)
    heads = token["family"]
    return Layout(
        "stream",
        **{name: token[name] for name in ("values", "start", "row", "choice", "state")},
        one=1,
        other_values=token["values"],
        no_choice=1,
        other_parents=heads,
        other_family=heads,
        count=heads,
        set_score=heads,
        score=1,
        answer=token["state"],
    )


def encode(
    graph: Graph, rows: Rows, query: Rows, target: str, max_parents: int, only: Rows | None = None
) -> Tokens:
    """Choices go by parent set, and then by state. `only` keeps those at some of these places."""
    token = Layout("prompt", **token_widths(graph, max_parents))
    sets, n_states = parent_sets(graph, target, max_parents), len(graph.states[target])
    which_set, state = np.divmod(
        np.arange(len(sets) * n_states) if only is None else only, n_states
    )
    shown = show_only(graph, query, graph.earlier(target))
    cells = np.vstack([np.full_like(shown, MISSING), rows, shown.repeat(len(state) + 1, axis=0)])
    choices = 1 + len(rows) + np.arange(len(state))
    cells[choices, graph.column(target)] = state

    prompt = np.zeros((len(cells), token.width))
    variable, value = value_meanings(graph.sizes)
    prompt[:, token.slices["values"]] = cells[:, variable] == value
    prompt[0, token.slices["start"]] = 1
    prompt[1 : 1 + len(rows), token.slices["row"]] = 1
    marks: dict[str, Rows | int] = {
        "choice": 0,
        "state": state,
        "parents": head_numbers(graph, sets)[which_set],
        "family": head_numbers(graph, [(*own, target) for own in sets])[which_set],
    }
    for name, entries in marks.items():
        prompt[choices, token.slices[name].start + entries] = 1
    mask = np.tri(len(prompt), k=-1, dtype=bool)
    mask[0, 0] = True  # the start token has nothing before it
    row_indices = np.concatenate([[-1], np.arange(len(rows)), np.full(len(choices), -1)])
    return Tokens(prompt, cells, row_indices, mask)


def require_whole_queries(graph: Graph, queries: Rows, target: str) -> None:
    for name in graph.earlier(target):
        if (lacks := queries[:, graph.column(name)] == MISSING).any():
            raise InputError(
                f"query {lacks.argmax()} has no value for {name!r}; to this model any variable "
                f"before {target!r} may be a parent"
            )
