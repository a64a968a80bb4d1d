"""The page of `refbn explain --html`: one file, whose script only chooses and draws.

Users' names reach it as JSON, and the script sets them as text. Its content security policy allows
no request, and no script or style but its own.
"""

import base64
import hashlib
import json
from importlib import resources
from string import Template

from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.emulation.explanation import Explanation
from refbn.emulation.model import Model
from refbn.progress import Progress
from refbn.report import wording
from refbn.report.page.layout import draw_graph
from refbn.report.page.matrices import glossary
from refbn.report.page.numbers import page_numbers
from refbn.report.tables import describe_rows

SCRIPTS = ("elements.js", "graph.js", "attention.js", "answer.js", "matrix.js", "controls.js")


def explore_page(
    model: Model,
    start: Explanation,
    sharpness: float | None,
    rows: Rows,
    truth: Network | None,
    origin: str,
    progress: Progress | None = None,
) -> str:
    """The page opens on `start`, which is of the model at this sharpness, or at its own."""
    data = {
        **page_numbers(model, start, sharpness, rows, truth, progress),
        "graph": draw_graph(start.graph),
        "about": f"The prompt is {describe_rows(rows)} {origin}. {start.description.origin}",
        "sliderIsFactor": start.description.sharpness is None,
        "counting": wording.counting(start),
        "words": {
            "answer": start.description.answer,
            "weights": start.description.notes.get("all", ""),
            "distance": wording.DISTANCE,
            "filled": wording.FILLED,
        },
        "glossary": glossary(model),
        "blocks": len(model.weights.blocks),
    }
    script, style = '"use strict";\n' + "\n".join(map(_read, SCRIPTS)), _read("page.css")
    return Template(_read("page.html")).substitute(
        policy=f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)}",
        style=style,
        script=script,
        # With no < in it, no name can end the element that holds it.
        data=json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
