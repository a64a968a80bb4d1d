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
from refbn.oracle.judging import Verdict, error_share
from refbn.oracle.kind import UNPREDICTABLE, Kind, Mistake

NO_MISTAKE = "No known mistake or other convention reproduces this result."
MOST = 0.75  # of the other failures
PATIENCE = 20  # seconds for each step of explaining; reached only at large sizes, or if it compiles

Model: TypeAlias = Callable[[Verdict], Array | None]  # the wrong result; None if it cannot show


class Evidence(NamedTuple):
    explained: int  # other failures that the model reproduces
    refuted: int  # passes where it predicts a failure
    lucky: int  # passes where it predicts any value at all
    vague: int  # elements, in all cases, for which it predicts no value
    guess: bool

    def rank(self) -> tuple[float, int]:
        return self.refuted + self.lucky / 4 - self.explained, self.vague


def diagnose(kind: Kind, failure: Verdict, others: Sequence[Verdict]) -> tuple[str | None, str]:
    """(the likely mistake, a few sentences about it)"""
    if (name := failure.wrong) is None:
        return None, ""
    others = [v for v in others if name in v.expected and v.wrong in (None, name) and not v.faint]
    others = [verdict for verdict in others if verdict.wrong or name not in verdict.inconclusive]
    failures = [verdict for verdict in others if verdict.wrong]

    def weigh(model: Model) -> Evidence | None:
        """None if the model does not fit."""
        if (own := _reproduces(kind, model, failure, name)) is None:
            return None
        guess = bool(own) and not _broke_down(failure, name)
        if guess and not kind.guesses:
            return None  # it says where the result is wrong, and nothing confirms how
        fits = [(verdict.wrong, _reproduces(kind, model, verdict, name)) for verdict in others]
        found = Evidence(
            explained=sum(bool(wrong) and fit is not None for wrong, fit in fits),
            refuted=sum(not wrong and fit is None for wrong, fit in fits),
            lucky=sum(not wrong and bool(fit) for wrong, fit in fits),
            vague=own + sum(fit or 0 for _, fit in fits),
            guess=guess,
        )
        fitting = found.explained >= MOST * len(failures) and found.refuted <= found.explained / 4
        return found if fitting else None

    factor = _common_factor([failure, *failures], name)
    scaled = weigh(lambda verdict: factor * verdict.expected[name].value) if factor else None
    digits = 6 if kind.precision.u < 1e-6 else 3
    about_factor = f"All of {name} is {factor:.{digits}g} times the right value. " if scaled else ""

    deadline, ranked = time.monotonic() + PATIENCE, {}
    for label, mistake in {**kind.mistakes, **kind.misreadings}.items():
        model = partial(_predict, kind, mistake, name, label in kind.misreadings)
        if time.monotonic() < deadline and (found := weigh(model)) is not None:
            ranked[label] = found
    best = min(ranked, key=lambda label: ranked[label].rank(), default=None)
    if best is None or (scaled and scaled.rank() < ranked[best].rank()):
        return None, about_factor + NO_MISTAKE
    if ranked[best].guess:
        return best, f"Possible mistake: {best}.\nIt explains where this is wrong, but not how."
    support = f" and {ranked[best].explained} of {len(failures)} other failures" if failures else ""
    advice = f"{about_factor}Likely mistake: {best}.\nIt reproduces this result{support}."
    rivals = [label for label in ranked if label != best and ranked[label] == ranked[best]]
    if rivals and not others:
        advice += f" On this one input, so does: {'; '.join(rivals[:3])}."
    return best, advice


def _predict(kind: Kind, mistake: Mistake, name: str, raw: bool, verdict: Verdict) -> Array | None:
    with np.errstate(all="ignore"):
        predicted: Any = mistake(verdict.case if raw else verdict.exact_case)
    value = (predicted if isinstance(predicted, Mapping) else {"out": predicted}).get(name)
    return None if value is None else kind.arrange(verdict.case, name, value)


def _reproduces(kind: Kind, model: Model, verdict: Verdict, name: str) -> int | None:
    """None if the model does not give this result; else, how many elements it leaves open."""
    with np.errstate(all="ignore"):
        if (value := model(verdict)) is None:
            return None if verdict.wrong else 0
        got, right = verdict.results[name], verdict.expected[name]
        if value.shape != got.shape:
            return None
        comparable = got.shape == right.value.shape
        size = abs(value[np.isfinite(value)]).max(initial=0)
        slack = (4 * kind.precision.u + 64 * kind.precision.w) * size
        # To predict a wrong shape is evidence in itself.
        close = abs(got - value) <= slack + (right.tolerance if comparable else size / 20 + 1e-3)
        left_open, numeric = value == UNPREDICTABLE, np.isfinite(value) & np.isfinite(got)
        if verdict.wrong and comparable:
            # What the model leaves unexplained must be small beside what there is to explain.
            judged = numeric & np.isfinite(right.value) & np.isfinite(right.bound)
            rest, error = (np.linalg.norm((got - x)[judged]) for x in (value, right.value))
            if rest > error / 2 and (numeric | (got == right.value)).all():
                return None
            if rest < error / 20:  # the mistake may well round more than the right sum would
                close |= numeric
        same = np.where(np.isnan(value), ~np.isfinite(got), close | (got == value))
    return int(left_open.sum()) if (same | left_open).all() else None


def _broke_down(failure: Verdict, name: str) -> bool:
    """Something is NaN or infinite, or zero where it should not be."""
    got, right = failure.results[name], failure.expected[name]
    if got.shape != right.value.shape:
        return True
    wrong = error_share(got, right.value, right.tolerance) > 1
    return bool((wrong & ((got == 0) | ~np.isfinite(got))).any())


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
