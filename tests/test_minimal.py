"""minimal.py repeats the library, so each of its steps is held equal to the library's own."""

import ast
import shutil
import subprocess
import sys
import sysconfig
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import refbn
from refbn import minimal, nn
from refbn.emulation.prompt import encode
from refbn.emulation.transformer import Weights, forward
from tests.independent import exact_mle, exact_tv, fit_p_value
from tests.strategies import datasets, graphs, networks, seeds


def in_order(graph):
    """The same graph with its parents declared first, as minimal.py needs."""
    return refbn.Graph({name: graph.states[name] for name in graph.order}, graph.parents)


def numbered(graph):
    parents = [[graph.column(parent) for parent in graph.parents[name]] for name in graph.names]
    return minimal.Graph(list(graph.sizes), parents)


ordered_graphs = graphs().map(in_order)


@st.composite
def prompts(draw):
    graph = draw(ordered_graphs)
    rows = draw(datasets(graph, missing=False))
    (query,) = draw(datasets(graph, min_rows=1, max_rows=1, missing=False))
    return graph, rows, query, draw(st.integers(0, len(graph.names) - 1))


def noisy_weights(graph, seed, heads):
    rng = np.random.default_rng(seed)
    w = minimal.random_weights(numbered(graph), rng, width=6, heads=heads)
    return {name: rng.normal(0, 0.5, array.shape) for name, array in w.items()}


def as_library(w):
    """A block with no attention, and one with no feed-forward."""
    zero = nn.Linear(np.zeros((len(w["up"]),) * 2))
    q, k, v = (nn.Linear(nn.concat_heads(w[name])) for name in ("query", "key", "value"))
    feed = nn.FeedForward(nn.Linear(w["up"], w["bias"]), nn.Linear(w["down"]))
    heads = nn.MultiHead(q, k, v, nn.Linear(w["out"]), n_heads=len(w["query"]))
    blocks = (
        nn.Block(nn.MultiHead(zero, zero, zero, zero), feed),
        nn.Block(heads, nn.FeedForward(zero, zero)),
    )
    return Weights(nn.Linear(w["read_in"]), blocks, nn.Linear(w["read_out"]))


@given(networks(ordered_graphs), seeds)
def test_the_sampler_draws_the_same_rows(network, seed):
    tables, rng = list(network.tables.values()), np.random.default_rng(seed)
    rows = minimal.sample(numbered(network.graph), tables, 50, rng)
    assert (rows == refbn.sample(network, 50, rng=seed)).all()


def test_a_state_of_probability_zero_is_never_drawn():
    uniform = np.array([0, 0.5, 1 - 2.0**-53])
    assert minimal.draw(np.array([0, *[0.1] * 10, 0]), uniform).tolist() == [1, 5, 10]


@given(prompts())
def test_the_mle_and_the_construction(prompt):
    graph, rows, query, target = prompt
    own, name = numbered(graph), graph.names[target]
    counted = minimal.mle(own, rows, query, target)
    assert (counted == refbn.fit(graph, rows).tables[name][tuple(query[own.parents[target]])]).all()
    answer = minimal.predict(minimal.construct(own), own, rows, query, target)
    assert exact_tv(answer, exact_mle(graph, rows, query, name)[0]) < 1e-12


@given(prompts(), st.floats(0, 10))
def test_a_blunt_construction_is_as_far_off_as_the_librarys(prompt, sharpness):
    graph, rows, query, target = prompt
    w = minimal.construct(numbered(graph), sharpness, query_weight=0.05)
    model = refbn.construct(graph, sharpness=sharpness, epsilon=0.1)
    expected = model.predict_plain(rows, [query], graph.names[target])[0]
    assert minimal.predict(w, numbered(graph), rows, query, target) == pytest.approx(
        expected, abs=1e-12
    )


@given(prompts())
def test_the_tokens_are_the_librarys_with_a_sinusoid_for_the_target(prompt):
    graph, rows, query, target = prompt
    theirs = encode(graph, rows, query[None], graph.names[target])
    values, marks, flag = np.hsplit(theirs, [sum(graph.sizes), -1])
    expected = np.hstack([values, marks @ nn.sinusoids(np.arange(len(graph.names)), width=8), flag])
    assert minimal.encode(numbered(graph), rows, query, target) == pytest.approx(
        expected, abs=1e-15
    )


def test_the_sinusoids_of_5000_variables_are_as_far_apart_as_the_construction_needs():
    products = [minimal.sinusoid(7) @ minimal.sinusoid(7 + apart) for apart in range(5000)]
    assert products[0] == pytest.approx(4, abs=1e-15)
    assert max(products[1:]) < 3.85


@given(prompts(), seeds, st.sampled_from([1, 2, 3]))
def test_the_forward_and_backward_passes_are_the_librarys(prompt, seed, heads):
    graph, *asked = prompt
    w, tokens = noisy_weights(graph, seed, heads), minimal.encode(numbered(graph), *asked)
    answer, backward = minimal.transformer(w, tokens)
    weights = as_library(w)
    assert answer == pytest.approx(forward(weights, tokens), abs=1e-10)

    x, back_in = nn.linear(weights.read_in, tokens)
    x, back_stack = nn.stack(weights.stack, x, attend=partial(nn.attention, scale=1))
    y, back_out = nn.linear(weights.read_out, x)
    dy = np.zeros_like(y)
    dy[-1] = np.random.default_rng(seed).normal(size=len(answer))
    d_out, dx = back_out(dy)
    d_stack, dx = back_stack(dx)
    d_in, d_tokens = back_in(dx)
    theirs = nn.named_arrays(Weights(d_in, d_stack.blocks, d_out))
    ours_of_tokens, ours = backward(dy[-1])
    assert ours_of_tokens == pytest.approx(d_tokens, abs=1e-9)
    used = nn.named_arrays(weights)
    for name, gradient in nn.named_arrays(as_library(ours)).items():
        assert not used[name].any() or gradient == pytest.approx(theirs[name], abs=1e-9), name


@settings(max_examples=settings().max_examples // 2)
@given(prompts(), seeds, st.sampled_from([1, 3]))
def test_the_gradients_against_finite_differences(prompt, seed, heads):
    graph, *asked = prompt
    w, tokens = noisy_weights(graph, seed, heads), minimal.encode(numbered(graph), *asked)
    rng, (answer, backward) = np.random.default_rng(seed + 1), minimal.transformer(w, tokens)
    upstream = rng.normal(size=len(answer))
    for name, gradient in backward(upstream)[1].items():
        step = 1e-7 * rng.normal(size=gradient.shape)
        above, below = (
            minimal.transformer(w | {name: w[name] + s}, tokens)[0] for s in (step, -step)
        )
        slope = upstream @ (above - below) / 2
        assert (gradient * step).sum() == pytest.approx(slope, rel=1e-5, abs=1e-13), name


def test_generated_rows_follow_the_mle():
    network, rng = refbn.load_network("sprinkler"), np.random.default_rng(0)
    own, rows = numbered(network.graph), refbn.sample(network, 30, rng=0)
    w = minimal.construct(own)
    new = np.array([minimal.generate(w, own, rows, rng) for _ in range(1000)])
    assert fit_p_value(refbn.fit(network.graph, rows), new) > 1e-3


def test_training_takes_the_steps_of_the_librarys_adam():
    graph, rng = minimal.Graph([2, 3], [[], [0]]), np.random.default_rng(0)
    w = minimal.random_weights(graph, rng)
    state = None
    for rate in 0.01, 0.01 * 2 / 3, 0.01 / 3:
        rows, query, target, truth = minimal.episode(graph, int(rng.integers(1, 60)), rng)
        answer, backward = minimal.transformer(w, minimal.encode(graph, rows, query, target))
        _, gradient = backward(2 * (answer - np.pad(truth, (0, 3 - len(truth)))))
        w, state = nn.adamw(w, gradient, state, rate=rate, betas=(0.9, 0.99), weight_decay=0)
    for name, array in minimal.train(graph, np.random.default_rng(0), steps=3, batch=1).items():
        assert array == pytest.approx(w[name], abs=1e-12), name


def test_it_imports_only_numpy():
    imports = [
        n
        for n in ast.walk(ast.parse(Path(minimal.__file__).read_text()))
        if isinstance(n, ast.Import | ast.ImportFrom)
    ]
    names = {getattr(node, "module", node.names[0].name).split(".")[0] for node in imports}
    assert names == {"numpy", "typing", "collections"}


@pytest.mark.slow
def test_a_copy_runs_without_refbn_and_the_trained_model_reads_its_rows(tmp_path):
    """With -S, Python adds no folder of packages, so NumPy is linked in alone."""
    shutil.copy(minimal.__file__, tmp_path)
    for folder in Path(sysconfig.get_path("purelib")).glob("numpy*"):
        (tmp_path / folder.name).symlink_to(folder)
    out = subprocess.check_output([sys.executable, "-ES", "minimal.py"], cwd=tmp_path, text=True)
    few, some, many = (list(map(float, line.split())) for line in out.splitlines()[3:6])
    assert [line[1] == line[2] for line in (few, some, many)] == [True] * 3
    assert few[3] < 0.8 * few[1]  # it has learned a prior
    assert many[3] < 1.15 * many[1] < 0.6 * some[1]
