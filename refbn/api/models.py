"""The top-level functions that run a model on a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from refbn.bayes.checking import Given, as_evidence, as_rows
from refbn.bayes.graph import Graph
from refbn.bayes.labels import is_named_row
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.emulation import passes, tracing
from refbn.emulation.design import Design, Question
from refbn.emulation.editing import with_sharpness
from refbn.emulation.explanation import Explanation
from refbn.emulation.model import Model
from refbn.emulation.queries import checked_queries, example_variable, query_from
from refbn.errors import InputError, excerpt, notify, require_type
from refbn.formats.examples import Examples
from refbn.formats.tables.rows import (
    Data,
    as_columns,
    is_table,
)
from refbn.formats.tables.spelling import Speller
from refbn.learning.evaluation import Score
from refbn.learning.held_out import SPLITS, score_held_out
from refbn.learning.model import match_table
from refbn.progress import Progress
from refbn.randomness import Seed
from refbn.report.explain import ExplainReport, as_report


def emulate(
    model: Model,
    rows: Data,
    *,
    plain: bool = False,
    steps: int | None = None,
    start: Network | str | None = None,
    tolerance: float | None = None,
    rng: Seed = 0,
    progress: Progress | None = None,
) -> Network:
    """The network that the model's predictions define, given these rows as its prompt.

    With `plain`, every query goes through the whole forward pass by its definition, which takes
    time in N^2. Otherwise the answers are those of model.predict. `steps`, `start`, `tolerance`
    and `rng` are for a model that runs EM, as in fit.
    """
    model, rows = prompt_for(model, rows)
    design = model.design.prepare(rows, rng, steps=steps, start=start, tolerance=tolerance)
    _, network = passes.emulate(design, rows, require_type(plain, bool), progress)
    design.notice_gaps(rows)
    return network


def generate(
    model: Model,
    rows: Data,
    n: int,
    *,
    rng: Seed = None,
    given: Given = None,
    plain: bool = False,
    steps: int | None = None,
    start: Network | str | None = None,
    tolerance: float | None = None,
    progress: Progress | None = None,
) -> Rows:
    """n new rows from the model, one variable at a time, given these rows as its prompt.

    With `given`, they are drawn as by sample, from the network that emulate returns. The other
    keywords are as for emulate.
    """
    matched, rows = prompt_for(model, rows)
    if matched.graph != model.graph:
        notify(
            "the new rows are indices of the table's states, sorted, and not of the model's; "
            "match_table gives a model whose graph has those names"
        )
    evidence = as_evidence(matched.graph, given)
    design = matched.design.prepare(rows, rng, steps=steps, start=start, tolerance=tolerance)
    new = passes.generate(design, rows, n, evidence, rng, require_type(plain, bool), progress)
    design.notice_gaps(rows)
    return new


def trace(
    model: Model,
    rows: Data,
    query: ArrayLike | Mapping[str, Any],
    target: str,
    *,
    steps: int | None = None,
    start: Network | str | None = None,
) -> tracing.Trace:
    """The plain pass for one query, with every stream and every attention weight.

    The query is a row of state indices, or maps some variables to the names of their states. Each
    one that it leaves out then gets the commonest state among the rows that agree so far.
    """
    model, rows = prompt_for(model, rows)
    given: Any = query
    if is_named_row(model.graph, query):
        query = query_from(model.graph, rows, target, dict(given))
    queries = checked_queries(model.graph, query, target, single=True)
    design = model.design.prepare(rows, steps=steps, start=start)
    return tracing.trace(design, rows, queries, target)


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
    origin = f"of {require_type(name, str) or 'a table'}"
    design = model.design.prepare(indices, steps=steps, start=start)
    examples = Examples(model.graph, indices, truth)
    found = explain_with(design, examples, target, given or {}, sharpness, origin, progress)
    return as_report(found, name)


def explain_with(
    design: Design,
    examples: Examples,
    target: str | None,
    given: Mapping[str, Any],
    sharpness: float | None,
    origin: str,
    progress: Progress | None,
) -> Explanation:
    graph, rows = examples.graph, examples.rows
    graph.require_tables_fit()
    target = example_variable(graph, given) if target is None else target
    query = query_from(design.graph, rows, target, given)
    chosen = [name for name, state in given.items() if state is not None]
    question = Question(
        graph, rows, query, target, chosen, examples.truth, origin, sharpness, design, progress
    )
    asked = design if sharpness is None else with_sharpness(design, sharpness)
    with np.errstate(over="ignore", invalid="ignore"):  # numbers that are not finite are refused
        return asked.explain(question)


def held_out(
    model: Model,
    data: Data,
    *,
    rows: Sequence[int] | None = None,
    splits: int = SPLITS,
    seed: int = 0,
    progress: Progress | None = None,
) -> list[Score]:
    """Log-loss on held-out rows of a table, beside counting, for each context size in `rows`."""
    return score_held_out(*prompt_for(model, data), rows, splits, seed, progress)


def prompt_for(model: Model, rows: Data) -> tuple[Model, Rows]:
    """The rows, and the model for them: itself, unless a table has other names for its states."""
    graph = require_type(model, Model).graph
    if not is_table(rows := as_columns(graph, rows)):
        return model, as_rows(graph, rows)
    matched, indices = match_table(model, rows)
    return (model if _spelled_alike(graph, matched.graph) else matched), indices


def _spelled_alike(graph: Graph, other: Graph) -> bool:
    """As 0 and 1 are with 0.0 and 1.0."""
    spellers = {
        name: Speller(states)
        for name, states in graph.states.items()
        if states != other.states[name]
    }
    return all(
        (found := speller.find(state)) is not None and found[1] == index
        for name, speller in spellers.items()
        for index, state in enumerate(other.states[name])
    )
