"""Train a transformer to predict the next move of an order book's mid-price.

The mid-price lies halfway between the best bid and the best ask. Each prediction is made from one
snapshot of the book.

Example: refbn order-book --steps 200
"""

from argparse import ArgumentParser, Namespace

import numpy as np

from refbn.applications.order_book import STEPS, compare, planted_books, read_books
from refbn.cli.arguments import options
from refbn.cli.terminal import print_json, progress_line
from refbn.formats.source import short_label
from refbn.report import order_book as report

PLANTED = 20_000


def add_arguments(parser: ArgumentParser) -> None:
    about = "snapshots of an order book, in the format of LOBSTER's orderbook files or of Tardis "
    about += "(default: synthetic snapshots with a known pattern)"
    options.add_input(parser, "table", metavar="TABLE", nargs="?", help=about)
    options.add_decimal(parser)
    options.add_encoding(parser)
    about = f"how many steps to train for (default: {STEPS:,})"
    parser.add_argument(
        "--steps", metavar="N", type=options.whole_number, default=STEPS, help=about
    )
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    if (table := arguments.table) is None:
        origin = "with a planted pattern"
        books = planted_books(PLANTED, np.random.default_rng(arguments.seed))
    else:
        origin = f"from {short_label(table)}"
        books = read_books(table, arguments.decimal, arguments.encoding)
    with progress_line("step") as progress:
        found = compare(books, arguments.steps, arguments.seed, progress)
    if arguments.json:
        print_json(report.as_json(found))
    else:
        print(report.describe(found, origin))
    return 0
