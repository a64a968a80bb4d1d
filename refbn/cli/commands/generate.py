"""Write new rows with a transformer that has example rows in its prompt."""

from argparse import ArgumentParser, Namespace

from refbn.api.examples import Examples, match_examples
from refbn.bayes.checking import as_evidence
from refbn.bayes.inference import impute
from refbn.bayes.wording import describe_rows
from refbn.cli.arguments import inputs, options, outputs, search
from refbn.cli.arguments.pairs import parse_evidence
from refbn.cli.terminal import progress_line, tell
from refbn.emulation.generation import generate
from refbn.emulation.model import Model
from refbn.errors import InputError
from refbn.learning.checkpoints import load_model
from refbn.markup import plural
from refbn.randomness import Seed, generator


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser, default="that of --model, or one found in --data")
    parser.set_defaults(network=None)
    options.add_prompt(parser, ("--context",))
    options.add_new_rows(parser)
    choice = parser.add_mutually_exclusive_group()
    options.add_model(choice)
    options.add_prior(choice)
    options.add_given(parser, "draw every row under this evidence, from the model's tables")
    options.add_missing(parser)
    options.add_seed(parser)
    search.add_search(parser)


def run(arguments: Namespace) -> int:
    rng, schedule = generator(arguments.seed), inputs.schedule(arguments)
    model: Model
    searches = arguments.network is None and arguments.model is None
    if not searches:
        search.require_unused(arguments)
    if arguments.model is None:
        examples = _discovered(arguments, rng) if searches else inputs.load_examples(arguments, rng)
        model = inputs.construction(arguments, examples.graph)
    else:
        model = load_model(arguments.model)
        model, examples = match_examples(model, inputs.load_examples(arguments, rng, model.graph))
    outputs.check_rows(model.graph)
    given = as_evidence(model.graph, parse_evidence(model.graph, arguments.given))
    with progress_line("loop" if inputs.wants_em(arguments) else "variable") as progress:
        rows = generate(model, examples.rows, arguments.rows, given, rng, schedule, progress)
    inputs.notice_gaps(arguments, examples.rows)
    outputs.write_rows(model.graph, [rows], arguments.output)
    tell(f"the prompt was {describe_rows(examples.rows)} {inputs.origin(arguments)}")
    return 0


def _discovered(arguments: Namespace, rng: Seed) -> Examples:
    """Unless --missing says what the transformer is to do with gaps, EM's tables fill them in."""
    if arguments.data is None:
        raise InputError("give a NETWORK, or --data TABLE to find one in")
    for flag in ("latent", "hide", "states_from_data"):
        if getattr(arguments, flag):
            raise InputError(f"--{flag.replace('_', '-')} needs a NETWORK")
    found = search.discover(arguments)
    edges, variables = plural(len(found.edges), "edge"), plural(len(found.graph.names), "variable")
    tell(f"found a graph of {edges} among {variables}; `refbn discover` reports on it")
    if arguments.missing is not None:
        return Examples(found.graph, found.rows)
    return Examples(found.graph, impute(found.network, found.rows, rng, False))
