"""`refbn explain`, for the command and for Python: a prediction as text, JSON and a page."""

from __future__ import annotations

import html
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from refbn.api import prompt_for
from refbn.api.examples import Examples
from refbn.bayes.em import Schedule
from refbn.bayes.network import Network
from refbn.emulation import explanation
from refbn.emulation.design import NO_LOOPS
from refbn.emulation.model import Model
from refbn.emulation.queries import example_variable, query_from
from refbn.emulation.settling import settle
from refbn.emulation.weighing import weigh
from refbn.errors import InputError, excerpt, require_type
from refbn.formats.output import write_text
from refbn.formats.source import Path
from refbn.formats.tables.rows import Data
from refbn.progress import Progress
from refbn.report import explanation as report
from refbn.report import settling, weighing
from refbn.report.page import explore_page
from refbn.report.page.assembly import Source
from refbn.report.page.beliefs import beliefs_page
from refbn.report.page.loops import loops_page


@dataclass(frozen=True, eq=False, repr=False)
class ExplainReport:
    """It prints as the command does, and a notebook shows its page. Each is made when asked for."""

    text: Callable[[], str]
    json: Callable[[], dict[str, Any]]
    html: Callable[[], str]
    within_bound: bool

    def save(self, path: Path) -> None:
        write_text(path, [self.html()])

    def __repr__(self) -> str:
        return self.text()

    def _repr_html_(self) -> str:
        """A frame of its own keeps its ids, styles and script from the notebook and other pages."""
        try:
            page = self.html()
        except InputError as error:
            return "<pre>" + html.escape(f"{self.text()}\n\nThere is no page: {error}") + "</pre>"
        style = "width: 100%; height: 48rem; border: 1px solid #d3d8e0; resize: vertical"
        frame = f'<iframe title="refbn explain" sandbox="allow-scripts" style="{style}"'
        return f'{frame} srcdoc="{html.escape(page)}"></iframe>'


def explain(
    model: Model,
    rows: Data,
    *,
    target: str | None = None,
    given: Mapping[str, Any] | None = None,
    sharpness: float | None = None,
    truth: Network | None = None,
    steps: int | None = None,
    start: Network | str | None = None,
    name: str = "",
    progress: Progress | None = None,
) -> ExplainReport:
    """One prediction, step by step. The keywords are the flags of `refbn explain`; `truth` is the
    network that the rows came from, if it is known, and `name` goes in the page's title."""
    model, indices = prompt_for(model, rows)
    if not isinstance(given, Mapping | None):
        raise InputError(f"given must map variables to states, not be {excerpt(given)}")
    if truth is not None:
        truth = require_type(truth, Network).rearranged(model.graph, "the truth")
    source = Source(require_type(name, str), f"of {name or 'a table'}")
    examples, schedule = Examples(model.graph, indices, truth), Schedule(steps, start)
    return explain_with(model, examples, target, given or {}, sharpness, schedule, source, progress)


def explain_with(
    model: Model,
    examples: Examples,
    target: str | None,
    given: Mapping[str, Any],
    sharpness: float | None,
    schedule: Schedule,
    source: Source,
    progress: Progress | None,
) -> ExplainReport:
    graph, rows, truth = examples.graph, examples.rows, examples.truth
    graph.require_tables_fit()
    target = example_variable(graph, given) if target is None else target
    query = query_from(model.graph, rows, target, given)
    tuned = model if sharpness is None else explanation.with_sharpness(model, sharpness)
    if model.design.runs_em:
        settled = settle(tuned, rows, query, target, truth, schedule, progress)
        return ExplainReport(
            lambda: settling.describe(settled, source.origin),
            lambda: settling.as_json(settled),
            lambda: loops_page(settled, source),
            settling.as_json(settled)["within_bound"],
        )
    schedule.require_unused(NO_LOOPS)
    if model.design.averages_graphs:
        weighed = weigh(tuned, rows, query, target, truth, progress)
        return ExplainReport(
            lambda: weighing.describe(weighed, source.origin),
            lambda: weighing.as_json(weighed),
            lambda: beliefs_page(weighed, source),
            weighing.as_json(weighed)["within_bound"],
        )
    (found,) = explanation.explain(tuned, graph, rows, query[None], target, truth)
    chosen = [name for name in model.graph.earlier(target) if given.get(name) is not None]
    return ExplainReport(
        lambda: report.describe(found, rows, source.origin, sharpness),
        lambda: report.as_json(found, rows),
        lambda: explore_page(model, found, chosen, sharpness, rows, truth, source, progress),
        found.distance <= found.bound,
    )
