"""The report of `refbn emulate`."""

import itertools
from dataclasses import asdict
from typing import Any

import numpy as np

from refbn.bayes.sampling import sample
from refbn.bayes.wording import describe_rows, missing_cells, parent_states
from refbn.emulation.comparison import Comparison, mean_distance
from refbn.emulation.queries import SMALL_TABLE, example_variable
from refbn.markup import plural
from refbn.report.tables import as_count
from refbn.report.text import columns, paragraph

DRAWN = 20_000


def summary(result: Comparison) -> dict[str, Any]:
    built, variables = result.model.design.construct_arguments or {}, result.variables
    return {
        "construction": built.get("kind"),
        **{key: built.get(key) for key in ("epsilon", "prior", "sharpness")},
        **{key: built[key] for key in ("max_parents", "ess") if built.get(key) is not None},
        **({} if built else _judged(result)),
        **(asdict(result.loops) if result.loops else {}),
        "rows": len(result.rows),
        "missing_cells": missing_cells(result.rows),
        "variables": len(variables),
        "max_tv_to_mle": max(v.tv_to_mle for v in variables),
        "bound": max(v.bound for v in variables) if built else None,
        "within_bound": all(v.within_bound for v in variables),
        "configurations": sum(v.configurations for v in variables),
        "unseen_configurations": sum(v.unseen_configurations for v in variables),
        "per_variable": [asdict(v) | ({} if built else {"bound": None}) for v in variables],
    }


def describe(result: Comparison, origin: str) -> str:
    """`origin` says where the rows came from, such as "sampled from asia"."""
    if result.loops:
        return _describe_loops(result, origin)
    if result.model.design.averages_graphs:
        return _describe_average(result, origin)
    if result.model.design.training_settings:
        return _describe_trained(result, origin)
    totals = summary(result)
    counting = "the posterior mean" if totals["prior"] else "the MLE"
    opening = (
        f"A two-block transformer read {describe_rows(result.rows)} {origin}. Its weights were "
        f"written from the graph alone, with no training ({totals['construction']} construction, "
        f"sharpness {totals['sharpness']:g}). Asked for a probability, it attends to the rows with "
        f"the same parents and averages them. That should equal {counting}, which is found by "
        "counting."
    )
    verdict = "within" if totals["within_bound"] else "NOT within"
    closing = (
        f"The transformer is at most {totals['max_tv_to_mle']:.1e} from {counting}: {verdict} the "
        f"proven bound of {totals['bound']:.1e}."
    )
    if result.unpromised == totals["configurations"]:
        closing = "There is nothing to compare."
    elif result.truth is not None and not totals["prior"]:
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


def loops_verdict(result: Comparison) -> str:
    totals = summary(result)
    ended = "converged" if totals["converged"] else "had not converged"
    verdict = "within" if totals["within_bound"] else "NOT within"
    return (
        f"It {ended} after {plural(totals['steps'], 'loop')}, at a log-likelihood of "
        f"{totals['log_likelihood']:,.4f}. Its tables are then at most "
        f"{totals['max_tv_to_mle']:.1e} from those of plain EM, in total variation. What is proven "
        f"is about one loop: the last is {totals['last_step_tv']:.1e} from one plain step, which "
        f"is {verdict} the bound of {totals['bound']:.1e}."
    )


def _describe_loops(result: Comparison, origin: str) -> str:
    opening = (
        f"A looped two-block transformer read {describe_rows(result.rows)} {origin}. Its weights "
        "were written from the graph alone, with no training. One block weighs the ways to fill in "
        "each row's gaps, and the other averages them into tables. So each loop should equal one "
        "step of expectation maximisation (EM), which plain code computes by elimination."
    )
    parts = [paragraph(opening), _example(result), _distances(result)]
    return "\n\n".join([*parts, paragraph(loops_verdict(result))]) + "\n"


def _describe_average(result: Comparison, origin: str) -> str:
    totals = summary(result)
    opening = (
        f"A three-block transformer read {describe_rows(result.rows)} {origin}. Its weights were "
        "written from the states and the order of the variables, with no edge and no training. It "
        f"scores each set of at most {totals['max_parents']} earlier variables as the parents, and "
        "weighs their answers by those scores. That should equal the exact Bayesian average. An "
        "answer may depend on any earlier variable, so the tables have them all as parents."
    )
    verdict = "within" if totals["within_bound"] else "NOT within"
    closing = (
        f"The transformer is at most {totals['max_tv_to_mle']:.1e} from the plain average: "
        f"{verdict} the proven bound of {totals['bound']:.1e}."
    )
    parts = [paragraph(opening), _example(result), _distances(result), paragraph(closing)]
    return "\n\n".join(parts) + "\n"


def _judged(result: Comparison) -> dict[str, float | None]:
    """What matters where nothing is proven: distances from the truth, and impossible rows."""
    if (truth := result.truth) is None:
        return {"tv_to_truth": None, "mle_tv_to_truth": None, "impossible": None}
    own, counted = (
        float(np.mean([mean_distance(net, truth, *each) for each in result.counts.items()]))
        for net in (result.emulated, result.counted)
    )
    impossible = 1 - np.isfinite(truth.log_probabilities(sample(result.emulated, DRAWN, rng=0)))
    return {"tv_to_truth": own, "mle_tv_to_truth": counted, "impossible": float(impossible.mean())}


def _describe_trained(result: Comparison, origin: str) -> str:
    totals = summary(result)
    opening = (
        f"A trained transformer read {describe_rows(result.rows)} {origin}. Nothing is proven for "
        "it. It aims at the truth under its own prior, so where rows are few it should differ from "
        "counting."
    )
    closing = f"It is at most {totals['max_tv_to_mle']:.4f} from the MLE."
    if result.truth is not None:
        closing += (
            f" Its mean distance from the truth is {totals['tv_to_truth']:.4f}, and the MLE's is "
            f"{totals['mle_tv_to_truth']:.4f}. Of {DRAWN:,} rows drawn from its tables, "
            f"{totals['impossible']:.2%} are impossible in the true network."
        )
    parts = [paragraph(opening), _example(result), _distances(result), paragraph(closing)]
    return "\n\n".join(parts) + "\n"


def _plain(result: Comparison) -> str:
    if result.model.design.averages_graphs:
        return "plain average"
    return "plain EM" if result.loops else "counting"


def _example(result: Comparison) -> str:
    """One table in plain numbers."""
    graph = result.emulated.graph
    name = example_variable(graph)
    parents = graph.parents[name]
    networks = {
        "transformer": result.emulated,
        _plain(result): result.counted,
        "truth": result.truth,
    }
    shown = {key: net.tables[name][..., 0].ravel() for key, net in networks.items() if net}
    counts = result.counts[name].reshape(-1, len(graph.states[name]))
    lines = [
        [
            *given,
            f"{as_count(counts[i, 0])} of {as_count(counts[i].sum())}",
            *(f"{p[i]:.6f}" for p in shown.values()),
        ]
        for i, given in enumerate(itertools.islice(parent_states(graph, name), SMALL_TABLE))
    ]
    condition = f" | {', '.join(parents)}" if parents else ""
    title = paragraph(f"For example, P({name} = {graph.states[name][0]}{condition}):")
    return f"{title}\n\n{columns([*parents, 'rows', *shown], lines, len(parents))}"


def _distances(result: Comparison) -> str:
    known, bounded = (
        result.truth is not None,
        result.loops is None and not result.model.design.training_settings,
    )
    title = "Every table, by total variation distance: the worst parent configuration to "
    title += _plain(result)
    title += ", and the mean over rows to the truth." if known else "."
    header = ["variable", "configurations", "unseen", f"to {_plain(result)}"]
    header += ["bound"] * bounded + ["to truth"] * known
    lines = [
        [v.name, f"{v.configurations:,}", f"{v.unseen_configurations:,}"]
        + [f"{v.tv_to_mle:.1e}"]
        + [f"{v.bound:.1e}"] * bounded
        + ([] if v.tv_to_truth is None else [f"{v.tv_to_truth:.4f}"])
        for v in result.variables
    ]
    return f"{paragraph(title)}\n\n{columns(header, lines)}"
