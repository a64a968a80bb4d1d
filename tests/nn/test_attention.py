import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from refbn import InputError, nn
from tests.nn.generators import attention_cases, check_layer, normals, sizes, with_bias
from tests.strategies import seeds


def by_loops(q, k, v, mask=None, bias=None, causal=False, window=None, align="top-left", **more):
    scale, softcap = more.get("scale"), more.get("softcap")
    (n_queries, width), n_keys = q.shape[-2:], k.shape[-2]
    shape = (*q.shape[:-1], n_keys)
    mask = np.broadcast_to(True if mask is None else mask, shape)
    bias = np.broadcast_to(0.0 if bias is None else bias, shape)
    left, right = (math.inf if side is None else side for side in window or (None, None))
    y = np.zeros((*q.shape[:-1], v.shape[-1]))
    for *batch, i in np.ndindex(q.shape[:-1]):
        position, total = i + (n_keys - n_queries if align == "bottom-right" else 0), 0.0
        for j in range(n_keys):
            if mask[*batch, i, j] and -left <= j - position <= (0 if causal else right):
                score = q[*batch, i] @ k[*batch, j] * (width**-0.5 if scale is None else scale)
                score = softcap * math.tanh(score / softcap) if softcap else score
                total += (weight := math.exp(score + bias[*batch, i, j]))
                y[*batch, i] += weight * v[*batch, j]
        y[*batch, i] /= total or 1
    return y


@given(attention_cases())
def test_attention_equals_its_definition(case):
    arrays, options = case
    y, _ = with_bias(nn.attention, options)(*arrays)
    assert y == pytest.approx(with_bias(by_loops, options)(*arrays), abs=1e-12)


@given(attention_cases())
def test_gradients(case):
    arrays, options = case
    check_layer(with_bias(nn.attention, options), *arrays)


@given(attention_cases())
def test_outputs_lie_in_the_hull_of_the_values(case):
    (q, k, v, *bias), options = case
    weights, _ = nn.attention_weights(q, k, bias=bias[0] if bias else None, **options)
    sums = weights.sum(axis=-1)
    assert (weights >= 0).all()
    assert (np.isclose(sums, 1) | (sums == 0)).all()
    assert with_bias(nn.attention, options)(q, k, v, *bias)[0] == pytest.approx(weights @ v)


@pytest.mark.parametrize("hide", ["mask", "bias"])
def test_a_fully_masked_row_has_zero_output_and_gradient(hide):
    q, k, v = np.random.default_rng(0).normal(size=(3, 2, 4))
    allowed = np.array([[False], [True]])
    options = {"mask": allowed} if hide == "mask" else {"bias": np.where(allowed, 0, -np.inf)}
    y, backward = nn.attention(q, k, v, **options)
    assert not y[0].any()
    assert y[1].all()
    assert not any(gradient.any() for gradient in backward(np.array([[1.0] * 4, [0.0] * 4])))


@given(st.data(), sizes, seeds)
def test_permutation_equivariance(data, width, seed):
    q, k, v = data.draw(normals(3, 6, width))
    queries, keys = np.random.default_rng(seed).permuted(np.tile(np.arange(6), (2, 1)), axis=1)
    y = nn.attention(q, k, v)[0]
    assert nn.attention(q[queries], k[keys], v[keys])[0] == pytest.approx(y[queries])


@given(st.data(), st.integers(1, 5))
def test_causal_outputs_ignore_the_future(data, now):
    arrays = data.draw(normals(3, 6, 2))
    changed = np.concatenate([arrays[:, :now], data.draw(normals(3, 6 - now, 2, scale=50))], axis=1)
    y, other = (nn.attention(*a, causal=True)[0] for a in (arrays, changed))
    assert np.array_equal(y[:now], other[:now])


def test_log_softmax_of_one_entry_and_of_a_fully_masked_row():
    scores = np.array([[3.0, -np.inf], [-np.inf, -np.inf]])
    assert nn.log_softmax(scores)[0].tolist() == [[0, -np.inf], [-np.inf, -np.inf]]


def test_masks_by_hand():
    assert nn.causal_mask(2, 3).tolist() == [[1, 0, 0], [1, 1, 0]]
    assert nn.causal_mask(2, 3, align="bottom-right").tolist() == [[1, 1, 0], [1, 1, 1]]
    assert nn.padding_mask([[True, False]]).tolist() == [[[[True, False]]]]


@given(st.data(), sizes, sizes)
def test_grouped_heads_share_keys_with_their_neighbours(data, groups, group):
    q = data.draw(normals(2, groups * group, 3, 2))
    k, v = data.draw(normals(2, 2, groups, 4, 2))
    attend = partial(nn.attention, causal=True)
    y, _ = nn.grouped_attention(q, k, v, attend=attend)
    for head in range(groups * group):
        expected = attend(q[:, head], k[:, head // group], v[:, head // group])[0]
        assert y[:, head] == pytest.approx(expected)
    check_layer(partial(nn.grouped_attention, attend=attend), q, k, v)


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3), (4, 5), (4, 3)], {}, r"q \(2, 3\), k \(4, 5\)"),
        ([(2, 3), (4, 3), (5, 3)], {}, r"v \(5, 3\)"),
        ([(2, 2, 3), (1, 4, 3), (1, 4, 3)], {}, "same batch axes"),
        ([(3,), (3,), (3,)], {}, r"q \(3,\)"),
        ([(2, 3)] * 3, {"mask": np.ones((5, 2, 2), bool)}, r"\(5, 2, 2\).*broadcast to \(2, 2\)"),
        ([(1, 3), (2, 3), (2, 3)], {"bias": np.ones((2, 2))}, r"broadcast to \(1, 2\)"),
        ([(2, 3)] * 3, {"mask": np.zeros((2, 2))}, "must be boolean"),
        ([(2, 3)] * 3, {"bias": np.zeros((2, 2), bool)}, "pass booleans as mask"),
        ([(2, 3)] * 3, {"window": 3}, "a pair"),
        ([(2, 3)] * 3, {"window": (-1, 0)}, "each side of window"),
        ([(2, 3)] * 3, {"align": "left"}, "'top-left' or 'bottom-right'"),
        ([(2, 3)] * 3, {"softcap": 0}, "softcap"),
        ([(2, 3)] * 3, {"scale": np.nan}, "scale"),
    ],
)
def test_nothing_broadcasts_silently(shapes, options, message):
    with pytest.raises(InputError, match=message):
        nn.attention(*map(np.ones, shapes), **options)
