"""The sentences that the terminal and the page of `refbn explain` both say."""

import math

from refbn.bayes.rows import MISSING
from refbn.emulation.explanation import Explanation
from refbn.markup import plural

DISTANCE = "in total variation: half the sum of the differences"
FILLED = "A starred cell was missing, and got its column's commonest state."
DOTS = "A dot is a cell that is missing, or hidden from the model."
INFLUENCES = (
    "This stream has no named slices to read, so test it: change one variable of the query, and "
    "see how far the last attention and the answer move, from 0 to 1. The construction moves for "
    "a parent only."
)
MOST, NEARLY_ALL = 0.5, 0.99  # of the weight


def counting(e: Explanation) -> str:
    return "posterior mean" if e.prior else "MLE"


def scores(e: Explanation) -> str:
    text = f"In block {len(e.model.weights.blocks)} the query scores every token"
    text += e.description.scores(e.target)
    if e.description.without_target and (e.cells[:-1, e.graph.column(e.target)] == MISSING).any():
        text += f" A row without {e.target} {e.description.without_target}."
    return f"{text} Softmax turns the scores into weights that sum to 1."


def outcome(e: Explanation, head: int | None = None) -> str:
    """Where the weight went, in one head or on average."""
    heads = slice(None) if head is None else [head]
    weights, groups = e.weights[:, heads].mean(axis=1), e.unlisted_weights[:, heads].mean(axis=1)
    on_itself, on_others = weights[-1], weights[:-1][~e.matching].sum() + groups[1]
    if not e.n_rows:
        return "There is no row, so the query has only itself to attend to."
    if not e.counts.any():
        if on_itself > MOST:
            return "No row matches, and the query puts most of the weight on itself."
        return "No row matches, and most of the weight goes to rows that counting does not use."
    if on_itself > MOST:
        return "Some rows match, but the query puts most of the weight on itself."
    if not e.graph.parents[e.target]:
        return f"{e.target} has no parents, so every row that shows it matches."
    if on_others > 1 - NEARLY_ALL:
        share = "most" if on_others > MOST else "some"
        return f"Rows that do not match still get {share} of the weight, and count in the answer."
    return "The rows that do not match get under 1% of the weight."


def left_out(e: Explanation) -> str:
    if not e.n_incomplete:
        return ""
    who = "Counting and the model leave" if e.model.design.fills_gaps else "Counting leaves"
    return f"{who} out {plural(e.n_incomplete, 'row')} without the target or a parent."


def caveats(e: Explanation) -> str:
    sentences = []
    if not e.counts.any():
        sentences += ["No row matches, so counting gives the uniform distribution."]
        sentences += [e.description.no_match]
    elif 1 <= e.bound < math.inf:
        sentences += ["A bound of 1 or more says little."]
    return " ".join(filter(None, [*sentences, e.description.caveat]))
