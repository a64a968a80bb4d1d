"""Save any readable network as .bif or .json."""

from argparse import ArgumentParser, Namespace

from refbn import api
from refbn.api.examples import network_with_tables
from refbn.api.sources import resolve
from refbn.cli import options, outputs
from refbn.randomness import generator


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser)
    parser.add_argument("output", metavar="FILE", help="ends in .bif or .json; add .gz to compress")
    options.add_seed(parser)


def run(arguments: Namespace) -> int:
    outputs.check_output(arguments.output, arguments.network, network=True)
    network = network_with_tables(resolve(arguments.network), generator(arguments.seed))
    api.save_network(network, arguments.output)
    return 0
