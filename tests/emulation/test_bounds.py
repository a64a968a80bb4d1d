"""The sharpness and the bounds are those that docs/constructions.md states and proves."""

import re

import mpmath
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mpmath import exp, log, mpf

import refbn
from refbn import Graph, InputError

U = mpf(2) ** -53


def family(parents, states):
    names = [f"P{i}" for i in range(parents)]
    return Graph(dict.fromkeys([*names, "X"], range(states)), {"X": names})


def stated_bound(kind, c, n_rows, n, p, k, prior, epsilon):
    """The claim, and then the two terms of the section on rounding."""
    alpha = 1 if kind == "paper" else mpf(prior * k or epsilon / 2)
    g = abs(log(alpha)) + log(n_rows + 1)
    b = c * (p + 1) + g
    dot_product = 2 * U * b if c == int(c) else (p + 1) * U * b
    scores = (dot_product + 2 * U * b + 4 * U * g + 4 * U) / 2
    if kind == "paper":
        share = (n_rows + 1) * exp(-c) / n
        return (p + 1) * (share + (k + p + 8) * U + 2 * min(share, n_rows * U)) + scores
    leak = (n_rows - n) * exp(-c)
    total = n + alpha + leak
    claim = (leak + alpha * (not prior and n > 0)) / total
    return claim + scores + (k + 8) * U + 2 * min(leak / total, n_rows * U)


@pytest.mark.parametrize(("kind", "prior"), [("general", 0), ("general", 3), ("paper", 0)])
@pytest.mark.parametrize("c", [0, 2.5, 36, 90, 90.5])
@pytest.mark.parametrize(("n_rows", "n"), [(1, 1), (7, 2), (1000, 999)])
def test_the_bound_is_the_stated_one(kind, prior, c, n_rows, n):
    model = refbn.construct(family(3, 4), kind=kind, prior=prior, sharpness=c, epsilon=1e-15)
    with mpmath.workdps(40):
        stated = float(stated_bound(kind, c, n_rows, n, 3, 4, prior, 1e-15))
    assert model.bound("X", n_rows, n) == pytest.approx(stated, rel=1e-12, abs=0)


@given(
    st.sampled_from([("general", 0), ("general", 0.01), ("general", 1e6), ("paper", 0)]),
    st.floats(1e-11, 1),
    st.integers(0, 3) | st.integers(0, 10**9),
)
def test_the_sharpness_is_the_least_that_meets_the_stated_condition(setting, epsilon, max_rows):
    (kind, prior), graph = setting, family(2, 3)
    model = refbn.construct(graph, kind=kind, prior=prior, epsilon=epsilon, max_rows=max_rows)
    odds = 3 if kind == "paper" else 1 / (3 * prior or epsilon / 2)
    least = next(c for c in range(1, 999) if (max_rows + 1) * odds * exp(-c) <= epsilon / 8)
    assert model.sharpness == least


def test_the_defaults():
    model = refbn.construct(family(1, 2))
    assert (model.kind, model.epsilon, model.prior, model.max_rows) == ("general", 1e-12, 0, 10**9)


def test_a_refusal_comes_where_the_docs_say_and_names_an_epsilon_that_works():
    refbn.construct(family(26, 2))
    with pytest.raises(InputError, match="ask for 1e-11 or more") as refusal:
        refbn.construct(family(27, 2))
    assert float(re.search(r"could reach (\S+);", str(refusal.value))[1]) >= 1e-12
    refbn.construct(family(27, 2), epsilon=1e-11)


@pytest.mark.parametrize(
    ("n_rows", "matches", "message"),
    [(2.5, 1, "whole number"), (3, [1, 4], "from 0 to n_rows = 3"), (3, [1, -1], "from 0 to")],
)
def test_a_bound_for_impossible_counts_is_refused(n_rows, matches, message):
    with pytest.raises(InputError, match=message):
        refbn.construct(family(1, 2)).bound("X", n_rows, matches)
