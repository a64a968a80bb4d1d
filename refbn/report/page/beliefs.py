"""The page for a model that is told no edges: a slider lets the rows arrive."""

from refbn.bayes.wording import describe_rows
from refbn.emulation.weighing import Weighing
from refbn.report import weighing as words
from refbn.report.page.assembly import Source, assemble


def beliefs_page(w: Weighing, source: Source) -> str:
    rows = f"{describe_rows(w.rows)} {source.origin}"
    data = {
        "texts": {
            "about": f"The prompt is {rows}. {words.about_prompt(w)}",
            "counting": words.about_heads(w),
            "scoring": words.SCORING,
            "averaging": words.AVERAGING,
            "question": words.question(w),
            "verdict": f"With all the rows: {words.verdict(w)}",
        },
        "states": w.design.graph.states[w.target],
        "sizes": w.n_rows,
        "heads": [count._asdict() for count in words.counts(w)],
        "beliefs": words.beliefs(w),
        "answers": w.answers.tolist(),
        "plain": w.plain.tolist(),
        "truth": None if w.truth is None else w.truth.tolist(),
    }
    return assemble("beliefs.html", ["beliefs.js"], source, data)
