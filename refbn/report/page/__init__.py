"""The page of `refbn explain --html`."""

from collections.abc import Sequence

from refbn.bayes.drawing import draw_graph
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.bayes.wording import describe_rows
from refbn.emulation.explanation import Explanation
from refbn.emulation.model import Model
from refbn.progress import Progress
from refbn.report import wording
from refbn.report.page.assembly import Source, assemble
from refbn.report.page.matrices import glossary
from refbn.report.page.numbers import page_numbers

SCRIPTS = ("graph.js", "attention.js", "answer.js", "matrix.js", "controls.js")


def explore_page(
    model: Model,
    start: Explanation,
    given: Sequence[str],
    sharpness: float | None,
    rows: Rows,
    truth: Network | None,
    source: Source,
    progress: Progress | None = None,
) -> str:
    """The page opens on `start`, which is of the model at this sharpness, or at its own."""
    data = {
        **page_numbers(model, start, sharpness, rows, truth, progress),
        "given": [start.graph.column(name) for name in given],
        "graph": draw_graph(start.graph.parents, start.graph.order),
        "about": f"The prompt is {describe_rows(rows)} {source.origin}. {start.description.origin}",
        "sliderIsFactor": start.description.sharpness is None,
        "counting": wording.counting(start),
        "words": {
            "answer": start.description.answer,
            "weights": start.description.notes.get("all", ""),
            "distance": wording.DISTANCE,
            "filled": wording.FILLED,
            "dots": wording.DOTS,
            "influences": wording.INFLUENCES,
        },
        "glossary": glossary(model),
        "blocks": len(model.weights.blocks),
    }
    return assemble("page.html", SCRIPTS, source, data)
