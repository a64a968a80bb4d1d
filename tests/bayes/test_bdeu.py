import itertools
import math
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refbn
from refbn.bayes import fast_bdeu
from refbn.bayes.bdeu import average_over_parents, set_score
from tests.independent import exact_average, exact_evidence
from tests.strategies import networks, seeds

ESS = st.sampled_from([1e-6, 0.5, 1, 10, 1000])


@given(networks(), st.integers(0, 25), seeds, ESS)
def test_the_score_is_the_probability_of_the_rows_one_by_one(network, n, seed, ess):
    graph, rows = network.graph, refbn.sample(network, n, rng=seed)
    p = math.prod(exact_evidence(graph, rows, *family, ess) for family in graph.parents.items())
    exact = math.log(p.numerator) - math.log(p.denominator)
    assert refbn.bdeu(graph, rows, ess=ess) == pytest.approx(exact, abs=1e-9)


def test_all_tables_of_three_rows_have_probabilities_that_sum_to_one():
    graph = refbn.Graph({"a": [0, 1], "b": [0, 1, 2]}, {"b": ["a"]})
    tables = itertools.product(itertools.product(range(2), range(3)), repeat=3)
    assert sum(math.exp(refbn.bdeu(graph, list(t), ess=2)) for t in tables) == pytest.approx(1)


@given(networks(), st.integers(0, 40), seeds, ESS, st.integers(1, 5), st.sampled_from([1, 2**17]))
def test_the_fast_scores_equal_the_plain_ones(network, n, seed, ess, largest, at_once):
    graph, rows = network.graph, refbn.sample(network, n, rng=seed)
    largest = min(largest, len(graph.names))
    sets = fast_bdeu.all_sets(len(graph.names), largest)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fast_bdeu, "CELLS_AT_ONCE", at_once)
        fast = fast_bdeu.set_scores(graph.sizes, rows, largest, ess)
    plain = [set_score(graph, rows, [graph.names[c] for c in s if c >= 0], ess) for s in sets]
    assert fast == pytest.approx(plain, abs=1e-9)
    if n:
        distinct = np.unique(rows, axis=0, return_counts=True)
        by_products = fast_bdeu.by_products(graph.sizes, *distinct, largest, ess)
        assert by_products == pytest.approx(plain, abs=1e-9)
    assert fast_bdeu.rank(sets[:, ::-1], len(graph.names)).tolist() == list(range(len(sets)))
    assert set(Counter(map(frozenset, sets.tolist())).values()) == {1}


def test_the_fast_scores_hold_where_configurations_outnumber_the_rows():
    graph = refbn.Graph({name: range(900) for name in "abcdefgh"})
    rows = np.random.default_rng(0).integers(897, 900, (30, 8))
    fast = fast_bdeu.set_scores(graph.sizes, rows, 8, 1.0)
    assert fast[-1] == pytest.approx(set_score(graph, rows, graph.names, 1.0), abs=1e-9)


@given(networks(), st.integers(0, 15), seeds, ESS, st.integers(0, 3))
def test_the_average_over_parents_in_exact_arithmetic(network, n, seed, ess, most):
    graph, (query, *rows) = network.graph, refbn.sample(network, n + 1, rng=seed)
    rows, target = np.reshape(rows, (n, len(query))).astype(int), graph.order[-1]
    found = average_over_parents(graph, rows, query[None], target, most, ess)[0]
    exact = exact_average(graph, rows, query, target, most, Fraction(ess))
    assert found == pytest.approx(exact, abs=1e-11)


def test_bad_input_is_refused():
    graph = refbn.load_graph("[A][B|A]")
    with pytest.raises(refbn.InputError, match="1 of 2 lack a cell of 'B'"):
        refbn.bdeu(graph, [[0, 1], [1, -1]])
    for ess in 0, -1, np.nan, 1e9, "1", None:
        with pytest.raises(refbn.InputError, match="ess must be"):
            refbn.bdeu(graph, [[0, 1]], ess=ess)
