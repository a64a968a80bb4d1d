"""assert_matches on PyTorch and JAX. tests/benchmarks/formulas.py does more over 20 seeds."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.nn import functional

from refbn import InputError, oracle
from tests.formulas.catalogue import FORMULAS
from tests.oracle.test_matches import failure

each_formula = pytest.mark.parametrize("formula", FORMULAS, ids=lambda formula: formula.name)


def tensors(dtype, *shapes):
    rng = np.random.default_rng(0)
    return [torch.tensor(rng.standard_normal(shape)).to(dtype).requires_grad_() for shape in shapes]


@each_formula
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_honest_kernels_pass_and_three_percent_fails(formula, dtype):
    inputs = formula.inputs(0, dtype)
    for kernel in formula.honest.values():
        assert not oracle.assert_matches(kernel, formula.reference, *inputs).not_checked
    found = failure(formula.broken["a gradient 3% too large"], formula.reference, *inputs)
    assert "is 1.03" in found.advice


@each_formula
def test_in_float32_every_broken_kernel_fails(formula):
    for name, kernel in formula.broken.items():
        if not name.endswith("(half only)"):
            failure(kernel, formula.reference, *formula.inputs(0, torch.float32))


def by_hand(x, gain, bias):
    centred = x - x.mean(-1, keepdim=True)
    return centred / (centred.square().mean(-1, keepdim=True) + 1e-5).sqrt() * gain + bias


def with_a_table(x):
    angles = torch.arange(1000, 1064)[:, None] * torch.linspace(0, 1, 48)
    return x * angles.cos().to(x.dtype)


def routed(x, router, experts):
    weights, chosen = (x @ router).softmax(-1).topk(2)
    out = torch.zeros_like(x)
    for number, expert in enumerate(experts):
        rows, place = torch.where(chosen == number)
        out.index_add_(0, rows, weights[rows, place, None] * (x[rows] @ expert))
    return out


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("kernel", "reference", "shapes"),
    [
        (lambda x, g, b: functional.layer_norm(x, g.shape, g, b), by_hand, [(64, 256), 256, 256]),
        (with_a_table, with_a_table, [(64, 48)]),
        (lambda x, r, e: routed(x, r / 4, e), None, [(256, 32), (32, 8), (8, 32, 32)]),
        (functional.scaled_dot_product_attention, None, [(1, 2, 64, 32)] * 3),
        (lambda x: functional.embedding(torch.arange(300) % 7, x), None, [(9, 32)]),
        (lambda x: functional.gelu(x).mul_(2).chunk(2), None, [(64, 64)]),
        (lambda x: functional.logsigmoid(x).T.logcumsumexp(1), None, [(64, 64)]),
        (lambda x: functional.avg_pool2d(functional.pad(x, (1, 1)), 2), None, [(2, 4, 16, 16)]),
        (lambda x: (e := (x - x.amax(1, True)).exp()) / e.sum(1, True), None, [(64, 64)]),
        (lambda x: functional.normalize(x).var(0), None, [(64, 64)]),
    ],
)
def test_other_references(kernel, reference, shapes, dtype):
    if dtype == torch.float64 and kernel is with_a_table:
        return  # its table is in float32, which is not float64's accuracy
    report = oracle.assert_matches(kernel, reference or kernel, *tensors(dtype, *shapes))
    assert report.gradient_cases == 1
    assert torch.get_default_dtype() == torch.float32


def test_a_module_with_its_own_weights_and_a_gradient_that_jumps():
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 128), torch.nn.ReLU(), torch.nn.Linear(128, 32)
    module, (x,) = torch.nn.Sequential(*layers).half(), tensors(torch.float16, (256, 32))
    assert oracle.assert_matches(module, module, x).results == ("out", "dinput")
    assert (x.grad, module[0].weight.grad, module[0].weight.dtype) == (None, None, torch.float16)
    failure(lambda x: module(x.roll(1, 0)), module, x)


def test_the_kernel_gets_the_strides_and_only_what_requires_a_gradient_has_one():
    x, y = tensors(torch.float32, (8, 9), (9, 8))

    def kernel(a, b):
        assert (a.stride(), b.stride()) == ((1, 9), (0, 1))
        return a * b

    assert oracle.assert_matches(
        kernel, lambda a, b: a * b, x.T, y[:1].detach().expand(9, 8)
    ).results == ("out", "da")
    assert "no backward pass" in failure(lambda a: a.detach() * 2, lambda a: a * 2, x).fault


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        (lambda x: functional.dropout(x), "is random"),
        (torch.linalg.inv, "no model of rounding"),
        (lambda x: torch.fft.fft(x).real, "no model of rounding"),
        (lambda x: x.to(torch.float8_e4m3fn).float(), "the format torch.float8"),
    ],
)
def test_torch_refusals(reference, words):
    with pytest.raises(InputError, match=words):
        oracle.assert_matches(reference, reference, *tensors(torch.float32, (8, 8)))
    assert torch.get_default_dtype() == torch.float32


def jax_scan(x, w):
    def step(state, pair):
        return (state := jax.nn.sigmoid(pair[1]) * state + pair[0]), state

    return jax.lax.scan(step, jnp.zeros_like(x[0]), (x, w))[1]


def jax_loss(x, w):
    targets = np.arange(len(x)) % 7 - 1
    logs = jax.nn.log_softmax((x @ w.T / 7).astype(jnp.float32))
    losses = -jnp.take_along_axis(logs, targets[:, None], axis=1)[:, 0]
    return jnp.where(targets >= 0, losses, 0).sum() / (targets >= 0).sum()


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize(
    "reference",
    [
        lambda x, w: (jax.nn.gelu(x) * w, jax.nn.standardize(x)),
        lambda x, w: jax.lax.conv(x.T[None], w.reshape(16, 48, 2), (1,), "SAME"),
        jax_scan,
        jax_loss,
    ],
)
def test_jax(reference, dtype):
    x, w = jnp.asarray(np.random.default_rng(0).standard_normal((2, 32, 48)), dtype)
    assert {"dx", "dw"} < set(oracle.assert_matches(jax.jit(reference), reference, x, w).results)

    def too_steep(x, w):
        return reference(x, w + (w - jax.lax.stop_gradient(w)) / 32)

    assert "All of dw is 1.03" in failure(too_steep, reference, x, w).advice
    assert jnp.zeros(1).dtype == jnp.float32


def test_a_jax_reference_that_rounds_nothing_and_a_named_tuple():
    x = jnp.asarray(np.random.default_rng(0).standard_normal((8, 8)))
    pair = collections.namedtuple("Pair", "a b")(x, -x)
    both = [lambda p: jnp.maximum(p.a, p.b)] * 2
    assert oracle.assert_matches(*both, pair).results == ("out", "dp0", "dp1")


def test_jax_refusals():
    x = jnp.eye(3)
    for reference, words in [
        (jnp.linalg.inv, "no model of rounding"),
        (lambda x: x * jax.random.normal(jax.random.key(0), x.shape), "is random"),
    ]:
        with pytest.raises(InputError, match=words):
            oracle.assert_matches(reference, reference, x)
