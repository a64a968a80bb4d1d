import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import refbn
from refbn import Diverged, InputError
from refbn.emulation.editing import fingerprint
from refbn.learning.settings import choose_settings
from tests.learning.generators import TINY

GRAPH = refbn.load_graph("[A][B|A][C|B]")


@pytest.mark.parametrize("loss", ["tv", "cross-entropy"])
@pytest.mark.slow
def test_a_short_run_beats_the_mle_on_few_rows(loss):
    model = refbn.train(GRAPH, steps=600, max_rows=30, loss=loss, table_prior="paper")
    few, some = refbn.evaluate(model, rows=[2, 10], episodes=4000)
    for score in few, some:
        assert score.means["model"] < score.means["mle"] - 5 * score.errors["mle"]
        assert score.means["ratio"] < 1.1
    assert some.means["model"] < 0.14  # answering 1/2 scores 0.2, which beats the MLE at 2 rows


@pytest.mark.parametrize("name", ["chain", "tree", "general"])
def test_the_built_in_models_are_near_the_limit(name):
    model = refbn.load_model(name)
    assert model.graph == refbn.load_graph(name)
    assert model.settings == choose_settings(model.graph)  # so `refbn train NAME` remakes it
    for score in refbn.evaluate(model, rows=[1, 20, 500], episodes=1500):
        assert score.means["ratio"] < 1.02 + 2 * score.errors["ratio"]


@pytest.mark.parametrize("rate", [1e3, 1e30])
def test_a_huge_rate_stops_with_advice(rate):
    with pytest.raises(Diverged, match="try a rate below"):
        refbn.train(GRAPH, rate=rate, steps=50, **TINY)


def test_a_run_that_learned_nothing_says_so():
    with pytest.warns(refbn.InputNotice, match="no better than a uniform guess"):
        refbn.train(GRAPH, rate=3, steps=200, **TINY)


def sweep_results(executor):
    grid = {"seed": range(2), "loss": ["tv", "cross-entropy"]}
    trials = refbn.sweep(GRAPH, grid, executor=executor, rows=[3], episodes=30, steps=20, **TINY)
    return [(t.model.settings, fingerprint(t.model.weights), t.scores) for t in trials]


@pytest.mark.slow
def test_a_sweep_is_the_same_on_a_process_pool():
    serial = sweep_results(None)
    assert [(s.seed, s.loss[0]) for s, *_ in serial] == [(0, "t"), (0, "c"), (1, "t"), (1, "c")]
    assert len({weights for _, weights, _ in serial}) == 4
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert sweep_results(pool) == serial


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"step": 3}, "unknown setting 'step'; the nearest: 'steps'"),
        ({"steps": 0}, "steps must be a whole number, 1 or more"),
        ({"width": 10, "heads": 4}, "4 heads do not divide"),
        ({"loss": "mse"}, "'tv', 'cross-entropy'"),
        ({"rate": np.nan}, "rate must be a finite number"),
        ({"edge_probability": 2}, "from 0 to 1"),
        ({"checkpoint": "no/such/m.npz"}, "folder does not exist"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(InputError, match=message):
        refbn.train(GRAPH, **settings)


def test_a_sweep_checks_every_setting_first():
    with pytest.raises(InputError, match="width"):
        refbn.sweep(GRAPH, {"width": [8, 0]}, steps=10**7)
    with pytest.raises(InputError, match="a list of its values"):
        refbn.sweep(GRAPH, {"loss": "tv"})
