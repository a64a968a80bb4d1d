"""The reports of `refbn text`."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from refbn.formats.source import Path
from refbn.markup import plural, printable
from refbn.nn.layer import Array
from refbn.pretrained import Answer, AttentionMaps
from refbn.report.plots import panels
from refbn.report.text import columns

MOST_COMPARED, MOST_LABELLED = 10, 30


def safe(text: str) -> str:
    """Lines stay lines; no other control character reaches the terminal."""
    return "\n".join(map(printable, text.expandtabs().split("\n")))


def labels(probabilities: Mapping[str, float]) -> str:
    ranked = sorted(probabilities.items(), key=lambda pair: -pair[1])
    return columns(["label", "probability"], [(label, f"{p:.4f}") for label, p in ranked])


def answer(found: Answer) -> str:
    place = f"characters {found.start:,} to {found.end:,}; probability {found.probability:.3f}"
    return f"{safe(found.text)}\n({place})"


def vectors(texts: Sequence[str], found: Array) -> str:
    said = f"{plural(len(texts), 'vector')} of {found.shape[1]} numbers; -o or --json gives them."
    if not 1 < len(texts) <= MOST_COMPARED:
        return said
    unit = found / np.linalg.norm(found, axis=1, keepdims=True).clip(1e-12)
    numbers = [str(i + 1) for i in range(len(texts))]
    lines = [
        [f"{i} {text[:40]}", *(f"{cosine:.2f}" for cosine in row)]
        for i, text, row in zip(numbers, texts, unit @ unit.T, strict=True)
    ]
    return f"{said}\n\n{columns(['cosine', *numbers], lines)}"


def attention(maps: AttentionMaps, block: int, heads: Sequence[int]) -> str:
    """For one head, each query's strongest key; for several, its position."""
    weights = maps.weights[block, heads]
    queries = [f"{i} {piece!r}" for i, piece in enumerate(maps.queries)]
    if len(heads) == 1:
        lines = [
            [query, f"{row.argmax()} {maps.keys[row.argmax()]!r}", f"{row.max():.3f}"]
            for query, row in zip(queries, weights[0], strict=True)
        ]
        table = columns(["query", "its strongest key", "weight"], lines, left=2)
        return f"Block {block}, head {heads[0]}:\n{table}"
    lines = [[q, *row] for q, row in zip(queries, weights.argmax(axis=-1).T.tolist(), strict=True)]
    table = columns(["query \\ head", *map(str, heads)], lines)
    return f"In block {block}, the position that each head attends to most:\n{table}"


def plot_attention(
    path: Path, maps: AttentionMaps, block: int, heads: Sequence[int], name: str
) -> None:
    side = 6.5 if len(heads) == 1 else 4.2
    size = side * min(len(heads), 3) + 1, side * math.ceil(len(heads) / 3)
    with panels(path, len(heads), f"{name}, block {block}", size) as all_axes:
        for axes, head in zip(all_axes, heads, strict=True):
            image = axes.imshow(maps.weights[block, head], cmap="Blues", vmin=0, vmax=1)
            axes.set(title=f"head {head}", xlabel="key", ylabel="query")
            for axis, pieces, turn in (axes.xaxis, maps.keys, 90), (axes.yaxis, maps.queries, 0):
                if len(pieces) <= MOST_LABELLED:
                    shown = list(map(printable, pieces))
                    axis.set_ticks(range(len(pieces)), shown, rotation=turn, fontsize=7)
        all_axes[0].figure.colorbar(
            image, ax=all_axes, label="weight", shrink=min(0.8, 4 / size[1])
        )
