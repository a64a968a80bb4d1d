"""refbn's own network file. docs/reference/formats.md describes it."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.errors import InputError
from refbn.formats.archives import load_document, require_version
from refbn.formats.networks.assembly import assemble

FORMAT = 1


def parse_json(text: str) -> Network:
    document = load_document(text)
    require_version(document.get("format", FORMAT), FORMAT)
    graph = graph_from_json(document)
    graph.require_tables_fit()
    tables = _section(document, "tables")
    for name, values in tables.items():
        if not _only_numbers(values):
            raise InputError(f"the table of {name!r} is not a rectangular array of numbers")
    return assemble(graph, tables, dict.fromkeys(tables, '"tables"'))


def format_json(network: Network) -> Iterator[str]:
    """One line for each variable in each section, which is what a person would want to read."""
    tables = {name: table.tolist() for name, table in network.tables.items()}
    yield f'{{\n  "format": {FORMAT}'
    ranges = {"ranges": network.graph.ranges} if network.graph.ranges else {}
    for key, section in {**graph_to_json(network.graph), **ranges, "tables": tables}.items():
        lines = (f"    {json.dumps(name)}: {json.dumps(value)}" for name, value in section.items())
        yield f',\n  "{key}": {{\n' + ",\n".join(lines) + "\n  }"
    yield "\n}\n"


def graph_to_json(graph: Graph) -> dict[str, Any]:
    return {"variables": dict(graph.states), "parents": dict(graph.parents)}


def graph_from_json(document: dict[str, Any]) -> Graph:
    states, parents = (
        _section(document, "variables"),
        _section({"parents": {}, **document}, "parents"),
    )
    return Graph(states, parents, ranges=document.get("ranges"))


def _section(document: dict[str, Any], key: str) -> dict[str, Any]:
    section = document.get(key)
    if not isinstance(section, dict):
        raise InputError(f'a network file needs "{key}", an object keyed by variable name')
    return section


def _only_numbers(values: object) -> bool:
    try:
        return set(map(type, np.array(values, dtype=object).ravel())) <= {int, float}
    except ValueError:
        return False
