"""The arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer

from refbn.emulation.construction import CONSTRUCTIONS

DEFAULT_CONSTRUCTION = "general"


def whole_number(text: str) -> int:
    try:
        number = float(text) if "e" in text.lower() else int(text)
        if number >= 0 and number == int(number):
            return int(number)
    except (ValueError, OverflowError):
        pass
    raise ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")


def add_network(
    parser: ArgumentParser, default: str | None = None, metavar: str = "NETWORK"
) -> None:
    about = "asia, sprinkler, burglary, chain, tree, general, complete, a model string such as "
    about += "'[A][B|A]', or a file" + (f" (default: {default})" if default else "")
    nargs = "?" if default else None
    parser.add_argument("network", metavar=metavar, nargs=nargs, default=default, help=about)


def add_prompt(parser: ArgumentParser, sample_flags: tuple[str, ...] = (), n: int = 1000) -> None:
    """--data or, if the command can sample its rows, a flag that says how many."""
    choice = parser.add_mutually_exclusive_group() if sample_flags else parser
    about = "observed rows: a delimited text file with a header, or - for standard input"
    choice.add_argument("--data", metavar="TABLE", required=not sample_flags, help=about)
    if sample_flags:
        about = f"sample this many rows from the network instead (default: {n})"
        choice.add_argument(
            *sample_flags, dest="context", metavar="ROWS", type=whole_number, help=about
        )
        parser.set_defaults(default_context=n)
    about = "keep the network's graph, but take the states from the table"
    parser.add_argument("--states-from-data", action="store_true", help=about)


def add_new_rows(parser: ArgumentParser) -> None:
    about = "how many rows to write"
    parser.add_argument(
        "-n", "--rows", metavar="ROWS", type=whole_number, required=True, help=about
    )
    add_output(parser, "write the rows here instead of standard output")


def add_output(parser: ArgumentParser, about: str) -> None:
    parser.add_argument("-o", "--output", metavar="FILE", help=about)


def add_prior(parser: _ActionsContainer) -> None:
    about = "a pseudo-count added to every cell (default: 0, the MLE)"
    parser.add_argument("--prior", metavar="A", type=float, default=0.0, help=about)


def add_model(parser: _ActionsContainer) -> None:
    about = "use a trained model: chain, tree, general or a checkpoint (default: the construction)"
    parser.add_argument("--model", metavar="MODEL", help=about)


def add_construction(parser: ArgumentParser) -> None:
    about = f"whose weights to use (default: {DEFAULT_CONSTRUCTION})"
    parser.add_argument(
        "--construction", choices=CONSTRUCTIONS, default=DEFAULT_CONSTRUCTION, help=about
    )


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=whole_number, default=0, help="random seed (default: 0)")


def add_plot(parser: ArgumentParser) -> None:
    about = "also save a picture, as .png, .svg or .pdf; needs Matplotlib"
    parser.add_argument("--plot", metavar="FILE", help=about)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
