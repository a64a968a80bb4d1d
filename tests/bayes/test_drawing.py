import itertools
import re
from xml.etree import ElementTree

from hypothesis import given

import refbn
from refbn.bayes.drawing import draw_graph
from tests.strategies import graphs


@given(graphs(max_variables=9))
def test_edges_run_from_parent_to_child_and_nothing_touches_another_variable(graph):
    picture = draw_graph(graph.parents, graph.order)
    boxes = dict(zip(graph.names, picture["boxes"], strict=True))

    def under(x, y):
        inside = {
            n: b["x"] <= x <= b["x"] + b["width"] and abs(y - b["y"]) <= 12
            for n, b in boxes.items()
        }
        return [name for name, yes in inside.items() if yes]

    for name, box in boxes.items():
        for x, y in itertools.product((0, box["width"]), (-12, 12)):
            assert under(x := box["x"] + x, y := box["y"] + y) == [name]
            assert (0 <= x <= picture["width"], 0 <= y <= picture["height"]) == (True, True)
    drawn = []
    for edge in picture["edges"]:
        touched = [name for point in edge["points"] for name in under(*point)]
        assert touched[1:] == [graph.names[edge["child"]]]
        assert edge["points"] == sorted(edge["points"])
        drawn.append(tuple(touched))
    assert sorted(drawn) == sorted((p, name) for name in graph.names for p in graph.parents[name])


def test_a_picture_is_untangled_and_its_names_fit():
    graph = refbn.load_graph("[a][b][y|b][x|a][late][a_longer_name|x:late]")
    boxes = dict(zip(graph.names, draw_graph(graph.parents, graph.order)["boxes"], strict=True))
    assert (boxes["a"]["y"] < boxes["b"]["y"]) == (boxes["x"]["y"] < boxes["y"]["y"])
    assert boxes["late"]["x"] == boxes["x"]["x"]  # just before its child
    assert all(7 * len(name) < box["width"] < 200 for name, box in boxes.items())


@given(graphs(max_variables=6))
def test_the_svg_draws_the_layout(graph):
    def numbers(text):
        return [float(each) for each in re.findall(r"-?[\d.]+", text)]

    picture, root = (
        draw_graph(graph.parents, graph.order),
        ElementTree.fromstring(graph._repr_svg_()),
    )
    paths = [numbers(path.get("d")) for path in root.iterfind("{*}path")]
    for edge, line, tip in zip(picture["edges"], paths[::2], paths[1::2], strict=True):
        assert (tuple(line[:2]), tuple(tip[:2])) == (edge["points"][0], edge["points"][-1])
        assert (0 < tip[0] - line[-2] < 7, line[-1]) == (True, tip[1])
        assert line[::2] == sorted(line[::2])
    for box, (_, rect, text) in zip(picture["boxes"], root.iterfind("{*}g"), strict=True):
        middle = float(rect.get("y")) + float(rect.get("height")) / 2
        assert (float(text.get("x")), middle) == (box["x"] + box["width"] / 2, box["y"])
        assert 0 < float(text.get("y")) - middle < 5
