import itertools
import pickle

import pytest
from hypothesis import given

from refbn import Graph, InputError
from tests.strategies import graphs

TWO = ("0", "1")


@given(graphs())
def test_order_is_the_first_topological_one_by_declaration(graph):
    def topological(order):
        return all(order.index(p) < order.index(n) for n in order for p in graph.parents[n])

    assert graph.order == next(filter(topological, itertools.permutations(graph.names)))


@given(graphs())
def test_a_graph_is_a_value(graph):
    for copy in (pickle.loads(pickle.dumps(graph)), eval(repr(graph))):
        assert copy == graph
        assert hash(copy) == hash(graph)
    assert graph != Graph({**graph.states, "extra": TWO}, graph.parents)
    with pytest.raises(TypeError):
        graph.parents[graph.names[0]] = ()


def test_integer_states_are_names():
    assert Graph({"A": range(2), "B": [2, 1]}).states == {"A": TWO, "B": ("2", "1")}


def test_parent_order_matters_to_equality():
    states = dict.fromkeys("ABC", TWO)
    assert Graph(states, {"C": ["A", "B"]}) != Graph(states, {"C": ["B", "A"]})


@pytest.mark.parametrize(
    ("states", "parents", "message"),
    [
        ({}, {}, "at least one variable"),
        (["A"], {}, "must each map"),
        ({"A": []}, {}, "'A' has no states"),
        ({"A": "yes"}, {}, "must be a list of names"),
        ({"A": {"yes", "no"}}, {}, "must be a list of names"),
        ({"A": [0.5, None]}, {}, "non-empty strings"),
        ({"A": ["x", ""]}, {}, "non-empty strings, but one is ''"),
        ({"A": [0.5]}, {}, "non-empty strings, but one is 0.5"),
        ({"A": ["x", "x"]}, {}, "'x' more than once"),
        ({"A": TWO}, {"B": []}, "unknown variable 'B'"),
        ({"rain": TWO, "B": TWO}, {"B": ["rian"]}, "unknown parent 'rian'; the nearest: 'rain'"),
        ({"A": TWO, "B": TWO}, {"B": ["A", "A"]}, "'A' more than once"),
        ({"A": TWO}, {"A": ["A"]}, "cycle: A -> A"),
        (dict.fromkeys("ABC", TWO), {"A": ["C"], "B": ["A"], "C": ["B"]}, "A -> B -> C -> A"),
    ],
)
def test_bad_graphs(states, parents, message):
    with pytest.raises(InputError, match=message):
        Graph(states, parents)


def test_a_long_chain_needs_no_recursion():
    names = [f"X{i}" for i in range(5000)]
    graph = Graph(
        dict.fromkeys(reversed(names), TWO), {b: [a] for a, b in itertools.pairwise(names)}
    )
    assert list(graph.order) == names
