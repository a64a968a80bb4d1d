"""Each documented limit, from both sides."""

import numpy as np
import pytest

import refbn
from refbn import Graph, InputError, Network
from refbn.bayes import rows
from refbn.bayes.priors import random_network

TWO = ("0", "1")


def family(n_parents):
    """A child of one-state parents, whose table is tiny however many they are."""
    parents = [f"P{i}" for i in range(n_parents)]
    return Graph({**dict.fromkeys(parents, ("only",)), "X": TWO}, {"X": parents})


def test_parents():
    network = refbn.fit(family(31), [])
    assert network.joint().ravel().tolist() == [0.5, 0.5]
    with pytest.raises(InputError, match="'X' is too large: it has 32 parents"):
        refbn.fit(family(32), [])


def test_states():
    assert Graph({"A": range(10_000)}).sizes == (10_000,)
    with pytest.raises(InputError, match="'A' has too many states"):
        Graph({"A": range(10_001)})


def test_cells():
    states = {"A": range(1000), "B": range(9999)}
    Graph(states, {"B": ["A"]}).require_tables_fit()  # 1,000 + 9,999,000
    with pytest.raises(InputError, match="'B' is too large: it has 9,999,000 cells"):
        Graph({**states, "C": ["only"]}, {"B": ["A"]}).require_tables_fit()


@pytest.mark.parametrize(
    "make",
    [
        lambda graph: Network(graph, {}),
        lambda graph: refbn.fit(graph, []),
        lambda graph: refbn.emulate(refbn.construct(graph), []),
        random_network,
    ],
)
def test_tables_that_no_memory_holds_are_refused_before_they_are_made(make):
    with pytest.raises(InputError, match="'J' is too large"):
        make(Graph(dict.fromkeys("ABCDEFGHIJ", range(30)), {"J": list("ABCDEFGHI")}))


def test_the_joint():
    def independent(*sizes):
        return refbn.fit(Graph({f"X{i}": range(size) for i, size in enumerate(sizes)}), [])

    assert independent(1000, 10_000).joint().shape == (1000, 10_000)
    for sizes in (1001, 10_000), (1,) * 33:
        with pytest.raises(InputError, match="too large"):
            independent(*sizes).joint()


def test_rows(monkeypatch):
    graph = refbn.load_graph("[A][B]")
    with pytest.raises(InputError, match="the limit is 1,000,000,000 cells"):
        rows.blank_rows(graph, 500_000_001)
    monkeypatch.setattr(rows, "MAX_ROW_CELLS", 10)
    assert rows.blank_rows(graph, 5).shape == (5, 2)


def test_the_prior():
    graph = refbn.load_graph("[A]")
    for make in (
        lambda prior: refbn.fit(graph, [[0]], prior=prior),
        lambda prior: refbn.construct(graph, prior=prior),
    ):
        make(1e100)
        with pytest.raises(InputError, match="prior"):
            make(1.1e100)


@pytest.mark.parametrize("sizes", [(127,), (128,), (64, 2), (2, 200)])
def test_counting_at_the_edges_of_a_byte(sizes):
    names = "AB"[: len(sizes)]
    graph = Graph(dict(zip(names, map(range, sizes), strict=True)), {names[-1]: list(names[:-1])})
    last = np.subtract(sizes, 1)
    table = refbn.fit(graph, [last, last, 0 * last - 1]).tables[names[-1]]
    assert table[tuple(last)] == 1
