"""The report of `refbn emulate`."""

import itertools
from dataclasses import asdict
from typing import Any

from refbn.bayes.counting import count
from refbn.emulation.comparison import Comparison
from refbn.emulation.questions import SMALL_TABLE, example_variable
from refbn.report.tables import describe_rows, missing_cells, parent_states
from refbn.report.text import columns, paragraph, plural


def summary(result: Comparison) -> dict[str, Any]:
    model, variables = result.model, result.variables
    return {
        "construction": model.kind,
        "epsilon": model.epsilon,
        "prior": model.prior,
        "sharpness": model.sharpness,
        "rows": len(result.rows),
        "missing_cells": missing_cells(result.rows),
        "variables": len(variables),
        "max_tv_to_mle": max(v.tv_to_mle for v in variables),
        "bound": max(v.bound for v in variables),
        "within_bound": all(v.within_bound for v in variables),
        "configurations": sum(v.configurations for v in variables),
        "unseen_configurations": sum(v.unseen_configurations for v in variables),
        "per_variable": [asdict(v) for v in variables],
    }


def describe(result: Comparison, origin: str) -> str:
    """`origin` says where the rows came from, such as "sampled from asia"."""
    model, totals = result.model, summary(result)
    counting = "the posterior mean" if model.prior else "the MLE"
    opening = (
        f"A two-block transformer read {describe_rows(result.rows)} {origin}. Its weights were "
        f"written from the graph alone, with no training ({model.kind} construction, sharpness "
        f"{model.sharpness:g}). Asked for a probability, it attends to the rows with the same "
        f"parents and averages them. That should equal {counting}, which is found by counting."
    )
    verdict = "within" if totals["within_bound"] else "NOT within"
    closing = (
        f"The transformer is at most {totals['max_tv_to_mle']:.1e} from {counting}: {verdict} the "
        f"proven bound of {totals['bound']:.1e}."
    )
    if result.unpromised == totals["configurations"]:
        closing = "There is nothing to compare."
    elif result.truth is not None and not model.prior:
        closing += " Its distance from the truth is sampling noise, which more rows (-n) reduce."
    if unseen := totals["unseen_configurations"]:
        configurations = plural(totals["configurations"], "parent configuration")
        closing += f" No row shows {unseen:,} of the {configurations}; " + (
            "this construction promises nothing there, so the comparison leaves them out."
            if result.unpromised
            else "there, both answer with the uniform distribution."
        )
    parts = [paragraph(opening), _example(result), _distances(result), paragraph(closing)]
    return "\n\n".join(parts) + "\n"


def _example(result: Comparison) -> str:
    """One table in plain numbers."""
    graph = result.model.graph
    name = example_variable(graph)
    parents = graph.parents[name]
    networks = {"transformer": result.emulated, "counting": result.counted, "truth": result.truth}
    shown = {key: net.tables[name][..., 0].ravel() for key, net in networks.items() if net}
    counts = count(graph, result.rows, name).reshape(-1, len(graph.states[name]))
    lines = [
        [
            *given,
            f"{counts[i, 0]:,} of {counts[i].sum():,}",
            *(f"{p[i]:.6f}" for p in shown.values()),
        ]
        for i, given in enumerate(itertools.islice(parent_states(graph, name), SMALL_TABLE))
    ]
    condition = f" | {', '.join(parents)}" if parents else ""
    title = paragraph(f"For example, P({name} = {graph.states[name][0]}{condition}):")
    return f"{title}\n\n{columns([*parents, 'rows', *shown], lines, len(parents))}"


def _distances(result: Comparison) -> str:
    known = result.truth is not None
    title = "Every table, by total variation distance: the worst parent configuration to counting"
    title += ", and the mean over rows to the truth." if known else "."
    header = ["variable", "configurations", "unseen", "to counting", "bound"] + ["to truth"] * known
    lines = [
        [v.name, f"{v.configurations:,}", f"{v.unseen_configurations:,}"]
        + [f"{v.tv_to_mle:.1e}", f"{v.bound:.1e}"]
        + ([] if v.tv_to_truth is None else [f"{v.tv_to_truth:.4f}"])
        for v in result.variables
    ]
    return f"{paragraph(title)}\n\n{columns(header, lines)}"
