"""Each bound against exact arithmetic: a worst case that is built here nearly reaches it, and does
not pass it. A bound that is too low fails the second, and one that is too high the first."""

import math
import re

import numpy as np
import pytest

import refbn
from refbn import Graph, InputError
from tests.independent import enumerated_em_step, exact_average, exact_mle, exact_tv


def family(parents, states):
    names = [f"P{i}" for i in range(parents)]
    return Graph(dict.fromkeys([*names, "X"], range(states)), {"X": names})


def share_of_bound(model, rows, query, predict="predict"):
    exact, matches = exact_mle(model.graph, rows, query, "X", model.prior)
    error = exact_tv(getattr(model, predict)(rows, [query], "X")[0], exact)
    return float(error) / model.bound("X", len(rows), matches)


def against_one_match(parents, n_matching, n_others):
    """Every other row differs in one parent alone, and votes for another state."""
    return [[0] * parents + [0]] * n_matching + [[1] + [0] * (parents - 1) + [1]] * n_others


@pytest.mark.parametrize("sharpness", [0, 2.5, 9, 20])
@pytest.mark.parametrize(("parents", "n_matching", "n_others"), [(1, 1, 1), (3, 2, 90), (2, 40, 3)])
def test_the_general_leak(sharpness, parents, n_matching, n_others):
    model = refbn.construct(family(parents, 3), sharpness=sharpness)
    rows = against_one_match(parents, n_matching, n_others)
    assert 0.99 < share_of_bound(model, rows, rows[0]) <= 1


@pytest.mark.parametrize(("prior", "n_matching"), [(0.01, 0), (0.01, 3), (2, 0)])
def test_the_general_leak_beside_a_prior(prior, n_matching):
    """The prior spreads over 200 states, so next to none of it is on the one that leaks in."""
    model = refbn.construct(family(1, 200), prior=prior, sharpness=8)
    assert 0.99 < share_of_bound(model, against_one_match(1, n_matching, 30), [0, 0]) <= 1


@pytest.mark.parametrize("epsilon", [1e-9, 0.1])
def test_the_querys_own_vote(epsilon):
    model = refbn.construct(family(1, 200), epsilon=epsilon)
    assert 0.99 < share_of_bound(model, [[0, 0]] * 2, [0, 0]) <= 1


@pytest.mark.parametrize("n_matching", [1, 3])
def test_the_papers_leak(n_matching):
    """With one parent. Each further parent that a row differs in makes it weigh less."""
    model = refbn.construct(family(1, 3), kind="paper", sharpness=15)
    rows = [[0, 0]] * n_matching + [[1, 2]] * 900
    assert 0.99 < share_of_bound(model, rows, rows[0]) <= 1


def test_rounding_in_the_scores():
    """Adding ln(copies) to a score just past 2,048 rounds it. Some counts round far apart.

    The bound allows the worst rounding at every step at once, which no prompt arranges.
    """
    model = refbn.construct(family(8, 2), sharpness=257, epsilon=1e-300)
    prompts = (
        [[0] * 9] * n + [[0] * 8 + [1]] * (n + more) for n in range(2, 40) for more in (1, 2)
    )
    assert 0.1 < max(share_of_bound(model, rows, rows[0]) for rows in prompts) <= 1


@pytest.mark.parametrize("kind", ["general", "paper"])
@pytest.mark.parametrize("epsilon", [1e-11, 1e-3, 0.5])
@pytest.mark.parametrize("max_rows", [50, 2000])
def test_the_sharpness_meets_epsilon_with_little_to_spare(kind, epsilon, max_rows):
    model = refbn.construct(family(1, 200), kind=kind, epsilon=epsilon, max_rows=max_rows)
    n_matching = int(kind == "paper")  # the general construction's worst case is no match at all
    rows = [[0, 0]] * n_matching + [[1, 2]] * (max_rows - n_matching)
    exact, _ = exact_mle(model.graph, rows, [0, 0], "X")
    error = exact_tv(model.predict(rows, [[0, 0]], "X")[0], exact)
    assert epsilon / 8 / 3.2 < error <= epsilon / 8  # a whole sharpness spares up to a factor of e


@pytest.mark.parametrize("n_others", [1, 2])
@pytest.mark.parametrize("leak", [1e-4, 0.02])
def test_a_step_of_em(n_others, leak):
    """The rarest row that is allowed, beside certain ones whose numbers differ from its own in one
    bit. They swell its total, so it loses weight to the prior, which weighs as much as it does."""
    graph = Graph({"A": range(2), "X": range(60)}, {"X": ["A"]})
    rare, certain = 1.001e-250, np.eye(60)[[0, 0]]
    start = refbn.Network(graph, {"A": [1 - rare, rare], "X": certain})
    rows, sharpness = np.array([[1, 0]] + [[0, 0]] * n_others), -math.log(leak * rare)
    model = refbn.construct(graph, kind="em", prior=1 / 60, sharpness=sharpness, max_rows=9)
    found = refbn.emulate(model, rows, steps=1, start=start).tables["X"][1]
    error = abs(found - enumerated_em_step(start, rows, 1 / 60)["X"][1]).sum() / 2
    assert 0.95 < error / model.step_bound(len(rows)) <= 1


@pytest.mark.parametrize(("states", "sharpness"), [(60, 9), (60, 20), (200, 12)])
def test_the_average_over_parent_sets(states, sharpness):
    """The one row's state has half of the answer, and the row leaks into every other state."""
    graph = Graph({"X": range(states)})
    model = refbn.construct(graph, kind="structure", sharpness=sharpness, max_rows=9)
    error = exact_tv(
        model.predict([[0]], [[0]], "X")[0], exact_average(graph, [[0]], [0], "X", 0, 1)
    )
    assert 0.95 < error / model.bound("X", 1, 0) <= 1


@pytest.mark.parametrize("n_rows", [1, 4, 25])
def test_the_leak_into_a_set_score_grows_with_the_pairs_of_rows(n_rows):
    """Every row has a state of its own, and so has the last choice."""
    graph, rows = Graph({"X": range(30)}), np.arange(n_rows)[:, None]
    model = refbn.construct(graph, kind="structure", sharpness=14, max_rows=99)
    last_choice = refbn.trace(model, rows, [0], "X").streams[2][-2]
    error = last_choice[model.slices["set_score"]][1] - (n_rows + 1) * math.log(1 / 30)
    assert 0.99 < error / model.design.proof.leak(n_rows) <= 1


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
