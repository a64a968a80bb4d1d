"""Save a network as a .bif or .json file.

The network may be in any format that refbn reads. A graph without probability tables is given
random ones, which are drawn from the seed.

Example: refbn convert asia asia.bif
"""

from argparse import ArgumentParser, Namespace

from refbn import api
from refbn.cli.arguments import options
from refbn.formats.examples import network_with_tables
from refbn.formats.networks.files import network_formatter, resolve
from refbn.randomness import generator


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser)
    about = "the file to write, whose name ends in .bif or .json; add .gz to compress it"
    options.add_output(parser, "output", check_name=network_formatter, help=about)
    about = "change the names that pgmpy or pyAgrum would not read, and list each change"
    parser.add_argument("--portable", action="store_true", help=about)
    options.add_seed(parser)


def run(arguments: Namespace) -> int:
    network = network_with_tables(
        resolve(arguments.network, arguments.encoding), generator(arguments.seed)
    )
    api.save_network(network, arguments.output, portable=arguments.portable)
    return 0
