"""After a failure: find the smallest one, and more cases to tell its possible causes apart."""

import itertools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from refbn.oracle.choices import Picker, generate_choices, shrink
from refbn.oracle.judging import Subject, Verdict, bound_share, judge
from refbn.oracle.kind import Case, Expected, Kind
from refbn.randomness import generator

Build: TypeAlias = Callable[[Picker], Case | None]
PATIENCE = 20  # seconds for each step of explaining; reached only by code that compiles per shape


def varies(kind: Kind, subject: Subject, verdict: Verdict) -> bool:
    """Whether repeating the call moves a wrong result by more than rounding can."""
    name = verdict.wrong
    if name is None or verdict.results[name].shape != verdict.expected[name].value.shape:
        return False
    first = Expected(np.nan_to_num(verdict.results[name]), verdict.expected[name].bound)
    repeats = (judge(kind, subject, verdict.case).results.get(name) for _ in range(30))
    alike = (each for each in repeats if each is not None and each.shape == first.value.shape)
    return any((bound_share(np.nan_to_num(each), first) > 2).any() for each in alike)


def investigate(
    kind: Kind, subject: Subject, build: Build, picker: Picker, verdict: Verdict, seed: int
) -> tuple[Picker, Verdict, list[Verdict]]:
    """(the choices of the smallest failure, its verdict, what happened on other cases)"""

    def trials(pickers: Iterator[Picker], n: int) -> list[tuple[Picker, Verdict]]:
        deadline = time.monotonic() + PATIENCE
        in_time = itertools.takewhile(
            lambda _: time.monotonic() < deadline, itertools.islice(pickers, n)
        )
        return [(each, judge(kind, subject, case)) for each in in_time if (case := build(each))]

    def varied(recipe: Mapping[str, Any]) -> Iterator[Picker]:
        """Cases that keep what the failure needed, and vary all the rest."""
        return generate_choices(
            generator(seed + 1), {k: v for k, v in recipe.items() if k != "seed"}
        )

    def smallest(picker: Picker, verdict: Verdict) -> tuple[Picker, list[Verdict]]:
        failures, deadline = [verdict], time.monotonic() + PATIENCE

        def fails(candidate: Picker) -> bool:
            # A wrong output explains a wrong gradient, so it is never traded for one. Nor is a
            # plain error for a faint one.
            for _, outcome in trials(iter([candidate]), 1):
                plain = outcome.failed and outcome.faint <= failures[-1].faint
                if plain and outcome.in_gradient <= failures[-1].in_gradient:
                    failures.append(outcome)
                    return True
            return False

        return shrink(picker, fails, lambda: time.monotonic() < deadline), failures

    picker, failures = smallest(picker, verdict)
    if failures[-1].wrong is None:
        return picker, failures[-1], []
    others = trials(varied(picker.recipe()), kind.follow_up_cases) + trials(
        varied({}), kind.follow_up_cases
    )
    forward = [pair for pair in others if pair[1].wrong and not pair[1].in_gradient]
    plain = [pair for pair in others if pair[1].wrong == failures[-1].wrong and not pair[1].faint]
    if failures[-1].in_gradient and forward:
        picker, failures = smallest(*forward[0])
    elif failures[-1].faint and plain:
        picker, failures = smallest(*plain[0])
        others = (
            trials(varied(picker.recipe()), kind.follow_up_cases) + others[-kind.follow_up_cases :]
        )
    return picker, failures[-1], failures[:-1] + [verdict for _, verdict in others]
