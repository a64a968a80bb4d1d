"""Name the fault: which known mistake gives the same wrong numbers?"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from refbn.oracle.judging import Verdict
from refbn.oracle.kind import UNPREDICTABLE, Case, Kind, Mistake

NO_MISTAKE = "No known mistake or other convention reproduces this result."


def diagnose(kind: Kind, failure: Verdict, others: Sequence[Verdict]) -> tuple[str | None, str]:
    """(the likely mistake, a sentence about it)

    Several mistakes give the same numbers on a tiny case, so those that reproduce it are ranked by
    how well they predict the function on other cases, both where it failed and where it passed.
    """
    if (name := failure.wrong) is None:
        return None, ""
    others = [v for v in others if name in v.expected and v.wrong in (None, name)]
    others = [verdict for verdict in others if verdict.wrong or name not in verdict.loose()]
    failures = sum(verdict.wrong is not None for verdict in others)
    ranking, got = [], np.atleast_1d(failure.results[name])
    suspects: dict[str, Mistake] = {
        label: partial(_of_exact, mistake) for label, mistake in kind.mistakes.items()
    }
    for position, (label, mistake) in enumerate({**suspects, **kind.misreadings}.items()):
        if (own := _reproduces(kind, mistake, failure, name)) is None:
            continue
        fits = [(verdict.wrong, _reproduces(kind, mistake, verdict, name)) for verdict in others]
        explained = sum(wrong is not None and fit is not None for wrong, fit in fits)
        refuted = sum(wrong is None and fit is None for wrong, fit in fits)
        # An unpredictable value may come out right by luck, so that counts for less.
        lucky = sum(wrong is None and bool(fit) for wrong, fit in fits)
        vague = sum(fit or 0 for _, fit in fits)
        rank = refuted + lucky / 4 - explained, vague, position
        # Such a mistake says where the result is wrong. Only a breakdown there confirms how.
        guess = bool(own) and bool(np.isfinite(got).all() and got.any(axis=-1).all())
        ranking.append((rank, label, explained, refuted + lucky * guess, guess))
    if not ranking:
        return None, NO_MISTAKE + _factor_hint(failure, name)
    _, label, explained, refuted, guess = min(ranking)
    evidence = f"It reproduces this result and {explained} of {failures} other failures"
    if refuted > max(1, explained / 4):
        doubt = f"but it predicts {refuted} failures that did not happen"
        return None, f"No known mistake fits well. The nearest: {label}.\n{evidence}, {doubt}."
    if explained < failures / 2:
        evidence += ", so there may be a second fault"
    if guess:
        return label, f"Possible mistake: {label}.\nIt explains where this is wrong, but not how."
    evidence = evidence if others else "It reproduces this result"
    return label, f"Likely mistake: {label}.\n{evidence}."


def _of_exact(mistake: Mistake, case: Case) -> Any:
    return mistake(case.exact())


def _reproduces(kind: Kind, mistake: Mistake, verdict: Verdict, name: str) -> int | None:
    """None if the mistake does not give this result; else, how many elements it leaves open."""
    with np.errstate(all="ignore"):
        predicted: Any = mistake(verdict.case)
        predicted = predicted if isinstance(predicted, Mapping) else {"out": predicted}
        if predicted.get(name) is None:  # the mistake does not show here
            return None if verdict.wrong else 0
        value, got = kind.arrange(name, predicted[name]), verdict.results[name]
        if value.shape != got.shape:
            return None
        bound = (
            verdict.expected[name].bound if got.shape == verdict.expected[name].bound.shape else 0
        )
        size = abs(value[np.isfinite(value)]).max(initial=0)
        slack = bound + (4 * kind.precision.u + 64 * kind.precision.w) * size
        anything = value == UNPREDICTABLE
        same = np.where(np.isnan(value), ~np.isfinite(got), abs(got - value) <= slack)
        # Slack must not make the right answer itself pass for a mistake.
        differs = (
            np.shape(bound) != got.shape
            or not (abs(value - verdict.expected[name].value) <= bound).all()
        )
    return (
        int(anything.sum()) if (same | anything).all() and (differs or not verdict.wrong) else None
    )


def _factor_hint(failure: Verdict, name: str) -> str:
    got, (value, bound) = failure.results[name], failure.expected[name]
    if got.shape != value.shape or not np.isfinite(got).all() or np.count_nonzero(value) < 2:
        return ""
    factor = (got * value).sum() / (value * value).sum()
    scaled = (abs(got - factor * value) <= max(1, abs(factor)) * bound).all()
    return f" All of {name} is {factor:.6g} times the right value." if scaled else ""
