"""Hypothesis strategies for your own tests. They build what the checks use, from the same choices.

Arrays come from a drawn seed and a drawn regime, not entry by entry. That is how an example reaches
lengths in the hundreds and still shrinks, in a few steps, to a handful of small whole numbers.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from hypothesis import reject
from hypothesis import strategies as st

from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.errors import require_count, require_type
from refbn.nn.layer import Mask
from refbn.oracle.attention.cases.masks import broadcast_shape, build_mask
from refbn.oracle.attention.check import default_kind
from refbn.oracle.attention.conventions import COMMON_OPTIONS, Settings
from refbn.oracle.checks.networks import (
    Prompt,
    build_evidence,
    build_gaps,
    build_graph,
    build_network,
    build_prompt,
    build_rows,
)
from refbn.oracle.engine.choices import Picker
from refbn.oracle.engine.kind import Case
from refbn.oracle.engine.precision import precision_of

__all__ = [
    "Prompt",
    "attention_cases",
    "datasets",
    "evidence",
    "graphs",
    "masks",
    "networks",
    "prompts",
    "rows_with_gaps",
]

Built = TypeVar("Built")
Graphs = Graph | st.SearchStrategy[Graph] | None


def attention_cases(
    *, dtype: Any = "float32", options: Sequence[str] = COMMON_OPTIONS, **settings: Any
) -> st.SearchStrategy[Case]:
    """Calls fn(*case.inputs.values(), **case.options), each with an upstream gradient case.d_out.

    Each of `options` is on or off. The other settings are those of check_attention.
    """
    kind = default_kind(precision_of(dtype), {"options": options, **settings})

    def build(pick: Picker, _: st.DrawFn) -> Case | None:
        for option in options:  # even odds, or Hypothesis would hardly ever draw them all together
            pick(option, (False, True))
        return kind.build(pick)

    return _built(build, first=("form", "keys", "lengths", "queries"))


def masks(shape: Sequence[int], *, broadcast: bool = True) -> st.SearchStrategy[Mask]:
    """Boolean masks that broadcast to (..., T, S): padding, prefixes, empty rows and more."""
    require_count("the number of axes of a mask", len(shape), least=1)
    for size in shape:
        require_count("each axis of a mask", size, least=1)
    settings = Settings(broadcast=broadcast)
    return _built(
        lambda pick, _: build_mask(
            pick, "mask", broadcast_shape(pick, "mask", tuple(shape), settings)
        )
    )


def graphs(
    *,
    max_variables: int = 5,
    min_states: int = 1,
    max_states: int = 4,
    same_states: bool = False,
    names: st.SearchStrategy[str] | None = None,
) -> st.SearchStrategy[Graph]:
    """Graphs declared in any order. `names` draws the names of variables and states."""

    def build(pick: Picker, draw: st.DrawFn) -> Graph:
        limits = {
            "max_variables": max_variables,
            "min_states": min_states,
            "max_states": max_states,
        }
        graph = build_graph(pick, same_states=same_states, **limits)
        if names is None:
            return graph

        def fresh(old: Sequence[str]) -> list[str]:
            return draw(st.lists(names, min_size=len(old), max_size=len(old), unique=True))

        new = dict(zip(graph.names, fresh(graph.names), strict=True))
        return Graph(
            {new[name]: fresh(states) for name, states in graph.states.items()},
            {
                new[name]: [new[parent] for parent in listed]
                for name, listed in graph.parents.items()
            },
        )

    return _built(build)


def networks(graph: Graphs = None) -> st.SearchStrategy[Network]:
    """Networks whose tables may hold zeros, rare states or certainties."""
    return _built(lambda pick, draw: build_network(pick, _graph(graph, draw)))


def datasets(
    graph: Graph, *, min_rows: int = 0, max_rows: int = 40, missing: bool = True
) -> st.SearchStrategy[Rows]:
    """Rows of a graph, with repeats and missing cells."""
    return _built(
        lambda pick, _: build_rows(
            pick, graph, min_rows=min_rows, max_rows=max_rows, missing=missing
        )
    )


def evidence(network: Network, *, exclude: Sequence[str] = ()) -> st.SearchStrategy[dict[str, str]]:
    """A `given` for query or sample: states by name, which are possible together, if maybe rare."""
    graph = require_type(network, Network).graph
    left_out = set(map(graph.column, [exclude] if isinstance(exclude, str) else exclude))
    names = [name for column, name in enumerate(graph.names) if column not in left_out]
    return _built(lambda pick, _: build_evidence(pick, network, names))


def rows_with_gaps(
    network: Network, *, min_rows: int = 0, max_rows: int = 40, whole_columns: bool = False
) -> st.SearchStrategy[Rows]:
    """Rows that are possible under the network. Cells are hidden at random, by column, by another
    cell's state or by their own."""
    require_type(network, Network)
    limits: dict[str, Any] = {"min_rows": min_rows, "max_rows": max_rows}
    return _built(lambda pick, _: build_gaps(pick, network, whole_columns=whole_columns, **limits))


def prompts(
    graph: Graphs = None, *, max_rows: int = 40, missing: bool = True
) -> st.SearchStrategy[Prompt]:
    """Context rows, complete queries that may or may not match one, and a target."""
    return _built(
        lambda pick, draw: build_prompt(
            pick, _graph(graph, draw), max_rows=max_rows, missing=missing
        )
    )


def _graph(graph: Graphs, draw: st.DrawFn) -> Graph:
    return graph if isinstance(graph, Graph) else draw(graphs() if graph is None else graph)


@st.composite
def _built(
    draw: st.DrawFn, build: Callable[[Picker, st.DrawFn], Built | None], first: Sequence[str] = ()
) -> Built:
    """Choices in `first` are drawn even if they go unused. Otherwise a simpler value that skips one
    would shift all later draws, and Hypothesis could not shrink past it."""
    shares: dict[str, float] = {}

    def choose(name: str, values: Sequence[Any], _: Sequence[Any]) -> Any:
        if name in shares:
            return values[int(shares[name] * len(values))]
        return values[draw(st.sampled_from(range(len(values))))]

    for _ in range(10):  # settings may rule a case out
        shares.update({name: draw(st.sampled_from(range(120))) / 120 for name in first})
        if (built := build(Picker(choose), draw)) is not None:
            return built
    return reject()
