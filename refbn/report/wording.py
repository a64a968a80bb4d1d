"""The sentences that the terminal and the page of `refbn explain` both say."""

import math

from refbn.bayes.rows import MISSING
from refbn.emulation.explanation import Explanation

DISTANCE = "in total variation: half the sum of the differences"
FILLED = "A starred cell was missing, and got its column's commonest state."


def counting(e: Explanation) -> str:
    return "posterior mean" if e.prior else "MLE"


def scores(e: Explanation) -> str:
    text = f"In block {len(e.model.weights.blocks)} the query scores every token"
    text += e.description.scores(e.target)
    if e.description.without_target and (e.cells[:-1, e.graph.column(e.target)] == MISSING).any():
        text += f" A row without {e.target} {e.description.without_target}."
    return f"{text} Softmax turns the scores into weights that sum to 1."


def caveats(e: Explanation) -> str:
    sentences = []
    if not e.counts.any():
        sentences += ["No row matches, so counting gives the uniform distribution."]
        sentences += [e.description.no_match]
    elif 1 <= e.bound < math.inf:
        sentences += ["A bound of 1 or more says little."]
    return " ".join(filter(None, [*sentences, e.description.caveat]))
