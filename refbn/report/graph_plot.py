"""A picture of a discovered graph."""

import itertools

import numpy as np

from refbn.bayes.drawing import draw_graph
from refbn.discovery.network import Discovery
from refbn.formats.source import Path
from refbn.markup import printable, short_names
from refbn.report.discovery import WEAK
from refbn.report.plots import panels

PIXELS = 90  # of the layout, to an inch
LARGEST = 60.0  # inches
HALF_BOX = 11
BLUE, ORANGE, PALE = "#1d5fc4", "#b5500a", "#e3edfc"


def plot(path: Path, found: Discovery, title: str) -> None:
    graph, drawn = found.graph, draw_graph(found.graph.parents, found.graph.order, gap=60)
    edges = {(edge.parent, edge.child): edge for edge in found.edges}
    pairs = [(parent, name) for name in graph.names for parent in graph.parents[name]]
    wide, high = drawn["width"] / PIXELS, drawn["height"] / PIXELS
    scale = min(1.0, LARGEST / max(wide, high))
    with panels(path, 1, title, (max(7, scale * wide + 0.3), scale * high + 1.1)) as (axes,):
        from matplotlib import lines, patches
        from matplotlib.path import Path as Curve

        for pair, line in zip(pairs, drawn["edges"], strict=True):
            edge, points = edges[pair], line["points"][:1]
            for (x0, y0), (x1, y1) in itertools.pairwise(line["points"]):
                points += [((x0 + x1) / 2, y0), ((x0 + x1) / 2, y1), (x1, y1)]
            axes.add_patch(
                patches.FancyArrowPatch(
                    path=Curve(points, [Curve.MOVETO, *[Curve.CURVE4] * (len(points) - 1)]),
                    arrowstyle="-|>" if edge.is_fixed else "-",
                    mutation_scale=11 * scale,
                    color=BLUE if edge.is_fixed else ORANGE,
                    linewidth=scale * (0.7 + 0.6 * np.log10(1 + max(edge.strength, 0))),
                    linestyle="--" if edge.strength < WEAK else "-",
                )
            )
        for name, box in zip(short_names(graph.names), drawn["boxes"], strict=True):
            x, y, width = box["x"], box["y"], box["width"]
            axes.add_patch(
                patches.Rectangle((x, y - HALF_BOX), width, 2 * HALF_BOX, fc=PALE, ec="0.4")
            )
            text = printable(name)
            axes.text(x + width / 2, y, text, ha="center", va="center", fontsize=9 * scale)
        axes.set(xlim=(0, drawn["width"]), ylim=(drawn["height"], 0), aspect="equal")
        axes.set_axis_off()
        key = {
            "direction fixed": {"color": BLUE},
            "direction open": {"color": ORANGE},
            f"weak (strength below {WEAK:g})": {"color": "0.4", "ls": "--", "lw": 1},
            "thicker is stronger": {"color": "0.4", "lw": 2.5},
        }
        handles = [lines.Line2D([], [], label=label, **style) for label, style in key.items()]  # type: ignore[arg-type]
        axes.figure.legend(handles=handles, loc="outside lower center", ncols=len(key))
