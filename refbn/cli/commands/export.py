"""Write a model's weights as dense named arrays, for a port to another framework."""

from argparse import ArgumentParser, Namespace

from refbn import api
from refbn.cli.arguments import options, outputs
from refbn.emulation.construction import construct
from refbn.errors import InputError
from refbn.learning.kinds import export_model, open_model


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser, default="none, with --model")
    parser.set_defaults(network=None)
    choice = parser.add_mutually_exclusive_group()
    options.add_model(choice)
    options.add_prior(choice)
    options.add_output(parser, check_name=outputs.check_checkpoint, required=True, help="an .npz")


def run(arguments: Namespace) -> int:
    if (arguments.network is None) == (arguments.model is None):
        raise InputError("give a NETWORK for its construction, or --model for trained weights")
    if arguments.model is not None:
        export_model(open_model(arguments.model), arguments.output)
    else:
        graph = api.load_graph(arguments.network, encoding=arguments.encoding)
        export_model(construct(graph, prior=arguments.prior), arguments.output)
    return 0
