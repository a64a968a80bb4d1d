"""The page for a looped model: a slider goes through the loops."""

from refbn.bayes.wording import describe_rows, spelled
from refbn.emulation.settling import Settling
from refbn.report import settling as words
from refbn.report.emulation import loops_verdict
from refbn.report.page.assembly import Source, assemble


def loops_page(s: Settling, source: Source) -> str:
    graph, rows = s.comparison.model.graph, s.comparison.rows
    data = {
        "about": f"The prompt is {describe_rows(rows)} {source.origin}. {words.about_prompt(s)}",
        "eStep": words.E_STEP,
        "mStep": words.M_STEP,
        "verdict": loops_verdict(s.comparison),
        "question": words.question(s),
        "states": graph.states[s.target],
        "loops": s.loops,
        "rows": [
            {
                "title": f"Row {row.place + 1:,} shows {spelled(graph, row.cells) or 'nothing'}",
                "completions": words.lines_of(s, row),
            }
            for row in s.listed
        ],
        "logLikelihoods": s.log_likelihoods.tolist(),
        "answers": s.answers.tolist(),
        "plain": s.plain.tolist(),
        "counted": s.counted.tolist(),
        "truth": None if s.truth is None else s.truth.tolist(),
    }
    return assemble("loops.html", ["loops.js"], source, data)
