import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse, special

from refbn import InputError, nn
from tests.nn.generators import batches, check_layer, feed_forwards, linears, normals, norms, sizes


@given(st.data(), batches, sizes, sizes)
def test_linear(data, batch, n_in, n_out):
    p, x = data.draw(linears(n_in, n_out)), data.draw(normals(*batch, n_in))
    check_layer(nn.linear, p, x)
    y, backward = nn.linear(p, x)
    assert y == pytest.approx(np.einsum("...i,io", x, p.weight) + (0 if p.bias is None else p.bias))
    y_sparse, back_sparse = nn.linear(nn.Linear(sparse.csc_array(p.weight), p.bias), x)
    assert y_sparse == pytest.approx(y)
    assert back_sparse(y)[1] == pytest.approx(backward(y)[1])


@pytest.mark.parametrize(
    "function", [nn.relu, nn.gelu, nn.gelu_tanh, nn.softmax, nn.log_softmax, nn.log_softplus]
)
@given(data=st.data(), batch=batches, width=sizes)
def test_functions_of_one_array(function, data, batch, width):
    check_layer(function, data.draw(normals(*batch, width, scale=2)))


def test_activation_values():
    x = np.linspace(-6, 6, 25)
    exact = [value * (1 + math.erf(value / math.sqrt(2))) / 2 for value in x]
    assert nn.gelu(x)[0] == pytest.approx(exact, abs=1e-15)
    assert nn.gelu_tanh(x)[0] == pytest.approx(exact, abs=5e-4)
    assert nn.log_softplus(x)[0] == pytest.approx(np.log(np.log1p(np.exp(x))), abs=1e-14)
    y, backward = nn.log_softplus(np.array([-1e4, 1e4]))
    assert [*y, *backward(np.ones(2))] == pytest.approx([-1e4, math.log(1e4), 1, 1e-4])
    assert nn.relu(x)[0].tolist() == [max(value, 0) for value in x]
    assert nn.relu(np.zeros(1))[1](np.ones(1)) == 0


@given(normals(3, 5, scale=30), st.sampled_from([0, 1e4, -1e4]))
def test_softmax_survives_any_shift(scores, shift):
    assert nn.softmax(scores + shift)[0] == pytest.approx(special.softmax(scores, -1), abs=1e-10)
    assert nn.log_softmax(scores + shift)[0] == pytest.approx(
        special.log_softmax(scores, -1), abs=1e-10
    )


def test_softmax_of_masked_and_empty_rows():
    probs, backward = nn.softmax(np.array([[-np.inf, -np.inf], [-np.inf, -1e300]]))
    assert probs.tolist() == [[0, 0], [0, 1]]
    assert not backward(np.array([[1.0, 2], [3, 4]])).any()
    assert nn.softmax(np.empty((2, 0)))[0].shape == (2, 0)


@given(st.data(), batches, sizes)
def test_feed_forward(data, batch, width):
    check_layer(nn.feed_forward, data.draw(feed_forwards(width)), data.draw(normals(*batch, width)))


@given(st.data(), batches, sizes)
def test_norms(data, batch, width):
    p, x = data.draw(norms(width)), data.draw(normals(*batch, width))
    if isinstance(p, nn.LayerNorm):
        norm = nn.layer_norm
        z = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + p.epsilon)
        expected = z * p.gain + p.bias
    else:
        norm, expected = nn.rms_norm, p.gain * x / np.sqrt((x**2).mean(-1)[..., None] + p.epsilon)
    check_layer(norm, p, x)
    assert norm(p, x)[0] == pytest.approx(expected)


def test_layer_norm_far_from_zero():
    p = nn.LayerNorm(np.ones(4, np.float32), np.zeros(4, np.float32))
    x = np.arange(4, dtype=np.float32)
    assert nn.layer_norm(p, x + 40_000)[0] == pytest.approx(nn.layer_norm(p, x)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.linear(nn.Linear(np.ones((3, 2))), np.ones((3, 2))), r"\(3, 2\) does not fit"),
        (lambda: nn.linear(nn.Linear(np.ones((3, 2)), np.ones(1)), np.ones(3)), r"bias.*\(1,\)"),
        (lambda: nn.rms_norm(nn.RMSNorm(np.ones(1)), np.ones(3)), r"\(3,\).*\(1,\)"),
        (
            lambda: nn.layer_norm(nn.LayerNorm(np.ones(3), np.ones(1)), np.ones(3)),
            r"\(1,\).*\(3,\)",
        ),
        (lambda: nn.relu(np.ones((2, 3)))[1](np.ones(3)), r"\(2, 3\).*given shape \(3,\)"),
        (lambda: nn.feed_forward(nn.FeedForward(None, None, "swish"), np.ones(1)), "'swish'"),
    ],
)
def test_errors_state_the_shapes(call, message):
    with pytest.raises(InputError, match=message):
        call()


def test_the_tanh_gelu_keeps_its_digits_on_the_left():
    check_layer(nn.gelu_tanh, np.array([-3.9]))
