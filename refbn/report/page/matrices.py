"""A model's matrices, and names for their rows and columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from refbn import nn
from refbn.emulation.construction import Construction
from refbn.emulation.general import general_units
from refbn.emulation.model import Model
from refbn.emulation.prompt import lay_out, prompt_widths

Axis: TypeAlias = list[tuple[str, list[str]]]  # each slice's name, and those of its entries
NOTES = {
    "general": {
        "read-in": "It copies the prompt into the stream.",
        "1 up": "Each unit is a logic gate. The -1s from target to erase are the graph's edges.",
        "1 down": "The erase units subtract their values. The others write the label and the sink.",
        "2 query": "The slider sets the diagonal: what one agreeing parent adds to a score.",
        "2 key": "A token offers the values that are left, and its sink.",
        "2 value": "What attention averages is the label.",
        "2 out": "The average goes into the answer slice.",
        "read-out": "It reads the query's answer slice.",
    },
    "paper": {
        "read-in": "It copies the values, and widens the target and the flag.",
        "1 up": "The -2s spare the target and its parents: they are the graph's edges.",
        "1 down": "Each unit that fired subtracts its value.",
        "2 query": "The slider sets the diagonal. The flag turns the query away from itself.",
        "2 value": "Attention subtracts the weighted mean of the tokens.",
        "read-out": "Minus the sum of the value blocks, in which the parents cancel.",
    },
}
NOTES["any-graph"] = NOTES["general"] | {"1 up": "No edge is here: the prompt has them."}

SLICES = {
    "values": "Each variable's state, one-hot.",
    "target": "Marks the variable to predict.",
    "flag": "1 in the query.",
    "parents": "Marks the target's parents.",
    "sink": "Added to a token's score when the query looks at it.",
    "label": "What the token votes for.",
    "answer": "The weighted mean of the votes.",
    "erase": "A gate: this value is on, and is not one to keep.",
    "own": "A gate: this value is on, and is the target's.",
    "asking": "A gate: this is the query, and this variable is the target.",
    "lacking": "A gate: this variable is the target, and the row has no value for it.",
}


@dataclass(frozen=True, eq=False)
class Matrix:
    title: str
    note: str
    layer: nn.Linear
    reads: str  # a key of axes(model)
    writes: str


def matrices(model: Model) -> Iterator[Matrix]:
    """In the order of the forward pass, but for the sublayers whose weights are all zero."""
    notes = NOTES[model.kind] if isinstance(model, Construction) else {}
    yield Matrix("Read-in", notes.get("read-in", ""), model.weights.read_in, "prompt", "stream")
    for number, block in enumerate(model.weights.blocks, start=1):
        heads, feed = block.attention, block.feed_forward
        for name, symbol, layer, reads, writes in (
            ("query", "Wq", heads.query, "stream", "key"),
            ("key", "Wk", heads.key, "stream", "key"),
            ("value", "Wv", heads.value, "stream", "value"),
            ("out", "Wo", heads.out, "value", "stream"),
            ("up", "W1", feed.up, "stream", "units"),
            ("down", "W2", feed.down, "units", "stream"),
        ):
            output = feed.down if name in ("up", "down") else heads.out
            if abs(output.weight).sum() or output.bias is not None:
                note = notes.get(f"{number} {name}", "")
                yield Matrix(f"Block {number}: {name}, {symbol}", note, layer, reads, writes)
    yield Matrix("Read-out", notes.get("read-out", ""), model.weights.read_out, "stream", "states")


def glossary(model: Model) -> list[tuple[str, str]]:
    used = {name for axis in axes(model).values() for name, _ in axis}
    return [(name, meaning) for name, meaning in SLICES.items() if name in used]


def axes(model: Model) -> dict[str, Axis]:
    graph, last = model.graph, model.weights.blocks[-1]
    s, k, width = sum(graph.sizes), max(graph.sizes), model.weights.read_in.weight.shape[1]
    slices: dict[str, Any] = {
        "prompt": lay_out(**prompt_widths(graph, model.weights.reads_parents)),
        "states": lay_out(states=k),
    }
    if not isinstance(model, Construction):
        each = width // last.attention.n_heads
        heads = lay_out(**{f"head {h + 1}": each for h in range(last.attention.n_heads)})
        units = lay_out(units=last.feed_forward.up.weight.shape[1])
        slices |= {"stream": lay_out(stream=width), "units": units, "key": heads, "value": heads}
    elif model.kind == "paper":
        slices |= dict.fromkeys(("stream", "key", "value"), model.slices)
        slices |= {"units": lay_out(erase=s)}
    else:
        slices |= {"stream": model.slices, "units": general_units(graph)}
        slices |= {"key": lay_out(values=s, sink=1), "value": lay_out(label=k)}
    values = [f"{name} = {state}" for name, states in graph.states.items() for state in states]

    def entries(name: str, size: int) -> list[str]:
        if name in ("values", "erase", "own") or (name == "target" and size == s):
            return values
        if name in ("target", "parents", "asking", "lacking"):
            return list(graph.names)
        word = "state " if name in ("label", "answer", "states") else ""
        return [f"{word}{i + 1}" for i in range(size)] if size > 1 else [""]

    return {
        axis: [(name, entries(name, part.stop - part.start)) for name, part in parts.items()]
        for axis, parts in slices.items()
    }
