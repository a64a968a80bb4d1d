"""The report of `refbn emulate`."""

import itertools
from dataclasses import asdict
from typing import Any

import numpy as np

from refbn.bayes.sampling import sample
from refbn.bayes.wording import conditional, describe_rows, missing_cells, parent_states
from refbn.emulation.comparison import Comparison
from refbn.emulation.proof import Proof
from refbn.emulation.queries import SMALL_TABLE, example_variable
from refbn.report.text import as_count, columns, paragraph

DRAWN = 20_000


def summary(result: Comparison, proof: Proof | None) -> dict[str, Any]:
    settings = vars(proof) if proof else {}
    claim, variables = result.reference.claim, result.variables
    return {
        "construction": settings.get("kind"),
        **dict.fromkeys(("epsilon", "prior", "sharpness")),
        **{
            key: value
            for key, value in settings.items()
            if key not in ("graph", "kind", "max_rows")
        },
        **result.ran.as_json(),
        **result.reference.facts,
        "rows": len(result.rows),
        "missing_cells": missing_cells(result.rows),
        "variables": len(variables),
        "max_tv_to_mle": result.max_tv,
        **({claim.json_key: result.tv_to_claim(claim)} if claim else _against_truth(result)),
        "bound": result.bound,
        "within_bound": result.within_bound,
        "configurations": sum(v.configurations for v in variables),
        "unseen_configurations": sum(v.unseen_configurations for v in variables),
        "per_variable": [asdict(v) for v in variables],
    }


def describe(result: Comparison, origin: str) -> str:
    """`origin` says where the rows came from, such as "sampled from asia"."""
    reference = result.reference
    opening = [f"A transformer had {describe_rows(result.rows)} {origin} in its prompt."]
    opening += [reference.about, result.ran.note]
    closing = [result.verdict(), reference.remarks, _about_truth(result)]
    first, last = (paragraph(" ".join(filter(None, each))) for each in (opening, closing))
    return "\n\n".join([first, _example(result), _distances(result), last]) + "\n"


def _against_truth(result: Comparison) -> dict[str, float | None]:
    """What matters where nothing is proven: distances from the truth, and impossible rows."""
    if (truth := result.truth) is None:
        return {"tv_to_truth": None, "mle_tv_to_truth": None, "impossible": None}
    own, counted = (
        float(np.mean([result.tv_to_truth(network, name) or 0 for name in truth.graph.names]))
        for network in (result.emulated, result.reference.network)
    )
    impossible = 1 - np.isfinite(truth.log_probabilities(sample(result.emulated, DRAWN, rng=0)))
    return {"tv_to_truth": own, "mle_tv_to_truth": counted, "impossible": float(impossible.mean())}


def _about_truth(result: Comparison) -> str:
    if result.truth is None:
        return ""
    if result.reference.claim:
        return "The distance from the truth shrinks with more rows (-n)."
    own, counted, impossible = _against_truth(result).values()
    return (
        f"Its mean distance from the truth is {own:.4f}, and that of {result.reference.name} is "
        f"{counted:.4f}. Of {DRAWN:,} rows drawn from its tables, {impossible:.2%} are impossible "
        "in the true network."
    )


def _example(result: Comparison) -> str:
    """One table in plain numbers."""
    graph = result.emulated.graph
    name = example_variable(graph)
    parents = graph.parents[name]
    networks = {
        result.ran.subject: result.emulated,
        result.reference.name: result.reference.network,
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
    asked = conditional(f"{name} = {graph.states[name][0]}", ", ".join(parents))
    title = paragraph(f"For example, {asked}:")
    return f"{title}\n\n{columns([*parents, 'rows', *shown], lines, len(parents))}"


def _distances(result: Comparison) -> str:
    reference, known = result.reference, result.truth is not None
    # A bound stands beside the distance that it is about.
    bounded = reference.claim is not None and reference.claim.network is reference.network
    title = "Every table, by total variation distance: the worst parent configuration to "
    title += reference.name + (", and the mean over rows to the truth." if known else ".")
    header = ["variable", "configurations", "unseen", f"to {reference.name}"]
    header += ["bound"] * bounded + ["to truth"] * known
    lines = [
        [v.name, f"{v.configurations:,}", f"{v.unseen_configurations:,}", f"{v.tv_to_mle:.1e}"]
        + ([f"{v.bound:.1e}"] if bounded else [])
        + ([f"{v.tv_to_truth:.4f}"] if known else [])
        for v in result.variables
    ]
    return f"{paragraph(title)}\n\n{columns(header, lines)}"
