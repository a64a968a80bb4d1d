"""The model that a command runs, and the rows of its prompt."""

from argparse import Namespace
from typing import Any

import numpy as np

from refbn.bayes.inference import impute
from refbn.bayes.wording import missing_cells
from refbn.cli.arguments import inputs, search
from refbn.cli.terminal import tell
from refbn.emulation.model import Model
from refbn.errors import InputError
from refbn.formats.examples import Examples
from refbn.learning.model import match_examples


def model_and_examples(
    arguments: Namespace, rng: np.random.Generator, **settings: Any
) -> tuple[Model, Examples]:
    """--model, or the construction with these settings.

    The graph is NETWORK's, or else the one that --model was trained for, or else one found in
    --data.
    """
    trained = inputs.trained_model(arguments)
    like = None if trained is None else trained.trained_graph
    if arguments.network is None and like is None:
        examples = _discovered(arguments, rng)
    else:
        search.require_unused(arguments)
        examples = inputs.load_examples(arguments, rng, like)
    if trained is None:
        return inputs.construction(arguments, examples.graph, **settings), examples
    return match_examples(trained, examples)


def _discovered(arguments: Namespace, rng: np.random.Generator) -> Examples:
    """Unless --missing says what the transformer is to do with gaps, EM's tables fill them in."""
    if arguments.data is None:
        raise InputError("give a NETWORK, or --data TABLE so that a graph can be found in it")
    for flag in ("latent", "hide", "states_from_data", "unknown"):
        if getattr(arguments, flag):
            raise InputError(f"--{flag.replace('_', '-')} needs a NETWORK")
    found, table = search.discover_briefly(arguments)
    if arguments.missing is not None:
        return Examples(found.graph, found.rows, table=table)
    if n_gaps := missing_cells(found.rows):
        tell(f"the prompt's gaps ({n_gaps:,}) were filled with draws from that network")
    return Examples(found.graph, impute(found.network, found.rows, rng, False), table=table)
