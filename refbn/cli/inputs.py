"""From the shared arguments to the rows of a prompt, and to words for where those came from."""

from argparse import Namespace

import numpy as np

from refbn.api.examples import Examples, read_examples, sample_examples
from refbn.bayes.graph import Graph
from refbn.errors import InputError
from refbn.formats.source import short_label


def load_examples(
    arguments: Namespace, rng: np.random.Generator | None = None, like: Graph | None = None
) -> Examples:
    """The table of --data, or a sample. `like` is the graph of --model."""
    if arguments.data is not None:
        return read_examples(arguments.network, arguments.data, arguments.states_from_data, like)
    if arguments.states_from_data:
        raise InputError("--states-from-data needs --data")
    n = arguments.default_context if arguments.context is None else arguments.context
    return sample_examples(arguments.network, n, rng, like)


def origin(arguments: Namespace) -> str:
    if arguments.data is not None:
        return f"from {short_label(arguments.data)}"
    if arguments.network is None:
        return f"sampled from the graph of {short_label(arguments.model)}"
    return f"sampled from {short_label(arguments.network)}"
