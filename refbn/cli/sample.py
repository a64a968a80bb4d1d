"""Draw rows from a network, as CSV with state names."""

from argparse import ArgumentParser, Namespace

from refbn import api
from refbn.cli import inputs, options, outputs
from refbn.randomness import generator


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser)
    options.add_new_rows(parser)
    options.add_seed(parser)


def run(arguments: Namespace) -> int:
    outputs.check_output(arguments.output, arguments.network)
    rng = generator(arguments.seed)
    network = inputs.load_network(arguments.network, rng)
    outputs.write_rows(
        network.graph, api.sample(network, arguments.rows, rng=rng), arguments.output
    )
    return 0
