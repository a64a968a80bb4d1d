"""Name the fault, but only if a model of it gives the same wrong numbers.

A wrong name costs more than no name. So a model must reproduce the failure, nearly every other
failure that was seen, and the passes too.
"""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from refbn.nn.layer import Array
from refbn.oracle.engine.judging import Verdict, error_share
from refbn.oracle.engine.kind import UNPREDICTABLE, Kind, Mistake

NO_MISTAKE = "No known mistake or other convention reproduces this result."
MOST = 0.75  # of the other failures
PATIENCE = 20  # seconds for each step of explaining; reached only at large sizes, or if it compiles

Model: TypeAlias = Callable[[Verdict], Array | None]  # the wrong result; None if it cannot show


class Fit(NamedTuple):
    """Of a model to one result."""

    left_open: int = 0  # elements for which it predicts no value
    residual: float = 0.0  # the share of the error that it does not explain


class Evidence(NamedTuple):
    """For a model, from all the cases."""

    explained: int  # other failures that it reproduces
    refuted: int  # passes where it predicts a failure
    lucky: int  # passes where it predicts any value at all
    left_open: int
    residual: float  # the median
    guess: bool  # it says where the result is wrong, and nothing confirms how

    def rank(self) -> tuple[float, int]:
        return self.refuted + self.lucky / 4 - self.explained, self.left_open


def diagnose(kind: Kind, failure: Verdict, others: Sequence[Verdict]) -> tuple[str | None, str]:
    """(the likely mistake, a few sentences about it)"""
    if (name := failure.wrong) is None:
        return None, ""
    others = [v for v in others if name in v.expected and v.wrong in (None, name) and not v.faint]
    failures = [verdict for verdict in others if verdict.wrong]
    passes = [v for v in others if not v.wrong and name not in v.inconclusive]
    weigh = partial(_weigh, kind, name, failure, failures, passes)

    factor = _common_factor([failure, *failures], name)
    scaled = weigh(lambda verdict: factor * verdict.expected[name].value) if factor else None
    digits = 6 if kind.precision.u < 1e-6 else 3
    about_factor = f"All of {name} is {factor:.{digits}g} times the right value. " if scaled else ""

    suspects = {**kind.mistakes, **kind.misreadings}
    if failure.in_gradient and kind.backward_mistakes:
        suspects = dict(kind.backward_mistakes)
    deadline, fitting = time.monotonic() + PATIENCE, {}
    for label, mistake in suspects.items():
        model = partial(_predict, kind, mistake, name, label in kind.misreadings)
        if time.monotonic() < deadline and (found := weigh(model)):
            fitting[label] = found
    if not (best := _unbeaten(fitting, scaled)):
        return None, about_factor + NO_MISTAKE

    label, *rivals = best
    if fitting[label].guess:
        return label, f"Possible mistake: {label}.\nIt explains where this is wrong, but not how."
    support = f" and {fitting[label].explained} of {len(failures)} other failures" * bool(failures)
    advice = f"{about_factor}Likely mistake: {label}.\nIt reproduces this result{support}."
    if rivals and not others:
        advice += f" On this one input, so does: {'; '.join(rivals[:3])}."
    return label, advice


def _weigh(
    kind: Kind,
    name: str,
    failure: Verdict,
    failures: Sequence[Verdict],
    passes: Sequence[Verdict],
    model: Model,
) -> Evidence | None:
    """None if the model does not fit."""

    def fit_to(verdict: Verdict) -> Fit | None:
        fit = _fit(kind, model, verdict, name)
        return None if fit and _is_guess(fit, verdict, name) and not kind.guesses else fit

    if (own := fit_to(failure)) is None:
        return None
    explained, agreed = ([*filter(None, map(fit_to, each))] for each in (failures, passes))
    refuted = len(passes) - len(agreed)
    if len(explained) < MOST * len(failures) or refuted > min(1, len(explained) / 4):
        return None
    return Evidence(
        explained=len(explained),
        refuted=refuted,
        lucky=sum(bool(fit.left_open) for fit in agreed),
        left_open=sum(fit.left_open for fit in [own, *explained, *agreed]),
        residual=float(np.median([fit.residual for fit in [own, *explained]])),
        guess=_is_guess(own, failure, name),
    )


def _unbeaten(fitting: Mapping[str, Evidence], scaled: Evidence | None) -> list[str]:
    """The mistakes that no other, and no constant factor, fits more often or much more closely."""
    field = [*fitting.values(), *([scaled] if scaled else [])]
    top = min((each.rank() for each in field), default=None)
    closest = min((each.residual for each in field if each.rank() == top), default=0)
    return [
        label
        for label, each in fitting.items()
        if each.rank() == top and each.residual <= 2 * closest + 1e-3
    ]


def _predict(kind: Kind, mistake: Mistake, name: str, raw: bool, verdict: Verdict) -> Array | None:
    with np.errstate(all="ignore"):
        predicted: Any = mistake(verdict.case if raw else verdict.exact_case)
    value = (predicted if isinstance(predicted, Mapping) else {"out": predicted}).get(name)
    return None if value is None else kind.arrange(verdict.case, name, value)


def _fit(kind: Kind, model: Model, verdict: Verdict, name: str) -> Fit | None:
    """None if the model does not give this result."""
    with np.errstate(all="ignore"):
        if (value := model(verdict)) is None:
            return None if verdict.wrong else Fit()
        got, right = verdict.results[name], verdict.expected[name]
        if value.shape != got.shape:
            return None
        size = abs(value[np.isfinite(value)]).max(initial=0)
        numeric, residual = np.isfinite(value) & np.isfinite(got), 0.0
        if got.shape != right.value.shape:  # to predict a wrong shape is evidence in itself
            close = abs(got - value) <= size / 20 + 1e-3
        else:
            slack = (4 * kind.precision.u + 64 * kind.precision.w) * size
            close = abs(got - value) <= slack + right.tolerance
            if verdict.wrong and (numeric | (got == right.value)).all():
                judged = numeric & np.isfinite(right.value) & np.isfinite(right.bound)
                rest, error = (np.linalg.norm((got - x)[judged]) for x in (value, right.value))
                if (residual := float(rest / (error or 1))) > 1 / 2:
                    return None
                # The wrong computation may well round more than the right one would.
                close |= numeric & (residual < 1 / 20)
        same = np.where(np.isnan(value), ~np.isfinite(got), close | (got == value))
    left_open = value == UNPREDICTABLE
    return Fit(int(left_open.sum()), residual) if (same | left_open).all() else None


def _is_guess(fit: Fit, verdict: Verdict, name: str) -> bool:
    """A model that predicts no value is confirmed only by a NaN, an infinity or a line of zeros."""
    got, right = verdict.results[name], verdict.expected[name]
    if not (verdict.wrong and fit.left_open) or got.shape != right.value.shape:
        return False
    along = right.rows.along if right.rows else ()
    across = tuple(axis for axis in range(got.ndim) if axis not in along)
    broken = ~np.isfinite(got) | (got == 0).all(axis=along, keepdims=True)
    broken |= (got == 0).all(axis=across, keepdims=True)
    return not (broken & (error_share(got, right.value, right.tolerance) > 1)).any()


def _common_factor(failures: Sequence[Verdict], name: str) -> float:
    """The median of the least-squares factors, or 0 if there is too little to go on."""
    pairs = [(each.results[name], each.expected[name].value) for each in failures]
    pairs = [(got, x) for got, x in pairs if got.shape == x.shape and x.any()]
    pairs = [(got[np.isfinite(x)], x[np.isfinite(x)]) for got, x in pairs]
    if sum(np.count_nonzero(x) for _, x in pairs) < 2:
        return 0
    with np.errstate(all="ignore"):
        factor = float(np.median([(got @ x) / (x @ x) for got, x in pairs]))
    return factor if 1e-30 < abs(factor) < np.inf else 0
