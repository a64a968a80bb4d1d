"""Text for a terminal: wrapped paragraphs, aligned columns, and a network's tables."""

import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from refbn.bayes.network import Network
from refbn.bayes.wording import conditional, parent_states
from refbn.markup import printable


def paragraph(text: str) -> str:
    return textwrap.fill(printable(text), 88, break_on_hyphens=False, break_long_words=False)


def columns(header: Sequence[str], rows: Iterable[Sequence[object]], left: int = 1) -> str:
    """A table whose first `left` columns are aligned left, and the others right."""
    lines = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(map(_width, column)) for column in zip(*lines, strict=True)]

    def pad(column: int, cell: str) -> str:
        spaces = " " * (widths[column] - _width(cell))
        return cell + spaces if column < left else spaces + cell

    return "\n".join(
        ("  " + "  ".join(map(pad, range(len(line)), line))).rstrip() for line in lines
    )


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(unicodedata.category(c) in ("Mn", "Me", "Cf") for c in text)


def describe_tables(network: Network, counts: Mapping[str, NDArray[Any]]) -> Iterator[str]:
    """Each row of each table, beside the number of observations behind it."""
    graph = network.graph
    for name, table in network.tables.items():
        parents, states = graph.parents[name], graph.states[name]
        matches = counts[name].sum(axis=-1).ravel()
        lines = [
            [*given, as_count(n), *(f"{p:.4f}" for p in row)]
            for given, n, row in zip(
                parent_states(graph, name), matches, table.reshape(-1, len(states)), strict=True
            )
        ]
        title = conditional(name, ", ".join(parents))
        yield f"{printable(title)}\n{columns([*parents, 'rows', *states], lines, len(parents))}\n\n"


def as_count(n: Any) -> str:
    """An expected count has a fraction."""
    return f"{n:,}" if isinstance(n, np.integer) else f"{n:,.1f}"
