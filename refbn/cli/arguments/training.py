"""The flags that describe a training run, and its evaluation."""

from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from typing import Any

from refbn import api
from refbn.bayes.graph import Graph
from refbn.cli.arguments import inputs, options
from refbn.cli.arguments.options import whole_number
from refbn.formats.examples import read_examples
from refbn.learning.settings import CHOICES, NAMES, Settings

SETTINGS: dict[str, tuple[Callable[[str], Any], str]] = {
    "table_prior": (
        str,
        "the prior of the episodes (default: mixture, or paper for the paper's graphs)",
    ),
    "dirichlet": (float, "draw each row of each table from Dirichlet(X) instead"),
    "edge_probability": (float, "keep each edge with this chance, so that the graph is unknown"),
    "min_rows": (whole_number, "the shortest context to train on"),
    "max_rows": (whole_number, "the longest context to train on"),
    "width": (whole_number, "the width of the residual stream"),
    "hidden": (whole_number, "units in a feed-forward (default: the width)"),
    "blocks": (whole_number, "blocks in the model"),
    "heads": (whole_number, "heads in each block"),
    "loss": (str, "the loss against the true conditional"),
    "size_power": (float, "weigh a batch by (1 + its rows) to this power"),
    "optimiser": (str, "muon leaves all but the blocks' matrices to adam"),
    "weight_decay": (float, "as in AdamW"),
    "steps": (whole_number, "steps of the optimiser"),
    "batch": (whole_number, "episodes in a step"),
    "queries": (whole_number, "queries in an episode"),
    "rate": (float, "the peak learning rate"),
    "seed": (whole_number, "random seed"),
}


def add_graph(parser: ArgumentParser) -> None:
    options.add_network(parser, metavar="GRAPH")
    about = "take the graph's states from this table; its rows are not trained on"
    options.add_input(parser, "--data", metavar="TABLE", help=about)
    options.add_bins(parser)
    options.add_headings(parser)


def add_settings(parser: ArgumentParser) -> None:
    about = "The mixture, large graphs and unknown graphs have other defaults."
    group = parser.add_argument_group("settings", about)
    for name, (kind, about) in SETTINGS.items():
        about += (
            ""
            if name == "table_prior" or (own := getattr(Settings, name)) is None
            else f" (default: {own})"
        )
        shown = None if name in CHOICES else "X" if kind is float else "N"
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, metavar=shown, type=kind, choices=CHOICES.get(name), help=about)
    about = "a norm before each sublayer (default: on)"
    group.add_argument("--norm", action=BooleanOptionalAction, help=about)


def add_sizes(parser: ArgumentParser) -> None:
    parser.add_argument(
        "-n",
        "--rows",
        metavar="N",
        type=options.whole_numbers,
        nargs="+",
        help="context sizes to score at, such as 5,50 (default: from 1 to 500)",
    )


def graph(arguments: Namespace) -> Graph:
    how = inputs.read_options(arguments)
    if arguments.data is None:
        return api.load_graph(arguments.network, encoding=how.encoding)
    return read_examples(arguments.network, arguments.data, False, how).graph


def given(arguments: Namespace) -> dict[str, Any]:
    return {name: value for name in NAMES if (value := getattr(arguments, name)) is not None}


def sizes(arguments: Namespace) -> list[int] | None:
    return [n for listed in arguments.rows for n in listed] if arguments.rows else None
