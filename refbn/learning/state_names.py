"""A trained model under the state names of a table. Its prior treats all states alike."""

from collections.abc import Mapping
from typing import TypeVar, cast

from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import Rows
from refbn.emulation.model import Model
from refbn.errors import InputError, require_type
from refbn.formats.examples import Examples, read_examples
from refbn.formats.source import Path
from refbn.formats.tables.rows import Data, ReadOptions, read_rows
from refbn.learning.model import TrainedModel

AnyModel = TypeVar("AnyModel", bound=Model)


def match_table(
    model: AnyModel,
    data: Data,
    *,
    network: Path | None = None,
    states_from_data: bool = False,
    encoding: str | None = None,
    rename: Mapping[str, str] | None = None,
    header: bool = True,
) -> tuple[AnyModel, Rows]:
    """(the model under the table's state names, the table as rows of that model's graph)

    A model that was trained on a bare graph fits any two names in each column. Other names come
    from `network`, or from the table with `states_from_data`. A construction keeps its own.
    `encoding`, `rename` and `header` are as for load_rows.
    """
    options = ReadOptions(encoding, rename, header=header)
    if not isinstance(require_type(model, Model), TrainedModel):
        if network is not None or states_from_data:
            raise InputError("only a trained model takes other states; construct one for them")
        return model, read_rows(model.graph, data, options)
    examples = read_examples(network, data, states_from_data, options, model.graph)
    matched, examples = match_examples(cast(TrainedModel, model), examples)
    return cast(AnyModel, matched), examples.rows


def match_examples(model: TrainedModel, given: Examples) -> tuple[TrainedModel, Examples]:
    """A trained model under the examples' state names, and the examples in its column order."""
    model = model.with_graph(given.graph)
    graph = Graph(model.graph.states, given.graph.parents)
    rows = given.rows[:, [given.graph.column(name) for name in graph.names]]
    truth = None if given.truth is None else Network(graph, given.truth.tables)
    return model, Examples(graph, rows, truth, given.is_drawn)
