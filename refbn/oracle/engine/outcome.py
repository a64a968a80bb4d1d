"""What a check ends in: a report of what it covered, or a failure that explains itself."""

from __future__ import annotations

import textwrap
from dataclasses import dataclass

from refbn.markup import html_table, side_by_side
from refbn.oracle.engine.judging import BOUND, TYPICAL
from refbn.oracle.engine.kind import Case

TESTS = {
    BOUND: "This breaks the proven bound on rounding.",
    TYPICAL: "It is within the proven bound, and fails the statistical test of typical error.",
}


@dataclass(eq=False, repr=False)
class CheckFailed(AssertionError):
    kind: str
    dtype: str
    fault: str  # what is wrong: the worst element beside its bound, an exception, a shape
    call: str  # the failing input, as text
    mistake: str | None  # the known mistake or other convention that reproduces it
    advice: str  # the same in a sentence, with the evidence
    replay: str  # Python code
    case: Case
    test: str | None = None  # "bound" or "typical error", if a number was wrong
    where: str = ""  # which results and rows are wrong, and at what sizes and options
    block: int | None = None  # the first wrong one of a model, from 0

    def __str__(self) -> str:
        title = "The smallest failing input found" if self.replay else "The input"
        has_bound = self.kind != "matches"
        parts = [
            wrap(f"FAILED {self.kind} in {self.dtype}: {self.fault}."),
            wrap(f"{TESTS.get(self.test or '', '') * has_bound} {self.where}".strip()),
            wrap(self.advice),
            self.call and f"{title}:\n{self.call}",
            self.replay and f"To replay it:\n{textwrap.indent(self.replay, '  ')}",
        ]
        return "\n\n".join(filter(None, parts))


@dataclass(frozen=True)
class Report:
    kind: str
    dtype: str
    cases: int  # that the function answered
    inconclusive: int  # of those, where both tests of the output were too lax to mean anything
    gradient_cases: int
    inconclusive_gradients: int
    declined: int  # by raising NotImplementedError
    closest: float  # the largest error, as a share of its bound
    results: tuple[str, ...]  # what passed
    covered: dict[str, int]  # conclusive cases in each regime
    notes: tuple[str, ...]
    closest_typical: float = 0.0  # the worst statistic of typical error, as a share of its limit
    not_checked: tuple[str, ...] = ()  # results that no case could judge
    pairs: int = 0  # of options and regimes that were planned to meet in a conclusive case
    missed_pairs: tuple[tuple[str, str], ...] = ()  # those that did not

    def _repr_html_(self) -> str:
        figures = {
            "results that passed": ", ".join(self.results),
            "not checked": ", ".join(self.not_checked),
            "conclusive cases": self.cases - self.inconclusive,
            "inconclusive cases": self.inconclusive,
            "declined cases": self.declined,
            "conclusive gradient cases": str(self.gradient_cases - self.inconclusive_gradients),
            "largest error, as a share of its bound": self.closest,
            "the same, of the limit on typical error": self.closest_typical,
            "missed pairs of options": len(self.missed_pairs),
            "notes": " ".join(self.notes),
        }
        lines = [(what, value) for what, value in figures.items() if value]
        tables = [html_table(f"PASSED {self.kind} in {self.dtype}", ["what", "found"], lines)]
        if self.covered:
            tables.append(html_table("Covered", ["regime", "cases"], self.covered.items()))
        return side_by_side(tables)

    def __str__(self) -> str:
        typical = f", and {self.closest_typical:.2g} of the limit on typical error"
        lines = [
            f"PASSED {self.kind} in {self.dtype}: {self.cases - self.inconclusive} conclusive "
            f"cases and {self.inconclusive} inconclusive. The largest error in "
            f"{', '.join(self.results)} was {self.closest:.2g} of its bound"
            f"{typical if self.closest_typical else ''}."
        ]
        if self.gradient_cases:
            conclusive = self.gradient_cases - self.inconclusive_gradients
            lines.append(
                f"Gradients: {conclusive} conclusive, {self.inconclusive_gradients} inconclusive."
            )
        else:
            lines.append("No gradients were checked.")
        if self.not_checked:
            lines.append(f"{', '.join(self.not_checked)}: not checked, as no case could judge.")
        if self.declined:
            lines.append(f"It declined {self.declined} more cases with NotImplementedError.")
        lines += self.notes
        if self.covered:
            # No-break spaces keep a regime and its count on one line.
            regimes = (f"{name} ({n})".replace(" ", "\xa0") for name, n in self.covered.items())
            lines += ["", f"Covered: {', '.join(regimes)}."]
        if self.pairs:
            missed = [" with ".join(pair) for pair in self.missed_pairs]
            more = f"; and {len(missed) - 6} more" if len(missed) > 6 else ""
            lines.append(
                "Each option with each other, and with each large size: "
                f"{self.pairs - len(missed)} of {self.pairs} pairs."
                + (f" Missed: {'; '.join(missed[:6])}{more}." if missed else "")
            )
        return wrap("\n".join(lines)).replace("\xa0", " ")


def wrap(text: str) -> str:
    return "\n".join(textwrap.fill(line, 96, break_on_hyphens=False) for line in text.split("\n"))
