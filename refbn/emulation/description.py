"""What a model says about its own steps, for reports and the page to show."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from refbn.emulation.transformer import Weights
from refbn.emulation.wiring import Layout


class Meaning(NamedTuple):
    """Of a named slice."""

    text: str
    per: Literal["value", "variable", "state", None] = None  # what it has one entry for


PROMPT_MEANINGS = {
    "values": Meaning("Each variable's state, one-hot.", "value"),
    "target": Meaning("Marks the variable to predict.", "variable"),
    "flag": Meaning("1 in the query."),
    "parents": Meaning("Marks the target's parents.", "variable"),
}


@dataclass(frozen=True)
class Description:
    origin: str  # where the weights came from
    scores: Callable[[str], str]  # for a target; it follows "the query scores every token"
    answer: str  # how the last stream becomes one
    axes: Mapping[str, Layout]  # of the "stream", the "units", the "key" and the "value"
    prompt: str = ""  # what is done to the rows first
    without_target: str = ""  # what happens to the score of a row that lacks the target
    no_match: str = ""  # what to expect when no row matches the query
    caveat: str = ""  # which holds for every answer
    meanings: Mapping[str, Meaning] = field(default_factory=dict)  # besides PROMPT_MEANINGS
    notes: Mapping[str, str] = field(default_factory=dict)  # on "all" matrices, or one: "2 query"
    sharpness: float | None = None  # None if the weights have no such setting


def describe_unnamed(weights: Weights) -> Description:
    """For weights whose slices have no names."""
    last = weights.blocks[-1]

    def heads(name: str, width: int) -> Layout:
        n = last.attention.n_heads
        return Layout(name, **{f"head {h + 1}": width // n for h in range(n)})

    return Description(
        origin="The model's weights were set by hand.",
        scores=lambda target: ".",
        answer="The answer is read from the query's stream.",
        caveat="Nothing is proven for these weights.",
        axes={
            "stream": Layout("stream", stream=weights.read_in.weight.shape[1]),
            "units": Layout("units", units=last.feed_forward.up.weight.shape[1]),
            "key": heads("key", last.attention.query.weight.shape[1]),
            "value": heads("value", last.attention.out.weight.shape[0]),
        },
    )
