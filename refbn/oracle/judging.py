"""Run the function on one case, and hold each element of each result against its bound."""

import traceback
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from refbn.errors import excerpt
from refbn.nn.layer import Array
from refbn.oracle.adapters import ChangedInput, is_jax_array
from refbn.oracle.kind import Case, Expected, Kind, Results

LOOSE = 0.25  # a bound this large beside the values would let a grossly wrong result pass


@dataclass(frozen=True)
class Subject:
    """The code under test."""

    function: Callable[..., Any]
    backward: Callable[..., Any] | None = None  # (*inputs, d_out, **options) -> gradients
    gradients: bool = True
    tentative: bool = False  # it has not yet shown that it takes this library's arrays


class OtherLibrary(Exception):
    """A tentative subject wants other arrays."""

    def __init__(self, fault: str | None, library: str | None = None) -> None:
        self.fault = fault  # what it raised; None if it only declined
        self.library = library  # the one that it answered in, if it did


@dataclass(frozen=True)
class Verdict:
    case: Case
    results: Results = field(default_factory=dict)
    expected: Mapping[str, Expected] = field(default_factory=dict)
    fault: str | None = None  # in words; None is a pass
    wrong: str | None = None  # the result at fault, if the function got as far as returning one
    declined: bool = False  # the function raised NotImplementedError

    @property
    def failed(self) -> bool:
        return self.fault is not None and not self.declined

    @property
    def in_gradient(self) -> bool:
        return self.wrong in self.case.gradients

    @property
    def faint(self) -> bool:
        """It is wrong only where the truth is about 0, and may be rounding that a bug magnified.
        No formula for a mistake can predict that."""
        got, expected = self.results.get(self.wrong or ""), self.expected.get(self.wrong or "")
        if got is None or expected is None or got.shape != expected.value.shape:
            return False
        wrong = bound_share(got, expected) > 1
        return bool(((abs(got) < 0.01) & (abs(expected.value) <= expected.bound))[wrong].all())

    def loose(self) -> set[str]:
        """The results whose bounds are too wide to mean anything."""
        return {
            name
            for name, (value, bound) in self.expected.items()
            if value.size and not bound.mean() <= LOOSE * (abs(value).mean() or 1)
        }


def judge(kind: Kind, subject: Subject, case: Case) -> Verdict:
    arrays = {**case.inputs, **case.options, "d_out": case.d_out}
    before = {name: array.copy() for name, array in arrays.items() if isinstance(array, np.ndarray)}
    results: dict[str, Array] = {}
    fault, changed = None, []
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")  # -inf - -inf may warn and still be handled correctly
            _observe(kind, subject, case, results)
    except NotImplementedError as error:
        return Verdict(case, fault=_raised(error), declined=True)
    except ChangedInput as error:
        (key,) = error.args
        changed.append(list(case.inputs)[key] if isinstance(key, int) else key)
    except OtherLibrary:
        raise
    except _Unusable as error:
        fault = str(error)
    except (Exception, SystemExit) as error:
        fault = ("its backward pass " if results else "it ") + _raised(error)
        if subject.tentative and not results:
            raise OtherLibrary(fault) from None
    finally:
        for name, original in before.items():
            if not np.array_equal(arrays[name], original):
                changed.append(name)
                arrays[name][...] = original
    if changed:
        return Verdict(case, fault=f"it changed its input {changed[0]}")
    if fault:
        return Verdict(case, fault=fault)
    with np.errstate(all="ignore"):
        exact = kind.expect(case.exact(), any(name in results for name in case.gradients))
    expected = {
        name: Expected(*(kind.arrange(name, a) for a in pair)) for name, pair in exact.items()
    }
    return compare(case, results, expected, kind.precision.largest)


def compare(
    case: Case, results: Results, expected: Mapping[str, Expected], largest: float = np.inf
) -> Verdict:
    # Where the true value may lie beyond the format's range, there is no right answer.
    expected = {
        name: Expected(value, np.where(abs(value) + bound < largest, bound, np.inf))
        for name, (value, bound) in expected.items()
        if name in results
    }
    for name, (value, bound) in expected.items():
        got = results[name]
        if got.shape != value.shape:
            fault = f"{name} has shape {got.shape}, but should have shape {value.shape}"
            return Verdict(case, results, expected, fault, name)
        excess = bound_share(got, Expected(value, bound))
        if (bad := excess > 1).any():
            at = np.unravel_index(excess.argmax(), excess.shape)
            where = f"{name}[{', '.join(map(str, at))}]" if at else name
            digits = int(np.clip(3 - np.log10(bound[at] / (abs(value[at]) or 1) + 1e-17), 4, 17))
            shown = "NaN" if np.isnan(got[at]) else f"{got[at]:.{digits}g}"
            fault = (
                f"{where} is {shown}, but should be {value[at]:.{digits}g} to within a bound of "
                f"{bound[at]:.2g}; {bad.sum():,} of {bad.size:,} elements are wrong"
            )
            return Verdict(case, results, expected, fault, name)
    return Verdict(case, results, expected)


def bound_share(got: Array, expected: Expected) -> Array:
    """error / bound for each element: above 1 is wrong, and so is a NaN."""
    with np.errstate(all="ignore"):
        error = abs(got - expected.value)
        share = np.where(np.isnan(error), np.inf, error / expected.bound)
    return np.where((error == 0) | np.isinf(expected.bound), 0, share)


class _Unusable(Exception):
    """The function returned something that is not a result."""


def _observe(kind: Kind, subject: Subject, case: Case, results: dict[str, Array]) -> None:
    inputs = list(case.inputs.values())
    returned, backward = subject.function(*inputs, **case.options), None
    if isinstance(returned, tuple) and len(returned) == 2 and callable(returned[1]):
        returned, backward = returned
    if subject.tentative and is_jax_array(returned):  # JAX takes NumPy's arrays, but gives its own
        raise OtherLibrary(None, "jax")
    try:
        named = kind.collect(case, returned)
    except (TypeError, ValueError, LookupError, AttributeError) as error:
        raise _Unusable(f"it returned {excerpt(returned)}, which cannot be used: {error}") from None
    results.update({name: _numbers(name, value) for name, value in named.items()})
    if case.d_out is None or not subject.gradients:
        return
    if subject.backward is not None:
        gradients = subject.backward(*inputs, case.d_out, **case.options)
    elif backward is not None:
        gradients = backward(case.d_out)
    else:
        return
    gradients = gradients if isinstance(gradients, tuple | list) else [gradients]
    if len(gradients) < sum(name.removeprefix("d") in case.inputs for name in case.gradients):
        raise _Unusable(f"its backward pass must return {', '.join(case.gradients)}, in that order")
    for name, value in zip(case.gradients, gradients, strict=False):
        # An option, such as a bias, may be a constant to the function.
        if value is not None or name.removeprefix("d") in case.inputs:
            results[name] = _numbers(name, value)


def _numbers(name: str, value: Any) -> Array:
    if isinstance(value, tuple) and value:  # such as (output, weights)
        value = value[0]
    try:
        if value is None or np.iscomplexobj(value):
            raise TypeError
        return np.array(value, dtype=np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise _Unusable(f"it returned {excerpt(value)} for {name}, not an array of reals") from None


def _raised(error: BaseException) -> str:
    here = str(Path(__file__).parent)
    frames = [
        f for f in traceback.extract_tb(error.__traceback__) if not f.filename.startswith(here)
    ]
    own = [frame for frame in frames if "site-packages" not in frame.filename] or frames
    place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
    return f"raised {type(error).__name__}{place}: {' '.join(str(error).split())[:300]}"
