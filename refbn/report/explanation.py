"""The report of `refbn explain`, for a terminal and as JSON."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from refbn.bayes.rows import MISSING, Rows
from refbn.bayes.wording import describe_rows
from refbn.emulation.explanation import Explanation, influences, kept_cells, stream_slice
from refbn.nn.layer import Array
from refbn.report import wording
from refbn.report.text import columns, paragraph

SHOWN_LETTERS = 64  # across, for the variables of a row; the family is shown whatever it takes
BAR = 24


def describe(e: Explanation, rows: Rows, origin: str, sharpness: float | None = None) -> str:
    """`origin` says where the rows came from, such as "sampled from asia"."""
    given = [f"{name} = {_cell(e, e.cells[-1], name)}" for name in e.graph.parents[e.target]]
    question = f"P({e.target} | {', '.join(given)})" if given else f"P({e.target})"
    opening = f"{question}, from {describe_rows(rows)} {origin}. {e.description.origin}"
    if sharpness is not None and e.description.sharpness is None:
        opening += f" Here its last scores are multiplied by {sharpness:g}."
    parts = [paragraph(opening), _prompt(e), _erased(e, rows), _attention(e), _answer(e)]
    return "\n\n".join(parts)


def shown_variables(e: Explanation) -> list[str]:
    """The target's family, and as many of its neighbours in graph.order as there is room for."""
    graph, order = e.graph, e.model.graph.order
    shown, room = {e.target, *graph.parents[e.target]}, SHOWN_LETTERS
    nearest = [*reversed(e.model.graph.earlier(e.target)), *order[order.index(e.target) :]]
    for name in sorted(nearest, key=lambda name: name not in shown):
        room -= 2 + max(map(len, (name, *graph.states[name])))
        shown |= {name} if room >= 0 else set()
    return [name for name in order if name in shown]


def as_json(e: Explanation, rows: Rows) -> dict[str, Any]:
    kept = kept_cells(e)

    def named(cells: Rows) -> dict[str, str]:
        known = zip(e.graph.names, cells, strict=True)
        return {name: e.graph.states[name][state] for name, state in known if state != MISSING}

    def token(i: int) -> dict[str, Any]:
        return {
            "values": named(e.cells[i]),
            "after_block_1": None if kept is None else named(kept[i]),
            "scores": e.scores[i].tolist(),
            "weights": e.weights[i].tolist(),
        }

    groups = zip(("matching", "other"), e.unlisted, e.unlisted_weights.tolist(), strict=True)
    return {
        "target": e.target,
        "parents": e.graph.parents[e.target],
        "states": e.graph.states[e.target],
        "rows": len(rows),
        "query": token(-1),
        "listed": [
            {
                "row": int(place) + 1,
                "matches": bool(e.matching[i]),
                "filled": list(itertools.compress(e.graph.names, e.filled[i])),
                **token(i),
            }
            for i, place in enumerate(e.listed)
        ],
        "unlisted": {name: {"rows": n, "weights": weights} for name, n, weights in groups},
        "influences": {
            name: {"attention": attention, "answer": answer}
            for name, (attention, answer) in influences(e, rows).items()
        },
        "transformer": e.answer.tolist(),
        "counts": e.counts.tolist(),
        "mle": e.counted.tolist(),
        "truth": None if e.truth is None else e.truth.tolist(),
        "tv_to_mle": e.distance,
        "bound": e.bound if math.isfinite(e.bound) else None,
    }


def _prompt(e: Explanation) -> str:
    parents = ", marks on its parents" if e.model.weights.reads_parents else ""
    text = (
        f"1. The prompt. Each row is one token of {e.prompt.shape[1]:,} numbers: its values, "
        f"one-hot; a mark on the target, {e.target}{parents}; and a flag that is 1 in the query."
    )
    text = f"{text} {e.description.prompt}".rstrip()
    text = f"{text} {wording.left_out(e)}".rstrip()
    if e.filled.any():
        text += f" {wording.FILLED}"
    names = shown_variables(e)
    parts = {"rows": (len(e.listed), e.n_rows), "variables": (len(names), len(e.graph.names))}
    if cut := [f"{n:,} of the {of:,} {what}" for what, (n, of) in parts.items() if n < of]:
        text += f" The model reads it all; here are {' and '.join(cut)}."
    lines = [[_cell(e, cells, name) for name in names] for cells in e.cells]
    for line, filled in zip(lines, e.filled, strict=False):
        line[:] = [
            c + "*" * int(filled[e.graph.column(n)]) for c, n in zip(line, names, strict=True)
        ]
    lines[-1][names.index(e.target)] = "?"
    return _section(text, e, names, lines, left=len(names))


def _erased(e: Explanation, rows: Rows) -> str:
    if (kept := kept_cells(e)) is None:
        return _influences(e, rows)
    names, by_column = shown_variables(e), list(zip(e.graph.names, e.cells.T, kept.T, strict=True))
    gone = [name for name, before, after in by_column if (before != after).any()]
    left = [name for name, _, after in by_column if (after != MISSING).any()]
    text = f"2. Block 1 erased {_some(gone)}, and kept {_some(left)}."
    lines = [[_cell(e, cells, name) for name in names] for cells in kept]
    if (labels := stream_slice(e, "label")) is not None:
        text += f" It gave each token a label to vote for: its own {e.target} or, if it has none, "
        text += "all states equally."
        states = e.graph.states[e.target]
        for line, label in zip(lines, labels, strict=True):
            line.append(states[label.argmax()] if label.max() == 1 else "(all)")
        names = [*names, "label"]
    return _section(text, e, names, lines, left=len(names))


def _influences(e: Explanation, rows: Rows) -> str:
    text = f"2. What was erased? {wording.INFLUENCES}"
    lines = [
        [name, "yes" if name in e.graph.parents[e.target] else "no", *(f"{x:.4f}" for x in moves)]
        for name, moves in influences(e, rows).items()
    ]
    if not lines:
        return paragraph(f"2. No variable comes before {e.target}, so there is nothing to erase.")
    return f"{paragraph(text)}\n\n{columns(['changed', 'parent', 'attention', 'answer'], lines, 2)}"


def _attention(e: Explanation) -> str:
    text = f"3. {wording.scores(e)} {wording.outcome(e)}"
    heads = [""] if e.scores.shape[1] == 1 else [f" {h + 1}" for h in range(e.scores.shape[1])]
    longest = max(each.mean(axis=1).max() for each in (e.weights, e.unlisted_weights)) or 1

    def bar(weights: Array) -> str:
        return ("#" * round(float(BAR * weights.mean() / longest))).ljust(BAR)

    def numbers(scores: Sequence[str], weights: Array) -> list[str]:
        return [cell for pair in zip(scores, map(_weight, weights), strict=True) for cell in pair]

    def line(i: int, mark: str) -> list[str]:
        scores = [f"{score + 0:.4g}" for score in e.scores[i]]  # adding 0 turns -0.0 into 0.0
        return [
            _cell(e, e.cells[i], e.target),
            mark,
            *numbers(scores, e.weights[i]),
            bar(e.weights[i]),
        ]

    lines = [
        *(line(i, "yes" if match else "no") for i, match in enumerate(e.matching)),
        line(-1, ""),
    ]
    rest = [
        [f"{n:,} more", "", mark, *numbers([""] * len(heads), weights), bar(weights)]
        for n, mark, weights in zip(e.unlisted, ("yes", "no"), e.unlisted_weights, strict=True)
        if n
    ]
    header = [e.target, "match", *(f"{what}{h}" for h in heads for what in ("score", "weight")), ""]
    return _section(text, e, header, lines, left=2, rest=rest)


def _answer(e: Explanation) -> str:
    matches, counting = int(e.counts.sum()), wording.counting(e)
    shown = {"transformer": e.answer, counting: e.counted, "truth": e.truth}
    known = {name: values for name, values in shown.items() if values is not None}
    lines = [
        [state, f"{e.counts[i]:,} of {matches:,}", *(f"{p[i]:.6f}" for p in known.values())]
        for i, state in enumerate(e.graph.states[e.target])
    ]
    closing = f"The transformer is {e.distance:.2g} from the {counting}, {wording.DISTANCE}."
    if math.isfinite(e.bound):
        verdict = "within" if e.distance <= e.bound else "NOT within"
        closing += f" That is {verdict} the proven bound of {e.bound:.2g}."
    parts = f"4. {e.description.answer}", f"{closing} {wording.caveats(e)}".strip()
    return f"\n\n{columns([e.target, 'rows', *known], lines)}\n\n".join(map(paragraph, parts))


def _section(
    text: str,
    e: Explanation,
    header: Sequence[str],
    lines: Sequence[Sequence[str]],
    left: int,
    rest: Sequence[Sequence[str]] = (),
) -> str:
    """A paragraph, and a table with a line for each listed row and then the query."""
    labels = [*(f"{place + 1:,}" for place in e.listed), "query"]
    *rows, query = ([label, *line] for label, line in zip(labels, lines, strict=True))
    return f"{paragraph(text)}\n\n{columns(['row', *header], [*rows, *rest, query], left + 1)}"


def _cell(e: Explanation, cells: Rows, name: str) -> str:
    state = cells[e.graph.column(name)]
    return "." if state == MISSING else e.graph.states[name][state]


def _weight(weight: float) -> str:
    return f"{weight:.4f}" if weight >= 9.5e-5 or weight == 0 else f"{weight:.0e}"


def _some(names: Sequence[str], most: int = 8) -> str:
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]])) or "nothing"
