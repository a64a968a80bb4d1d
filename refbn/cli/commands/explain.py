"""Follow one prediction through the transformer, step by step.

The transformer predicts one variable, the target, from the rows in its prompt and the states of
earlier variables. With --html, the command also writes a page on which to explore other
predictions.

Example: refbn explain sprinkler -n 6 --target wet --given sprinkler=no rain=yes
"""

from argparse import ArgumentParser, Namespace

from refbn.api.models import explain_with
from refbn.cli.arguments import inputs, options, outputs, prompts
from refbn.cli.arguments.pairs import parse_evidence
from refbn.cli.terminal import print_json, progress_line, tell
from refbn.emulation.construction import CONSTRUCTIONS
from refbn.formats.source import short_label
from refbn.randomness import generator
from refbn.report.explain import as_report


def add_arguments(parser: ArgumentParser) -> None:
    parser.set_defaults(has_verdict=True)
    options.add_network(
        parser, default="asia; with --model, the model's own graph or one found in --data"
    )
    parser.set_defaults(network=None)
    options.add_prompt(parser, ("-n", "--rows"), n=12)
    about = "the variable to predict (default: one with a small table and several parents)"
    parser.add_argument("--target", metavar="X", help=about)
    about = "the states of the variables to predict from, such as rain=yes (default: the "
    about += "commonest states in the rows)"
    options.add_given(parser, about)
    about = "also write an .html page that works offline, on which you can choose the target and "
    about += "move a slider for the sharpness"
    options.add_output(parser, "--html", check_name=outputs.check_page, help=about)
    about = "the attention score that a row gets for each parent on which it agrees with the "
    about += "query (default: high enough to match counting); with --model, a factor that "
    about += "multiplies the last block's scores"
    parser.add_argument("--sharpness", metavar="C", type=float, help=about)
    options.add_model(parser)
    options.add_construction(parser)
    options.add_prior(parser)
    options.add_missing(parser)
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    settings = inputs.em_settings(arguments)
    if arguments.network is None and arguments.model is None:
        arguments.network = "asia"
        if arguments.data is not None:
            tell("notice: no NETWORK was given, so it is asia")
    arguments.default_context = CONSTRUCTIONS[arguments.construction].example_rows
    model, examples = prompts.model_and_examples(arguments, generator(arguments.seed))
    design = model.design.prepare(examples.rows, arguments.seed, **settings)
    given = parse_evidence(examples.graph, arguments.given)
    origin = inputs.origin(arguments) + ", with tables drawn from the seed" * examples.is_drawn
    with progress_line("step") as progress:
        found = as_report(
            explain_with(
                design, examples, arguments.target, given, arguments.sharpness, origin, progress
            ),
            short_label(arguments.network or arguments.model),
        )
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
