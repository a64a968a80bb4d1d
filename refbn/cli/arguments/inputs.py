"""From the shared arguments to a model, the rows of its prompt, and words for their origin."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from refbn.bayes.em import NAMED_STARTS, USES_EM, Schedule, gaps_are_states
from refbn.bayes.graph import Graph
from refbn.bayes.network import Network
from refbn.bayes.rows import hide
from refbn.cli.arguments.options import DEFAULT_CONSTRUCTION, HIDDEN_FOR_EM
from refbn.cli.arguments.pairs import parse_bins, parse_latent, parse_renaming
from refbn.emulation.construction import CONSTRUCTIONS, Construction, construct
from refbn.emulation.proof import EPSILON
from refbn.errors import InputError, located
from refbn.formats.examples import Examples, read_examples, sample_examples
from refbn.formats.networks.files import resolve
from refbn.formats.source import label, short_label
from refbn.formats.tables.columns.wishes import Wishes
from refbn.formats.tables.options import ReadOptions
from refbn.learning.kinds import open_model
from refbn.learning.learned import Learned
from refbn.randomness import generator

CONSTRUCTION_FLAGS = {
    "construction": DEFAULT_CONSTRUCTION,
    "prior": 0,
    "epsilon": EPSILON,
    "max_parents": None,
    "ess": None,
}


def load_examples(
    arguments: Namespace, rng: np.random.Generator | None = None, like: Graph | None = None
) -> Examples:
    """The table of --data, or a sample. `like` is the graph of --model."""
    network, options = arguments.network, read_options(arguments)
    if arguments.data is not None:
        if getattr(arguments, "hide", None) is not None:
            raise InputError(
                "--hide is for sampled rows, not for --data; leave out one of the two flags"
            )
        found = read_examples(network, arguments.data, arguments.states_from_data, options, like)
        if found.table is not None and arguments.missing is None:
            with located(label(arguments.data)):
                found.table.notice_gaps()
        return found
    if arguments.states_from_data:
        raise InputError("--states-from-data needs --data")
    n = arguments.default_context if arguments.context is None else arguments.context
    examples = sample_examples(network, n, rng, options.encoding, like)
    share = HIDDEN_FOR_EM if arguments.hide is None and wants_em(arguments) else arguments.hide
    return replace(examples, rows=hide(examples.rows, share, generator(rng))) if share else examples


def load_tables(arguments: Namespace) -> Network:
    found = resolve(arguments.network, arguments.encoding)
    if not isinstance(found, Network):
        raise InputError(
            f"{label(arguments.network)} is a graph without tables of probabilities; estimate "
            "them first, with `refbn fit GRAPH --data TABLE -o network.json`"
        )
    return found


def read_options(arguments: Namespace) -> ReadOptions:
    """From those of the flags for a table that this command has."""
    flags = ("latent", "rename", "no_header", "bins", "unknown", "ignore", "keep")
    given: dict[str, Any] = {flag: getattr(arguments, flag, None) for flag in flags}
    as_states = gaps_are_states(getattr(arguments, "missing", None))
    used = [flag for flag in flags if given[flag]] + ["missing state"] * as_states
    if arguments.data is None and used:
        raise InputError(f"--{used[0].replace('_', '-')} needs --data")
    return ReadOptions(
        arguments.encoding,
        parse_renaming(arguments.rename),
        parse_latent(given["latent"] or []),
        not arguments.no_header,
        wishes=Wishes(given["ignore"], given["keep"], *parse_bins(given["bins"] or [])),
        gaps_are_states=as_states,
        unknown=given["unknown"] or "refuse",
    )


def wants_em(arguments: Namespace) -> bool:
    """A rule for missing cells that has a construction of its name says the same as that does."""
    kind = getattr(arguments, "construction", DEFAULT_CONSTRUCTION)
    by_kind = USES_EM.get(kind, False)
    if arguments.missing is None or gaps_are_states(arguments.missing):
        return by_kind
    if (by_rule := USES_EM[arguments.missing]) != by_kind and kind != DEFAULT_CONSTRUCTION:
        raise InputError(f"--missing {arguments.missing} does not go with --construction {kind}")
    if by_rule and getattr(arguments, "model", None) is not None:
        raise InputError(
            "--missing em chooses which weights to run, and so does --model; leave out one of "
            "the two flags"
        )
    return by_rule


def em_settings(arguments: Namespace) -> dict[str, Any]:
    start = arguments.start
    if start not in (None, *NAMED_STARTS):
        start = load_tables(Namespace(network=start, encoding=arguments.encoding))
    settings = {"steps": arguments.steps, "start": start, "tolerance": arguments.tolerance}
    schedule = Schedule(**settings)  # which refuses a bad one before any table is read
    if not wants_em(arguments):
        schedule.require_unused("give --missing em")
    return settings


def construction(arguments: Namespace, graph: Graph, **settings: Any) -> Construction:
    kind = getattr(arguments, "construction", DEFAULT_CONSTRUCTION)
    kind = arguments.missing if arguments.missing in CONSTRUCTIONS else kind
    if hasattr(arguments, "construction"):  # elsewhere these two are for the search
        settings |= {"max_parents": arguments.max_parents, "ess": arguments.ess}
    return construct(graph, kind=kind, prior=arguments.prior, **settings)


def trained_model(arguments: Namespace) -> Learned | None:
    if arguments.model is None:
        return None
    model = open_model(arguments.model)
    will_search = arguments.network is None and model.trained_graph is None
    for flag, default in CONSTRUCTION_FLAGS.items():
        is_for_search = will_search and flag in ("max_parents", "ess")
        if getattr(arguments, flag, default) != default and not is_for_search:
            raise InputError(
                f"--{flag.replace('_', '-')} is a setting of a construction, and does not go "
                "with --model, whose weights are already trained"
            )
    return model


def origin(arguments: Namespace) -> str:
    if arguments.data is not None:
        return f"from {short_label(arguments.data)}"
    if arguments.network is None:
        return f"sampled from the graph of {short_label(arguments.model)}"
    return f"sampled from {short_label(arguments.network)}"
