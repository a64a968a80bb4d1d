import itertools
import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from refbn import InputError
from refbn.studies import MarkovChain
from tests.strategies import seeds


@st.composite
def chains(draw):
    n, order = draw(st.integers(1, 3)), draw(st.integers(0, 3))
    weights = np.random.default_rng(draw(seeds)).uniform(0.1, 1, (n,) * (order + 1))
    return MarkovChain(weights / weights.sum(axis=-1, keepdims=True))


def sequences(chain, length):
    """P of every sequence of at least `order` tokens, one factor at a time."""
    k, start = chain.order, chain.stationary()
    return {
        x: start[x[:k]] * math.prod(chain.table[x[t - k : t + 1]] for t in range(k, length))
        for x in itertools.product(range(chain.n_tokens), repeat=length)
    }


@given(chains())
def test_a_step_leaves_the_stationary_distribution_as_it_is(chain):
    later = np.zeros_like(chain.stationary())
    for x, p in sequences(chain, chain.order + 1).items():
        later[x[1:]] += p
    assert later == pytest.approx(chain.stationary(), abs=1e-12)
    assert later.sum() == pytest.approx(1)


@given(chains())
def test_the_entropy_rate_is_what_one_more_token_adds(chain):
    short, long = (stats.entropy([*sequences(chain, chain.order + n).values()]) for n in (1, 2))
    assert chain.entropy_rate() == pytest.approx(long - short, abs=1e-12)


@pytest.mark.slow
@given(chains())
def test_samples_follow_the_chain_from_the_first_token(chain):
    exact = sequences(chain, chain.order + 1)
    seen = Counter(map(tuple, chain.sample(20_000, chain.order + 1, rng=0).tolist()))
    assert all(stats.binomtest(seen[x], 20_000, min(p, 1)).pvalue > 1e-7 for x, p in exact.items())


def test_periodic_and_transient_states():
    assert MarkovChain([[0, 1], [1, 0]]).stationary().tolist() == [0.5, 0.5]
    assert MarkovChain([[0.5, 0.5], [0, 1]]).stationary() == pytest.approx([0, 1])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (np.eye(2), "any of 2 sets"),
        ([[0.5, 0.4], [0.5, 0.5]], "sum to 1"),
        ([[1, 0, 0], [0, 1, 0]], r"not \(2, 3\)"),
        ([[1], [0.5, 0.5]], "rectangular"),
        (np.full((2,) * 13, 0.5), "4,096 contexts"),
    ],
)
def test_bad_chains(table, message):
    with pytest.raises(InputError, match=message):
        MarkovChain(table).entropy_rate()
