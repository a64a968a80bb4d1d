"""The arguments for a table that comes with no network, and the search that they ask for."""

from argparse import ArgumentParser, Namespace
from typing import Any

from refbn.api.bare_tables import discover_with
from refbn.bayes.bdeu import ESS, MAX_PARENTS
from refbn.cli.arguments import inputs, options
from refbn.cli.terminal import progress_line, tell
from refbn.discovery.network import Discovery
from refbn.discovery.search import SCORERS, Scoring
from refbn.errors import InputError
from refbn.formats.tables.dataset import Dataset
from refbn.markup import plural
from refbn.report.discovery import about_scores

FLAGS = ("ignore", "keep", "order", "required", "forbidden", "scores", "max_parents", "ess")
_COLUMNS: dict[str, Any] = {"metavar": "COLUMN", "nargs": "+", "action": "extend"}


def add_columns(parser: ArgumentParser) -> None:
    about = "leave these columns of the table out"
    parser.add_argument("--ignore", **_COLUMNS, help=about)
    about = "use these columns as they stand, with each value as a state, even if they would be "
    about += "cut into bins or left out as identifiers"
    parser.add_argument("--keep", **_COLUMNS, help=about)


def add_search(parser: ArgumentParser) -> None:
    add_columns(parser)
    options.add_scoring(parser)
    about = "list all the variables in an order; an edge may then go only from an earlier one to "
    about += "a later one"
    parser.add_argument("--order", **_COLUMNS, help=about)
    for flag, about in {"--required": "must", "--forbidden": "must not"}.items():
        about = f"the graph {about} have an edge from PARENT to CHILD; repeat the flag for more"
        parser.add_argument(flag, metavar=("PARENT", "CHILD"), nargs=2, action="append", help=about)
    about = "how the search scores a variable's possible parents: counting (the default) counts "
    about += "the rows; transformer uses a formula for what the structure construction computes, "
    about += "and checks the formula against that transformer's weights"
    parser.add_argument("--scores", choices=SCORERS, help=about)


def discover(arguments: Namespace, prior: float | None = None) -> tuple[Discovery, Dataset]:
    """A command that lacks some of the flags of the search gets their defaults."""
    arguments = Namespace(**{**dict.fromkeys((*FLAGS, "missing")), **vars(arguments)})
    scoring = Scoring(
        MAX_PARENTS if arguments.max_parents is None else arguments.max_parents,
        ESS if arguments.ess is None else arguments.ess,
        arguments.scores or "counting",
    )
    known = {name: getattr(arguments, name) for name in ("order", "required", "forbidden")}
    table = arguments.data, inputs.read_options(arguments)
    with progress_line("part") as progress:
        rule = arguments.missing or "em"
        return discover_with(*table, scoring, known, rule, prior, arguments.seed, progress)


def discover_briefly(arguments: Namespace) -> tuple[Discovery, Dataset]:
    found, table = discover(arguments)
    edges, variables = plural(len(found.edges), "edge"), plural(len(found.graph.names), "variable")
    tell(f"found a graph of {edges} among {variables}; `refbn discover` reports on it")
    if about := about_scores(found):
        tell(about)
    return found, table


def require_unused(arguments: Namespace) -> None:
    for name in FLAGS if hasattr(arguments, "scores") else ():
        if getattr(arguments, name) is not None:
            raise InputError(
                f"--{name.replace('_', '-')} is for finding a graph, so it does not go with a "
                "NETWORK, or a --model that was trained for one"
            )
