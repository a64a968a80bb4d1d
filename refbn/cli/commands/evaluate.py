"""Score a trained model beside the MLE and the Bayes limit, or on a real table."""

import os
from argparse import ArgumentParser, Namespace

from refbn import api
from refbn.cli.arguments import inputs, options, training
from refbn.cli.terminal import print_json, progress_line
from refbn.errors import InputError
from refbn.formats.source import short_label
from refbn.learning.checkpoints import BUILT_IN, load_model
from refbn.learning.evaluation import EPISODES, ROWS, evaluate
from refbn.learning.held_out import SPLITS
from refbn.learning.model import match_table
from refbn.learning.probes import probe
from refbn.learning.settings import PRIOR
from refbn.report import evaluation as report


def add_arguments(parser: ArgumentParser) -> None:
    options.add_input(
        parser, "model", metavar="MODEL", help=f"{', '.join(BUILT_IN)}, or a checkpoint"
    )
    training.add_sizes(parser)
    about = f"for each size (default: {EPISODES:,}); with --data, random splits ({SPLITS})"
    parser.add_argument("--episodes", metavar="N", type=options.whole_number, help=about)
    choice = parser.add_mutually_exclusive_group()
    about = "score log-loss on held-out rows of this table, instead of on random networks"
    options.add_input(choice, "--data", metavar="TABLE", help=about)
    about = "also measure how far the model works like the construction"
    choice.add_argument("--probes", action="store_true", help=about)
    prior = parser.add_mutually_exclusive_group()
    about = "draw the episodes' tables from this prior (default: the model's own)"
    prior.add_argument("--table-prior", choices=("mixture", "paper"), help=about)
    prior.add_argument("--dirichlet", metavar="X", type=float, help="or from Dirichlet(X)")
    options.add_encoding(parser)
    options.add_unknown(parser)
    options.add_headings(parser)
    options.add_plot(parser)
    options.add_seed(parser)
    options.add_json(parser)


def run(arguments: Namespace) -> int:
    how = inputs.read_options(arguments)
    model, seed, table = load_model(arguments.model), arguments.seed, arguments.data
    rows, prior = training.sizes(arguments), {name: getattr(arguments, name) for name in PRIOR}
    if (table or arguments.probes) and any(value is not None for value in prior.values()):
        raise InputError("another prior is for episodes, and does not go with --data or --probes")
    count = (SPLITS if table else EPISODES) if arguments.episodes is None else arguments.episodes
    with progress_line("part") as progress:
        if table:
            matched = match_table(
                model,
                table,
                encoding=how.encoding,
                rename=how.rename,
                header=how.header,
                unknown=how.unknown,
            )
            scores = api.held_out(*matched, rows=rows, splits=count, seed=seed, progress=progress)
            text = report.describe_held_out(scores, count, short_label(table))
        else:
            scores = evaluate(
                model, rows=rows or ROWS, episodes=count, seed=seed, progress=progress, **prior
            )
            text = report.describe(model, scores, count, **prior)
    document = {
        "splits" if table else "episodes": count,
        "results": list(map(report.as_json, scores)),
    }
    if arguments.probes:
        probes = probe(model, seed=seed)
        text += f"\n\n{report.describe_probes(probes)}"
        document["probes"] = report.as_json(probes)
    if arguments.plot is not None:
        report.plot(arguments.plot, model, scores, os.path.basename(arguments.model))
    if arguments.json:
        print_json(document)
    else:
        print(text)
    return 0
