"""The shortcuts are identities, so they must hold for arbitrary weights too."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import refbn
from refbn import nn
from refbn.emulation import merging, shortcuts
from refbn.emulation.merging import merge
from refbn.emulation.transformer import Weights
from tests.nn.generators import blocks, linears
from tests.strategies import datasets, graphs, seeds

WIDTH = 4


@st.composite
def models(draw):
    graph, stack = draw(graphs(max_variables=4)), []
    for block in draw(st.lists(blocks(WIDTH), min_size=1, max_size=3)):
        heads = block.attention
        if draw(st.booleans()):  # zero values; the block is silent unless a bias speaks
            value = nn.map_arrays(np.zeros_like, heads.value)
            out = replace(heads.out, bias=None) if draw(st.booleans()) else heads.out
            heads = replace(heads, value=value, out=out)
        stack.append(replace(block, attention=heads))
    read_in = draw(linears(sum(graph.sizes) + len(graph.names) + 1, WIDTH))
    scale = draw(st.sampled_from([None, 1.0]))
    return refbn.Model(graph, Weights(read_in, tuple(stack), draw(linears(WIDTH, 4)), scale))


@given(st.data(), models())
def test_fast_equals_plain_for_any_weights(data, model):
    rows = data.draw(datasets(model.graph, max_rows=70))
    queries = data.draw(datasets(model.graph, max_rows=20, missing=False))
    target = data.draw(st.sampled_from(model.graph.names))
    with mock.patch.multiple(shortcuts, CHUNK_CELLS=1, MAX_QUERIES=3):  # many chunks
        fast = model.predict(rows, queries, target)
    assert fast == pytest.approx(model.predict_plain(rows, queries, target), abs=1e-10)


@given(st.data(), models(), seeds)
def test_any_model_ignores_the_target_and_what_comes_after(data, model, seed):
    graph = model.graph
    rows, query = data.draw(datasets(graph)), np.zeros((1, len(graph.names)), dtype=int)
    at, other = data.draw(st.integers(0, len(graph.names) - 1)), query.copy()
    for column in map(graph.column, graph.order[at:]):
        other[0, column] = np.random.default_rng(seed).integers(-1, graph.sizes[column])
    answers = [model.predict(rows, q, graph.order[at]) for q in (query, other)]
    assert (answers[0] == answers[1]).all()


@given(seeds, st.integers(0, 30), st.integers(1, 4))
def test_merge(seed, n, width):
    tokens = np.random.default_rng(seed).integers(0, 2, (n, width)).astype(float)
    distinct, which = merge(tokens)
    assert (distinct[which] == tokens).all()
    assert len(distinct) == len(set(map(tuple, tokens)))


@pytest.mark.parametrize("speaker", ["nothing", "value bias", "out bias", "post-norm", "sum"])
def test_zero_value_weights_are_not_always_silence(speaker):
    rng, graph = np.random.default_rng(0), refbn.load_graph("[A][B|A]")

    def dense(n_in=WIDTH, scale=1.0, bias=False):
        return nn.Linear(scale * rng.normal(size=(n_in, WIDTH)), np.ones(WIDTH) if bias else None)

    value, out = dense(scale=0, bias=speaker == "value bias"), dense(bias=speaker == "out bias")
    if speaker == "sum":  # these weights add up to zero
        value = nn.Linear(np.diag([1.0, -1.0, 2.0, -2.0]))
    first = nn.Block(
        nn.MultiHead(dense(), dense(), value, out),
        nn.FeedForward(dense(), dense()),
        attention_norm=nn.RMSNorm(np.ones(WIDTH)),
        norm_first=speaker != "post-norm",
    )
    last = nn.Block(nn.MultiHead(dense(), dense(), dense(), dense()), first.feed_forward)
    model = refbn.Model(graph, Weights(dense(7), (first, last), dense()))
    assert shortcuts.silent_blocks(model.weights) == [first] * (speaker == "nothing")
    prompt = [[0, 1], [0, 1], [1, 0]], [[0, 0]], "B"
    assert model.predict(*prompt) == pytest.approx(model.predict_plain(*prompt), abs=1e-10)


@pytest.mark.parametrize("kinds", [3, 4000])
def test_merging_holds_few_tokens_at_once_and_sorts_each_a_few_times(kinds):
    tokens, sorted_sizes = (np.arange(4000.0) % kinds)[:, None], []

    def watched(some):
        sorted_sizes.append(len(some))
        return merge(some)

    with mock.patch.object(merging, "merge", watched):
        distinct, copies = merging.merge_all(iter(np.split(tokens, 400)), width=1)
    assert (distinct[:, 0].tolist(), copies.sum()) == (list(range(kinds)), 4000)
    assert max(sorted_sizes) <= 3 * kinds + 10
    assert sum(sorted_sizes) <= 4 * len(tokens)


def test_tokens_are_made_a_chunk_at_a_time():
    model = refbn.construct(refbn.load_graph("[A][B|A]"))
    chunks = shortcuts.after_silent_blocks(
        model.weights, model.graph, "B", np.zeros((50_000, 2), int), query=False
    )
    assert 2**19 < max(chunk.nbytes for chunk in chunks) <= 2**20
