import math
from fractions import Fraction

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import ndtr, softmax

from refbn import nn
from refbn.emulation import circuits
from refbn.emulation.circuits import (
    Ladder,
    add,
    attention_heads,
    clear,
    gelu_feed_forward,
    match,
    sum_head,
)
from refbn.emulation.wiring import Layout
from tests.strategies import seeds

X = Layout("stream", one=1, start=1, own=6, others=6, log_weight=1, value=1, out=1, off=1)


def stream(n, **slices):
    x = np.zeros((n, X.width))
    for name, values in slices.items():
        x[:, X.slices[name]] = np.reshape(values, (-1, len(getattr(X, name))))
    return x


def summed(cells, log_weights, values, sharpness):
    """What the two circuits give each row of two variables, of three states each."""
    own = np.eye(3)[cells].reshape(-1, 6)
    rows = stream(len(own), one=1, own=own, others=1 - own, log_weight=log_weights, value=values)
    score = [match(X.own, X.others, sharpness), (1, X.one, X.log_weight)]
    head = attention_heads(X, [sum_head(score, X.one, X.start, X.value, X.out)])
    x = np.vstack([stream(1, one=1, start=1), rows])
    y, _ = nn.self_attention(head, x, attend=lambda q, k, v: nn.attention(q, k, v, scale=1))
    return y[1:, X.slices["out"].start]


@given(seeds, st.integers(1, 40), st.sampled_from([0, 1, 5, 20]))
def test_match_leaks_no_more_than_its_bound(seed, n, sharpness):
    cells = np.random.default_rng(seed).integers(3, size=(n, 2))
    agreeing = (cells[:, None] == cells).all(axis=2).sum(axis=1)
    excess = summed(cells, 0, 1, sharpness) - agreeing
    bound = np.array([circuits.match_error(sharpness, n - k) for k in agreeing])
    assert (abs(excess - bound / 2) <= bound / 2 + n * circuits.sum_error(n, n)).all()


def test_the_bound_of_match_is_reached():
    excess = summed(np.array([[0, 0], [0, 1], [2, 0]]), 0, 1, 3)[0] - 1
    assert excess == pytest.approx(circuits.match_error(3, 2))


@given(seeds, st.integers(1, 40), st.sampled_from([(0, 0), (-5, 5), (-570, -500), (30, 45)]))
def test_sum_against_exact_arithmetic(seed, n, span):
    rng = np.random.default_rng(seed)
    cells, logs, values = rng.integers(2, size=(n, 2)), rng.uniform(*span, n), rng.random(n)
    bound = circuits.sum_error(n, np.exp(logs).sum(), abs(logs).max())
    with mpmath.workdps(40):
        for row, found in zip(cells, summed(cells, logs, values, 2000), strict=True):
            same = (cells == row).all(axis=1)
            exact = mpmath.fdot(map(mpmath.exp, logs[same]), values[same])
            assert abs(found / exact - 1) <= bound


def logarithms(ladder, x, off=0):
    units = gelu_feed_forward(X, ln=ladder.logarithm(X.value, X.out, [X.off]))
    return nn.feed_forward(units, stream(len(x), value=x, off=off))[0][:, X.slices["out"].start]


@given(seeds, st.floats(-250, 0), st.floats(0, 12), st.sampled_from([0.15, 0.18, 0.3, 0.4, 1]))
def test_logarithm_over_its_whole_range(seed, low, high, spacing):
    ladder = Ladder(10**low, 10**high, spacing)
    x = 10 ** np.append(np.random.default_rng(seed).uniform(low, high, 30), [low, high, 0])
    assert abs(logarithms(ladder, x) - np.log(x)).max() <= ladder.error()
    assert not logarithms(ladder, np.append(x, 0), off=1).any()


@pytest.mark.parametrize(("spacing", "least", "most"), [(0.4, 1e-6, 3e-6), (0.18, 0, 2e-13)])
def test_the_ladder_is_as_good_as_documented(spacing, least, most):
    x = np.geomspace(0.01, 1e5, 2000)
    assert least < abs(logarithms(Ladder(0.01, 1e5, spacing), x) - np.log(x)).max() < most


def test_the_constants_of_the_proof():
    def slope(y):
        return ndtr(y) + y * np.exp(-y * y / 2) / math.sqrt(2 * math.pi)

    assert abs(slope(circuits.GELU_MINIMUM)) < 1e-15
    s = np.linspace(-25, 6, 100_001)
    z = np.exp(s + 1j * circuits.STRIP)
    integral = np.trapezoid(abs(z * slope(circuits.GELU_MINIMUM - z) / circuits.GELU_AT_MINIMUM), s)
    assert 0.98 * circuits.SLOPE_ALONG_STRIP < integral < circuits.SLOPE_ALONG_STRIP


@given(st.floats(1e-250, 1e19) | st.just(0.0), st.sampled_from([-1, 1]))
def test_copying_and_clearing_are_exact(size, sign):
    x = stream(1, value=sign * size)
    units = gelu_feed_forward(X, a=add(X.value, X.out, least=1e-250), b=clear(X.value, 1e-250))
    y = x + nn.feed_forward(units, x)[0]
    assert list(map(Fraction, y[0])) == list(map(Fraction, stream(1, out=sign * size)[0]))


@given(st.floats(-1, 1))
def test_a_copy_of_less_than_the_least_is_off_by_a_few_roundings(value):
    y, _ = nn.feed_forward(gelu_feed_forward(X, a=add(X.value, X.out)), stream(1, value=value))
    assert abs(y[0, X.slices["out"].start] - value) <= 4 * 2.0**-53


@pytest.mark.parametrize("log_weight", [40, 55])
def test_the_bound_of_a_sum_is_reached(log_weight):
    """Weights that are not small beside the start token's take a share of the denominator."""
    total = 3 * math.exp(log_weight)
    error = 1 - summed(np.zeros((3, 2), int), log_weight, 1, 0)[0] / total
    assert 0.97 < error / circuits.sum_error(3, total, log_weight) <= 1


@pytest.mark.parametrize("spacing", [0.5, 0.7, 1])
def test_the_bound_of_the_trapezoid_rule_is_reached_within_a_factor_of_five(spacing):
    """The error repeats with each rung, so one spacing holds its worst case."""
    ladder, x = Ladder(0.01, 100, spacing), np.exp(np.linspace(0, spacing, 200))
    assert 0.2 < abs(logarithms(ladder, x) - np.log(x)).max() / ladder.error() <= 1


@given(seeds, st.floats(1e-6, 20))
def test_the_bound_of_a_mean_holds_and_is_reached(seed, spread):
    rng = np.random.default_rng(seed)
    scores, errors = rng.normal(size=5), rng.integers(2, size=5) * spread
    moved = abs(softmax(scores + errors) - softmax(scores)).sum() / 2
    worst = softmax([spread / 2, 0])[0] - softmax([-spread / 2, 0])[0]
    assert moved <= worst + 1e-15
    assert circuits.mean_error(spread) == pytest.approx(worst, rel=1e-8)
