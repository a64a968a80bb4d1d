"""Add up the cases that passed. A result counts as checked only if some case could have failed."""

from collections import Counter
from collections.abc import Collection

from refbn.errors import InputError
from refbn.oracle.engine.judging import Verdict
from refbn.oracle.engine.kind import Case, Kind
from refbn.oracle.engine.outcome import CheckFailed, Report


class Tally:
    def __init__(self, kind: Kind) -> None:
        self.kind = kind
        self.counts: Counter[str] = Counter()
        self.covered: Counter[str] = Counter()
        self.missed_pairs = list(kind.pairs)
        self.notes: dict[str, None] = {}
        # For each result: (whether its right value was zero, whether the case was conclusive).
        self.judged: dict[str, set[tuple[bool, bool]]] = {}
        self.closest, self.closest_typical, self.refusal = 0.0, 0.0, ""

    def add(self, verdict: Verdict) -> None:
        if verdict.declined:
            self.counts["declined"] += 1
            self.refusal = f"; it {verdict.fault}"
            return
        lax, gradients = verdict.inconclusive, set(verdict.case.gradients)
        self.counts["cases"] += 1
        if lax - gradients or lax == set(verdict.expected):
            self.counts["inconclusive"] += 1
        else:
            # A regime of the gradients counts only if they were judged.
            judged = verdict.gradients_conclusive and gradients & set(verdict.expected)
            regimes = [name for name in verdict.case.regimes if judged or "gradient" not in name]
            self.covered.update(regimes)
            self.missed_pairs = [pair for pair in self.missed_pairs if not {*pair} <= {*regimes}]
        if gradients & set(verdict.expected):
            self.counts["gradients"] += 1
            self.counts["inconclusive gradients"] += not verdict.gradients_conclusive
            for name in sorted(gradients - set(verdict.expected)):
                self.notes[f"It gave no {name} to check."] = None
        self.notes.update(dict.fromkeys(verdict.notes))
        for name, grade in verdict.grades.items():
            self.judged.setdefault(name, set()).add(
                (verdict.expected[name].is_zero, name not in lax)
            )
            self.closest = max(self.closest, grade.bound_share)
            self.closest_typical = max(self.closest_typical, grade.typical_share)

    def checked(self, name: str) -> bool:
        """To be right about a zero counts only if the right value was never anything else."""
        judged = self.judged.get(name, set())
        return (False, True) in judged or ((True, True) in judged and (False, False) not in judged)

    def require(self, asked: Collection[str], case: Case, advice: str) -> None:
        """Fail if a result that the user asked for was not checked."""
        if unchecked := [name for name in asked if not self.checked(name)]:
            cause = (
                "rounding could hide a grossly wrong value in every case"
                if unchecked[0] in self.judged
                else "it has no backward pass"
            )
            fault = f"{', '.join(unchecked)}: not checked, as {cause}"
            dtype = self.kind.precision.name
            raise CheckFailed(self.kind.name, dtype, fault, "", None, advice, "", case)

    def require_some(self) -> None:
        if self.counts["cases"] == self.counts["inconclusive"]:
            raise InputError(f"no case was conclusive, so nothing has been checked{self.refusal}")

    def report(self, *notes: str) -> Report:
        return Report(
            kind=self.kind.name,
            dtype=self.kind.precision.name,
            cases=self.counts["cases"],
            inconclusive=self.counts["inconclusive"],
            gradient_cases=self.counts["gradients"],
            inconclusive_gradients=self.counts["inconclusive gradients"],
            declined=self.counts["declined"],
            closest=self.closest,
            results=tuple(filter(self.checked, self.judged)),
            covered=dict(sorted(self.covered.items())),
            notes=(*self.kind.notes, *notes, *self.notes),
            closest_typical=self.closest_typical,
            not_checked=tuple(name for name in self.judged if not self.checked(name)),
            pairs=len(self.kind.pairs),
            missed_pairs=tuple(self.missed_pairs),
        )
