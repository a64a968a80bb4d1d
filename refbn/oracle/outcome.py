"""What a check ends in: a report of what it covered, or a failure that explains itself."""

import textwrap
from collections import Counter
from dataclasses import dataclass

import numpy as np

from refbn.errors import InputError
from refbn.oracle.judging import Verdict, bound_share
from refbn.oracle.kind import Case, Kind


@dataclass(eq=False, repr=False)
class CheckFailed(AssertionError):
    kind: str
    dtype: str
    fault: str  # what is wrong: the worst element beside its bound, an exception, a shape
    call: str  # the smallest failing input, as text
    mistake: str | None  # the known mistake or other convention that reproduces it
    advice: str  # the same in a sentence, with the evidence
    replay: str  # Python code
    case: Case

    def __str__(self) -> str:
        parts = [
            _wrap(f"FAILED {self.kind} in {self.dtype}: {self.fault}."),
            _wrap(self.advice),
            f"The smallest failing input found:\n{self.call}",
            self.replay and f"To replay it:\n{textwrap.indent(self.replay, '  ')}",
        ]
        return "\n\n".join(filter(None, parts))


@dataclass(frozen=True)
class Report:
    kind: str
    dtype: str
    cases: int  # that the function answered
    inconclusive: int  # of those, where the bound on the output was too loose to mean anything
    gradient_cases: int
    inconclusive_gradients: int
    declined: int  # by raising NotImplementedError
    closest: float  # the largest error, as a share of its bound
    results: tuple[str, ...]  # what was compared
    covered: dict[str, int]  # conclusive cases in each regime
    notes: tuple[str, ...]

    def __str__(self) -> str:
        lines = [
            f"PASSED {self.kind} in {self.dtype}: {self.cases - self.inconclusive} conclusive "
            f"cases and {self.inconclusive} inconclusive. The largest error in "
            f"{', '.join(self.results)} was {self.closest:.2g} of its bound."
        ]
        if self.gradient_cases:
            conclusive = self.gradient_cases - self.inconclusive_gradients
            lines.append(
                f"Gradients: {conclusive} conclusive, {self.inconclusive_gradients} inconclusive."
            )
        else:
            lines.append("No gradients were checked.")
        if self.declined:
            lines.append(f"It declined {self.declined} more cases with NotImplementedError.")
        # No-break spaces keep a regime and its count on one line.
        regimes = (f"{regime} ({n})".replace(" ", "\xa0") for regime, n in self.covered.items())
        covered = ["", f"Covered: {', '.join(regimes)}."] if self.covered else []
        return _wrap("\n".join([*lines, *self.notes, *covered])).replace("\xa0", " ")


class Tally:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.covered: Counter[str] = Counter()
        self.results: dict[str, None] = {}
        self.missing: dict[str, None] = {}
        self.closest, self.refusal = 0.0, ""

    def add(self, verdict: Verdict) -> None:
        if verdict.declined:
            self.counts["declined"] += 1
            self.refusal = f"; it {verdict.fault}"
            return
        loose, gradients = verdict.loose(), set(verdict.case.gradients)
        self.counts["cases"] += 1
        inconclusive = bool(loose - gradients) or loose == set(verdict.expected)
        self.counts["inconclusive"] += inconclusive
        self.counts["gradients"] += bool(gradients & set(verdict.expected))
        if gradients & set(verdict.expected):
            self.missing.update(dict.fromkeys(gradients - set(verdict.expected)))
        self.counts["inconclusive gradients"] += bool(loose & gradients)
        self.covered.update(() if inconclusive else verdict.case.regimes)
        self.results.update(dict.fromkeys(verdict.expected))
        for name, expected in verdict.expected.items():
            share = bound_share(verdict.results[name], expected)
            self.closest = max(self.closest, float(np.max(share, initial=0)))

    def report(self, kind: Kind, *notes: str) -> Report:
        counts = self.counts
        if counts["cases"] == counts["inconclusive"]:
            raise InputError(f"no case was conclusive, so nothing has been checked{self.refusal}")
        return Report(
            kind=kind.name,
            dtype=kind.precision.name,
            cases=counts["cases"],
            inconclusive=counts["inconclusive"],
            gradient_cases=counts["gradients"],
            inconclusive_gradients=counts["inconclusive gradients"],
            declined=counts["declined"],
            closest=self.closest,
            results=tuple(self.results),
            covered=dict(sorted(self.covered.items())),
            notes=(*kind.notes, *notes, *(f"It gave no {name} to check." for name in self.missing)),
        )


def _wrap(text: str) -> str:
    return "\n".join(textwrap.fill(line, 96, break_on_hyphens=False) for line in text.split("\n"))
