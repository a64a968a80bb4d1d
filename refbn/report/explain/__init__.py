"""Any model's explanation, as text and as a page."""

from __future__ import annotations

import html
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from refbn.emulation.explanation import Explanation
from refbn.errors import InputError
from refbn.formats.output import write_text
from refbn.formats.source import Path
from refbn.report.explain.page import as_html
from refbn.report.text import columns, paragraph


@dataclass(frozen=True, eq=False, repr=False)
class ExplainReport:
    """One prediction, step by step. `explain` returns one.

    Printing it gives the text of `refbn explain`, and a notebook shows its page. Each form is made
    only when you ask for it.

    Attributes:
        text: `report.text()` returns the text.
        json: `report.json()` returns the dictionary that `refbn explain --json` prints.
        html: `report.html()` returns the page, as a string.
        within_bound: Whether the answer is within its proven bound. It is True if there is none.
    """

    text: Callable[[], str]
    json: Callable[[], dict[str, Any]]
    html: Callable[[], str]
    within_bound: bool

    def save(self, path: Path) -> None:
        """Write the page to `path`, as one HTML file."""
        write_text(path, [self.html()])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        """A frame of its own keeps its ids, styles and script from the notebook and other pages.

        A notebook that is not trusted drops the frame and the style, which uncovers the text.
        """
        try:
            page = self.html()
        except InputError as error:
            return "<pre>" + html.escape(f"{self.text()}\n\nThere is no page: {error}") + "</pre>"
        style = "width: 100%; height: 48rem; border: 1px solid #d3d8e0; resize: vertical"
        text = f"{self.text()}\n\nTo see this as a page, trust the notebook or run the cell again."
        return (
            '<div><style>iframe[title="refbn explain"] + pre { display: none }</style>'
            f'<iframe title="refbn explain" sandbox="allow-scripts" style="{style}" '
            f'srcdoc="{html.escape(page)}"></iframe><pre>{html.escape(text)}</pre></div>'
        )


def as_report(explanation: Explanation, name: str) -> ExplainReport:
    def text() -> str:
        parts = explanation.parts()
        return "\n\n".join(paragraph(p) if isinstance(p, str) else columns(*p) for p in parts)

    return ExplainReport(
        text, explanation.json, lambda: as_html(explanation, name), explanation.within_bound
    )
