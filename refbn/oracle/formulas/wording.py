"""What a failure of assert_matches says: which result is wrong, where, and by how much."""

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.engine.judging import BOUND, Verdict, error_share
from refbn.oracle.engine.precision import Precision

STATISTICAL = (
    "This test is statistical: it compares errors with those that rounding usually leaves."
)
IGNORES_STRIDES = "the backward pass ignores the strides of the upstream gradient"
STRIDES_ADVICE = (
    f"With a contiguous upstream gradient it passes. Likely mistake: {IGNORES_STRIDES}."
)
TOO_LAX = (
    "Rounding in this dtype can move these results by a quarter of their size. It does so where a "
    "difference cancels, where inputs have a large mean, and near a step such as a top-k. Use "
    "standard normal inputs or a wider dtype, or pass allow_inconclusive=True."
)


def describe_failure(verdict: Verdict, precision: Precision) -> tuple[str, str, str]:
    """(the fault, where it is, advice)"""
    name = str(verdict.wrong)
    got, expected, grade = verdict.results[name], verdict.expected[name], verdict.grades[name]
    if grade.test is None:  # a wrong shape
        return str(grade.fault), "", ""
    value, typical = expected.value, np.asarray(expected.typical)
    errors = error_share(got, value, np.where(np.isinf(value), 1, typical))
    at = np.unravel_index(errors.argmax(), errors.shape)
    worst = (
        f"{name}{list(map(int, at)) or ''} is {got[at]:.7g} where it should be {value[at]:.7g}, "
        f"which is {errors[at]:.3g} typical errors off"
    )
    others = [each for each, own in verdict.grades.items() if own.fault and each != name]
    right = [each for each, own in verdict.grades.items() if not own.fault]
    where = [
        STATISTICAL,
        "" if grade.test == BOUND else f"The worst element: {worst}.",
        _extent(name, errors),
        f"Also wrong: {', '.join(others)}." * bool(others),
        f"Passed: {', '.join(right)}." * bool(right),
    ]
    advice = _constant_factor(name, got, value, typical, precision)
    fault = worst if grade.test == BOUND else str(grade.fault)
    return fault, " ".join(filter(None, where)), " ".join([advice, *verdict.notes]).strip()


def _extent(name: str, errors: Array, far: float = 8.0) -> str:
    """The box that holds the elements that are far off, along each axis that it does not fill."""
    if errors.size < 2 or not (is_far := errors > far).any():
        return ""
    spans = [
        ":" if (low, high) == (0, size - 1) else str(low) if low == high else f"{low}:{high + 1}"
        for size, index in zip(errors.shape, is_far.nonzero(), strict=True)
        for low, high in [(index.min(), index.max())]
    ]
    return (
        f"{is_far.sum():,} of {errors.size:,} elements are over {far:g} typical errors off, all in "
        f"{name}[{', '.join(spans)}]."
    )


def _constant_factor(
    name: str, got: Array, value: Array, typical: Array, precision: Precision
) -> str:
    """If the least-squares factor leaves no more than rounding would."""
    known = np.isfinite(got) & np.isfinite(value) & np.isfinite(typical)
    x, y = value[known] / typical[known], got[known] / typical[known]
    if not x.any():
        return ""
    factor = float(x @ y / (x @ x))
    rest, error = (float(np.sqrt(np.mean(each**2))) for each in (y - factor * x, y - x))
    if rest > 3 * max(1, abs(factor)) or rest > error * 0.75:
        return ""
    return f"All of {name} is {factor:.{6 if precision.u < 1e-6 else 3}g} times the right value."
