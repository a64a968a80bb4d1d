"""Estimate a network's tables with a transformer, and compare them with the MLE."""

from argparse import ArgumentParser, Namespace

from refbn import api
from refbn.api.examples import Examples, match_examples
from refbn.cli.arguments import inputs, options
from refbn.cli.terminal import print_json, progress_line
from refbn.emulation.comparison import compare
from refbn.emulation.model import Model
from refbn.errors import InputError
from refbn.formats.networks.files import network_formatter
from refbn.learning.checkpoints import load_model
from refbn.randomness import generator
from refbn.report.emulation import describe, summary


class _Default(str):
    """A name that the user did not type."""


DEFAULT, EPSILON = _Default("asia"), 1e-12


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser, default="asia, or the graph of --model")
    parser.set_defaults(network=DEFAULT)
    options.add_prompt(parser, ("-n", "--rows"))
    options.add_construction(parser)
    about = "the largest error allowed, in total variation (default: 1e-12)"
    parser.add_argument("--epsilon", metavar="E", type=float, default=EPSILON, help=about)
    choice = parser.add_mutually_exclusive_group()
    options.add_model(choice)
    options.add_prior(choice)
    options.add_missing(parser)
    about = "also save the transformer's network, as .bif or .json"
    options.add_output(parser, check_name=network_formatter, help=about)
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    schedule = inputs.schedule(arguments)
    model, examples = _model_and_examples(arguments)
    with progress_line("loop" if inputs.wants_em(arguments) else "variable") as progress:
        result = compare(model, examples.rows, examples.truth, progress, schedule)
    inputs.notice_gaps(arguments, examples.rows)
    if arguments.output is not None:
        api.save_network(result.emulated, arguments.output)
    totals = summary(result)
    if arguments.json:
        print_json(totals)
    else:
        print(describe(result, inputs.origin(arguments)), end="")
    return 0 if totals["within_bound"] else 1


def _model_and_examples(arguments: Namespace) -> tuple[Model, Examples]:
    rng = generator(arguments.seed)
    if arguments.model is None:
        examples = inputs.load_examples(arguments, rng)
        examples.graph.require_tables_fit()
        return inputs.construction(arguments, examples.graph, epsilon=arguments.epsilon), examples
    built = arguments.construction, arguments.epsilon, arguments.max_parents, arguments.ess
    if built != (options.DEFAULT_CONSTRUCTION, EPSILON, None, None):
        raise InputError("--model has its weights, so it takes no setting of a construction")
    if arguments.network is DEFAULT:
        arguments.network = None
    model = load_model(arguments.model)
    return match_examples(model, inputs.load_examples(arguments, rng, model.graph))
