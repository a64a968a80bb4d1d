"""From noisy runs of a reference to the typical error of each element of each of its results."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.engine.kind import Expected, Rows
from refbn.oracle.engine.precision import Precision
from refbn.oracle.formulas.noise import FEWEST_UNITS, Noise

Results: TypeAlias = Mapping[str, Array]
Evaluate: TypeAlias = Callable[[Noise], Results]

RUNS = 6
SLACK = 2.0  # a kernel may take other steps than the reference does, with this much more error
ROW_SHARE = 0.5  # of the mean typical error in its row, which any element may have
SCALAR_UNITS = 1.2  # the least typical error of a result that is one number, in u
LONG_SUM = 1000  # the most that a sum of like terms may lean, in w
RUNNING_TERMS = 256  # the most terms of a running sum whose roundings are allowed for


class Ran(NamedTuple):
    """What a function gave, in its own library's arrays."""

    outputs: Mapping[str, Any]
    # From upstream gradients, and their layout in memory, to the gradients of the inputs
    backward: Callable[[Results, str], Mapping[str, Any]] | None = None
    differentiable: tuple[str, ...] = ()  # the outputs that take an upstream gradient


def deviations(
    evaluate: Evaluate, exact: Results, noise: Noise, gains: Sequence[float] = (1.0,) * RUNS
) -> dict[str, Array]:
    """Each result's errors over the gain. A run at -g mirrors the one before.  -> (runs, ...)"""
    found = {name: np.zeros((len(gains), *value.shape)) for name, value in exact.items()}
    with np.errstate(all="ignore"):
        for run, gain in enumerate(gains):
            noisy = evaluate(noise.for_run(run - (gain < 0), gain))
            for name, value in exact.items():
                is_alike = np.shape(noisy[name]) == value.shape  # a step may change a shape
                np.subtract(noisy[name] if is_alike else np.inf, value, out=found[name][run, ...])
        for name, value in exact.items():
            found[name][:, ~np.isfinite(value)] = 0
            found[name] /= np.reshape(gains, (-1,) + (1,) * value.ndim)
    return found


def typical_error(value: Array, errors: Array, precision: Precision) -> Array:
    """The root mean square over the runs. A few runs can miss an element's error by chance, and a
    kernel may err where the reference does not, so it has two floors."""
    with np.errstate(all="ignore"):
        size = np.where(np.isfinite(value), abs(value), 0)
        own = np.sqrt(np.einsum("r...,r...->...", errors, errors) / len(errors))
        own = np.maximum(np.nan_to_num(own, nan=np.inf, posinf=np.inf), _unit(precision) / 2 * size)
    of_row = np.where(own < np.inf, own, 0).mean(axis=-1, keepdims=True) if own.ndim else 0
    floor = precision.w * size.sum() / max(size.size, 1) + precision.eta
    return np.asarray(np.maximum(own, ROW_SHARE * of_row) + floor)


def with_typical_error(
    expected: Expected, errors: Array, precision: Precision, running_terms: int = 0
) -> Expected:
    """`running_terms` is how many rows the result adds up, if it is the gradient of a vector.

    PyTorch's own layer norm on the CPU keeps that sum in the format of its inputs.
    """
    value = expected.value
    typical = typical_error(value, errors, precision)
    is_known = np.isfinite(value) & np.isfinite(typical)
    x = np.where(is_known, value, 0) / typical
    # An error that all the elements share, as that of a mean's divisor is, shows as a slope.
    known = errors if is_known.all() else np.where(is_known, errors, 0)
    slopes = known.reshape(len(errors), -1) @ (x / typical).ravel()
    weight = max(float(np.vdot(x, x)), 1)
    shared = math.sqrt(max(np.mean(slopes**2) - weight, 0)) / weight  # beyond what chance gives
    size = np.where(np.isfinite(value), abs(value), 0)
    if running_terms:
        partial_sums, n = np.sqrt(np.mean(size**2) + size**2), min(running_terms, RUNNING_TERMS)
        typical = np.hypot(typical, precision.u * partial_sums * math.sqrt(n / 32))
    if value.size == 1:  # a loss is a sum too, and has no neighbours to steady its estimate
        typical = np.maximum(typical, SCALAR_UNITS * precision.u * size)
    leaning = _unit(precision) + min(3 * shared, 2 * precision.u + LONG_SUM * precision.w)
    return replace(
        expected,
        typical=np.where(np.isfinite(value), typical, np.inf),
        systematic=leaning * size,
        rows=rows_of(value.shape),
        slack=SLACK,
    )


def rows_of(shape: tuple[int, ...]) -> Rows:
    """A row lies along the last axis. In a vector, each element is a row."""
    counts = shape[:-1] if len(shape) > 1 else shape
    number = np.arange(math.prod(counts)).reshape((*counts, 1) if len(shape) > 1 else counts)
    return Rows(number, {"row": number.size}, number.size)


def _unit(precision: Precision) -> float:
    return max(precision.u, FEWEST_UNITS * precision.w)
