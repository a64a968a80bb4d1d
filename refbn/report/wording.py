"""The sentences that the terminal and the page of `refbn explain` both say."""

from refbn.emulation.construction import Construction
from refbn.emulation.explanation import Explanation
from refbn.emulation.model import Model

DISTANCE = "in total variation: half the sum of the differences"
FILLED = "A starred cell was missing, and got its column's commonest state."


def weights(model: Model) -> str:
    if isinstance(model, Construction):
        return f"The model was written from the graph alone ({model.kind} construction)."
    return "The model was trained on other, random networks, and never saw these rows."


def counting(model: Model) -> str:
    return "posterior mean" if isinstance(model, Construction) and model.prior else "MLE"


def scores(e: Explanation) -> str:
    model, text = e.model, f"In block {len(e.model.weights.blocks)} the query scores every token"
    if not isinstance(model, Construction):
        text += ", as it has learned to. The weight that it gives itself can act as a prior."
    else:
        text += f": {model.sharpness:g}, the sharpness, for each parent that agrees. "
        if model.kind == "paper":
            text += "Its own score loses the sharpness once for each entry of the flag."
        else:
            sink = e.stream[-1, model.slices["sink"]].item()
            text += f"Its own score also gets its sink, {sink:.4g}, which "
            text += "makes it weigh as much as the prior." if model.prior else "turns it away."
            if (e.cells[:-1, e.graph.column(e.target)] < 0).any():
                text += f" A row without {e.target} loses the sharpness once."
    return f"{text} Softmax turns the scores into weights that sum to 1."


def answer(model: Model) -> str:
    if not isinstance(model, Construction):
        return "The answer is read from the query's stream, and normalised."
    if model.kind == "paper":
        return (
            "The answer is the weighted mean of the rows minus the query, added up over the "
            "variables. A parent that agrees cancels. One that does not spills into the answer, "
            "which then need not be a distribution."
        )
    return (
        "The answer is the weighted mean of the labels, which hold each row's state of the target."
    )


def caveats(e: Explanation) -> str:
    model, said = e.model, []
    if not e.counts.any():
        said.append("No row matches, so counting gives the uniform distribution.")
    if not isinstance(model, Construction):
        said.append("Nothing is proven for a trained model, which aims at the truth, not the MLE.")
    elif model.kind == "paper" and not e.counts.any():
        said.append("The paper's construction promises nothing here.")
    elif not e.counts.any() and e.n_rows:
        said.append("So does the query's own label, once the sharpness lets it outweigh the rows.")
    elif e.bound >= 1:
        said.append("A bound of 1 or more says little.")
    return " ".join(said)
