"""The report of `refbn explain --missing em`, for a terminal and as JSON."""

from typing import Any

import numpy as np

from refbn.bayes.rows import MISSING, Rows, show_only
from refbn.bayes.wording import describe_rows, spelled
from refbn.emulation.settling import Listed, Settling
from refbn.markup import plural
from refbn.report.emulation import loops_verdict, summary
from refbn.report.text import columns, paragraph

SHOWN_LOOPS = (1, 2, 3, 5, 10, 30)  # and the last

E_STEP = (
    "Block E. Each completion adds up the probabilities of its own row's completions, and divides "
    "its own by that sum. That is its weight: its posterior probability under the tables so far."
)
M_STEP = (
    "Block M. A head for each variable averages that variable, by those weights, over the "
    "completions with the same parents. Those are the next tables. The feed-forward adds their "
    "logarithms, which gives each completion its probability for the next loop."
)


def question(s: Settling) -> str:
    graph = s.comparison.model.graph
    given = spelled(graph, show_only(graph, s.query, graph.parents[s.target]), len(graph.names))
    return f"P({s.target} | {given})" if given else f"P({s.target})"


def about_prompt(s: Settling) -> str:
    gaps = int((s.comparison.rows == MISSING).any(axis=1).sum())
    if not gaps:
        return "No row has a gap, so each is one token of weight 1, and one loop is counting."
    return (
        "Each way to fill in a row's gaps, a completion, is one token. "
        f"Of the {plural(gaps, 'row')} with gaps, this shows {len(s.listed):,}."
    )


def lines_of(s: Settling, row: Listed) -> list[tuple[str, list[float]]]:
    """(what a completion fills in, its weight in each loop), and a line for those not listed."""
    graph = s.comparison.model.graph
    filled = np.where(row.cells == MISSING, row.completions, MISSING)
    lines = [(spelled(graph, c, 6), w) for c, w in zip(filled, row.weights.T.tolist(), strict=True)]
    rest = (1 - row.weights.sum(axis=1)).clip(0).tolist()
    return lines + [(f"{row.n_unlisted:,} more", rest)] * (row.n_unlisted > 0)


def describe(s: Settling, origin: str) -> str:
    graph, rows = s.comparison.model.graph, s.comparison.rows
    at = [i for i, n in enumerate(s.loops) if n in SHOWN_LOOPS or n == s.loops[-1]]
    heads = [f"loop {s.loops[at[0]]}", *(f"{s.loops[i]:,}" for i in at[1:])]
    opening = (
        f"{question(s)}, from {describe_rows(rows)} {origin}. Two blocks, written from the graph "
        "alone, are looped. Each loop is one step of expectation maximisation (EM)."
    )
    parts = [paragraph(opening), paragraph(f"1. The prompt. {about_prompt(s)}")]
    if s.listed:
        shown = [[f"{r.place + 1:,}", spelled(graph, r.cells, 8) or "nothing"] for r in s.listed]
        parts.append(columns(["row", "shows"], shown, left=2))
    parts.append(paragraph(f"2. {E_STEP}"))
    weights = [
        ["" if i else f"{row.place + 1:,}", filling, *(f"{w[loop]:.4f}" for loop in at)]
        for row in s.listed
        for i, (filling, w) in enumerate(lines_of(s, row))
    ]
    parts += [columns(["row", "completion", *heads], weights, left=2)] * bool(weights)
    states = graph.states[s.target]
    settling = [
        *(
            [f"{s.target}={v}", *(f"{p:.4f}" for p in s.answers[at, k])]
            for k, v in enumerate(states)
        ),
        ["log-likelihood", *(f"{x:,.3f}" for x in s.log_likelihoods[at])],
    ]
    parts += [paragraph(f"3. {M_STEP}"), columns([question(s), *heads], settling)]
    ends = {"transformer": s.answers[-1], "plain EM": s.plain[-1], "gaps left out": s.counted}
    ends |= {} if s.truth is None else {"truth": s.truth}
    answer = [[v, *(f"{p[k]:.6f}" for p in ends.values())] for k, v in enumerate(states)]
    parts += [
        paragraph("4. The answer is what the target's head gives the query in the last loop."),
        columns([s.target, *ends], answer),
        paragraph(loops_verdict(s.comparison)),
    ]
    return "\n\n".join(parts)


def as_json(s: Settling) -> dict[str, Any]:
    graph, totals = s.comparison.model.graph, summary(s.comparison)

    def named(cells: Rows) -> dict[str, str]:
        known = zip(graph.names, cells, strict=True)
        return {name: graph.states[name][state] for name, state in known if state != MISSING}

    return {
        "target": s.target,
        "parents": graph.parents[s.target],
        "states": graph.states[s.target],
        "query": {"values": named(s.query)},
        "loops": s.loops,
        "listed": [
            {
                "row": row.place + 1,
                "values": named(row.cells),
                "completions": [
                    {"values": named(cells), "weights": weights.tolist()}
                    for cells, weights in zip(row.completions, row.weights.T, strict=True)
                ],
                "unlisted": row.n_unlisted,
            }
            for row in s.listed
        ],
        "log_likelihoods": s.log_likelihoods.tolist(),
        "answers": s.answers.tolist(),
        "transformer": s.answers[-1].tolist(),
        "mle": s.plain[-1].tolist(),
        "truth": None if s.truth is None else s.truth.tolist(),
        "tv_to_mle": float(abs(s.answers[-1] - s.plain[-1]).sum() / 2),
        **{key: totals[key] for key in ("rows", "steps", "converged", "bound", "within_bound")},
    }
