"""Trace one prediction step by step, or write a page on which to explore them all."""

from argparse import ArgumentParser, Namespace

from refbn.api.examples import Examples, match_examples
from refbn.api.explaining import explain_with
from refbn.cli.arguments import inputs, options, outputs
from refbn.cli.arguments.pairs import parse_evidence
from refbn.cli.terminal import print_json, progress_line, tell
from refbn.emulation.construction import CONSTRUCTIONS
from refbn.emulation.model import Model
from refbn.errors import InputError
from refbn.formats.source import short_label
from refbn.learning.checkpoints import load_model
from refbn.randomness import generator
from refbn.report.page.assembly import Source

ROWS_FOR_BELIEF = 1000  # a dozen would say little about the parents


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser, default="asia, or the graph of --model")
    parser.set_defaults(network=None)
    options.add_prompt(parser, ("-n", "--rows"), n=12)
    about = "the variable to predict (default: one with a small table and several parents)"
    parser.add_argument("--target", metavar="X", help=about)
    options.add_given(parser, "the query's values (default: the commonest in the rows)")
    about = "also write one page, which needs no network, with every target and a sharpness slider"
    options.add_output(parser, "--html", check_name=outputs.check_page, help=about)
    about = "the score that an agreeing parent adds; with --model, a factor on its last scores"
    parser.add_argument("--sharpness", metavar="C", type=float, help=about)
    options.add_model(parser)
    options.add_construction(parser)
    options.add_prior(parser)
    options.add_missing(parser)
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    schedule = inputs.schedule(arguments)
    model, examples = _load(arguments)
    given = parse_evidence(examples.graph, arguments.given)
    drawn = ", with tables drawn from the seed" * examples.is_drawn
    name = short_label(arguments.network or arguments.model)
    source = Source(name, inputs.origin(arguments) + drawn)
    question = arguments.target, given, arguments.sharpness
    with progress_line("step") as progress:
        found = explain_with(model, examples, *question, schedule, source, progress)
        document, text = (found.json(), "") if arguments.json else ({}, found.text())
        if arguments.html is not None:
            found.save(arguments.html)
    if arguments.json:
        print_json(document)
    else:
        print(text)
    if arguments.html is not None:
        tell(f"wrote {arguments.html}; open it in a browser")
    return 0 if found.within_bound else 1


def _load(arguments: Namespace) -> tuple[Model, Examples]:
    rng = generator(arguments.seed)
    if arguments.model is not None:
        if arguments.prior or arguments.construction != options.DEFAULT_CONSTRUCTION:
            raise InputError("--prior and --construction choose weights, and so does --model")
        if (arguments.max_parents, arguments.ess) != (None, None):
            raise InputError("--max-parents and --ess are for a construction, not for --model")
        model = load_model(arguments.model)
        return match_examples(model, inputs.load_examples(arguments, rng, model.graph))
    if arguments.network is None:
        arguments.network = "asia"
        if arguments.data is not None:
            tell("notice: no NETWORK was given, so it is asia")
    if CONSTRUCTIONS[arguments.construction].averages_graphs:
        arguments.default_context = ROWS_FOR_BELIEF
    examples = inputs.load_examples(arguments, rng)
    return inputs.construction(arguments, examples.graph), examples
