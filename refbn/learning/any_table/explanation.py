"""One prediction: the counts, the pseudo-counts, and the configurations that they came from."""

from typing import Any

import numpy as np

from refbn import nn
from refbn.bayes.tables import as_distribution
from refbn.bayes.wording import row_name
from refbn.emulation.design import Question
from refbn.emulation.explanation import Explanation, Listing, Part, require_finite
from refbn.emulation.transformer import Weights
from refbn.learning.any_table.network import AXES, posterior_mean, pseudo_counts
from refbn.learning.any_table.tokens import Family, encode, with_keys
from refbn.markup import plural
from refbn.nn.layer import Array

LISTED = 8  # configurations
METHOD = (
    "Ordinary code counted the rows. The transformer, which was trained on synthetic tables alone, "
    "read those counts and wrote pseudo-counts to add to them. It aims at the truth, so where rows "
    "are few it should differ from counting."
)


def explain(weights: Weights, family: Family, question: Question) -> Explanation:
    graph, target = question.graph, question.target
    parents, states = graph.parents[target], graph.states[target]
    asked = question.query[[graph.column(name) for name in parents]]
    configurations, is_key = with_keys(family, asked[None])
    prompt = encode(family, configurations, is_key)
    a, _ = pseudo_counts(weights, prompt, gradients=False, recorder=(recorder := nn.Recorder()))
    n, a, attention = prompt.counts[-1], a[-1], _attention(recorder, len(configurations))
    require_finite(a, attention)
    answers = {"transformer": posterior_mean(n, a), "counting": as_distribution(n)}
    if question.truth is not None:
        answers["truth"] = question.truth.tables[target][tuple(asked)]
    heaviest = np.argsort(-attention, kind="stable")[:LISTED]

    def named(j: int) -> dict[str, str]:
        return {p: graph.states[p][at] for p, at in zip(parents, configurations[j], strict=True)}

    def parts() -> list[Part]:
        by_state = [
            [state, f"{n[k]:,.0f}", f"{a[k]:.4f}", *(f"{p[k]:.6f}" for p in answers.values())]
            for k, state in enumerate(states)
        ]
        drawn_on = [
            [
                *named(j).values(),
                " ".join(f"{c:.0f}" for c in prompt.counts[j]),
                f"{attention[j]:.3f}",
            ]
            for j in heaviest
        ]
        found: list[Part] = [
            f"The question is {row_name(graph, target, tuple(asked))}, from "
            f"{plural(len(question.rows), 'row')} {question.origin}. {METHOD}",
            f"It wrote pseudo-counts that sum to {a.sum():.3g}, "
            f"beside {plural(int(n.sum()), 'row')} with these parents. The answer is "
            " each state's share of the two together.",
            Listing([target, "count", "pseudo-count", *answers], by_state),
        ]
        if parents:
            found += [
                f"These are the {len(heaviest)} of the {len(configurations)} parent configurations "
                "in its prompt that the query attended to most, as a mean over heads, columns, "
                "states and blocks. Each token also holds counts that are summed over all the "
                "configurations, so attention is not the only way in which the others matter.",
                Listing([*parents, f"counts of {target}", "attention"], drawn_on, len(parents) + 1),
            ]
        return found

    def document() -> dict[str, Any]:
        return {
            "target": target,
            "given": named(-1),
            "states": list(states),
            "counts": n.tolist(),
            "pseudo_counts": a.tolist(),
            "answer": answers["transformer"].tolist(),
            "drew_on": [
                {
                    "given": named(j),
                    "counts": prompt.counts[j].tolist(),
                    "attention": float(attention[j]),
                }
                for j in heaviest
            ],
        }

    return Explanation(parts, document, within_bound=True)


def _attention(recorder: nn.Recorder, n_configurations: int) -> Array:
    """From the last configuration to each.  -> (J,)

    Attention returns weights @ v, so values that mark each token's configuration give the weights.
    """
    calls = recorder.calls[:: len(AXES)]
    each = calls[0].k.shape[-2] // n_configurations
    marks = np.eye(n_configurations).repeat(each, axis=0)
    found = [c.attend(c.q, c.k, np.broadcast_to(marks, (len(c.k), *marks.shape)))[0] for c in calls]
    return np.asarray(np.mean([heads[:, -each:] for heads in found], axis=(0, 1, 2)))
