"""assert_matches: any kernel against any reference, with no tolerance to choose."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from refbn.errors import InputError, excerpt, listing, require_count
from refbn.nn.layer import Array
from refbn.oracle.engine.judging import TYPICAL, Verdict, compare
from refbn.oracle.engine.kind import Case, Expected
from refbn.oracle.engine.outcome import CheckFailed, Report, wrap
from refbn.oracle.engine.precision import TF32_ADVICE, Precision, precision_of
from refbn.oracle.formulas import in_jax, in_numpy, in_torch
from refbn.oracle.formulas.measuring import Ran, Results, deviations, with_typical_error
from refbn.oracle.formulas.noise import Noise
from refbn.oracle.formulas.trees import input_names, leaves
from refbn.oracle.formulas.wording import (
    IGNORES_STRIDES,
    STATISTICAL,
    STRIDES_ADVICE,
    TOO_LAX,
    describe_failure,
)
from refbn.oracle.user_code.adapters import dtype_name, to_numpy
from refbn.oracle.user_code.calling import dtype_notes, raised

ELEMENT_LIMIT = 25.0  # typical errors
LOUD = (4.0, -4.0, 4.0, -4.0)  # gains of the runs that look for steps
FAINT = 2.0**-10  # the gain of a run that crosses none
JUMP = 8.0  # a loud error this many times the faint one, over their gains, is a step
SHARED = precision_of("bfloat16")  # upstream gradients are values that every format holds
HALVES = {"float16", "bfloat16"}
SCALAR_UPSTREAM = 3.0  # not 1, which a kernel may take for granted


@dataclass(frozen=True)
class MatchReport(Report):
    def __str__(self) -> str:
        text = (
            f"PASSED in {self.dtype}: {', '.join(self.results)} match the reference. The largest "
            f"error was {self.closest_typical:.2g} of its limit. {STATISTICAL}"
        )
        lax = [f"{name} was not checked." for name in self.not_checked]
        return wrap("\n".join([text, *lax, *self.notes]))


def assert_matches(
    fn: Callable[..., Any],
    reference: Callable[..., Any],
    *inputs: Any,
    seed: int = 0,
    dtype: Any = None,
    allow_inconclusive: bool = False,
) -> Report:
    """Assert that `fn(*inputs)` equals `reference(*inputs)` up to rounding, with its gradients.

    The reference runs several times in float64 with random errors the size of a rounding, which
    gives the typical error of each element. The test is therefore statistical, and is not a proof.

    In PyTorch it checks the gradient of each tensor that requires one, and in JAX that of each
    floating input. In NumPy it checks gradients if the reference returns `(out, backward)`, as a
    layer of `refbn.nn` does. The kernel must then return such a pair too.

    Args:
        fn: The kernel.
        reference: A plain version of the same formula, in the same library.
        *inputs: Arrays of NumPy, PyTorch or JAX. Other inputs are passed on as they are.
        seed: The seed of the random errors and of the upstream gradient.
        dtype: The format to judge in. The default is the least exact one among the inputs.
        allow_inconclusive: List a result that cannot be judged in the report's `not_checked`.
            By default such a result fails, and the call always fails if none can be judged.

    Returns:
        A `Report` of what passed.

    Raises:
        CheckFailed: A result is wrong, or cannot be judged.
        InputError: The reference raises, or uses an operation whose rounding is not modelled.

    >>> x = np.linspace(-3, 3, 100, dtype=np.float32)
    >>> assert_matches(np.expm1, lambda x: np.exp(x) - 1, x).results
    ('out',)
    """
    require_count("seed", seed)
    for what, function in {"fn": fn, "reference": reference}.items():
        if not callable(function):
            raise InputError(f"{what} must be a function of the inputs, not {excerpt(function)}")
    library, precision = _library_and_precision(inputs, dtype)
    names = input_names(reference, inputs)
    run_reference = partial(_run_reference, library, reference, inputs, names)
    rows = max(int(np.prod(x.shape)) for x in leaves(inputs).values() if library.is_array(x))
    expected, upstream = _expectations(run_reference, Noise(precision, seed), seed, rows)
    case = Case(dict(zip(names, inputs, strict=True)))

    def fail(fault: str, advice: str = "", **more: Any) -> CheckFailed:
        return CheckFailed("matches", precision.name, fault, "", None, advice, "", case, **more)

    run_kernel = partial(_run_kernel, library.run, fn, inputs, names, upstream, fail)
    results, dtypes = run_kernel("contiguous")
    verdict = compare(case, results, expected, precision.largest)
    verdict = replace(verdict, notes=dtype_notes(precision.storage, dtypes & HALVES))
    if verdict.failed:
        fault, where, advice = describe_failure(verdict, precision)
        if precision.name == "float32" and verdict.test and not advice:
            in_tf32, _ = _expectations(run_reference, Noise(precision_of("tf32"), seed), seed, rows)
            advice = "" if compare(case, results, in_tf32).failed else TF32_ADVICE
        raise fail(fault, advice, test=verdict.test and TYPICAL, where=where)
    if absent := [name for name in expected if name not in results]:
        raise fail(f"it gave no {listing(absent)}, only {listing(results) or 'None'}")
    # Autograd often hands a backward pass a view, and only JAX has no strides.
    again = run_kernel("strided")[0] if upstream and library is not in_jax else results
    is_same = all(np.array_equal(again.get(name, ()), value) for name, value in results.items())
    if not is_same and (strided := compare(case, again, expected, precision.largest)).failed:
        fault, where, _ = describe_failure(strided, precision)
        found = fail(fault, STRIDES_ADVICE, test=strided.test and TYPICAL, where=where)
        raise replace(found, mistake=IGNORES_STRIDES)
    if (lax := sorted(verdict.inconclusive)) and (
        len(lax) == len(expected) or not allow_inconclusive
    ):
        raise fail(f"{', '.join(lax)}: inconclusive, as rounding could hide a gross fault", TOO_LAX)
    return _report(verdict, precision, bool(upstream))


def _library_and_precision(inputs: Sequence[Any], dtype: Any) -> tuple[ModuleType, Precision]:
    """The format is the least exact one among the inputs."""
    given = list(leaves(inputs).values())
    libraries = (in_torch, in_jax, in_numpy)
    library = next((each for each in libraries if any(map(each.is_array, given))), None)
    if library is None:
        raise InputError("give the inputs after the two functions, as arrays or tensors")
    found = {dtype_name(x) for x in given if library.is_array(x)}
    if odd := [name for name in found if "complex" in name]:
        raise InputError(f"{odd[0]} inputs are not supported; pass the two parts as real arrays")
    if dtype is None and not (found := {name for name in found if "float" in name}):
        raise InputError("no input is of a floating dtype; say which to judge in, with dtype=")
    precisions = map(precision_of, found if dtype is None else [dtype])
    return library, max(precisions, key=lambda precision: precision.u)


def _run_reference(
    library: ModuleType,
    reference: Callable[..., Any],
    inputs: Sequence[Any],
    names: Sequence[str],
    upstream: Results,
    noise: Noise,
) -> tuple[dict[str, Array], Ran]:
    try:
        with warnings.catch_warnings(action="ignore"):
            ran: Ran = library.run(reference, inputs, names, noise)
            gradients = ran.backward(upstream, "contiguous") if ran.backward and upstream else {}
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"in float64, the reference {raised(error)}") from error
    results = {name: _numbers(value) for name, value in {**ran.outputs, **gradients}.items()}
    if not results or any(value is None for value in results.values()):
        raise InputError(f"the reference must return real arrays, not {excerpt(ran.outputs)}")
    return {name: value for name, value in results.items() if value is not None}, ran


def _expectations(
    run: Callable[[Results, Noise], tuple[Results, Ran]], noise: Noise, seed: int, largest: int
) -> tuple[dict[str, Expected], Results]:
    """(what each result should be, the upstream gradients for which that holds)"""
    precision, rng = noise.precision, np.random.default_rng([seed, 1])
    outputs, ran = run({}, forward := noise.for_run(0, gain=0))
    unsettled = (
        _across_steps(lambda each: run({}, each)[0], outputs, noise) if forward.steps else {}
    )
    upstream = {}
    for name in ran.differentiable if ran.backward else ():
        shape = outputs[name].shape
        drawn = (
            rng.standard_normal(shape)
            if outputs[name].size > 1
            else np.full(shape, SCALAR_UPSTREAM)
        )
        # An output that may jump must not reach the gradients, where it would be in every sum.
        upstream[name] = np.where(unsettled.get(name, False), 0, SHARED.round(drawn)).astype(float)

    def evaluate(each: Noise) -> Results:
        return run(upstream, each)[0]

    exact = evaluate(both := noise.for_run(0, gain=0))
    errors = deviations(evaluate, exact, noise)
    if both.steps > forward.steps:  # a gradient may jump where its output does not, as ReLU's does
        errors |= {
            name: np.concatenate([errors[name], 3 * loud])
            for name, loud in deviations(evaluate, exact, noise, LOUD).items()
            if name not in outputs
        }
    expected = {}
    for name, value in exact.items():
        terms = largest // max(value.size, 1) if name not in outputs and value.ndim == 1 else 0
        found = with_typical_error(Expected(value, value), errors[name], precision, terms)
        typical = np.where(unsettled.get(name, False), np.inf, np.asarray(found.typical))
        bound = np.where(np.isinf(value), 0, ELEMENT_LIMIT * typical)
        if "float" not in dtype_name(ran.outputs.get(name, value)):  # whole numbers must be equal
            bound = np.where(errors[name].any(axis=0) | np.isinf(typical), np.inf, 0)
        expected[name] = replace(found, typical=typical, bound=bound)
    return expected, upstream


def _across_steps(
    evaluate: Callable[[Noise], Results], exact: Results, noise: Noise
) -> dict[str, Array]:
    """The rows of each output that lie so near a step that rounding could take them across it."""
    gains = (*[FAINT if noise.precision.u > 2.0**-40 else 1] * 2, *LOUD)
    found = {}
    for name, errors in deviations(evaluate, exact, noise, gains).items():
        errors, last = abs(errors), (-1,) if exact[name].ndim > 1 else ()
        smooth = errors[:2].max(axis=0)
        smooth = smooth + smooth.mean(axis=last or None, keepdims=True)
        smooth += noise.precision.u * np.nan_to_num(abs(exact[name]), posinf=0)
        jumps = ~(errors[2:] <= JUMP * smooth).all(axis=0)
        found[name] = np.broadcast_to(jumps.any(axis=last, keepdims=True), jumps.shape)
    return found


def _run_kernel(
    run: Callable[..., Ran],
    fn: Callable[..., Any],
    inputs: Sequence[Any],
    names: Sequence[str],
    upstream: Results,
    fail: Callable[[str], CheckFailed],
    layout: str,
) -> tuple[dict[str, Array], set[str]]:
    """(its results, the dtypes of its outputs)"""
    doing = "it"
    try:
        with warnings.catch_warnings(action="ignore"):
            ran = run(fn, inputs, names, None)
        results = {name: _numbers(value) for name, value in ran.outputs.items()}
        fits = all(
            getattr(results.get(name), "shape", None) == dy.shape for name, dy in upstream.items()
        )
        detached = [name for name in upstream if name not in ran.differentiable or not ran.backward]
        if ran.backward and upstream and fits and not detached:
            doing = "its backward pass" + ", given a strided gradient," * (layout == "strided")
            results |= {name: _numbers(d) for name, d in ran.backward(upstream, layout).items()}
    except Exception as error:
        raise fail(f"{doing} {raised(error)}") from error
    if unusable := [name for name, value in results.items() if value is None]:
        raise fail(f"its {unusable[0]} is not an array of real numbers")
    if fits and detached:
        raise fail(f"its {detached[0]} has no backward pass, though the reference's has")
    usable = {name: value for name, value in results.items() if value is not None}
    return usable, set(map(dtype_name, ran.outputs.values()))


def _numbers(value: Any) -> Array | None:
    try:
        found = np.asarray(to_numpy(value))
    except (TypeError, ValueError, RuntimeError):
        return None
    return found.astype(np.float64, copy=False) if found.dtype.kind in "fiub" else None


def _report(verdict: Verdict, precision: Precision, has_gradients: bool) -> Report:
    lax, grades = verdict.inconclusive, verdict.grades
    partly = {name: grade.lax_share for name, grade in grades.items() if name not in lax}
    notes = [f"{x:.1%} of the rows of {name} were inconclusive." for name, x in partly.items() if x]
    return MatchReport(
        *("matches", precision.name, 1, 0, int(has_gradients), 0, 0, 0.0, tuple(partly), {}),
        notes=(*notes, *verdict.notes),
        closest_typical=max(max(each.bound_share, each.typical_share) for each in grades.values()),
        not_checked=tuple(sorted(lax)),
    )
