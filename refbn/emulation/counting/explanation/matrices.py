"""A model's matrices, and names for their rows and columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeAlias

from refbn import nn
from refbn.emulation.counting.descriptions import PROMPT_MEANINGS, Meaning
from refbn.emulation.counting.tokens import RowTokens
from refbn.emulation.prompt import prompt_widths
from refbn.emulation.wiring import Layout, Slice

Entry: TypeAlias = tuple[int, int] | tuple[int] | str  # (variable, state), (variable,) or a label
Axis: TypeAlias = list[tuple[str, list[Entry]]]  # each slice's name, and its entries


@dataclass(frozen=True, eq=False)
class Matrix:
    title: str
    note: str
    layer: nn.Linear
    reads: str  # a key of axes(design)
    writes: str


def matrices(design: RowTokens) -> Iterator[Matrix]:
    """In the order of the forward pass, but for the sublayers whose weights are all zero."""
    notes = design.describe().notes
    yield Matrix("Read-in", notes.get("read-in", ""), design.weights.read_in, "prompt", "stream")
    for number, block in enumerate(design.weights.blocks, start=1):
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
    yield Matrix("Read-out", notes.get("read-out", ""), design.weights.read_out, "stream", "states")


def glossary(design: RowTokens) -> list[tuple[str, str]]:
    used = {name for axis in axes(design).values() for name, _ in axis}
    meanings = {**PROMPT_MEANINGS, **design.describe().meanings}
    return [(name, meaning.text) for name, meaning in meanings.items() if name in used]


def axes(design: RowTokens) -> dict[str, Axis]:
    graph, description = design.graph, design.describe()
    layouts = {
        "prompt": Layout("prompt", **prompt_widths(graph, design.weights.reads_parents)),
        "states": Layout("read-out", states=max(graph.sizes)),
        **description.axes,
    }
    meanings = {**PROMPT_MEANINGS, "states": Meaning("", "state"), **description.meanings}
    values: list[Entry] = [(m, k) for m, size in enumerate(graph.sizes) for k in range(size)]
    variables: list[Entry] = [(m,) for m in range(len(graph.names))]

    def entries(part: Slice) -> list[Entry]:
        per = meanings[part.name].per if part.name in meanings else None
        if per in ("value", "variable"):  # a construction may widen a variable's mark to its values
            return values if per == "value" or len(part) != len(graph.names) else variables
        word = "state " if per == "state" else ""
        return [f"{word}{i + 1}" for i in range(len(part))] if len(part) > 1 else [""]

    return {axis: [(part.name, entries(part)) for part in each] for axis, each in layouts.items()}
