"""Write new rows with a transformer that has example rows in its prompt."""

from argparse import ArgumentParser, Namespace

from refbn.bayes.checking import as_evidence
from refbn.bayes.inference import impute
from refbn.bayes.wording import describe_rows
from refbn.cli.arguments import inputs, options, outputs, search
from refbn.cli.arguments.pairs import parse_evidence
from refbn.cli.terminal import progress_line, tell
from refbn.emulation.model import Model
from refbn.emulation.passes import generate
from refbn.errors import InputError
from refbn.formats.examples import Examples
from refbn.markup import plural
from refbn.randomness import Seed, generator
from refbn.report.discovery import about_scores


def add_arguments(parser: ArgumentParser) -> None:
    options.add_network(parser, default="that of --model, or one found in --data")
    parser.set_defaults(network=None)
    options.add_prompt(parser, ("--context",))
    options.add_new_rows(parser)
    choice = parser.add_mutually_exclusive_group()
    options.add_model(choice)
    options.add_prior(choice)
    options.add_given(parser, "draw every row under this evidence, from the model's tables")
    options.add_plain(parser)
    options.add_missing(parser)
    options.add_seed(parser)
    search.add_search(parser)


def run(arguments: Namespace) -> int:
    settings, rng = inputs.em_settings(arguments), generator(arguments.seed)
    model: Model
    if arguments.network is None and arguments.model is None:
        examples = _discovered(arguments, rng)
        model = inputs.construction(arguments, examples.graph)
    else:
        search.require_unused(arguments)
        model, examples = inputs.model_and_examples(arguments, rng)
    outputs.check_rows(model.graph)
    given = as_evidence(model.graph, parse_evidence(model.graph, arguments.given))
    design = model.design.prepare(examples.rows, arguments.seed, **settings)
    with progress_line("step") as progress:
        rows = generate(
            design, examples.rows, arguments.rows, given, rng, arguments.plain, progress
        )
    if arguments.missing is None:
        design.notice_gaps(examples.rows)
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
    if about := about_scores(found):
        tell(about)
    if arguments.missing is not None:
        return Examples(found.graph, found.rows)
    return Examples(found.graph, impute(found.network, found.rows, rng, False))
