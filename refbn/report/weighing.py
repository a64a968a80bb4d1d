"""The report of `refbn explain --construction structure`, for a terminal and as JSON."""

from typing import Any, NamedTuple

from refbn.bayes.bdeu import pseudo_count
from refbn.bayes.fast_bdeu import count_sets
from refbn.bayes.rows import MISSING
from refbn.bayes.wording import describe_rows, spelled
from refbn.emulation.choices import head_numbers
from refbn.emulation.weighing import Weighing
from refbn.markup import plural
from refbn.report.text import columns, paragraph

MOST_COLUMNS = 7
SCORING = (
    "Block 2. One head adds up the logarithms of block 1's counts over the rows, which gives the "
    "BDeu score of every set at once. A choice's score is its family's minus its parents': the "
    "logarithm of the probability of the target's column, and of this state after it."
)
AVERAGING = (
    "Block 3. The query attends to the choices by their scores. The weight on a parent set's "
    "choices is the belief in that set, and the mean of their states is the answer."
)


class Count(NamedTuple):
    """What a head of block 1 gives one choice."""

    head: int  # from 1
    matches: str
    pseudo_count: float
    counts: list[float]  # for each of the prompts


def question(w: Weighing) -> str:
    given = spelled(w.design.graph, w.query, 8)
    return f"P({w.target} | {given})" if given else f"P({w.target})"


def about_prompt(w: Weighing) -> str:
    n_choices = len(w.sets) * len(w.design.graph.states[w.target])
    return (
        f"Any {w.design.most_parents} or fewer of the variables before {w.target} may be its "
        f"parents, which makes {plural(len(w.sets), 'parent set')}. After the rows come "
        f"{plural(n_choices, 'token')} called choices: the query, with a parent set and a state."
    )


def about_heads(w: Weighing) -> str:
    largest = w.design.most_parents + 1
    return (
        f"Block 1. There are {count_sets(len(w.design.graph.names), largest):,} heads, one for "
        f"each set of at most {plural(largest, 'variable')}. Each counts the earlier rows that "
        "agree with a token on its set, and adds a pseudo-count. Concatenated, they give every "
        "token all those counts side by side. These are the heads for the two likeliest sets."
    )


def set_name(w: Weighing, place: int) -> str:
    return (", ".join(w.sets[place]) or "no parent") + " (true)" * (w.sets[place] == w.true_parents)


def counts(w: Weighing) -> list[Count]:
    graph, found = w.design.graph, []
    for place in w.listed[:2]:
        parents, family = w.sets[place], (*w.sets[place], w.target)
        heads = head_numbers(graph, [parents, family]) + 1
        a, a_family = (pseudo_count(graph, s, w.design.equivalent_rows) for s in (parents, family))
        values = [f"{name}={graph.states[name][w.query[graph.column(name)]]}" for name in parents]
        seen = w.choices.parent_counts[:, place, 0].tolist()
        found.append(Count(int(heads[0]), ", ".join(values) or "every row", a, seen))
        for k, state in enumerate(graph.states[w.target]):
            matches = ", ".join([*values, f"{w.target}={state}"])
            seen = w.choices.family_counts[:, place, k].tolist()
            found.append(Count(int(heads[1]), matches, a_family, seen))
    return found


def beliefs(w: Weighing) -> list[tuple[str, list[float]]]:
    """(a listed set, the belief in it for each prompt), and a line for all others."""
    own = w.beliefs[:, w.listed]
    lines = [(set_name(w, place), p) for place, p in zip(w.listed, own.T.tolist(), strict=True)]
    n_others, rest = len(w.sets) - len(w.listed), (1 - own.sum(axis=1)).clip(0).tolist()
    return lines + [(plural(n_others, "other set"), rest)] * (n_others > 0)


def verdict(w: Weighing) -> str:
    within = "within" if w.distance <= w.bound else "NOT within"
    return (
        f"The transformer is {w.distance:.1e} from the plain average over parent sets, in total "
        f"variation: {within} the proven bound of {w.bound:.1e}."
    )


def describe(w: Weighing, origin: str) -> str:
    states, last = w.design.graph.states[w.target], len(w.n_rows) - 1
    at = sorted({round(i * last / (MOST_COLUMNS - 1)) for i in range(MOST_COLUMNS)})
    opening = (
        f"{question(w)}, from {describe_rows(w.rows)} {origin}. The weights were written from the "
        "states and the order of the variables. They were told no edges."
    )
    heads = [
        [f"{c.head:,}", c.matches, f"{c.pseudo_count:.4g}", f"{c.counts[-1]:,.4f}"]
        for c in counts(w)
    ]
    scores = [[set_name(w, p), *(f"{s:,.3f}" for s in w.choices.scores[-1, p])] for p in w.listed]
    growth = [[name, *(f"{p[i]:.4f}" for i in at)] for name, p in beliefs(w)]
    ends = {"transformer": w.answers[-1], "plain average": w.plain[-1]}
    ends |= {} if w.truth is None else {"truth": w.truth}
    answer = [[state, *(f"{p[k]:.6f}" for p in ends.values())] for k, state in enumerate(states)]
    return "\n\n".join(
        [
            paragraph(opening),
            paragraph(f"1. The prompt. {about_prompt(w)}"),
            paragraph(f"2. {about_heads(w)}"),
            columns(["head", "counts the rows with", "pseudo-count", "count"], heads, left=2),
            paragraph(f"3. {SCORING}"),
            columns(["parents", *(f"{w.target}={state}" for state in states)], scores),
            paragraph(f"4. {AVERAGING} Here is the belief after the first so many rows."),
            columns(["parents", *(f"{w.n_rows[i]:,}" for i in at)], growth),
            columns([w.target, *ends], answer),
            paragraph(verdict(w)),
        ]
    )


def as_json(w: Weighing) -> dict[str, Any]:
    graph = w.design.graph
    known = zip(graph.names, w.query, strict=True)
    return {
        "target": w.target,
        "states": graph.states[w.target],
        "query": {"values": {v: graph.states[v][state] for v, state in known if state != MISSING}},
        "rows": len(w.rows),
        "prompt_sizes": w.n_rows,
        "heads": [count._asdict() for count in counts(w)],
        "parent_sets": [
            {"parents": parents, "beliefs": belief, "scores": scores}
            for parents, belief, scores in zip(
                w.sets, w.beliefs.T.tolist(), w.choices.scores[-1].tolist(), strict=True
            )
        ],
        "answers": w.answers.tolist(),
        "transformer": w.answers[-1].tolist(),
        "average": w.plain[-1].tolist(),
        "truth": None if w.truth is None else w.truth.tolist(),
        "tv_to_average": w.distance,
        "bound": w.bound,
        "within_bound": w.distance <= w.bound,
    }
