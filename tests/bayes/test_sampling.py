import numpy as np
import pytest
from hypothesis import given
from scipy import stats

import refbn
from refbn.bayes.priors import Prior
from refbn.bayes.sampling import draw
from tests.independent import fit_p_value
from tests.strategies import networks, seeds


@given(networks(), seeds)
def test_rows_follow_the_joint_and_are_never_impossible(network, seed):
    assert fit_p_value(network, refbn.sample(network, 5000, rng=seed)) > 1e-6


def test_the_fit_test_sees_a_small_error():
    network = refbn.load_network("sprinkler")
    other = refbn.Network(network.graph, {**network.tables, "cloudy": [0.56, 0.44]})
    assert fit_p_value(network, refbn.sample(other, 5000, rng=0)) < 1e-6


def test_extreme_uniforms_skip_impossible_states():
    table = np.array([[0.0, *[0.1] * 10, 0.0]])  # these tenths add up to less than 1
    states = draw(table, np.array([0, 0]), np.array([0.0, 1 - 2.0**-53]))
    assert table[0, states].tolist() == [0.1, 0.1]
    assert states.tolist() == [1, 10]


def test_more_states_than_a_byte_holds():
    graph = refbn.Graph({"A": [f"s{i}" for i in range(300)]})
    network = refbn.Network(graph, {"A": np.eye(300)[299]})
    rows = refbn.sample(network, 3, rng=0)
    assert rows.tolist() == [[299]] * 3
    assert refbn.fit(graph, rows) == network


def test_seeds_and_generators():
    network, rng = refbn.load_network("asia"), np.random.default_rng(1)
    first = refbn.sample(network, 50, rng=rng)
    assert (first == refbn.sample(network, 50, rng=1)).all()
    assert (first != refbn.sample(network, 50, rng=rng)).any()
    assert refbn.sample(network, 0).shape == (0, 8)


@pytest.mark.parametrize(
    ("n", "rng", "message"),
    [(-1, 0, "whole number"), (2.5, 0, "whole number"), (10**12, 0, "too many"), (1, -1, "seed")],
)
def test_bad_arguments(n, rng, message):
    with pytest.raises(refbn.InputError, match=message):
        refbn.sample(refbn.load_network("asia"), n, rng=rng)


def test_random_binary_tables_are_uniform_between_a_tenth_and_nine_tenths():
    network = refbn.load_network("[A][B][C][D][E][F][G][H][I][J|A:B:C:D:E:F:G:H:I]", rng=0)
    assert stats.kstest(network.tables["J"][..., 1].ravel(), "uniform", (0.1, 0.8)).pvalue > 1e-3


@pytest.mark.parametrize(("dirichlet", "states"), [(None, 3), (0.5, 2), (4, 3)])
def test_other_tables_are_dirichlet(dirichlet, states):
    first = Prior(dirichlet).draw((2000, states), np.random.default_rng(0))[:, 0]
    a = dirichlet or 1
    assert stats.kstest(first, "beta", (a, (states - 1) * a)).pvalue > 1e-3
