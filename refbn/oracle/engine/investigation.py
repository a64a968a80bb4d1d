"""After a failure: find the smallest one, and run the experiments that tell its causes apart."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from refbn.errors import InputError
from refbn.oracle.engine.choices import Picker, Recipe, generate_choices, replay, shrink
from refbn.oracle.engine.diagnosis import PATIENCE
from refbn.oracle.engine.judging import Verdict, error_share, judge
from refbn.oracle.engine.kind import Case, Kind
from refbn.oracle.user_code.calling import Subject, call
from refbn.randomness import generator

CONFIRMING_CASES = 60  # that another setting must pass before it is suggested


class Outcome(NamedTuple):
    picker: Picker
    verdict: Verdict


@dataclass(frozen=True)
class Trial:
    """A function under one kind of check."""

    kind: Kind
    subject: Subject
    skip: Callable[[Case], bool] | None
    seed: int
    per_shape: int = 1

    def outcomes(self, pickers: Iterable[Picker], patience: float = PATIENCE) -> Iterator[Outcome]:
        """Of the cases that are not ruled out, for as long as there is patience."""
        deadline = time.monotonic() + patience
        for picker in itertools.takewhile(lambda _: time.monotonic() < deadline, pickers):
            case = self.kind.build(picker)
            if case is not None and not (self.skip and self.skip(case)):
                yield Outcome(picker, judge(self.kind, self.subject, case))

    def varied(self, recipe: Recipe, n: int, patience: float = PATIENCE / 4) -> Iterator[Outcome]:
        """Cases that keep to a recipe, and vary all the rest."""
        kept = {name: value for name, value in recipe.items() if name != "seed"}
        pickers = generate_choices(
            generator(self.seed + 1), kept, self.per_shape, self.kind.first_shapes
        )
        return self.outcomes(itertools.islice(pickers, n), patience)


def investigate(trial: Trial, first: Outcome) -> tuple[Outcome, list[Verdict]]:
    """(the smallest failure, what happened on other cases)"""
    failures, n = _ever_smaller(trial, first), trial.kind.follow_up_cases
    found = failures[-1].verdict
    if found.wrong is None:
        return failures[-1], []
    near, anywhere = list(trial.varied(failures[-1].picker.recipe(), n)), list(trial.varied({}, n))
    wrong = [each for each in near + anywhere if each.verdict.wrong]
    forward = [each for each in wrong if not each.verdict.in_gradient]
    plain = [each for each in wrong if each.verdict.wrong == found.wrong and not each.verdict.faint]
    if found.in_gradient and forward:
        failures = _ever_smaller(trial, forward[0])
    elif found.faint and plain:
        failures = _ever_smaller(trial, plain[0])
        near = list(trial.varied(failures[-1].picker.recipe(), n))
    return failures[-1], [verdict for _, verdict in failures[:-1] + near + anywhere]


def _ever_smaller(trial: Trial, first: Outcome) -> list[Outcome]:
    failures, deadline = [first], time.monotonic() + PATIENCE

    def fails(candidate: Picker) -> bool:
        # A wrong output explains a wrong gradient, so it is never traded for one. Nor is a plain
        # error for a faint one.
        last = failures[-1].verdict
        for outcome in trial.outcomes([candidate]):
            new = outcome.verdict
            if new.failed and new.faint <= last.faint and new.in_gradient <= last.in_gradient:
                failures.append(outcome)
                return True
        return False

    shrink(first.picker, fails, lambda: time.monotonic() < deadline)
    return failures


def cause_by_experiment(trial: Trial, failure: Outcome) -> str | None:
    """A cause that needs no model: the failure comes and goes while the right answer stays."""
    recipe = failure.picker.recipe()
    if _varies(trial, failure.verdict):
        return "it answers the same call differently each time, as dropout or leftover state would"
    for choice in recipe.keys() & trial.kind.causes.keys():
        without = replay({name: value for name, value in recipe.items() if name != choice})
        if any(verdict.fault is None for _, verdict in trial.outcomes([without])):
            return trial.kind.causes[choice]
    return None


def _varies(trial: Trial, verdict: Verdict) -> bool:
    """Whether repeating the call moves a wrong result by more than rounding can."""
    if verdict.wrong is None or verdict.test is None:
        return False
    first, room = verdict.results[verdict.wrong], verdict.expected[verdict.wrong].tolerance
    for _ in range(30 if first.size < 1000 else 3):
        again = call(trial.kind, trial.subject, verdict.case).results.get(verdict.wrong, first)
        comparable = again.shape == first.shape and np.isfinite([again, first]).all()
        if comparable and (error_share(again, first, room) > 2).any():
            return True
    return False


def settings_that_pass(trial: Trial, recipes: list[Recipe], raised: bool) -> str | None:
    """Settings under which the failing recipes pass, and further cases too.

    If no single one will do, it keeps the one that lasts longest and looks for another.
    """
    chosen: list[str] = []
    for _ in range(3):
        lasted = []
        for setting, kind in trial.kind.variants(raised):
            other = replace(trial, kind=kind)
            try:
                if any(verdict.failed for _, verdict in other.outcomes(map(replay, recipes))):
                    continue
                passed, failure = _until_failure(other)
            except InputError:  # the setting does not go with the user's own
                continue
            if failure is None and passed:
                return f"With {', '.join([*chosen, setting])} it passes {passed} further cases."
            if failure is not None:
                lasted.append((passed, setting, other, failure))
        if not lasted:
            break
        _, setting, trial, failure = max(lasted, key=lambda each: each[0])
        chosen.append(setting)
        recipes, raised = [*recipes, failure.picker.recipe()], failure.verdict.wrong is None
    return None


def _until_failure(trial: Trial) -> tuple[int, Outcome | None]:
    passed = 0
    for outcome in trial.varied({}, CONFIRMING_CASES, PATIENCE):
        if outcome.verdict.failed:
            return passed, outcome
        passed += not outcome.verdict.declined
    return passed, None
