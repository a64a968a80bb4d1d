from functools import cache

import numpy as np
import pytest

from refbn import InputError, oracle
from refbn.oracle.attention import assertion
from refbn.oracle.engine.precision import precision_of
from tests.half_kernels.catalogue import build
from tests.oracle.coarse import HABITS, coarse

BFLOAT16 = precision_of("bfloat16")


def gaussians(*shapes, dtype="bfloat16"):
    rng = np.random.default_rng(0)
    return [precision_of(dtype).round(rng.standard_normal(shape)) for shape in shapes]


@cache
def honest(dtype="bfloat16"):
    """The keywords of a right call."""
    q, k, v, d_out = gaussians(*[(1, 2, 200, 64)] * 4, dtype=dtype)
    (out, lse), backward = build("lse", dtype)(q, k, v, causal=True)
    found = {"out": out, "lse": lse, "d_out": d_out, "gradients": backward(d_out)}
    return {"q": q, "k": k, "v": v, "causal": True, "dtype": dtype, **found}


def with_result(name, change, dtype="bfloat16"):
    call = honest(dtype)
    if name in call:
        return call | {name: change(call[name].copy())}
    pairs = zip(("dq", "dk", "dv"), call["gradients"], strict=True)
    return call | {"gradients": [change(x.copy()) if own == name else x for own, x in pairs]}


def failure(**call):
    with pytest.raises(oracle.CheckFailed) as caught:
        oracle.assert_attention(**call)
    return caught.value


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16", "bfloat16"])
def test_right_results_pass(dtype):
    report = oracle.assert_attention(**honest(dtype))
    assert (report.results, report.not_checked) == (("out", "lse", "dq", "dk", "dv"), ())


@pytest.mark.parametrize("factor", [1.03, 0.9])
@pytest.mark.parametrize("name", ["out", "dq", "dk", "dv"])
def test_a_few_percent_in_bfloat16_is_caught_and_not_misnamed(name, factor):
    found = failure(**with_result(name, lambda x: BFLOAT16.round(factor * x)))
    assert f"All of {name} is {factor} times" in found.advice
    assert found.mistake is None
    assert f"Wrong: {name}" in found.where


def test_the_report_says_which_test_failed():
    assert failure(**with_result("dq", lambda x: 1.03 * x)).test == "typical error"
    found = failure(**with_result("out", lambda x: x + 1))
    assert (found.test, "breaks the proven bound" in str(found)) == ("bound", True)


def test_noise_in_one_tile_is_caught_and_placed():
    def disturb(x):
        x[0, 1, 120:128] *= 1 + 0.1 * np.random.default_rng(0).standard_normal((8, 64))
        return x

    found = failure(**with_result("dq", disturb))
    assert found.test == "typical error"
    assert "Wrong: dq at head 1 of 2 and query 120 to 127 of 200" in " ".join(found.where.split())


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("dk", np.zeros_like, "a gradient is missing"),
        ("lse", lambda x: x / np.log(2), "lse_base=2"),
        ("causal", None, "causal even when not asked"),
    ],
)
def test_known_mistakes_are_named(name, change, words):
    call = with_result(name, change) if change else honest() | {name: False}
    assert words in failure(**call).mistake


def test_the_closest_of_the_mistakes_within_rounding_is_named():
    """In bfloat16, 0 and 0.06 times a gradient are as good as each other beside the gradient."""
    q, k, v, d_out = gaussians(*[(1, 1, 300, 256)] * 4)
    out, backward = oracle.attention(q, k, v)
    dq, dk, dv = backward(d_out)
    call = {"out": out, "q": q, "k": k, "v": v, "d_out": d_out, "dtype": "bfloat16"}
    assert "missing" in failure(**call, gradients=(0 * dq, dk, dv)).mistake
    assert "scale twice" in failure(**call, gradients=(dq / 16, dk, dv)).mistake
    assert failure(**call, gradients=(dq / 13, dk, dv)).mistake is None


def test_a_result_that_cannot_be_judged_fails_unless_that_is_allowed():
    q, k, v, d_out = gaussians(*[(1, 1, 64, 64)] * 4)
    q, k = 8 * q, 8 * k
    out, backward = oracle.attention(q, k, v)
    call = {"out": out, "q": q, "k": k, "v": v, "d_out": d_out, "gradients": backward(d_out)}
    assert "dq, dk, dv: not checked" in failure(**call, dtype="bfloat16").fault
    report = oracle.assert_attention(**call, dtype="bfloat16", allow_inconclusive=True)
    assert {"dq", "dk", "dv"} <= set(report.not_checked) - set(report.results)
    assert "not checked" in str(report)
    declared = {"unrounded": ["q", "scores", "lse"], "allow_inconclusive": True}
    assert "dv" in oracle.assert_attention(**call, dtype="bfloat16", **declared).results


def structured(name, length=160, width=24):
    """q, k, v and d_out whose rounding errors are far from independent."""
    rng = np.random.default_rng(1)
    shape, ones = (2, 1, length, width), np.ones((2, 1, length, width))
    x, y, z = rng.standard_normal((3, *shape))
    tokens = rng.standard_normal((2, 1, 3, width))[:, :, rng.integers(3, size=length)]
    return {
        "uniform, summed": (*rng.random((3, *shape)), ones),
        "ones": (ones,) * 4,
        "equal scores": (0 * x, 0 * x, z + 3, ones),
        "equal queries": (ones, y, z, ones),
        "q = k = v": (x / 2, x / 2, x / 2, x),
        "three tokens": (tokens,) * 4,
        "a tiled batch": [a[:1].repeat(2, axis=0) for a in (x, y, z, x[::-1])],
        "a ramp": (np.linspace(0, 1, x.size).reshape(shape),) * 4,
        "a walk": [a.cumsum(axis=2) / length**0.5 for a in (x, y, z, x[::-1])],
    }[name]


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "inputs",
    [
        *("uniform, summed", "ones", "equal scores", "equal queries", "q = k = v"),
        *("three tokens", "a tiled batch", "a ramp", "a walk"),
    ],
)
def test_constants_and_ties_raise_no_false_alarm(inputs, dtype):
    q, k, v, d_out = map(precision_of(dtype).round, structured(inputs))
    for habit in HABITS:
        out, backward = coarse(dtype, habit)(q, k, v)
        found = {"d_out": d_out, "gradients": backward(d_out), "allow_inconclusive": True}
        assert "out" in oracle.assert_attention(out, q, k, v, dtype=dtype, **found).results


def test_conventions_and_other_spellings():
    q, k, v, bias, sinks = gaussians((2, 4, 5, 8), (2, 2, 9, 8), (2, 2, 9, 3), (5, 9), (4,))
    mask = bias > -1
    options = {"causal": True, "align": "bottom-right", "sinks": sinks}
    (out, lse), _ = oracle.attention_with_lse(q, k, v, mask=mask, window=(3, None), **options)
    swapped = [x.swapaxes(1, 2) for x in (out, q, k, v)]
    theirs = {"mask": ~mask, "mask_true": "block", "window_size": (3, -1), "softcap": 0.0}
    for given in (lse, lse.swapaxes(1, 2)):
        oracle.assert_attention(*swapped, layout="BLHD", lse=given, **theirs, **options)
    assert "align=" in failure(out=out, q=q, k=k, v=v, **theirs, causal=True, sinks=sinks).mistake
    out, _ = oracle.attention(q[0, 0], k[0, 0], v[0, 0], bias=bias, scale=0.5)
    oracle.assert_attention(out, q[0, 0], k[0, 0], v[0, 0], attn_mask=bias, sm_scale=0.5)


def test_keywords_copied_from_a_kernels_call():
    q, k, v, bias = gaussians(*[(1, 2, 6, 8)] * 3, (6, 6))
    out, _ = oracle.attention(q, k, v, window=(2, None), bias=bias, scale=0.5)
    theirs = {"left_window_size": 2, "right_window_size": -1, "attention_mask": bias}
    theirs |= {"scale": np.array(0.5), "dropout_p": 0.0, "enable_gqa": True, "attn_mask": None}
    oracle.assert_attention(out, q, k, v, names={"bias": "attention_mask"}, **theirs)


def test_rows_that_a_huge_bias_empties_are_noted_and_still_bounded():
    q, k, v = gaussians(*[(1, 1, 64, 16)] * 3, dtype="float32")
    left_padded = np.tri(64, dtype=bool) & (np.arange(64) >= 8)
    bias = np.where(left_padded, 0, np.finfo(np.float32).min)
    out = oracle.attention(q, k, v, bias=bias)[0].astype(np.float32)
    report = oracle.assert_attention(out, q, k, v, bias=bias)
    assert report.notes == ("12.50% of the rows of out were not checked.",)
    out[0, 0, 0] = 50
    assert failure(out=out, q=q, k=k, v=v, bias=bias).test == "bound"


def test_a_reference_that_overflows_passes_nothing():
    q, k, v = gaussians(*[(1, 1, 9, 16)] * 3, dtype="float64")
    assert "not checked" in failure(out=v, q=q, k=k, v=v, scale=1e308).fault


def test_hidden_keys_may_hold_nan():
    q, k, v = gaussians(*[(1, 2, 6, 8)] * 3)
    mask = np.arange(6) < 4
    out, _ = oracle.attention(q, k, v, mask=mask)
    v[:, :, 5] = np.nan
    oracle.assert_attention(out, q, k, v, mask=mask)
    assert "may have leaked" in failure(out=out * np.nan, q=q, k=k, v=v, mask=mask).advice
    with pytest.raises(InputError, match="a query may see"):
        oracle.assert_attention(out, q, k, v, causal=True)


def test_another_dtype_gets_a_note_and_bfloat16_in_float32_a_hint():
    call = honest("float16")
    report = oracle.assert_attention(**call | {"out": call["out"].astype(np.float32)})
    assert report.notes == ("Its output is float32, for float16 inputs.",)
    assert 'pass dtype="bfloat16"' in failure(**honest() | {"dtype": None}).advice


X = np.ones((1, 2, 3, 4))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": X[..., :3]}, "not inputs of attention"),
        ({"q": X[:, :1]}, "not inputs of attention"),
        ({"k": X[:, :, :0], "v": X[:, :, :0]}, "not inputs of attention"),
        ({"q": X[None]}, "should have the axes BHLD"),
        ({"q": X * np.nan}, "q is not all finite"),
        ({"q": X.astype(np.float32)}, "which precision"),
        ({"out": None}, "out must be an array"),
        ({"out": [[1], [1, 2]]}, "out cannot be read"),
        ({"d_out": X}, "go together"),
        ({"d_out": X, "gradients": (X, X)}, r"must be \(dq, dk, dv\)"),
        ({"d_out": X, "gradients": (None,) * 3}, "every gradient is None"),
        ({"d_out": X[..., :1], "gradients": (X,) * 3}, "the shape of out"),
        ({"mask": np.zeros((3, 3))}, "must be boolean"),
        ({"mask": np.ones((3, 2), bool)}, "does not broadcast"),
        ({"bias": np.full(3, np.nan)}, "NaN"),
        ({"sinks": np.ones(3)}, "sinks must have shape"),
        ({"sinks": [np.nan, 0]}, "sinks holds NaN"),
        ({"sinks": ["a", "b"]}, "real numbers"),
        ({"softcap": np.ones(4)}, "must be one value"),
        ({"dropout_p": 0.1}, "no one right answer"),
        ({"open_window": 0}, "open_window must be"),
        ({"fixed": 3}, "must be a dict"),
        ({"window": 0}, "must be a pair"),
        ({"causal": "bottom-right"}, "True or False"),
        ({"casual": True}, "the nearest: 'causal'"),
        ({"causal": True, "is_causal": True}, "given twice"),
        ({"mask": np.zeros(3, bool), "empty_rows": "unsupported"}, "a row has no keys"),
    ],
)
def test_bad_arguments_say_why(changes, message):
    with pytest.raises(InputError, match=message):
        oracle.assert_attention(**{"out": X, "q": X, "k": X, "v": X} | changes)


def test_the_limits_of_size(monkeypatch):
    long = np.ones((40_000, 1))
    report = oracle.assert_attention(long, long, long, long, max_scores=10**6)
    assert "a sample of 0.01% of the rows" in report.notes[0]
    monkeypatch.setattr(assertion, "MOST_SCORES_TO_DIAGNOSE", 10)
    assert "only a constant factor" in failure(**honest() | {"causal": False}).advice
