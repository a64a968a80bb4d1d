"""The arguments that several commands share."""

from argparse import ArgumentParser, ArgumentTypeError, _ActionsContainer
from collections.abc import Callable
from typing import Any

from refbn.bayes.bdeu import ESS, MAX_PARENTS
from refbn.bayes.em import MOST_STEPS, TOLERANCE, USES_EM
from refbn.emulation.construction import CONSTRUCTIONS
from refbn.formats.tables.columns.wishes import BINS
from refbn.formats.tables.numbers import DECIMAL_MARKS
from refbn.formats.tables.options import UNKNOWN_RULES
from refbn.formats.tables.writer import delimiter_for
from refbn.report.plots import require_plottable

DEFAULT_CONSTRUCTION = "general"
HIDDEN_FOR_EM = 0.15  # of the cells of a sampled prompt, or EM would have nothing to do
ABOUT_DATA = "observed rows: a delimited text file with a header, or - for standard input"


def whole_number(text: str) -> int:
    try:
        number = float(text) if "e" in text.lower() else int(text)
        if number >= 0 and number == int(number):
            return int(number)
    except (ValueError, OverflowError):
        pass
    raise ArgumentTypeError(f"expected a whole number, 0 or more, not {text!r}")


def whole_numbers(text: str) -> list[int]:
    return list(map(whole_number, text.split(",")))


def path(text: str) -> str:
    if not text:
        raise ArgumentTypeError("the name is empty; is a shell variable unset?")
    return text


def encoding(text: str) -> str:
    try:
        "a".encode(text)
    except (LookupError, ValueError):
        raise ArgumentTypeError(f"unknown encoding {text!r}; try cp1251, gbk or such") from None
    return text


def add_input(parser: _ActionsContainer, *flags: str, **settings: Any) -> None:
    """An argument that may name a file to read, which no output may then replace."""
    parser.get_default("inputs").append(parser.add_argument(*flags, type=path, **settings).dest)


def add_output(
    parser: ArgumentParser, *flags: str, check_name: Callable[[str], object], **settings: Any
) -> None:
    """An argument that names a file to write; by default, -o."""
    action = parser.add_argument(
        *flags or ("-o", "--output"), metavar="FILE", type=path, **settings
    )
    parser.get_default("outputs")[action.dest] = check_name


def add_encoding(parser: ArgumentParser) -> None:
    about = "of the input files that are not Unicode, such as cp1251 or gbk (default: cp1252)"
    parser.add_argument("--encoding", metavar="NAME", type=encoding, help=about)


def add_headings(parser: ArgumentParser) -> None:
    about = "read these columns of the table as these variables"
    parser.add_argument(
        "--rename", metavar="COLUMN=VARIABLE", nargs="+", action="extend", default=[], help=about
    )
    about = "the table has no header; its columns are V1, V2 and so on"
    parser.add_argument("--no-header", action="store_true", help=about)


def add_decimal(parser: ArgumentParser) -> None:
    parser.add_argument("--decimal", choices=DECIMAL_MARKS, help="for numbers such as 1,234")


def add_network(
    parser: ArgumentParser, default: str | None = None, metavar: str = "NETWORK"
) -> None:
    about = "asia, sprinkler, burglary, chain, tree, general, complete, a model string such as "
    about += "'[A][B|A]', or a file" + (f" (default: {default})" if default else "")
    nargs = "?" if default else None
    add_input(parser, "network", metavar=metavar, nargs=nargs, default=default, help=about)
    add_encoding(parser)


def add_prompt(parser: ArgumentParser, sample_flags: tuple[str, ...] = (), n: int = 1000) -> None:
    """--data or, if the command can sample its rows, a flag that says how many."""
    choice = parser.add_mutually_exclusive_group() if sample_flags else parser
    add_input(choice, "--data", metavar="TABLE", required=not sample_flags, help=ABOUT_DATA)
    if sample_flags:
        about = f"sample this many rows from the network instead (default: {n})"
        choice.add_argument(
            *sample_flags, dest="context", metavar="ROWS", type=whole_number, help=about
        )
        parser.set_defaults(default_context=n)
        add_hide(parser, f"0, or {HIDDEN_FOR_EM} with --missing em")
    about = "keep the network's graph, but take the states from the table"
    parser.add_argument("--states-from-data", action="store_true", help=about)
    add_bins(parser)
    add_unknown(parser)
    add_headings(parser)


def add_table(parser: ArgumentParser, about: str = ABOUT_DATA, required: bool = True) -> None:
    add_input(parser, "--data", metavar="TABLE", required=required, help=about)
    add_unknown(parser)
    add_headings(parser)
    add_latent(parser)


def add_bins(parser: ArgumentParser) -> None:
    about = f"how many bins to cut numbers and dates into (default: {BINS}, or none if a graph is "
    about += "given); Age=3 is for one column, and Age=18,65 gives its cuts"
    parser.add_argument("--bins", metavar="N", nargs="+", action="extend", help=about)


def add_unknown(parser: ArgumentParser) -> None:
    about = "what to do with a cell that is no state of its variable: refuse the table (the "
    about += "default), or read the cell as missing"
    parser.add_argument("--unknown", choices=UNKNOWN_RULES, help=about)


def add_latent(parser: ArgumentParser) -> None:
    about = "variables that have no column; in a bare graph, H=3 has three states and H two"
    parser.add_argument(
        "--latent", metavar="VARIABLE", nargs="+", action="extend", default=[], help=about
    )


def add_hide(parser: ArgumentParser, default: str = "0") -> None:
    about = f"make this share of the sampled cells missing, at random (default: {default})"
    parser.add_argument("--hide", metavar="SHARE", type=float, help=about)


def add_given(parser: ArgumentParser, about: str) -> None:
    parser.add_argument(
        "--given", metavar="A=a", nargs="+", action="extend", default=[], help=about
    )


def add_do(parser: ArgumentParser) -> None:
    about = "set these variables from outside, as an experiment would; this means something only "
    about += "if the edges are causes"
    parser.add_argument("--do", metavar="A=a", nargs="+", action="extend", default=[], help=about)


def add_missing(parser: ArgumentParser) -> None:
    about = "skip (the default) leaves a row out of the tables for which it lacks a cell; "
    about += "em uses every cell, by expectation maximisation; state reads a gap as a value"
    parser.add_argument("--missing", choices=USES_EM, help=about)
    about = f"take exactly this many steps of EM (default: to convergence, or {MOST_STEPS:,})"
    parser.add_argument("--steps", metavar="N", type=whole_number, help=about)
    about = "EM's first tables: a network, uniform or random (default: uniform, or random if a "
    about += "variable is never observed)"
    add_input(parser, "--start", metavar="NETWORK", help=about)
    about = f"EM has converged when no row's log-probability moves more (default: {TOLERANCE:g})"
    parser.add_argument("--tolerance", metavar="T", type=float, help=about)
    add_latent(parser)


def add_new_rows(parser: ArgumentParser) -> None:
    about = "how many rows to write"
    parser.add_argument(
        "-n", "--rows", metavar="ROWS", type=whole_number, required=True, help=about
    )
    about = "write the rows here instead of standard output"
    add_output(parser, check_name=delimiter_for, help=about)


def add_prior(parser: _ActionsContainer) -> None:
    about = "a pseudo-count added to every cell (default: 0, the MLE)"
    parser.add_argument("--prior", metavar="A", type=float, default=0.0, help=about)


def add_model(parser: _ActionsContainer) -> None:
    about = "use a trained model: any-table, which serves every graph; chain, tree or general; "
    about += "or a checkpoint (default: the construction)"
    add_input(parser, "--model", metavar="MODEL", help=about)


def add_revision(parser: ArgumentParser) -> None:
    about = "the branch, tag or commit of --model on the hub (default: the latest)"
    parser.add_argument("--revision", metavar="R", help=about)


def add_plain(parser: ArgumentParser) -> None:
    about = "run the whole forward pass for each query, by its definition; it takes time in rows "
    about += "squared, so it suits a few thousand"
    parser.add_argument("--plain", action="store_true", help=about)


def add_construction(parser: ArgumentParser) -> None:
    about = f"whose weights to use (default: {DEFAULT_CONSTRUCTION})"
    parser.add_argument(
        "--construction", choices=CONSTRUCTIONS, default=DEFAULT_CONSTRUCTION, help=about
    )
    add_scoring(parser, "for the structure construction, ")


def add_scoring(parser: ArgumentParser, where: str = "") -> None:
    about = f"{where}the most parents that a variable may have (default: {MAX_PARENTS})"
    parser.add_argument("--max-parents", metavar="K", type=whole_number, help=about)
    about = f"{where}the BDeu prior, in rows; a larger one favours more edges (default: {ESS:g})"
    parser.add_argument("--ess", metavar="ROWS", type=float, help=about)


def add_seed(parser: ArgumentParser) -> None:
    parser.add_argument("--seed", type=whole_number, default=0, help="random seed (default: 0)")


def add_plot(parser: ArgumentParser) -> None:
    about = "also save a picture, as .png, .svg or .pdf; needs Matplotlib"
    add_output(parser, "--plot", check_name=require_plottable, help=about)


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
